//! Who may go ahead of whom while room is short.

use ctxpool::Residency::Device;

use super::*;

/// Long enough for anything that can happen, and shorter than the timeouts of those it is waiting beside.
const SOON: Duration = Duration::from_secs(10);

#[test]
fn waiters_behind_a_long_lease_hold_up_no_reservation_that_fits() {
    let rig = Rig::with(holding(2, Backend::Host));
    let [first, second, slow, hot] = rig.models();
    hot.pin().unwrap().wait().unwrap();
    let held = rig.hold(&naming(&slow));
    let cold = [&first, &second].map(|model| rig.pool.acquire_async(&naming(model).reserve_bytes(4096)));
    for _ in 0..20 {
        drop(rig.acquire(&naming(&hot).reserve_bytes(4096).timeout(SOON)).unwrap());
    }
    drop((cold, held));
}

#[test]
fn the_reservations_of_a_long_queue_evict_nothing() {
    let rig = Rig::with(holding(2, Backend::Host));
    let ([away, _, hot], pool) = (rig.models(), rig.limited_pool(1, 1).unwrap());
    std::thread::scope(|threads| {
        rig.faults.hold("copy");
        for _ in 0..8 {
            let request = naming(&away).reserve_bytes(SIZE / 4);
            threads.spawn(|| drop(pool.acquire_with(&Owner::new("client"), &{ request }).unwrap()));
        }
        eventually(|| pool.stats().waiting == 8);
        rig.faults.heal();
    });
    assert_eq!((hot.residency_stats().evictions, away.residency_stats().wakes), (0, 1));
}

#[test]
fn a_scope_whose_waiter_has_no_context_makes_way_for_one_who_has() {
    let rig = Rig::with(holding(1, Backend::Host).set("acquireTimeout", "10s"));
    let ([wanted, idle], pool) = (rig.models(), rig.limited_pool(1, 1).unwrap());
    let me = Owner::this_thread();
    let _held = pool.acquire(&me).unwrap();
    let _queued = pool.acquire_async(&naming(&idle).timeout(100 * SOON));
    let ways: [&dyn Fn(); 3] = [
        &|| drop(pool.acquire_with(&me, &naming(&wanted)).unwrap()),
        &|| drop(rig.hold(&naming(&wanted))),
        &|| wanted.prefetch().unwrap().wait().unwrap(),
    ];
    for way in ways {
        eventually(|| idle.residency() == Device);
        way();
    }
}

#[test]
fn a_scope_that_fits_beside_the_newcomer_is_not_sent_away() {
    let rig = Rig::with(holding(2, Backend::Host));
    let sized = |name: &str, bytes: u64| {
        let scope = rig.evictable(name);
        scope.allocate("w", 0, DType::U8, &[bytes]).unwrap();
        scope
    };
    let (big, slow, small) = (sized("big", 2 * SIZE), sized("slow", SIZE), sized("small", SIZE / 4));
    let held = rig.hold(&naming(&slow));
    let wake = big.prefetch().unwrap();
    eventually(|| rig.pool.try_acquire(&Owner::new("stranger"), &naming(&slow)).unwrap().is_none());
    drop(held);
    wake.wait().unwrap();
    assert_eq!(small.residency_stats().evictions, 0);
}

#[test]
fn a_restore_that_waits_for_a_lease_lets_that_lease_have_its_room() {
    let (rig, directory) = (Rig::with(holding(1, Backend::Host).set("acquireTimeout", "10s")), in_memory());
    let [other, model] = rig.models();
    model.checkpoint(&directory).unwrap();
    rig.put("m1/w", &noise(9, MIB));
    let ctx = rig.lease(0);
    std::thread::scope(|threads| {
        threads.spawn(|| model.restore(&directory).unwrap());
        let is_held =
            || rig.pool.try_acquire(&Owner::new("stranger"), &AcquireOptions::new()).unwrap().is_none();
        threads.spawn(move || eventually(is_held)).join().unwrap();
        let outcome = ctx.zero(&other.buffer("w").unwrap());
        drop(ctx);
        outcome.unwrap();
    });
    rig.expect("m1/w", &noise(1, MIB));
}

#[test]
fn a_snapshot_leaves_the_room_that_a_wake_needs() {
    let rig = Rig::with(Runtime::builder().backend(Backend::Host).memory_limit(20 * SIZE));
    let [large, saved] = [("large", 14), ("saved", 8)].map(|(name, size)| {
        let scope = rig.evictable(name);
        scope.allocate("w", 0, DType::U8, &[size * SIZE]).unwrap();
        scope
    });
    assert_ne!(large.residency(), Device);
    assert_eq!(saved.checkpoint(in_memory()).unwrap().tier, ctxpool::checkpoint::SnapshotTier::Pinned);
}

#[test]
fn a_host_with_room_for_one_more_serves_many_threads() {
    // Three are off the device. The half is for staging.
    let rig = Rig::with(holding(3, Backend::Host).host_memory_limit(4 * SIZE + SIZE / 2));
    let models: [Scope; 6] = std::array::from_fn(|index| {
        let model = rig.evictable(&format!("m{index}"));
        model.allocate("w", 0, DType::U8, &[SIZE]).unwrap();
        model
    });
    std::thread::scope(|threads| {
        for first in 0..6 {
            let (rig, models) = (&rig, &models);
            threads.spawn(move || {
                (0..40).for_each(|step| drop(rig.acquire(&naming(&models[(first + step) % 6])).unwrap()))
            });
        }
    });
}

#[test]
fn a_pin_times_out_while_the_runtime_is_suspended() {
    let rig = Rig::with(holding(1, Backend::Host).set("acquireTimeout", "200ms"));
    let [model] = rig.models();
    rig.suspend(ctxpool::checkpoint::SuspendLevel::Memory).unwrap();
    let error = model.pin().unwrap().wait().unwrap_err();
    assert!(error.to_string().contains("to resume"), "{error}");
}

#[test]
fn a_load_leaves_a_lease_what_it_has_reserved() {
    let (rig, directory) = (Rig::with(holding(2, Backend::Host)), in_memory());
    let ([model], file) = (rig.models(), directory.path().join("model"));
    model.export(&file).unwrap();
    let (held, next) = (rig.hold(&naming(&model).reserve_bytes(SIZE)), rig.evictable("next"));
    std::thread::scope(|threads| {
        let load = threads.spawn(|| next.load(&file, 0).unwrap());
        std::thread::sleep(BRIEF);
        assert!(!load.is_finished());
        drop(held);
    });
    rig.expect("next/w", &noise(0, MIB));
}
