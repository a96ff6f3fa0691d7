//! Who holds a context.

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Affinity, PoolInner, Token};
use crate::gate::fresh_id;

/// The identity under which contexts are held: a thread, a task, a request. Clones are the same owner.
///
/// An owner that acquires again gets a new lease on the context it already holds, so the threads of one task
/// cannot deadlock on it. Its bound contexts go back when the last clone is dropped.
#[derive(Clone)]
pub struct Owner(Arc<State>);

struct State {
    id: u64,
    name: Option<Arc<str>>,
    /// Its device in each pool where it has one.
    homes: Mutex<Vec<(Weak<PoolInner>, usize)>>,
    bindings: Mutex<Vec<(Weak<PoolInner>, Token)>>,
}

impl Owner {
    /// A new owner. The name is only for messages: two owners with the same name are still two.
    pub fn new(name: impl Into<Arc<str>>) -> Owner {
        Owner(Arc::new(State {
            id: fresh_id(),
            name: Some(name.into()),
            homes: Mutex::default(),
            bindings: Mutex::default(),
        }))
    }

    /// The calling OS thread's own owner, which lasts until the thread ends.
    pub fn this_thread() -> Owner {
        fn make() -> Owner {
            let thread = std::thread::current();
            Owner::new(thread.name().map_or_else(|| format!("{:?}", thread.id()), str::to_owned))
        }
        thread_local!(static OWNER: Owner = make());
        OWNER.try_with(Owner::clone).unwrap_or_else(|_| Owner::new("an ending thread"))
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    pub(super) fn name(&self) -> Option<Arc<str>> {
        self.0.name.clone()
    }

    /// The device that it gets from a pool when it names none.
    pub(super) fn device_in(&self, inner: &Arc<PoolInner>) -> usize {
        if inner.devices().len() == 1 {
            return 0;
        }
        let mut homes = self.0.homes.lock();
        if let Some(&(_, device)) = homes.iter().find(|(pool, _)| is(pool, inner)) {
            return device;
        }
        let device = inner.choose_device(self.id());
        if inner.options.affinity == Affinity::RoundRobin {
            homes.retain(|(pool, _)| pool.strong_count() > 0);
            homes.push((Arc::downgrade(inner), device));
        }
        device
    }

    pub(super) fn pin(&self, inner: &Arc<PoolInner>, device: usize) {
        let mut homes = self.0.homes.lock();
        homes.retain(|(pool, _)| pool.strong_count() > 0 && !is(pool, inner));
        homes.push((Arc::downgrade(inner), device));
    }

    pub(super) fn binding(&self, inner: &Arc<PoolInner>, device: usize) -> Option<Token> {
        let bindings = self.0.bindings.lock();
        let mut tokens = bindings.iter().filter(|(pool, _)| is(pool, inner)).map(|&(_, token)| token);
        tokens.find(|&token| inner.device_of(token).index() == device && inner.is_held(token))
    }

    pub(super) fn bind(&self, inner: &Arc<PoolInner>, token: Token) {
        let mut bindings = self.0.bindings.lock();
        bindings.retain(|(pool, _)| pool.strong_count() > 0);
        bindings.push((Arc::downgrade(inner), token));
    }

    pub(super) fn unbind(&self, inner: &Arc<PoolInner>) {
        let ended: Vec<_> = self.0.bindings.lock().extract_if(.., |(pool, _)| is(pool, inner)).collect();
        for (_, token) in ended {
            inner.release(token);
        }
    }
}

fn is(pool: &Weak<PoolInner>, inner: &Arc<PoolInner>) -> bool {
    std::ptr::eq(pool.as_ptr(), Arc::as_ptr(inner))
}

impl Drop for State {
    fn drop(&mut self) {
        for (pool, token) in self.bindings.get_mut().drain(..) {
            if let Some(inner) = pool.upgrade() {
                inner.reclaim(token);
            }
        }
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owner({:?})", self.0.name.as_deref().unwrap_or_default())
    }
}
