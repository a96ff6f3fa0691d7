//! A scope's memory in another library's hands: allocators, and retained buffers.

use std::ffi::c_void;
use std::sync::Barrier;

use ctxpool::{Error, ScopeAllocator};

use super::*;

on_both!(
    what_a_load_keeps_is_the_scopes_and_moves_with_it,
    a_runs_memory_goes_back_when_it_ends,
    runs_of_different_callers_reuse_the_same_memory,
    a_freed_block_goes_to_no_other_run_until_its_own_has_ended,
    a_shortage_evicts_then_joins_spares_and_only_then_refuses,
    nothing_is_given_outside_a_run_or_to_a_stale_id,
    retained_memory_outlasts_its_buffer_and_spares_the_drain,
);

fn allocate(allocator: &ScopeAllocator, bytes: u64) -> Result<u64> {
    let block = (ScopeAllocator::functions().allocate)(allocator.id(), bytes as usize) as u64;
    if block == 0 { Err(Error::new(ErrorKind::Driver, "the library got null")) } else { Ok(block) }
}

fn free(allocator: &ScopeAllocator, block: u64) {
    (ScopeAllocator::functions().free)(allocator.id(), block as *mut c_void);
}

fn used(rig: &Rig) -> u64 {
    rig.device(0).unwrap().used_bytes()
}

fn what_a_load_keeps_is_the_scopes_and_moves_with_it(backend: Backend) {
    let rig = Rig::with(holding(2, backend));
    let model = rig.evictable("model");
    let allocator = model.allocator(0).unwrap();
    let load = || {
        free(&allocator, allocate(&allocator, SIZE / 2)?);
        allocate(&allocator, SIZE)
    };
    let weights = allocator.load(&rig.lease(0), load).unwrap();
    assert_eq!((model.size_bytes().unwrap(), rig.size_bytes().unwrap(), used(&rig)), (SIZE, SIZE, SIZE));
    assert_eq!(model.checkpoint(in_memory()).unwrap().buffers, 0);

    // On the host back end a block is plain memory.
    let first_word = (backend == Backend::Host).then_some(weights as *mut u64);
    for round in 1..4 {
        let step = || {
            // SAFETY: the block is mapped during a run, and only this thread uses it.
            let before = first_word.map(|word| unsafe { word.replace(round) });
            assert!(round == 1 || before.is_none_or(|before| before == round - 1));
            Ok(model.residency())
        };
        assert_eq!(allocator.run(&rig.lease(0), &[], &[], step).unwrap(), Residency::Device);
        evict(&model);
        assert_eq!((model.size_bytes().unwrap(), used(&rig)), (SIZE, 0));
    }
    drop(allocator);
    assert_eq!(model.size_bytes().unwrap(), 0);
}

fn a_runs_memory_goes_back_when_it_ends(backend: Backend) {
    let rig = Rig::on(backend);
    let allocator = rig.scope("model").unwrap().allocator(0).unwrap();
    let run = || {
        let first = allocate(&allocator, SIZE)?;
        free(&allocator, first);
        assert_eq!((allocate(&allocator, SIZE - 1)?, first % 256), (first, 0));
        free(&allocator, first);
        Ok((rig.size_bytes()?, used(&rig)))
    };
    assert_eq!(allocator.run(&rig.lease(0), &[], &[], run).unwrap(), (SIZE, SIZE));
    assert_eq!((rig.size_bytes().unwrap(), used(&rig)), (0, 0));
}

fn runs_of_different_callers_reuse_the_same_memory(backend: Backend) {
    let rig = Rig::on(backend);
    let allocator = rig.allocator(0).unwrap();
    let mapped_by_a_new_caller = || {
        let run = || allocate(&allocator, 24 * SIZE).map(|block| free(&allocator, block));
        std::thread::scope(|threads| {
            _ = threads.spawn(|| allocator.run(&rig.lease(0), &[], &[], run).unwrap())
        });
        rig.device(0).unwrap().memory_stats().mapped_bytes
    };
    let first = mapped_by_a_new_caller();
    assert_eq!([(); 8].map(|()| mapped_by_a_new_caller()), [first; 8]);
}

fn a_freed_block_goes_to_no_other_run_until_its_own_has_ended(backend: Backend) {
    let rig = Rig::on(backend);
    let allocator = rig.allocator(0).unwrap();
    for by_a_worker in [false, true] {
        let (turn, freed) = (Barrier::new(2), AtomicU64::new(0));
        let first = || {
            let block = allocate(&allocator, SIZE)?;
            match by_a_worker {
                true => std::thread::scope(|worker| _ = worker.spawn(|| free(&allocator, block))),
                false => free(&allocator, block),
            }
            freed.store(block, SeqCst);
            turn.wait();
            turn.wait();
            Ok(())
        };
        let second = || allocate(&allocator, SIZE).map(|block| (block, used(&rig)));
        let (block, both) = std::thread::scope(|threads| {
            threads.spawn(|| allocator.run(&rig.lease(0), &[], &[], first).unwrap());
            turn.wait();
            let seen = allocator.run(&rig.lease(0), &[], &[], second);
            turn.wait();
            seen.unwrap()
        });
        assert!(block != freed.load(SeqCst) && both == 2 * SIZE);
        free(&allocator, block);
        assert_eq!(used(&rig), 0);
    }
}

fn a_shortage_evicts_then_joins_spares_and_only_then_refuses(backend: Backend) {
    let rig = Rig::with(holding(2, backend));
    let [idle] = rig.models();
    let (allocator, ctx) = (rig.evictable("model").allocator(0).unwrap(), rig.lease(0));
    let two_sizes = |second: u64| {
        allocator.run(&ctx, &[], &[], || {
            free(&allocator, allocate(&allocator, SIZE)?);
            allocate(&allocator, second).map(|block| free(&allocator, block))
        })
    };
    two_sizes(SIZE / 4).unwrap();
    assert_eq!(idle.residency(), Residency::Device);
    two_sizes(2 * SIZE).unwrap();
    assert_eq!(idle.residency(), Residency::Host);
    assert_fails(two_sizes(3 * SIZE), ErrorKind::OutOfMemory, "no room for 3 MiB");
    assert_fails(two_sizes(u64::MAX), ErrorKind::OutOfMemory, "no room for");
    assert_eq!(used(&rig), 0);
    rig.expect("m0/w", &noise(0, MIB));
}

fn nothing_is_given_outside_a_run_or_to_a_stale_id(backend: Backend) {
    let rig = Rig::on(backend);
    let (allocator, functions) = (rig.allocator(0).unwrap(), ScopeAllocator::functions());
    assert!(allocate(&allocator, 1).is_err());
    let kept = allocator.load(&rig.lease(0), || allocate(&allocator, 1)).unwrap();
    [0, kept + 1].into_iter().for_each(|invented| free(&allocator, invented));
    assert_eq!(used(&rig), 256);

    let id = allocator.id();
    drop(allocator);
    (functions.free)(id, kept as *mut c_void);
    assert!((functions.allocate)(id, 1).is_null() && used(&rig) == 0);
}

#[test]
fn a_call_that_fails_or_panics_is_drained_before_its_blocks_go_back() {
    let rig = Rig::on_host_devices(2);
    let (allocator, ctx) = (rig.allocator(0).unwrap(), rig.lease(0));
    let fails = || Err::<(), _>(Error::new(ErrorKind::Numerical, "its own failure"));
    assert_fails(allocator.run(&ctx, &[], &[], fails), ErrorKind::Numerical, "its own failure");
    let panics = || allocator.run(&ctx, &[], &[], || -> Result<()> { panic!("asked for by a test") });
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
    allocator.run(&ctx, &[], &[], || Ok(())).unwrap();
    assert_eq!(rig.faults.calls_to("synchronize_device"), 2);
    assert!(allocate(&allocator, 1).is_err());
    assert_fails(allocator.load(&rig.lease(1), || Ok(())), ErrorKind::InvalidArgument, "for device 0");
}

fn retained_memory_outlasts_its_buffer_and_spares_the_drain(backend: Backend) {
    let rig = Rig::on(backend);
    let (scope, buffer) = (rig.scope("model").unwrap(), rig.put("model/w", &noise(1, MIB)));
    let retained = buffer.retain().unwrap();
    scope.checkpoint(in_memory()).unwrap();
    assert_eq!(rig.faults.calls_to("synchronize_device"), 0);
    assert_eq!(retained.address(), buffer.address().unwrap());
    scope.checkpoint(in_memory()).unwrap();
    assert_eq!(rig.faults.calls_to("synchronize_device"), 1);

    let last = rig.put("last", &[7]).retain().unwrap();
    scope.close().unwrap();
    assert_fails(buffer.retain(), ErrorKind::InvalidState, "is closed");
    assert_eq!(used(&rig), SIZE + 1);
    drop(retained);
    assert_eq!(used(&rig), 1);

    rig.close().unwrap();
    assert!(rig.faults.mapped_bytes(0) > 0);
    drop(last);
    assert_eq!(rig.faults.mapped_bytes(0), 0);
}
