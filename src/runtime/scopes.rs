//! The scopes that are open, and the choices that each was opened with.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use super::Core;
use crate::error::{Result, ensure, err};
use crate::gate::Touch;
use crate::memory::{Buffer, Region, ScopeSet};
use crate::prefix::{ByPrefix, PrefixMap};

/// How to open a [`Scope`](super::Scope). The choices hold for the scopes inside it too, and until it is closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScopeOptions {
    pub(super) evictable: bool,
    drain_device: bool,
}

impl Default for ScopeOptions {
    fn default() -> Self {
        ScopeOptions { evictable: false, drain_device: true }
    }
}

impl ScopeOptions {
    /// A plain scope.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether its buffers leave the device when others need the room, and come back when they are used.
    pub fn evictable(self, evictable: bool) -> Self {
        Self { evictable, ..self }
    }

    /// Whether its checkpoints and evictions wait for all of the device's work once a buffer's address has been
    /// handed out, as by default. `false` promises that work through a raw pointer is declared by an interop block,
    /// or has finished when its lease ends.
    pub fn drain_device(self, drain_device: bool) -> Self {
        Self { drain_device, ..self }
    }
}

#[derive(Default)]
pub(super) struct OpenScope {
    /// Empty for the root. Otherwise it ends in `/`.
    pub prefix: Arc<str>,
    pub options: ScopeOptions,
    pub closed: Arc<AtomicBool>,
    /// What a lease that names it holds.
    pub set: Arc<ScopeSet>,
}

#[derive(Default)]
pub(super) struct Scopes(Mutex<PrefixMap<Arc<OpenScope>>>);

impl Scopes {
    pub fn under(&self, prefix: &str) -> Vec<Arc<OpenScope>> {
        self.0.lock().under(prefix).map(|(_, scope)| scope.clone()).collect()
    }

    pub fn clear(&self) {
        let scopes = std::mem::take(&mut *self.0.lock());
        drop(scopes);
    }
}

impl Core {
    /// With no options, takes the scope as it is.
    pub(super) fn open_scope(
        &self,
        parent: &OpenScope,
        prefix: Arc<str>,
        options: Option<&ScopeOptions>,
    ) -> Result<Arc<OpenScope>> {
        let (mut scopes, name) = (self.scopes.0.lock(), &prefix[..prefix.len() - 1]);
        ensure!(
            !parent.closed.load(SeqCst),
            InvalidState,
            "scope {:?} is closed",
            parent.prefix.trim_end_matches('/')
        );
        if let Some(open) = scopes.get(&prefix) {
            ensure!(
                options.is_none_or(|options| *options == open.options),
                InvalidArgument,
                "scope {name:?} is open already, with other options: {:?}. Give the options when it is first opened, or \
                 close it",
                open.options
            );
            return Ok(open.clone());
        }
        let (options, shared) = (options.cloned().unwrap_or_default(), &self.memory.shared);
        if let Some((inner, _)) = scopes.under(&prefix).next().filter(|_| options.evictable) {
            let inner = &inner[..inner.len() - 1];
            return Err(err!(
                InvalidArgument,
                "scope {name:?} cannot be evictable, because {inner:?} was opened before it"
            ));
        }
        let new_region = || Region::new(prefix.clone(), shared.requests.clone());
        shared.names.declare(&prefix, options.evictable.then_some(&new_region), options.drain_device)?;
        let closed = Arc::<AtomicBool>::default();
        let set = ScopeSet {
            members: vec![(prefix.clone(), closed.clone())],
            touch: Touch::under([prefix.clone()]),
            regions: shared.names.region_of(&prefix).into_iter().collect(),
        };
        let open = Arc::new(OpenScope { prefix: prefix.clone(), options, closed, set: Arc::new(set) });
        scopes.insert(prefix, open.clone());
        Ok(open)
    }

    /// What a closed scope still has for its last leases, if it was in a region and there are any.
    pub(super) fn buffers_left_to_leases(&self, scope: &OpenScope) -> Option<Vec<Buffer>> {
        self.gate.check_not_closed().ok()?;
        let (region, _scopes) = (scope.set.regions.first()?, self.scopes.0.lock());
        region.closing_buffers()
    }

    pub(super) fn close_scope(&self, scope: &OpenScope) {
        if scope.closed.load(SeqCst) {
            return;
        }
        // While the scope is still open, since a final checkpoint's callbacks may use it.
        self.engine.before_removal(&scope.prefix);
        // Under one lock, so that whoever sees it closed finds its leases' buffers, and a new scope of the name is
        // not emptied in its place.
        let mut scopes = self.scopes.0.lock();
        if scope.closed.swap(true, SeqCst) {
            return;
        }
        scopes.remove_under(&scope.prefix).values().for_each(|inner| inner.closed.store(true, SeqCst));
        self.engine.close_scope(&scope.prefix);
        let states = self.engine.empty_scope(&scope.prefix);
        drop(scopes);
        drop(states);
        self.pager.follow_news();
    }
}
