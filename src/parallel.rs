//! A handful of threads that take jobs off one list.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use crate::error::{Result, catch_panic};

/// Beyond this, memory bandwidth is the limit.
const MAX_THREADS: usize = 16;
/// A disk needs several requests in flight, however few the cores.
const MIN_THREADS: usize = 4;

/// Reading from a network needs more threads, since each request waits for its first byte, and one connection is slow.
const REMOTE_THREADS: usize = 32;

pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Runs `work` on every job and returns the results in order. Each thread, the caller among them, has an
/// `S` of its own. After a failure no new job starts.
pub(crate) fn map<J: Sync, S: Default, T: Send + Sync>(
    jobs: &[J],
    work: impl Fn(&mut S, &J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    map_on(readers(false), jobs, work)
}

/// How many threads to read files with.
pub(crate) fn readers(is_remote: bool) -> usize {
    if is_remote { REMOTE_THREADS } else { cores().clamp(MIN_THREADS, MAX_THREADS) }
}

/// [`map`] that leaves a core to the application's threads and to health checks, where one can be spared.
pub(crate) fn map_in_background<J: Sync, S: Default, T: Send + Sync>(
    jobs: &[J],
    work: impl Fn(&mut S, &J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    map_on((cores() - 1).clamp(MIN_THREADS, MAX_THREADS), jobs, work)
}

pub(crate) fn map_on<J: Sync, S: Default, T: Send + Sync>(
    threads: usize,
    jobs: &[J],
    work: impl Fn(&mut S, &J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results: Vec<OnceLock<T>> = jobs.iter().map(|_| OnceLock::new()).collect();
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let run = || {
        let outcome = catch_panic(|| {
            let mut state = S::default();
            while failure.get().is_none() {
                let index = next.fetch_add(1, Relaxed);
                let Some(job) = jobs.get(index) else { break };
                let _ = results[index].set(work(&mut state, job)?);
            }
            Ok(())
        });
        if let Err(error) = outcome {
            let _ = failure.set(error);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(jobs.len()) {
            // A thread that cannot start only costs speed: the others take its share.
            let _ = std::thread::Builder::new().name("ctxpool-io".into()).spawn_scoped(scope, run);
        }
        run();
    });
    match failure.into_inner() {
        Some(error) => Err(error),
        None => Ok(results.into_iter().filter_map(OnceLock::into_inner).collect()),
    }
}
