//! The driver's checkpoint of this whole process, which gives every GPU up.
//!
//! A restore that runs out of memory may never succeed again, so the free memory is checked first, on
//! each GPU that this process had memory on. NVML tells how much that was. Where it does not, the change in free
//! memory across the release stands in.
//!
//! The lock is on the process, so it is taken only by a runtime that is alone in having devices open.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::api::{self, Api, CUdevice, sys};
use super::library::Status;
use super::usage::{self, CardMemory};
use super::{exit, nvml};
use crate::error::{Bytes, Result, ensure, err};

/// How long the driver may wait for other libraries' calls and work to finish.
const LOCK_TIMEOUT_MS: u64 = 30_000;
/// Room for the restored state to be laid out less tightly than it was.
const MARGIN: u64 = 64 << 20;
/// About what a context takes on a data-centre GPU, and so the least that a card in use is taken to need back.
const CONTEXT_BYTES: u64 = 512 << 20;

/// Whether any runtime has the driver locked, or is about to. Set only under `OPEN`.
static RELEASED: AtomicBool = AtomicBool::new(false);
static OPEN: Mutex<OpenDevices> = Mutex::new(OpenDevices(Vec::new()));

/// Every runtime's open devices: the id of its `Process`, the device and its card's ordinal.
struct OpenDevices(Vec<(u64, usize, usize)>);

impl OpenDevices {
    fn check_alone(&self, id: u64) -> Result<()> {
        self.0.iter().find(|open| open.0 != id).map_or(Ok(()), |(.., ordinal)| {
            Err(err!(
                InvalidState,
                "a full suspend would lock out another runtime in this process, which has GPU {ordinal} open; \
                 close that one, or suspend at the memory level"
            ))
        })
    }
}

pub(super) fn is_released() -> bool {
    RELEASED.load(Ordering::Acquire)
}

#[inline]
fn check_running() -> Result<()> {
    ensure!(
        !is_released(),
        InvalidState,
        "the process has given up its GPUs; resume the runtime that did so first"
    );
    Ok(())
}

/// Runs `work`, which calls the driver with no device open, unless the driver is locked. Nobody locks it meanwhile.
pub(super) fn while_running<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _open = OPEN.lock();
    check_running().and_then(|()| work())
}

/// Estimates what a card in use will need back. Neighbours allocate and free during the release too, but it needs
/// a context at least, and no more than was in use.
fn estimate(before: CardMemory, free_after: u64) -> u64 {
    free_after.saturating_sub(before.free).max(CONTEXT_BYTES).min(before.total.saturating_sub(before.free))
}

/// A GPU that this process has memory on, just before it is released.
struct CardInUse {
    ordinal: usize,
    before: CardMemory,
    /// By NVML's account, if it gives one.
    bytes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Locked,
    Checkpointed,
}

struct State {
    stage: Stage,
    /// By ordinal, what each GPU got back.
    given_up: Vec<u64>,
}

pub(super) struct Process {
    id: u64,
    api: &'static Api,
    /// The handle and UUID of every visible GPU, by ordinal: another library may be using one that we did not select.
    cards: Vec<(CUdevice, u128)>,
    selected: Vec<usize>,
    state: Mutex<State>,
    /// Whether it is this runtime that has the driver locked.
    released: AtomicBool,
    /// Whether the free memory has been read before, and so can be.
    measurable: AtomicBool,
}

impl Process {
    pub fn new(api: &'static Api, present: usize, selected: &[usize]) -> Result<Self> {
        let identify = |ordinal| {
            let (mut card, mut uuid) = (0, sys::CUuuid { bytes: [0; 16] });
            // SAFETY: these only write their results.
            unsafe {
                api.check(api.cuDeviceGet(&mut card, ordinal))?;
                api.check(api.cuDeviceGetUuid_v2(&mut uuid, card))?;
            }
            Ok((card, u128::from_be_bytes(bytemuck::cast(uuid.bytes))))
        };
        let cards = (0..present as i32).map(identify).collect::<Result<_>>()?;
        let state = Mutex::new(State { stage: Stage::Running, given_up: vec![0; present] });
        static IDS: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            api,
            cards,
            selected: selected.to_vec(),
            state,
            released: AtomicBool::new(false),
            measurable: AtomicBool::new(false),
        })
    }

    /// Refuses a call that would block inside the locked driver.
    #[inline]
    pub fn check_running(&self) -> Result<()> {
        check_running()
    }

    /// Runs `open`, and counts the device as open from before it starts.
    pub fn open(&self, device: usize, ordinal: usize, open: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut all = OPEN.lock();
        check_running()?;
        all.0.push((self.id, device, ordinal));
        drop(all);
        open().inspect_err(|_| self.closed(device))
    }

    pub fn closed(&self, device: usize) {
        OPEN.lock().0.retain(|open| (open.0, open.1) != (self.id, device));
    }

    pub fn check_releasable(&self) -> Result<()> {
        let _in_flight = exit::enter()?;
        if self.released.load(Ordering::Acquire) {
            return Ok(());
        }
        check_running()?;
        OPEN.lock().check_alone(self.id)?;
        // SAFETY: this only writes the state.
        let status = unsafe { self.api.cuCheckpointProcessGetState(pid(), &mut 0) };
        ensure!(
            !matches!(status.code, Status::MISSING | api::NOT_SUPPORTED),
            Unsupported,
            "a full suspend needs the checkpoint API of NVIDIA driver 570 or later: {}",
            self.api.describe(status)
        );
        if !self.measurable.load(Ordering::Relaxed) {
            self.usage(self.selected.iter().copied())?;
            self.measurable.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    fn usage(&self, ordinals: impl Iterator<Item = usize>) -> Result<Vec<CardMemory>> {
        let uuids: Vec<_> = ordinals.map(|ordinal| self.cards[ordinal].1).collect();
        if uuids.is_empty() { Ok(Vec::new()) } else { usage::of(&uuids) }
    }

    /// The GPUs on which NVML lists this process, or on which any library has opened the primary context.
    fn held(&self) -> Result<Vec<CardInUse>> {
        let own = nvml::own_bytes(&self.cards.iter().map(|card| card.1).collect::<Vec<_>>());
        let mut ordinals = Vec::new();
        for (ordinal, &(card, _)) in self.cards.iter().enumerate() {
            if own[ordinal].is_some() || self.api.is_active(card)? {
                ordinals.push(ordinal);
            }
        }
        let usage = ordinals.iter().zip(self.usage(ordinals.iter().copied())?);
        Ok(usage.map(|(&ordinal, before)| CardInUse { ordinal, before, bytes: own[ordinal] }).collect())
    }

    /// By ordinal, what each GPU has just got back.
    fn given_up(&self, held: &[CardInUse]) -> Vec<u64> {
        let mut given_up = vec![0; self.cards.len()];
        let unknown = held.iter().filter(|card| card.bytes.is_none());
        let mut after = self.usage(unknown.map(|card| card.ordinal)).unwrap_or_default().into_iter();
        for &CardInUse { ordinal, before, bytes } in held {
            given_up[ordinal] =
                bytes.unwrap_or_else(|| estimate(before, after.next().unwrap_or(before).free));
            log::debug!("GPU {ordinal} got {} back; NVML's count was {bytes:?}", Bytes(given_up[ordinal]));
        }
        given_up
    }

    pub fn release(&self) -> Result<()> {
        self.check_releasable()?;
        let (_in_flight, mut state) = (exit::enter()?, self.state.lock());
        let held = self.held()?;
        exit::watch_while_released();
        let open = OPEN.lock();
        check_running()?;
        open.check_alone(self.id)?;
        RELEASED.store(true, Ordering::Release);
        drop(open);
        let mut lock_arguments = [0; 8];
        lock_arguments[0] = LOCK_TIMEOUT_MS;
        // SAFETY: the arguments are 64 bytes, zero but for the timeout in the first four.
        let status = unsafe { self.api.cuCheckpointProcessLock(pid(), &mut lock_arguments) };
        self.api.check(status).inspect_err(|_| RELEASED.store(false, Ordering::Release))?;
        self.released.store(true, Ordering::Release);
        state.stage = Stage::Locked;
        // SAFETY: the arguments are 64 zero bytes.
        let status = unsafe { self.api.cuCheckpointProcessCheckpoint(pid(), &mut [0; 8]) };
        if !status.is_ok() {
            self.unlock(&mut state)?;
            return Err(self
                .api
                .error(status)
                .during("the driver cannot save managed or IPC memory, for one, and CUDA may not work in this process after such a failure"));
        }
        state.stage = Stage::Checkpointed;
        // Before the caller can tell a neighbour that the GPU is free.
        state.given_up = self.given_up(&held);
        Ok(())
    }

    /// `extra` is the memory that the caller will need next, by ordinal.
    pub fn reclaim(&self, extra: impl Fn(usize) -> u64) -> Result<()> {
        let (_in_flight, mut state) = (exit::enter()?, self.state.lock());
        if state.stage == Stage::Checkpointed {
            let needs =
                state.given_up.iter().enumerate().map(|(ordinal, bytes)| (ordinal, bytes + extra(ordinal)));
            let needs: Vec<_> = needs.filter(|&(_, needed)| needed > 0).collect();
            let usage = self.usage(needs.iter().map(|&(ordinal, _)| ordinal))?;
            for ((ordinal, needed), CardMemory { free, .. }) in needs.into_iter().zip(usage) {
                ensure!(
                    needed + MARGIN <= free,
                    OutOfMemory,
                    "GPU {ordinal} has {} free, and resuming needs {}. Free some and resume again",
                    Bytes(free),
                    Bytes(needed + MARGIN)
                );
            }
            // SAFETY: the arguments are 64 zero bytes.
            self.api.check(unsafe { self.api.cuCheckpointProcessRestore(pid(), &mut [0; 8]) })?;
            state.stage = Stage::Locked;
        }
        if state.stage == Stage::Locked { self.unlock(&mut state) } else { Ok(()) }
    }

    fn unlock(&self, state: &mut State) -> Result<()> {
        // SAFETY: the arguments are 64 zero bytes.
        self.api.check(unsafe { self.api.cuCheckpointProcessUnlock(pid(), &mut [0; 8]) })?;
        state.stage = Stage::Running;
        self.released.store(false, Ordering::Release);
        RELEASED.store(false, Ordering::Release);
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        OPEN.lock().0.retain(|open| open.0 != self.id);
    }
}

fn pid() -> i32 {
    std::process::id() as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn what_a_resume_needs_stays_within_bounds_whatever_neighbours_do() {
        let before = CardMemory { total: 80 * GIB, free: 70 * GIB };
        assert_eq!(estimate(before, 72 * GIB), 2 * GIB);
        assert_eq!(estimate(before, 30 * GIB), CONTEXT_BYTES);
        assert_eq!(estimate(CardMemory { total: GIB, free: GIB - 100 }, GIB), 100);
    }

    #[test]
    fn only_a_runtime_that_is_alone_in_having_devices_open_may_lock_the_driver() {
        let open = OpenDevices(vec![(1, 0, 3), (1, 1, 4)]);
        open.check_alone(1).unwrap();
        assert!(open.check_alone(2).unwrap_err().to_string().contains("GPU 3"));
    }
}
