//! The locks of the gate, the pools and the regions. Under the model checker every locking is a point at which
//! another thread may run, and no wait times out, so that a lost wake-up stays lost.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::MutexGuard;

/// Whether a caller gives up, and poison, can wake nobody, so a waiter also looks this often.
pub(crate) const RECHECK: Duration = Duration::from_millis(50);

macro_rules! lock {
    ($(#[$doc:meta])* $name:ident, $inner:ty, $guard:ty) => {
        $(#[$doc])*
        #[derive(Default)]
        pub(crate) struct $name<T>($inner);

        impl<T> $name<T> {
            pub const fn new(value: T) -> Self {
                Self(<$inner>::new(value))
            }

            #[inline]
            pub fn lock(&self) -> $guard {
                #[cfg(test)]
                while model::switch() {
                    if let Some(guard) = self.0.try_lock() {
                        return guard;
                    }
                }
                self.0.lock()
            }
        }
    };
}

lock!(Mutex, parking_lot::Mutex<T>, MutexGuard<'_, T>);
lock!(
    /// For data that one thread uses nearly always, and holds for a few instructions. Unlocking is a plain store,
    /// which halves the cost of an ordinary mutex.
    BriefLock,
    spin::mutex::SpinMutex<T, spin::Yield>,
    spin::mutex::SpinMutexGuard<'_, T>
);

/// For data that many threads each hold for a few microseconds. Parking takes longer than that, so a queue of parked
/// threads would never clear.
pub(crate) struct BusyLock<T> {
    inner: CachePadded<Mutex<T>>,
    parked: CachePadded<AtomicUsize>,
}

impl<T> BusyLock<T> {
    pub const fn new(value: T) -> Self {
        Self { inner: CachePadded::new(Mutex::new(value)), parked: CachePadded::new(AtomicUsize::new(0)) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        // With few cores, the holder is probably waiting for this one.
        let tries = if crate::parallel::cores() < 4 { 1 } else { 2000 };
        #[cfg(test)]
        model::switch();
        for _ in 0..tries {
            if !self.inner.0.is_locked()
                && let Some(guard) = self.inner.0.try_lock()
            {
                return guard;
            }
            std::hint::spin_loop();
        }
        self.parked.fetch_add(1, Relaxed);
        let guard = self.inner.lock();
        self.parked.fetch_sub(1, Relaxed);
        guard
    }

    /// Whether some thread has given up spinning for it. Only a hint.
    #[inline]
    pub fn has_parked(&self) -> bool {
        self.parked.load(Relaxed) > 0
    }
}

/// Counts changes to something, so that a waiter misses none that comes after it last looked.
#[derive(Default)]
pub(crate) struct Signal {
    count: Mutex<u64>,
    raised: parking_lot::Condvar,
}

impl Signal {
    /// Read before looking at what is awaited.
    pub fn seen(&self) -> u64 {
        *self.count.lock()
    }

    pub fn raise(&self) {
        *self.count.lock() += 1;
        self.raised.notify_all();
    }

    /// Waits until it has been raised since `seen`, but no longer than `most` or [`RECHECK`].
    pub fn wait(&self, seen: u64, most: Duration) {
        #[cfg(test)]
        while model::switch() {
            if self.seen() != seen {
                return;
            }
        }
        self.raised.wait_while_for(&mut self.count.lock(), |count| *count == seen, most.min(RECHECK));
    }
}

impl std::task::Wake for Signal {
    fn wake(self: std::sync::Arc<Self>) {
        self.raise();
    }
}

#[cfg(test)]
pub(crate) mod model {
    use std::cell::Cell;

    use shuttle::Runner;
    use shuttle::scheduler::RandomScheduler;

    thread_local! {
        /// Shuttle runs all its threads on the one that calls it.
        static CHECKING: Cell<bool> = const { Cell::new(false) };
    }

    /// Lets another thread of the model run, and says whether there is a model.
    pub fn switch() -> bool {
        let checking = CHECKING.get() && !std::thread::panicking();
        if checking {
            crate::gate::keeping_thread_locals(shuttle::thread::yield_now);
        }
        checking
    }

    /// Runs `scenario` in many interleavings, each on a new subject, which `check` then sees.
    pub fn explore<T: 'static>(
        runs: usize,
        subject: impl Fn() -> T + Send + Sync + 'static,
        scenario: impl Fn(&T) + Send + Sync + 'static,
        check: impl Fn(&T) + Send + Sync + 'static,
    ) {
        let mut config = shuttle::Config::default();
        config.stack_size = 1 << 20;
        Runner::new(RandomScheduler::new_from_seed(7, runs), config).run(move || {
            let subject = subject();
            CHECKING.set(true);
            scenario(&subject);
            CHECKING.set(false);
            check(&subject);
        });
    }
}
