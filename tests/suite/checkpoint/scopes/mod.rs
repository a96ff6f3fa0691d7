//! Scopes that are independent, and scopes that are evicted.

mod allocators;
mod eviction;
mod independence;
mod limits;
mod mixed;
mod queueing;
mod recordings;
mod saving;
mod spill;

use ctxpool::{AcquireOptions, Residency, ScopeOptions};

use super::*;

const BRIEF: Duration = Duration::from_millis(30);
const SIZE: u64 = MIB as u64;

/// Has room for this many models of [`SIZE`], and half of another.
fn holding(models: u64, backend: Backend) -> Builder {
    Runtime::builder().backend(backend).devices(&[0]).memory_limit(models * SIZE + SIZE / 2)
}

fn naming(scope: &Scope) -> AcquireOptions {
    AcquireOptions::new().scope(scope)
}

impl Rig {
    fn evictable(&self, name: &str) -> Scope {
        self.scope_with(name, &ScopeOptions::new().evictable(true)).unwrap()
    }

    /// An evictable scope whose one buffer holds the noise of `seed`.
    fn model(&self, name: &str, seed: u64) -> Scope {
        let model = self.evictable(name);
        self.put(&format!("{name}/w"), &noise(seed, MIB));
        model
    }

    fn models<const N: usize>(&self) -> [Scope; N] {
        std::array::from_fn(|seed| self.model(&format!("m{seed}"), seed as u64))
    }

    /// A lease of a new owner, that no thread counts as its own until one uses it.
    fn hold(&self, options: &AcquireOptions) -> Lease {
        std::thread::scope(|threads| {
            threads.spawn(|| self.pool.acquire_with(&Owner::new("holder"), options).unwrap()).join().unwrap()
        })
    }

    fn acquire(&self, options: &AcquireOptions) -> Result<Lease> {
        self.pool.acquire_with(&Owner::this_thread(), options)
    }
}

fn evict(scope: &Scope) {
    scope.evict().unwrap().wait().unwrap();
}

fn places<const N: usize>(scopes: &[Scope; N]) -> [Residency; N] {
    scopes.each_ref().map(Scope::residency)
}

/// Queues tens of milliseconds of work, `times` over. The buffers must outlive it.
fn keep_busy(rig: &Rig, ctx: &Lease, times: usize) -> [Buffer; 2] {
    let (size, rounds) = if rig.backend() == Backend::Cuda { (256 * SIZE, 200) } else { (16 * SIZE, 12) };
    let [a, b] = [(); 2].map(|()| rig.device(0).unwrap().allocate_uninitialized(DType::U8, &[size]).unwrap());
    (0..rounds * times).for_each(|_| ctx.copy(&a, &b).unwrap());
    [a, b]
}
