//! Which devices may reach each other's buffers.
//!
//! A heap records its grants, and applies them to every piece that it maps later, on resuming too. So asking
//! needs no driver call. Revoking a grant under a copy would poison the card, so it waits for those who rely
//! on one to finish enqueueing, and then for their device.

use parking_lot::RwLockReadGuard;

use super::{Heap, Memory};
use crate::error::{Error, Result, ensure, err};
use crate::gate::Touch;

/// Whether work on one device can address the memory of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerAccess {
    /// The hardware has no path.
    Unsupported,
    /// It could, but has not been allowed to.
    Disabled,
    /// It can. Always so within one card.
    Enabled,
}

/// Puts off the revoking of any grant, until dropped. It comes before buffers' submit locks in the lock order.
pub(crate) struct PeerGuard<'a> {
    _held: Option<RwLockReadGuard<'a, ()>>,
}

impl Heap {
    /// Whether `device` is on the same card as this heap.
    pub fn is_local_to(&self, device: usize) -> bool {
        self.driver().devices()[device].ordinal == self.info().ordinal
    }

    /// Whether work on `device` can address this heap's buffers.
    pub fn is_reachable_from(&self, device: usize) -> bool {
        self.is_local_to(device) || self.peers.lock().contains(&device)
    }

    /// Grants or revokes the access of `device` to this heap's buffers, present and future.
    pub fn set_peer(&self, device: usize, enabled: bool) -> Result<()> {
        let mut core = self.open_core()?;
        if self.peers.lock().contains(&device) == enabled {
            return Ok(());
        }
        // The driver grants to a card, so only the first of its partitions to come or the last to go tells it.
        let card = |device: usize| self.driver().devices()[device].ordinal;
        let shared = self.peers.lock().iter().any(|&peer| peer != device && card(peer) == card(device));
        let set = |enabled| {
            core.backing
                .pieces()
                .try_for_each(|piece| self.driver().set_peer_access(device, self.index, piece, enabled))
        };
        if !shared {
            set(enabled).inspect_err(|_| drop(set(!enabled)))?;
        }
        let mut peers = self.peers.lock();
        peers.retain(|&peer| peer != device);
        peers.extend(enabled.then_some(device));
        core.backing.peers.clone_from(&peers);
        Ok(())
    }

    pub fn peers(&self) -> Vec<usize> {
        self.peers.lock().clone()
    }

    /// If work on `device` may address this heap's buffers, a guard that keeps it so while the work is enqueued.
    pub fn reach_from(&self, device: usize) -> Option<PeerGuard<'_>> {
        if self.is_local_to(device) {
            return Some(PeerGuard { _held: None });
        }
        let grant = self.keep_grants();
        self.is_reachable_from(device).then_some(grant)
    }

    pub fn keep_grants(&self) -> PeerGuard<'_> {
        PeerGuard { _held: Some(self.shared.grants.read_recursive()) }
    }
}

impl Memory {
    pub fn peer_access(&self, from: usize, to: usize) -> Result<PeerAccess> {
        self.shared.gate.check_not_closed()?;
        let (from, heap) = (self.device(from)?.index(), self.device(to)?.heap());
        Ok(match heap.is_reachable_from(from) {
            true => PeerAccess::Enabled,
            false if self.shared.driver.can_access_peer(from, to)? => PeerAccess::Disabled,
            false => PeerAccess::Unsupported,
        })
    }

    pub fn context_peer_access(&self, from: usize, to: usize) -> Result<PeerAccess> {
        if self.peer_access(from, to)? == PeerAccess::Unsupported {
            return Ok(PeerAccess::Unsupported);
        }
        let _pass = self.shared.gate.enter(from, Touch::Driver)?;
        let enabled = self.shared.driver.context_peer_access(from, to)?;
        Ok(if enabled { PeerAccess::Enabled } else { PeerAccess::Disabled })
    }

    pub fn enable_peer_access(&self, from: usize, to: usize) -> Result<()> {
        match self.peer_access(from, to)? {
            PeerAccess::Unsupported => Err(no_path(from, to)),
            PeerAccess::Enabled => Ok(()),
            PeerAccess::Disabled => {
                let _pass = self.shared.gate.enter(to, Touch::Driver)?;
                self.devices[to].heap().set_peer(from, true)
            }
        }
    }

    /// Every grant, for a checkpoint to record.
    pub fn grants(&self) -> Vec<[usize; 2]> {
        let to = |heap: &Heap| heap.peers().into_iter().map(|from| [from, heap.index]).collect::<Vec<_>>();
        self.devices.iter().flat_map(|device| to(device.heap())).collect()
    }

    /// Makes a recorded grant again, under the cut. Copies work without it, so that is no reason to fail.
    pub fn regrant(&self, [from, to]: [usize; 2]) {
        let granted = self.peer_access(from, to).and_then(|access| match access {
            PeerAccess::Unsupported => Err(no_path(from, to)),
            PeerAccess::Disabled => self.devices[to].heap().set_peer(from, true),
            PeerAccess::Enabled => Ok(()),
        });
        if let Err(error) = granted {
            log::warn!("the checkpoint's peer access was not restored: {error}");
        }
    }

    pub fn disable_peer_access(&self, from: usize, to: usize) -> Result<()> {
        if self.peer_access(from, to)? != PeerAccess::Enabled {
            return Ok(());
        }
        let (user, owner) = (self.devices[from].heap(), self.devices[to].heap());
        ensure!(
            !owner.is_local_to(from),
            InvalidArgument,
            "devices {from} and {to} are one card, so each can always reach the other's memory"
        );
        let _pass = self.shared.gate.enter(to, Touch::Driver)?;
        let _alone = self.shared.grants.write();
        if user.is_open() && !user.driver().poison().is_set(from) {
            user.drain_own()?;
        }
        owner.set_peer(from, false)
    }
}

fn no_path(from: usize, to: usize) -> Error {
    err!(Unsupported, "device {from} has no path to the memory of device {to}, so copies go through the host")
}
