//! The regions' copies, and where there is room for another.
//!
//! A copy outlasts its region's wake, so that an unchanged region leaves again for nothing. When pinned memory runs
//! short, those spare copies go first, and then the coldest of the others move to the spill folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Image;
use super::image::{Runs, Storage};
use super::spill::SpillFolder;
use crate::backend::Span;
use crate::error::{Bytes, Error, ErrorKind, Result, ensure};
use crate::memory::{Memory, Phase, PinnedMemory, Region, available_memory, unless_short};

/// What copies leave of the machine's memory, since the kernel kills a process that takes the last of it.
const HEADROOM: u64 = 256 << 20;

pub(super) struct RegionCopy {
    pub region: Arc<Region>,
    pub image: Arc<Image>,
    /// If an address has been handed out: each device's ranges and their fingerprint, when the copy was made.
    pub prints: Vec<(Vec<Span>, u128)>,
}

pub(super) enum EarlierCopy {
    None,
    Current,
    /// Its memory may serve the new one.
    Stale(Arc<Image>),
}

pub(super) struct HostCopies {
    memory: Arc<Memory>,
    spill: Option<SpillFolder>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_region: HashMap<u64, RegionCopy>,
    spilling: HashSet<u64>,
}

impl HostCopies {
    pub fn new(memory: Arc<Memory>, spill_to: Option<&Path>) -> Result<HostCopies> {
        Ok(HostCopies {
            memory,
            spill: spill_to.map(SpillFolder::open).transpose()?,
            state: Mutex::default(),
        })
    }

    /// The copy of a region that is away or arriving.
    pub fn of_absent(&self, region: &Region) -> Option<Arc<Image>> {
        let state = self.state.lock();
        let copy = state
            .by_region
            .get(&region.id)
            .filter(|_| matches!(region.status().phase, Phase::Away | Phase::Arriving));
        copy.map(|copy| copy.image.clone())
    }

    /// For a region that is leaving: keeps the copy from its last eviction if that is current, or else gives it up.
    pub fn check_earlier(&self, region: &Region, is_current: impl Fn(&RegionCopy) -> bool) -> EarlierCopy {
        let Some(copy) = self.state.lock().by_region.remove(&region.id) else { return EarlierCopy::None };
        if !is_current(&copy) {
            return EarlierCopy::Stale(copy.image);
        }
        self.insert(copy);
        EarlierCopy::Current
    }

    pub fn insert(&self, copy: RegionCopy) {
        let mut state = self.state.lock();
        copy.region.set_on_disk(copy.image.is_on_disk());
        state.by_region.insert(copy.region.id, copy);
    }

    pub fn forget(&self, region: &Region) {
        let copy = self.state.lock().by_region.remove(&region.id);
        drop(copy);
    }

    pub fn close(&self) {
        drop(std::mem::take(&mut *self.state.lock()));
        self.spill.iter().for_each(SpillFolder::close);
    }

    /// A place for a region's new copy. The memory of its `stale` one, or of one that makes way, is used again if it
    /// suits, since pinning takes several times as long as copying.
    pub fn place(&self, region: &Region, runs: &Runs, stale: Option<Arc<Image>>) -> Result<Storage> {
        let Some(device) = runs.device() else { return Ok(Storage::Ordinary(Vec::new())) };
        let (host, bytes) = (&self.memory.shared.host, runs.bytes);
        let suits = |memory: &PinnedMemory| (bytes..=bytes + bytes / 8 + 4096).contains(&memory.span().bytes);
        let mut freed = stale;
        self.pin_or_spill(region.name(), bytes, region.status().last_used, |displaced| {
            let unshared = freed.take().or(displaced).and_then(Arc::into_inner);
            match unshared.and_then(Image::into_pinned).filter(suits) {
                Some(memory) => Ok(Storage::Pinned(memory)),
                None => {
                    check_headroom(bytes).and_then(|()| host.allocate(device, bytes)).map(Storage::Pinned)
                }
            }
        })
    }

    /// A place for what a suspension parks, in the pinned memory that is kept for that.
    pub fn place_parked(&self, runs: &Runs) -> Result<Storage> {
        let Some(device) = runs.device() else { return Ok(Storage::Ordinary(Vec::new())) };
        let (cache, heap) = (&self.memory.shared.pinned_cache, self.memory.devices[device].heap());
        self.pin_or_spill("", runs.bytes, u64::MAX, |displaced| {
            drop(displaced);
            cache.take(heap, runs.bytes).map(Storage::Cached)
        })
    }

    /// Tries `pin`, which is given the copy that has just made way for it. When no copy last used before `stamp` is
    /// left to make way, gives a spill file instead.
    fn pin_or_spill(
        &self,
        scope: &str,
        bytes: u64,
        stamp: u64,
        mut pin: impl FnMut(Option<Arc<Image>>) -> Result<Storage>,
    ) -> Result<Storage> {
        let (mut displaced, mut has_trimmed) = (None, false);
        let full = loop {
            let full = match pin(displaced.take()) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                outcome => return outcome,
            };
            if self.memory.shared.host.limit.is_some_and(|limit| bytes > limit) {
                break full;
            }
            displaced = self.drop_spare();
            if displaced.is_none() && (std::mem::replace(&mut has_trimmed, true) || !self.trim()) {
                displaced = self.spill_coldest(stamp)?;
                if displaced.is_none() {
                    break full;
                }
            }
        };
        match &self.spill {
            Some(folder) => folder.file(scope, bytes).map(Storage::File),
            None => Err(Error::new(ErrorKind::OutOfMemory, format!("{full}. Raise that, or set spillTo"))),
        }
    }

    /// Makes way for `bytes` of pinned memory that is not a copy's, as far as it can.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        let host = &self.memory.shared.host;
        if host.limit.is_some_and(|limit| bytes > limit) {
            return Ok(());
        }
        self.trim();
        while !(host.has_room(bytes) && unless_short(check_headroom(bytes))?.is_some()) {
            if self.drop_spare().is_none() && self.spill_coldest(u64::MAX)?.is_none() {
                break;
            }
            host.sweep();
        }
        Ok(())
    }

    /// Gives up the pinned memory that is kept only for speed, and says whether there was any.
    fn trim(&self) -> bool {
        let shared = &self.memory.shared;
        let before = shared.host.pinned_bytes();
        shared.staging.clear();
        shared.pinned_cache.release();
        shared.host.sweep();
        shared.host.pinned_bytes() < before
    }

    /// Gives up a copy that is not needed now: that of the most recently used region that is on its devices. The phase
    /// is read under the lock, so an eviction that has begun either keeps its copy or finds that there is none.
    fn drop_spare(&self) -> Option<Arc<Image>> {
        let mut state = self.state.lock();
        let pinned = state.by_region.values().filter(|copy| copy.image.is_pinned());
        let spare = pinned.map(|copy| (copy.region.status(), copy.region.id));
        let spare = spare.filter(|(status, _)| matches!(status.phase, Phase::Resident | Phase::Draining));
        let (_, id) = spare.max_by_key(|(status, _)| status.last_used)?;
        state.by_region.remove(&id).map(|copy| copy.image)
    }

    /// Moves the coldest pinned copy to disk, and returns what it was.
    fn spill_coldest(&self, stamp: u64) -> Result<Option<Arc<Image>>> {
        let Some(folder) = &self.spill else { return Ok(None) };
        let mut state = self.state.lock();
        let pinned = state
            .by_region
            .values()
            .filter(|copy| copy.image.is_pinned() && !state.spilling.contains(&copy.region.id));
        let cold = pinned
            .map(|copy| (copy.region.status(), copy))
            .filter(|(it, _)| it.phase == Phase::Away && it.last_used < stamp);
        let Some((_, copy)) = cold.min_by_key(|(status, _)| status.last_used) else { return Ok(None) };
        let (id, region, pinned) = (copy.region.id, copy.region.clone(), copy.image.clone());
        state.spilling.insert(id);
        drop(state);
        let spilled = folder.file(region.name(), pinned.bytes()).and_then(|file| pinned.spilled(file));
        let mut state = self.state.lock();
        state.spilling.remove(&id);
        let spilled = Arc::new(spilled?);
        if let Some(copy) = state.by_region.get_mut(&id).filter(|copy| Arc::ptr_eq(&copy.image, &pinned)) {
            copy.image = spilled;
            copy.region.set_on_disk(true);
        }
        Ok(Some(pinned))
    }
}

fn check_headroom(bytes: u64) -> Result<()> {
    let available = available_memory().unwrap_or(u64::MAX);
    ensure!(
        bytes.saturating_add(HEADROOM) <= available,
        OutOfMemory,
        "cannot pin {} of host memory: the machine has only {} available",
        Bytes(bytes),
        Bytes(available)
    );
    Ok(())
}
