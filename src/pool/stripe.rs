//! The contexts that some owners hold or held last, and the holds on them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Request;
use crate::context::DeviceContext;
use crate::gate::Touch;
use crate::memory::LeasedScopes;

pub(super) const STRIPES: usize = 256;

/// Names one lease or binding. Never 0, and positive as a Java `long`, where `PoolImpl` reads its fields.
///
/// From the low bits: 8 of stripe, 1 for the first hold of an unshared context, 18 of slot, 36 of serial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token(pub u64);

impl Token {
    fn new(stripe: usize, first: bool, slot: usize, serial: u64) -> Token {
        let serial = serial % ((1 << 36) - 1) + 1;
        Token(stripe as u64 | u64::from(first) << 8 | (slot as u64) << 9 | serial << 27)
    }

    pub(super) fn stripe(self) -> usize {
        self.0 as usize % STRIPES
    }

    /// The context's number in its pool: the device's index times the pool's maximum, plus its place there.
    pub fn slot(self) -> usize {
        (self.0 >> 9) as usize % (1 << 18)
    }
}

pub(super) fn stripe_of(owner: u64) -> usize {
    owner as usize % STRIPES
}

#[derive(Default)]
pub(super) struct Stripe {
    pub entries: SmallVec<[PoolEntry; 1]>,
    /// The holds ever granted here.
    pub granted: u64,
}

/// A context and its owner's holds. Each context has one entry; in a basic pool it can have guests too.
pub(super) struct PoolEntry {
    pub slot: usize,
    pub device: usize,
    pub context: Arc<DeviceContext>,
    pub guest: bool,
    pub owner: u64,
    pub name: Option<Arc<str>>,
    pub holds: SmallVec<[Hold; 1]>,
    pub idle_since: u64,
}

pub(super) struct Hold {
    pub token: Token,
    /// To its owner's life, rather than a lease.
    pub bound: bool,
    pub callers: [u64; 2],
    pub scopes: Option<LeasedScopes>,
    pub reserved: u64,
    pub since: u64,
}

impl Hold {
    pub fn touch(&self) -> &Touch {
        self.scopes.as_ref().map_or(&Touch::Everything, |scopes| &scopes.set().touch)
    }

    pub fn holds_room(&self) -> bool {
        self.reserved > 0 || self.scopes.as_ref().is_some_and(|scopes| !scopes.set().regions.is_empty())
    }
}

impl PoolEntry {
    pub fn new(slot: usize, device: usize, context: Arc<DeviceContext>, guest: bool, now: u64) -> PoolEntry {
        PoolEntry {
            slot,
            device,
            context,
            guest,
            owner: 0,
            name: None,
            holds: SmallVec::new(),
            idle_since: now,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.holds.is_empty()
    }
}

impl Stripe {
    /// The entry that the owner holds on the device.
    #[inline]
    pub fn held_by(&self, owner: u64, device: usize) -> Option<usize> {
        self.entries
            .iter()
            .position(|entry| entry.owner == owner && entry.device == device && !entry.is_idle())
    }

    #[inline]
    pub fn idle_on(&self, device: usize) -> Option<usize> {
        self.entries.iter().position(|entry| entry.device == device && entry.is_idle())
    }

    /// Adds a hold to an entry that is idle or the requester's own. An owner has one binding at most.
    #[inline]
    pub fn grant(
        &mut self,
        entry: usize,
        request: &Request,
        scopes: Option<LeasedScopes>,
        now: u64,
    ) -> Token {
        let entry = &mut self.entries[entry];
        if let Some(binding) = entry.holds.iter().find(|hold| hold.bound && request.bound) {
            return binding.token;
        }
        let token =
            Token::new(stripe_of(request.owner), entry.is_idle() && !entry.guest, entry.slot, self.granted);
        self.granted += 1;
        entry.owner = request.owner;
        entry.name.clone_from(&request.name);
        let (bound, reserved) = (request.bound, request.reserve);
        entry.holds.push(Hold { token, bound, callers: [request.acquirer, 0], scopes, reserved, since: now });
        token
    }

    /// The entry and hold that a token names, unless it has been released.
    #[inline]
    pub fn find(&self, token: Token) -> Option<(usize, usize)> {
        let mut entries = self.entries.iter().enumerate().filter(|(_, entry)| entry.slot == token.slot());
        entries.find_map(|(at, entry)| Some((at, entry.holds.iter().rposition(|hold| hold.token == token)?)))
    }
}
