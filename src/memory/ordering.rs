//! # Note: stream ordering
//!
//! A buffer remembers marks for its last write and for the reads since. A read goes behind the write, and a
//! write behind both. Marks cost no driver call; an event is recorded only when another stream must wait.
//! A buffer's views share its record.
//!
//! Freeing never waits. The marks stay with the freed range, and whoever gets it next starts with them as
//! its "last write", so reuse is ordered like any other write.
//!
//! A call counts as a *user* of its buffers, which puts off the freeing of one that is closed meanwhile. It also
//! holds their *submit locks* while it enqueues, so that calls racing on one buffer land in some order rather than none.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;

use super::{Buffer, Pin, Region};
use crate::error::{Result, err};
use crate::stream::{Mark, Marks, Stream};

/// Memory whose uses are ordered.
pub(crate) trait Tracked: Sync {
    fn tracker(&self) -> &Tracker;
    /// Gives the memory back, to be reused after `last_uses`. Called once, and must not block.
    fn free(&self, last_uses: Marks);
    /// What to call it in a message.
    fn label(&self) -> String;

    /// Refuses new uses, and frees the memory after those under way. Returns false if it was closed already.
    fn close_tracked(&self) -> bool {
        let mut state = self.tracker().state.lock();
        let first = !std::mem::replace(&mut state.closed, true);
        if first && state.users == 0 {
            let marks = state.take_marks();
            drop(state);
            self.free(marks);
        }
        first
    }

    fn check_open(&self) -> Result<()> {
        if self.tracker().is_closed() {
            Err(err!(InvalidState, "{} is closed", self.label()))
        } else {
            Ok(())
        }
    }
}

pub(crate) struct Tracker {
    submitting: RwLock<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    closed: bool,
    users: u32,
    /// Counts writes, and all uses, to notice one that raced with an interop block.
    writes: u32,
    uses: u32,
    /// Usually one mark. Several after a race, or where it was inherited from freed memory.
    writers: Marks,
    readers: Marks,
    /// The marks that the memory came with, its zero fill and a snapshot's copy, until they are known to have finished.
    birth: Marks,
}

impl State {
    /// Moves the readers' marks in with the writers'.
    #[inline]
    fn all_marks(&mut self) -> &mut Marks {
        if !self.readers.is_empty() {
            self.writers.merge(&std::mem::take(&mut self.readers));
        }
        &mut self.writers
    }

    fn take_marks(&mut self) -> Marks {
        std::mem::take(self.all_marks())
    }
}

impl Tracker {
    #[inline]
    pub fn new(inherited: Marks) -> Tracker {
        let birth = if inherited.is_empty() { Marks::default() } else { inherited.clone() };
        let state = State { birth, writers: inherited, ..State::default() };
        Tracker { submitting: RwLock::new(()), state: Mutex::new(state) }
    }

    /// Closes memory that nobody else can be using, and gives its last uses unless it was closed already.
    #[inline]
    pub fn close_unshared(&mut self) -> Option<&mut Marks> {
        let state = self.state.get_mut();
        let was_open = !std::mem::replace(&mut state.closed, true);
        was_open.then_some(state.all_marks())
    }

    /// Starts again after [`Tracker::close_unshared`], as if new, if `inherit` finds memory. It fills in that memory's
    /// last uses.
    #[cfg(feature = "jvm")]
    #[inline]
    pub fn reopen<T>(&mut self, inherit: impl FnOnce(&mut Marks) -> Option<T>) -> Option<T> {
        let state = self.state.get_mut();
        let memory = inherit(&mut state.writers)?;
        state.closed = false;
        if !(state.writers.is_empty() && state.birth.is_empty()) {
            state.birth = state.writers.clone();
        }
        Some(memory)
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// The work that must finish before code that declares nothing may touch the memory at all.
    pub fn birth(&self) -> Marks {
        let mut state = self.state.lock();
        state.birth.prune();
        state.birth.clone()
    }
}

/// One buffer of a call, and whether the call writes it.
#[derive(Clone, Copy)]
pub(crate) struct Use<'a> {
    pub(super) memory: &'a dyn Tracked,
    pub writes: bool,
    /// Set for device memory.
    pub buffer: Option<&'a Buffer>,
}

/// A use that is under way.
struct ActiveUse<'a> {
    usage: Use<'a>,
    seen: (u32, u32),
    /// Where the use ends on its stream, and whether it was ordered after everything before it.
    end: Option<(Mark, bool)>,
}

type SubmitGuard<'a> = (Option<RwLockReadGuard<'a, ()>>, Option<RwLockWriteGuard<'a, ()>>);

/// One use of each memory, in lock order.
fn distinct<'a>(uses: &[Use<'a>]) -> SmallVec<[Use<'a>; 4]> {
    let mut sorted = SmallVec::<[Use; 4]>::from_slice(uses);
    sorted.sort_unstable_by_key(|usage| (std::ptr::from_ref(usage.memory.tracker()), !usage.writes));
    sorted.dedup_by_key(|usage| std::ptr::from_ref(usage.memory.tracker()));
    sorted
}

fn lock_for_submit<'a>(usage: &Use<'a>) -> SubmitGuard<'a> {
    let submitting = &usage.memory.tracker().submitting;
    if usage.writes { (None, Some(submitting.write())) } else { (Some(submitting.read()), None) }
}

/// Runs `enqueue`, which puts work on `stream`, in order with every other use of the same memory.
pub(crate) fn submit<T>(
    stream: &Arc<Stream>,
    uses: &[Use<'_>],
    enqueue: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let uses = distinct(uses);
    let _guards: SmallVec<[SubmitGuard; 4]> = uses.iter().map(lock_for_submit).collect();
    order(stream, &uses, pin_regions(&uses)?, enqueue)
}

/// [`submit`] for the application's own code, which may run for long and make calls, so takes no submit locks.
pub(crate) fn lend<T>(
    stream: &Arc<Stream>,
    uses: &[Use<'_>],
    block: impl FnOnce() -> Result<T>,
) -> Result<T> {
    order(stream, &distinct(uses), pin_regions(uses)?, block)
}

/// Orders further uses from inside a block that has the same memory, and so keeps its regions where they are.
pub(crate) fn lend_again(stream: &Arc<Stream>, uses: &[Use<'_>]) -> Result<()> {
    let pins = regions_of(uses).into_iter().filter_map(Region::pin_to_read).collect();
    order(stream, &distinct(uses), pins, || Ok(()))
}

/// Runs `access` on the host once the device's conflicting work has finished. `wait` waits for marks.
pub(super) fn on_host<T>(
    usage: Use<'_>,
    wait: impl Fn(&Marks) -> Result<()>,
    access: impl FnOnce() -> T,
) -> Result<T> {
    loop {
        let submitting = lock_for_submit(&usage);
        let mut before = Marks::default();
        let active = ActiveUse::begin(usage, None, &mut before)?;
        if before.is_finished() {
            return Ok(access());
        }
        // Waiting needs a pass, which comes before a submit lock.
        drop((active, submitting));
        wait(&before)?;
    }
}

fn order<T>(
    stream: &Arc<Stream>,
    uses: &[Use<'_>],
    pins: SmallVec<[Pin; 1]>,
    enqueue: impl FnOnce() -> Result<T>,
) -> Result<T> {
    /// Marks the end of the uses even after an error or a panic, since some work may be on the stream.
    struct Open<'a> {
        stream: &'a Arc<Stream>,
        uses: SmallVec<[ActiveUse<'a>; 4]>,
        pins: SmallVec<[Pin; 1]>,
        ordered: bool,
    }
    impl Drop for Open<'_> {
        fn drop(&mut self) {
            let mark = self.stream.mark();
            self.uses.iter_mut().for_each(|active| active.end = Some((mark.clone(), self.ordered)));
            for pin in &mut self.pins {
                let is_own =
                    |usage: &Use<'_>| usage.region().is_some_and(|region| region.id == pin.region().id);
                let writes = self.uses.iter().any(|active| active.usage.writes && is_own(&active.usage));
                pin.note(Some(mark.clone()), writes);
            }
        }
    }
    let mut open = Open { stream, uses: SmallVec::new(), pins, ordered: false };
    let mut before = Marks::default();
    for &usage in uses {
        open.uses.push(ActiveUse::begin(usage, Some(stream), &mut before)?);
    }
    before.foreign_to(stream).try_for_each(|mark| stream.wait_for(mark))?;
    open.ordered = true;
    enqueue()
}

#[inline]
fn regions_of<'a>(uses: &[Use<'a>]) -> SmallVec<[&'a Arc<Region>; 4]> {
    let mut regions: SmallVec<[_; 4]> = uses.iter().filter_map(Use::region).collect();
    regions.sort_unstable_by_key(|region| region.id);
    regions.dedup_by_key(|region| region.id);
    regions
}

/// Pins the regions of the buffers that are in one.
#[inline]
fn pin_regions(uses: &[Use<'_>]) -> Result<SmallVec<[Pin; 1]>> {
    let regions = regions_of(uses);
    if regions.is_empty() {
        return Ok(SmallVec::new());
    }
    // A closed buffer is no reason to wake anything.
    let closed = || uses.iter().find_map(|usage| usage.memory.check_open().err());
    Region::pin_all(regions.iter().copied()).map_err(|evicted| closed().unwrap_or(evicted))
}

impl<'a> Use<'a> {
    fn region(&self) -> Option<&'a Arc<Region>> {
        self.buffer?.region()
    }
}

/// Puts off the freeing of a buffer's memory.
pub(super) struct Kept(Option<Buffer>);

impl Kept {
    /// Keeps nothing if the buffer is closed already.
    pub fn new(buffer: &Buffer) -> Kept {
        let mut state = buffer.tracker().state.lock();
        let is_open = !state.closed;
        state.users += u32::from(is_open);
        Kept(is_open.then(|| buffer.clone()))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        drop(self.0.as_ref().map(|buffer| ActiveUse { usage: buffer.read(), seen: (0, 0), end: None }));
    }
}

impl<'a> ActiveUse<'a> {
    /// Counts a user, and adds what the use must wait for.
    fn begin(usage: Use<'a>, stream: Option<&Stream>, before: &mut Marks) -> Result<ActiveUse<'a>> {
        let mut state = usage.memory.tracker().state.lock();
        if state.closed {
            drop(state);
            return Err(err!(InvalidState, "{} is closed", usage.memory.label()));
        }
        state.users += 1;
        if usage.writes {
            before.merge(&state.readers);
        }
        // A stream that has read since the last write is already behind it.
        if usage.writes || !stream.is_some_and(|stream| state.readers.has(stream)) {
            before.merge(&state.writers);
        }
        Ok(ActiveUse { usage, seen: (state.writes, state.uses), end: None })
    }
}

impl Drop for ActiveUse<'_> {
    fn drop(&mut self) {
        let mut state = self.usage.memory.tracker().state.lock();
        if let Some((mark, ordered)) = &self.end {
            if !self.usage.writes && *ordered && state.writes == self.seen.0 {
                state.readers.add(mark);
            } else {
                // This use replaces the earlier ones only if it went behind all of them.
                let earlier = state.take_marks();
                if !(self.usage.writes && *ordered && state.uses == self.seen.1) {
                    state.writers = earlier;
                }
                state.writers.add(mark);
                state.writes = state.writes.wrapping_add(1);
            }
            state.uses = state.uses.wrapping_add(1);
        }
        state.users -= 1;
        if state.closed && state.users == 0 {
            let marks = state.take_marks();
            drop(state);
            self.usage.memory.free(marks);
        }
    }
}

impl Tracker {
    /// Adds the end of the work that writes it, and with `reads` of the work that reads it.
    pub(super) fn add_pending(&self, marks: &mut Marks, reads: bool) {
        let state = self.state.lock();
        marks.merge(&state.writers);
        if reads {
            marks.merge(&state.readers);
        }
    }

    /// Puts later writes, and the first use of a raw pointer, behind a snapshot's copy that ends at `mark`.
    pub fn add_copy(&self, mark: &Mark) {
        let mut state = self.state.lock();
        state.readers.add(mark);
        state.birth.add(mark);
        state.uses = state.uses.wrapping_add(1);
    }

    /// Grows with each write, so it puts the buffers that one stream wrote in the order in which it did.
    pub fn last_write(&self) -> u64 {
        self.state.lock().writers.iter().map(Mark::ticket).max().unwrap_or(0)
    }

    /// Counts the uses so far as part of the memory's birth.
    pub(super) fn extend_birth(&self) {
        let mut state = self.state.lock();
        state.birth = state.writers.clone();
    }
}
