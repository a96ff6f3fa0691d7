//! Library handles, lent for one call at a time.
//!
//! A handle costs up to 100 MiB and serves one thread at a time, so a device keeps a few rather than one for
//! each context. Work in flight still uses its handle's memory, so a stream that takes a handle over goes
//! behind the stream that had it.

use parking_lot::{Condvar, Mutex};

use super::api::{CUevent, CUstream};
use super::bound::Bound;
use super::exit;
use super::toolkit::Toolkit;
use crate::error::{ErrorKind, Result};

/// More handles than this are made only while the application itself holds all the others.
const CAP: usize = 4;

/// What a library's handle has to know of its device.
#[derive(Clone, Copy)]
pub(super) struct HandleTarget {
    /// The size of the device if it is a partition, else 0.
    pub units: u32,
    pub toolkit: Toolkit,
}

pub(super) trait Handle: Sized {
    fn create(cu: &Bound, target: HandleTarget) -> Result<Self>;
    fn raw(&self) -> u64;
    fn attach(&self, cu: &Bound, stream: CUstream) -> Result<()>;
    /// Undoes whatever modes the application may have set.
    fn reset(&self, cu: &Bound) -> Result<()>;
    fn destroy(self, cu: &Bound);
}

struct PooledHandle<H> {
    handle: H,
    /// The stream that had it last, unless that one has been destroyed.
    last: Option<CUstream>,
    /// Whether the handle is still set to that stream and to its own workspace.
    attached: bool,
    handover: CUevent,
}

// SAFETY: the libraries' handles may move between threads, and the pool lends each to one at a time.
unsafe impl<H: Handle> Send for PooledHandle<H> {}

pub(super) struct HandlePool<H> {
    target: HandleTarget,
    state: Mutex<State<H>>,
    returned: Condvar,
}

struct State<H> {
    /// The longest unused comes first.
    idle: Vec<PooledHandle<H>>,
    /// Those in our own calls, or being made, which are sure to come back.
    in_calls: usize,
    with_application: Vec<PooledHandle<H>>,
}

/// A place counted in `in_calls`.
struct Place<'a, H>(&'a HandlePool<H>, Option<PooledHandle<H>>);

pub(super) struct BorrowedHandle<'a, H>(Place<'a, H>);

impl<H: Handle> HandlePool<H> {
    pub fn new(target: HandleTarget) -> Self {
        let state = State { idle: Vec::new(), in_calls: 0, with_application: Vec::new() };
        Self { target, state: Mutex::new(state), returned: Condvar::new() }
    }

    pub fn borrow(&self, cu: &Bound, stream: CUstream) -> Result<BorrowedHandle<'_, H>> {
        let mut may_grow = true;
        let mut place = loop {
            let mut place = self.take(cu, stream, may_grow)?;
            if place.1.is_some() {
                break place;
            }
            match self.create(cu) {
                Ok(entry) => {
                    place.1 = Some(entry);
                    break place;
                }
                // With no room for another, share those there are.
                Err(error) if may_grow && error.kind() == ErrorKind::OutOfMemory => may_grow = false,
                Err(error) => return Err(error),
            }
        };
        if let Some(entry) = place.1.as_mut().filter(|entry| !entry.attached || entry.last != Some(stream)) {
            (entry.last, entry.attached) = (Some(stream), false);
            entry.handle.attach(cu, stream)?;
            entry.attached = true;
        }
        Ok(BorrowedHandle(place))
    }

    /// An idle handle that the stream is ordered behind, or an empty place for a new one.
    fn take(&self, cu: &Bound, stream: CUstream, may_grow: bool) -> Result<Place<'_, H>> {
        // The lock also keeps each entry's last stream from being destroyed.
        let mut state = self.state.lock();
        let chosen = loop {
            let quiet = |entry: &PooledHandle<H>| {
                // SAFETY: the stream is alive.
                entry.last.is_none_or(|last| unsafe { cu.cuStreamQuery(last) }.is_ok())
            };
            let own = state.idle.iter().position(|entry| entry.last == Some(stream));
            if let Some(at) = own.or_else(|| state.idle.iter().position(quiet)) {
                break Some(at);
            }
            let ours = state.idle.len() + state.in_calls;
            if ours == 0 || (may_grow && ours + state.with_application.len() < CAP) {
                break None;
            }
            if let Some(&PooledHandle { last: Some(last), handover, .. }) = state.idle.first() {
                // SAFETY: both streams and the event are alive.
                unsafe {
                    cu.check(cu.cuEventRecord(handover, last))?;
                    cu.check(cu.cuStreamWaitEvent(stream, handover, 0))?;
                }
                break Some(0);
            }
            self.returned.wait(&mut state);
        };
        state.in_calls += 1;
        Ok(Place(self, chosen.map(|at| state.idle.remove(at))))
    }

    fn create(&self, cu: &Bound) -> Result<PooledHandle<H>> {
        let handover = cu.create_event(false)?;
        let handle = H::create(cu, self.target);
        exit::watch();
        // SAFETY: nothing else knows of the event.
        let handle = handle.inspect_err(|_| _ = unsafe { cu.cuEventDestroy_v2(handover) })?;
        Ok(PooledHandle { handle, last: None, attached: false, handover })
    }

    /// Lends a handle to the application, until `take_back`.
    pub fn lend(&self, cu: &Bound, stream: CUstream) -> Result<u64> {
        let mut loan = self.borrow(cu, stream)?;
        let raw = loan.raw();
        self.state.lock().with_application.extend(loan.0.1.take());
        Ok(raw)
    }

    /// A handle that cannot be reset is never lent again.
    pub fn take_back(&self, cu: &Bound, raw: u64) {
        let mut state = self.state.lock();
        if let Some(at) = state.with_application.iter().position(|entry| entry.handle.raw() == raw) {
            let entry = state.with_application.swap_remove(at);
            match entry.handle.reset(cu) {
                Ok(()) => state.idle.push(PooledHandle { attached: false, ..entry }),
                Err(error) => log::warn!("abandoning a library handle: {error}"),
            }
            self.returned.notify_all();
        }
    }

    /// Called before an idle stream is destroyed.
    pub fn forget(&self, stream: CUstream) {
        let mut state = self.state.lock();
        state.idle.iter_mut().filter(|entry| entry.last == Some(stream)).for_each(|entry| entry.last = None);
    }

    /// Destroys the idle handles but the last used, once their work has finished.
    pub fn trim(&self, cu: &Bound) -> Result<()> {
        let mut state = self.state.lock();
        let spare = state.idle.len().saturating_sub(1);
        for last in state.idle[..spare].iter().filter_map(|entry| entry.last) {
            // SAFETY: the lock keeps the stream from being destroyed.
            cu.check(unsafe { cu.cuStreamSynchronize(last) })?;
        }
        state.idle.drain(..spare).for_each(|entry| entry.destroy(cu));
        Ok(())
    }

    pub fn clear(&self, cu: &Bound) {
        std::mem::take(&mut self.state.lock().idle).into_iter().for_each(|entry| entry.destroy(cu));
    }
}

impl<H: Handle> PooledHandle<H> {
    fn destroy(self, cu: &Bound) {
        // SAFETY: the event is out of use.
        let _ = unsafe { cu.cuEventDestroy_v2(self.handover) };
        self.handle.destroy(cu);
    }
}

impl<H> Drop for Place<'_, H> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.in_calls -= 1;
        state.idle.extend(self.1.take());
        self.0.returned.notify_all();
    }
}

impl<H> std::ops::Deref for BorrowedHandle<'_, H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.0.1.as_ref().expect("a loan has a handle").handle
    }
}
