//! Every open region, and those on the devices in order of last use.
//!
//! A use changes only its region's own stamp. The order here catches up when a search comes to that region.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::{Phase, Region, ResidencyStats, RoomRequests};

#[derive(Default)]
pub(super) struct RegionIndex(Mutex<State>);

#[derive(Default)]
struct State {
    open: HashMap<u64, Arc<Region>>,
    /// Those on the devices, by stamp and id. A stamp may be older than the region's last use.
    by_use: BTreeMap<(u64, u64), Arc<Region>>,
    /// Their keys, by id.
    stamps: HashMap<u64, u64>,
    /// The counts of those that have ended.
    ended: ResidencyStats,
}

impl State {
    fn list(&mut self, region: &Arc<Region>) {
        self.unlist(region);
        let stamp = region.status().last_used;
        self.stamps.insert(region.id, stamp);
        self.by_use.insert((stamp, region.id), region.clone());
    }

    fn unlist(&mut self, region: &Region) {
        if let Some(stamp) = self.stamps.remove(&region.id) {
            self.by_use.remove(&(stamp, region.id));
        }
    }
}

impl RegionIndex {
    /// Returns the regions that have ended.
    pub fn follow(&self, requests: &RoomRequests) -> Vec<Arc<Region>> {
        let (mut state, mut ended) = (self.0.lock(), Vec::new());
        // Each is reported twice: when it is made, and when it ends.
        for region in requests.take_news() {
            if state.open.remove(&region.id).is_some() {
                state.unlist(&region);
                state.ended = [state.ended, region.stats()].into_iter().sum();
                ended.push(region);
            } else {
                state.list(&region);
                state.open.insert(region.id, region);
            }
        }
        ended
    }

    /// Says that a region is coming back to the devices.
    pub fn arrive(&self, region: &Arc<Region>) {
        let mut state = self.0.lock();
        if state.open.contains_key(&region.id) {
            state.list(region);
        }
    }

    /// The regions that are not away, least recently used first.
    pub fn oldest_first(&self) -> impl Iterator<Item = Arc<Region>> {
        let (mut after, mut moved) = (Bound::Unbounded, HashSet::new());
        std::iter::from_fn(move || {
            let mut state = self.0.lock();
            loop {
                let (&key, region) = state.by_use.range((after, Bound::Unbounded)).next()?;
                let (status, region) = (region.status(), region.clone());
                if status.phase == Phase::Away {
                    state.unlist(&region);
                } else if status.last_used != key.0 && moved.insert(region.id) {
                    state.list(&region);
                } else {
                    after = Bound::Excluded(key);
                    return Some(region);
                }
            }
        })
    }

    pub fn stats(&self) -> ResidencyStats {
        let state = self.0.lock();
        state.open.values().map(|region| region.stats()).chain([state.ended]).sum()
    }

    pub fn clear(&self) {
        let state = std::mem::take(&mut *self.0.lock());
        drop(state);
    }
}
