//! Checkpoint, restore, suspend, load and export.

mod buckets;
mod compression;
mod cut;
mod damage;
mod directories;
mod fencing;
mod folders;
mod format;
mod loading;
mod models;
mod mounts;
mod overlap;
mod processes;
mod restoring;
mod saving;
mod schedule;
mod scopes;
mod steps;
mod suspend;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ctxpool::checkpoint::faults::{Injected, inject};
use ctxpool::checkpoint::{CheckpointOptions, Checkpointable, SnapshotTier, generations};
use ctxpool::testing::Faults;
use ctxpool::{Backend, Buffer, Builder, DType, ErrorKind, Lease, Owner, Pool, Result, Runtime, Scope};
use tempfile::TempDir;

const MIB: usize = 1 << 20;
const LONG: Duration = Duration::from_secs(20);

/// A runtime, with a pool through which to read and write its buffers.
struct Rig {
    pool: Pool,
    gpu: Runtime,
    faults: Faults,
}

impl Deref for Rig {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.gpu
    }
}

impl Rig {
    fn on(backend: Backend) -> Rig {
        Rig::with(Runtime::builder().backend(backend))
    }

    fn on_host_devices(count: usize) -> Rig {
        Rig::with(Runtime::builder().backend(Backend::Host).host_devices(count))
    }

    fn with(builder: Builder) -> Rig {
        let faults = Faults::new();
        let gpu = builder.faults(&faults).open().unwrap();
        Rig { pool: gpu.limited_pool(1, 8).unwrap(), gpu, faults }
    }

    fn lease(&self, device: usize) -> Lease {
        self.pool.acquire_with(&Owner::this_thread(), &ctxpool::AcquireOptions::new().device(device)).unwrap()
    }

    fn put_on(&self, device: usize, name: &str, bytes: &[u8]) -> Buffer {
        let buffer = self.get_or_allocate(name, device, DType::U8, &[bytes.len() as u64]).unwrap();
        self.lease(device).upload(&buffer, bytes).unwrap();
        buffer
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Buffer {
        self.put_on(0, name, bytes)
    }

    fn read(&self, buffer: &Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.size_bytes() as usize];
        self.lease(buffer.device()).download(buffer, &mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    fn expect(&self, name: &str, bytes: &[u8]) {
        assert!(self.read(&self.buffer(name).unwrap()) == bytes, "{name:?} has the wrong content");
    }
}

/// Bytes that differ with the seed, and repeat at no distance that a transfer is cut at.
fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut period = vec![0; bytes.min(100_003)];
    rand::Rng::fill_bytes(&mut <rand::rngs::SmallRng as rand::SeedableRng>::seed_from_u64(seed), &mut period);
    let mut all = period.repeat(bytes.div_ceil(100_003));
    all.truncate(bytes);
    all
}

/// Sets four bytes to 7, and declares nothing.
fn poke(rig: &Rig, ctx: &Lease, address: u64) {
    if rig.backend() == Backend::Host {
        // SAFETY: the lease names the scope that has these bytes.
        return unsafe { (address as *mut u32).write(0x0707_0707) };
    }
    let source = r#"extern "C" __global__ void poke(unsigned* at) { *at = 0x07070707; }"#;
    let kernel = rig.load_kernel("poke", ctxpool::KernelSource::Cuda(source.into())).unwrap();
    // SAFETY: the kernel takes one pointer, to bytes of a scope that the lease names.
    let launch = unsafe { ctxpool::Launch::new(&kernel, [1, 1, 1], [1, 1, 1]) };
    ctx.launch(&launch.value(address)).unwrap();
}

fn on_disk() -> TempDir {
    tempfile::tempdir().unwrap()
}

/// For tests that commit hundreds of times, and have no use for a real disk.
fn in_memory() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap_or_else(|_| on_disk())
}

fn tiers() -> [(SnapshotTier, CheckpointOptions); 3] {
    let off_device = CheckpointOptions::new().device_snapshot_limit(0);
    [
        (SnapshotTier::Device, CheckpointOptions::new()),
        (SnapshotTier::Pinned, off_device.clone()),
        (SnapshotTier::WriteThrough, off_device.pinned_snapshot_limit(0)),
    ]
}

fn numbers(directory: impl AsRef<Path>) -> Vec<u64> {
    generations(directory).unwrap().iter().map(|generation| generation.number).collect()
}

fn entries(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn shards(generation: &Path) -> Vec<PathBuf> {
    entries(generation)
        .iter()
        .filter(|name| name.starts_with("shard-"))
        .map(|it| generation.join(it))
        .collect()
}

#[track_caller]
fn assert_no_debris(directory: impl AsRef<Path>) {
    let mut names = entries(directory);
    names.retain(|name| name != ".ctxpool-lock" && !name.starts_with("gen-"));
    assert_eq!(names, [""; 0]);
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it succeeded");
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < LONG, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Holds up every write under a directory until it is dropped.
struct SlowDisk {
    _open: crossbeam_channel::Sender<()>,
    reached: crossbeam_channel::Receiver<()>,
    _hook: Injected,
}

impl SlowDisk {
    fn at(directory: &TempDir) -> SlowDisk {
        let (_open, opened) = crossbeam_channel::bounded(0);
        let (reach, reached) = crossbeam_channel::unbounded();
        let _hook = inject(directory.path(), move |action, _| {
            if action == "write" {
                let _ = reach.send(());
                let _ = opened.recv_timeout(LONG);
            }
            Ok(())
        });
        SlowDisk { _open, reached, _hook }
    }

    fn await_writer(&self) {
        self.reached.recv_timeout(LONG).unwrap();
    }
}

#[derive(Default)]
struct Counter(AtomicU64);

impl Counter {
    fn register(scope: &Scope, name: &str) -> Arc<Counter> {
        let counter = Arc::<Counter>::default();
        scope.register(name, counter.clone()).unwrap();
        counter
    }

    fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }
}

impl Checkpointable for Counter {
    fn save(&self) -> Result<Vec<u8>> {
        Ok(self.get().to_le_bytes().into())
    }

    fn restore(&self, state: &[u8]) -> Result<()> {
        self.set(u64::from_le_bytes(state.try_into().unwrap()));
        Ok(())
    }
}

/// State that runs the same code to save and to restore.
struct Callback<F>(F);

impl<F: Fn() -> Result<()> + Send + Sync + 'static> Checkpointable for Callback<F> {
    fn save(&self) -> Result<Vec<u8>> {
        self.0().map(|()| vec![1])
    }

    fn restore(&self, _: &[u8]) -> Result<()> {
        self.0()
    }
}
