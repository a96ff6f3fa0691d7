//! The numbers that Java holds in place of pointers. A stale one finds nothing, and 0 is never one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::error::{Error, Result, err};
use crate::gate::Caller;
use crate::sync::BriefLock;

const STRIPES: usize = 64;
/// Enough for one lease's temporaries.
const MOST_SHELLS: usize = 32;

/// Handles for things that are many and short-lived, such as buffers.
///
/// From the low bits, a handle has 6 of stripe, 26 of index, and 32 of generation.
pub(super) struct Table<T> {
    what: &'static str,
    stripes: [CachePadded<BriefLock<HandleStripe<T>>>; STRIPES],
}

struct HandleStripe<T> {
    entries: Vec<HandleEntry<T>>,
    vacant: Vec<u32>,
    /// Entries whose values are kept for their shells, oldest first. Nobody has been told their handles.
    retired: Vec<u32>,
}

struct HandleEntry<T> {
    /// The one that it has, or had last.
    handle: u64,
    /// Who may revive it. 0 is nobody.
    family: u64,
    value: Option<T>,
}

impl<T> HandleEntry<T> {
    fn renumber(&mut self) {
        let generation = (self.handle >> 32) as u32;
        let next = if generation == i32::MAX as u32 { 1 } else { generation + 1 };
        self.handle = u64::from(next) << 32 | u64::from(self.handle as u32);
    }
}

impl<T> HandleStripe<T> {
    fn vacate(&mut self, index: u32) -> Option<T> {
        self.entries[index as usize].value.take().inspect(|_| self.vacant.push(index))
    }
}

fn stale(what: &str) -> Error {
    err!(InvalidState, "{what} is closed")
}

impl<T: Clone> Table<T> {
    /// `what` starts the message for a stale handle: "the buffer".
    pub const fn new(what: &'static str) -> Self {
        let stripes = [const {
            CachePadded::new(BriefLock::new(HandleStripe {
                entries: Vec::new(),
                vacant: Vec::new(),
                retired: Vec::new(),
            }))
        }; STRIPES];
        Table { what, stripes }
    }

    pub fn insert(&self, value: T) -> u64 {
        self.insert_into(0, value)
    }

    /// Inserts a value whose shell may later serve another of its `family`, which is not 0.
    pub fn insert_into(&self, family: u64, value: T) -> u64 {
        let number = Caller::current().id % STRIPES as u64;
        let mut stripe = self.stripes[number as usize].lock();
        let index = stripe.vacant.pop().map_or(stripe.entries.len(), |index| index as usize);
        if index == stripe.entries.len() {
            assert!(index < 1 << 26, "too many handles");
            stripe.entries.push(HandleEntry { handle: number | (index as u64) << 6, family, value: None });
        }
        let entry = &mut stripe.entries[index];
        (entry.family, entry.value) = (family, Some(value));
        entry.renumber();
        entry.handle
    }

    pub fn get(&self, handle: u64) -> Result<T> {
        self.with(handle, T::clone)
    }

    /// For a few instructions, under the table's lock.
    #[inline]
    pub fn with<R>(&self, handle: u64, look: impl FnOnce(&T) -> R) -> Result<R> {
        let stripe = self.stripes[handle as usize % STRIPES].lock();
        let entry = stripe.entries.get((handle as u32 >> 6) as usize).filter(|entry| entry.handle == handle);
        entry.and_then(|entry| entry.value.as_ref()).map(look).ok_or_else(|| stale(self.what))
    }

    pub fn remove(&self, handle: u64) -> Option<T> {
        self.retire(handle, |_| false)
    }

    /// Ends a handle. If its value has a family and `empty` makes a shell of it, that is kept, in place of the
    /// oldest if there are many. Returns whichever value leaves the table.
    #[inline]
    pub fn retire(&self, handle: u64, empty: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let (mut stripe, index) = (self.stripes[handle as usize % STRIPES].lock(), handle as u32 >> 6);
        let entry = stripe.entries.get_mut(index as usize).filter(|entry| entry.handle == handle)?;
        if entry.family == 0 || !empty(entry.value.as_mut()?) {
            return stripe.vacate(index);
        }
        entry.renumber();
        stripe.retired.push(index);
        let oldest = (stripe.retired.len() > MOST_SHELLS).then(|| stripe.retired.remove(0))?;
        stripe.vacate(oldest)
    }

    /// The new handle of this caller's last shell, if that is of the family and `refill` makes a value of it.
    #[inline]
    pub fn revive(&self, caller: u64, family: u64, refill: impl FnOnce(&mut T) -> bool) -> Option<u64> {
        let mut stripe = self.stripes[caller as usize % STRIPES].lock();
        let index = *stripe.retired.last()? as usize;
        let entry = &mut stripe.entries[index];
        let handle = (entry.family == family && refill(entry.value.as_mut()?)).then_some(entry.handle)?;
        stripe.retired.pop();
        Some(handle)
    }

    pub fn drop_shells(&self) {
        for stripe in &self.stripes {
            let mut stripe = stripe.lock();
            let retired = std::mem::take(&mut stripe.retired);
            let shells: Vec<_> = retired.into_iter().map(|index| stripe.vacate(index)).collect();
            drop((stripe, shells));
        }
    }
}

/// Handles for things that are few and that every thread uses at once. A look-up writes to nothing shared.
pub(super) struct Registry<T> {
    what: &'static str,
    /// In order of handle.
    entries: LazyLock<ArcSwap<Entries<T>>>,
    changing: Mutex<()>,
    issued: AtomicU64,
}

type Entries<T> = Vec<(u64, Arc<T>)>;

impl<T> Registry<T> {
    pub const fn new(what: &'static str) -> Self {
        Registry {
            what,
            entries: LazyLock::new(ArcSwap::default),
            changing: Mutex::new(()),
            issued: AtomicU64::new(0),
        }
    }

    pub fn insert(&self, value: T) -> u64 {
        self.change(|entries| {
            let handle = self.issued.fetch_add(1, Relaxed) + 1;
            entries.push((handle, Arc::new(value)));
            handle
        })
    }

    /// For a short call. A long one takes its own reference with [`Registry::get`].
    #[inline]
    pub fn with<R>(&self, handle: u64, call: impl FnOnce(&Arc<T>) -> Result<R>) -> Result<R> {
        let entries = self.entries.load();
        let at = entries.binary_search_by_key(&handle, |entry| entry.0).map_err(|_| stale(self.what))?;
        call(&entries[at].1)
    }

    pub fn get(&self, handle: u64) -> Result<Arc<T>> {
        self.with(handle, |value| Ok(value.clone()))
    }

    pub fn remove(&self, handle: u64) {
        self.change(|entries| entries.retain(|entry| entry.0 != handle));
    }

    fn change<R>(&self, change: impl FnOnce(&mut Entries<T>) -> R) -> R {
        let _changing = self.changing.lock();
        let mut entries = Vec::clone(&self.entries.load());
        let result = change(&mut entries);
        self.entries.store(Arc::new(entries));
        result
    }
}

/// Makes a type a parameter of native methods, looked up by its handle.
macro_rules! input_by_handle {
    ($type:ty, $table:expr) => {
        impl $crate::jvm::convert::Input for $type {
            type Raw = u64;
            #[inline]
            fn from_java(_: $crate::jvm::env::Env, handle: u64) -> $crate::error::Result<Self> {
                $table.get(handle)
            }
        }
    };
}

pub(super) use input_by_handle;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_invented_handle_finds_nothing() {
        let table = Table::new("the thing");
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(new as u32, old as u32, "the entry is reused");
        for handle in [old, 0, u64::MAX, new + 64] {
            assert_eq!(table.get(handle).unwrap_err().to_string(), "the thing is closed");
            assert_eq!(table.remove(handle), None);
        }
        assert_eq!(table.get(new).unwrap(), "new");
    }

    #[test]
    fn a_shell_serves_its_own_family_once_under_a_new_handle() {
        let (table, caller) = (Table::new("the thing"), Caller::current().id);
        let [first, second] = ["first", "second"].map(|value| table.insert_into(7, value));
        assert_eq!(table.retire(table.insert("plain"), |_| true), Some("plain"));
        assert_eq!(table.retire(first, |_| true), None);
        let others = ["other"; MOST_SHELLS - 1].map(|value| table.insert_into(9, value));
        assert_eq!(others.map(|other| table.retire(other, |_| true)), [None; MOST_SHELLS - 1]);
        assert_eq!(table.retire(second, |_| true), Some("first"));
        assert_eq!(table.revive(caller, 8, |_| true).or(table.revive(caller, 7, |_| false)), None);
        let revived = table.revive(caller, 7, |_| true).unwrap();
        assert_eq!((table.remove(second), table.revive(caller, 7, |_| true)), (None, None));
        assert_eq!(table.get(revived).unwrap(), "second");

        table.retire(revived, |_| true);
        table.drop_shells();
        assert_eq!(table.revive(caller, 7, |_| true), None);
    }
}
