//! Seeded mixes of everything, against a model of the contents. Each thread has scopes of its own, so it knows what
//! they must hold, and all of them contend for the same room.

use std::collections::BTreeMap;

use ctxpool::checkpoint::{SuspendLevel, SuspendOptions};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

on_both!(any_mix_of_operations_keeps_every_scopes_content);

const THREADS: u64 = 3;
/// With three buffers to a scope, one scope of each thread's always fits, and all of them never do.
const LARGEST: usize = 96 << 10;

type Content = BTreeMap<String, Vec<u8>>;

struct Subject {
    scope: Scope,
    content: Content,
    saved: Option<Content>,
    directory: TempDir,
}

fn any_mix_of_operations_keeps_every_scopes_content(backend: Backend) {
    for seed in 0..4 {
        let folder = in_memory();
        let builder =
            Runtime::builder().backend(backend).devices(&[0]).memory_limit(THREADS * 4 * LARGEST as u64);
        let rig = Rig::with(if seed % 2 == 0 {
            builder
        } else {
            builder.host_memory_limit(SIZE).spill_to(&folder)
        });
        std::thread::scope(|threads| {
            for thread in 0..THREADS {
                let rig = &rig;
                threads.spawn(move || run(rig, seed * THREADS + thread));
            }
        });
        let stats = rig.residency_stats();
        assert!(stats.wakes > 50 && stats.misses > 20, "too little has moved: {stats:?}");
        assert_eq!(rig.device(0).unwrap().used_bytes(), 0);
        eventually(|| rig.trim().is_ok() && rig.faults.mapped_bytes(0) == 0);
    }
}

fn run(rig: &Rig, seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let open = |index: usize| rig.evictable(&format!("t{seed}/{index}"));
    let subject =
        |index| Subject { scope: open(index), content: Content::new(), saved: None, directory: in_memory() };
    let mut subjects: Vec<Subject> = (0..6).map(subject).collect();
    for _ in 0..250 {
        let (index, slot) = (random.random_range(0..subjects.len()), random.random_range(0..3));
        let (Subject { scope, content, saved, directory }, name) = (&mut subjects[index], slot.to_string());
        let options = if random.random() { naming(scope) } else { AcquireOptions::new() };
        match random.random_range(0..20) {
            0..6 => {
                let bytes = noise(random.random(), LARGEST - slot * 1001);
                let buffer = scope.get_or_allocate(&name, 0, DType::U8, &[bytes.len() as u64]).unwrap();
                rig.acquire(&options).unwrap().upload(&buffer, &bytes).unwrap();
                content.insert(name, bytes);
            }
            6..11 => check(rig, scope, content, &options),
            11 | 12 => evict(scope),
            13 => drop(scope.prefetch().unwrap()),
            14 | 15 => {
                scope.checkpoint_with(&*directory, &CheckpointOptions::new().overwrite(true)).unwrap();
                *saved = Some(content.clone());
            }
            16 if saved.is_some() => {
                scope.restore(&*directory).unwrap();
                content.extend(saved.clone().unwrap());
            }
            17 if content.remove(&name).is_some() => scope.buffer(&name).unwrap().close(),
            18 if random.random_ratio(1, 3) => {
                scope.close().unwrap();
                (*scope, *content) = (open(index), Content::new());
            }
            19 if random.random_ratio(1, 3) => {
                rig.suspend_with(SuspendLevel::Memory, &SuspendOptions::new().resume_on_demand(true))
                    .unwrap();
                if random.random() {
                    scope.export(directory.path().join("exported")).unwrap();
                }
                rig.resume().unwrap();
            }
            _ => {}
        }
    }
    for Subject { scope, content, .. } in subjects {
        check(rig, &scope, &content, &naming(&scope));
        scope.close().unwrap();
    }
}

fn check(rig: &Rig, scope: &Scope, content: &Content, options: &AcquireOptions) {
    let (ctx, buffers) = (rig.acquire(options).unwrap(), scope.buffers().unwrap());
    assert!(buffers.keys().eq(content.keys()));
    for (buffer, expected) in buffers.values().zip(content.values()) {
        let mut bytes = vec![0u8; expected.len()];
        ctx.download(buffer, &mut bytes).unwrap();
        assert!(bytes == *expected, "{buffer} has the wrong content");
    }
}
