//! The scopes that a lease names, and its hold on those that are evictable.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Regions;
use crate::gate::Touch;

#[derive(Default)]
pub(crate) struct ScopeSet {
    pub touch: Touch,
    pub regions: Regions,
    /// Each scope's prefix, and whether it has closed.
    pub members: Vec<(Arc<str>, Arc<AtomicBool>)>,
}

/// Keeps a set's regions on the device until it is dropped.
pub(crate) struct LeasedScopes(Arc<ScopeSet>);

impl ScopeSet {
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a ScopeSet>) -> ScopeSet {
        let (mut prefixes, mut regions, mut members) = (Vec::new(), Regions::new(), Vec::new());
        for set in sets {
            match &set.touch {
                Touch::Under(own) => prefixes.extend(own.iter().cloned()),
                _ => prefixes.push("".into()),
            }
            regions.extend(set.regions.iter().cloned());
            members.extend(set.members.iter().cloned());
        }
        regions.sort_by_key(|region| region.id);
        regions.dedup_by_key(|region| region.id);
        ScopeSet { touch: Touch::under(prefixes), regions, members }
    }

    /// The device of the first evictable scope that has any buffers.
    pub fn home(&self) -> Option<usize> {
        self.regions.iter().find_map(|region| region.home())
    }

    /// Refuses a closed scope, unless the lease is `nested` in another: the scope's last leases may be waiting for that
    /// caller.
    pub fn check_open(&self, nested: bool) -> crate::Result<()> {
        self.regions
            .iter()
            .find(|region| !region.is_open_to(nested))
            .map_or(Ok(()), |region| Err(region.closed()))
    }

    pub fn is_resident(&self, nested: bool) -> bool {
        self.regions.iter().all(|region| region.admits_lease(nested))
    }

    /// Pins all of the regions or none. See [`super::Region::pin_for_lease`].
    #[inline]
    pub fn lease(
        self: Arc<Self>,
        nested: bool,
        has_queued: bool,
        is_hit: bool,
    ) -> Result<LeasedScopes, Arc<Self>> {
        let pinned =
            self.regions.iter().take_while(|region| region.pin_for_lease(nested, has_queued, is_hit)).count();
        if pinned == self.regions.len() {
            return Ok(LeasedScopes(self));
        }
        self.regions[..pinned].iter().for_each(|region| region.unpin_for_lease(is_hit));
        Err(self)
    }
}

impl LeasedScopes {
    pub fn set(&self) -> &Arc<ScopeSet> {
        &self.0
    }
}

impl Drop for LeasedScopes {
    #[inline]
    fn drop(&mut self) {
        self.0.regions.iter().for_each(|region| region.unpin_for_lease(false));
    }
}

impl fmt::Debug for ScopeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.touch)
    }
}

/// Public options hold one, and nothing in it is left half changed by a panic.
impl std::panic::RefUnwindSafe for ScopeSet {}
