//! Leaving, waking, and who waits for whom.

use ctxpool::Residency::{Device, Host};

use super::*;

on_both!(
    the_least_recently_used_leaves_and_any_use_brings_it_back,
    an_unchanged_scope_leaves_with_no_copy_and_hands_its_memory_on,
    a_write_through_a_raw_pointer_is_never_lost,
    an_eviction_waits_for_the_scopes_queued_work,
    suspension_takes_every_scope_and_puts_each_back_as_it_was,
    a_failure_at_any_driver_call_of_a_swap_loses_nothing,
);

fn the_least_recently_used_leaves_and_any_use_brings_it_back(backend: Backend) {
    let rig = Rig::with(holding(2, backend).on_memory_pressure(|_, _| panic!("eviction comes first")));
    let models = rig.models::<3>();
    assert_eq!(places(&models), [Host, Device, Device]);
    let view = rig.buffer("m0/w").unwrap().slice(10, 20).unwrap();
    drop(rig.acquire(&naming(&models[1])).unwrap());
    assert_eq!(rig.read(&view), noise(0, MIB)[10..30]);
    assert_eq!(places(&models), [Device, Device, Host]);

    models[2].allocate("more", 0, DType::U8, &[16]).unwrap();
    assert_eq!(places(&models), [Device, Host, Device]);
    rig.lease(0).copy(&rig.buffer("m1/w").unwrap(), &rig.buffer("m0/w").unwrap()).unwrap();
    assert_eq!(places(&models), [Device, Device, Host]);
    let _plain = rig.device(0).unwrap().allocate(DType::U8, &[2 * SIZE]).unwrap();
    assert_eq!(places(&models), [Host; 3]);
    drop(_plain);
    [("m0/w", 1), ("m1/w", 1), ("m2/w", 2)]
        .into_iter()
        .for_each(|(name, seed)| rig.expect(name, &noise(seed, MIB)));
}

fn an_unchanged_scope_leaves_with_no_copy_and_hands_its_memory_on(backend: Backend) {
    let rig = Rig::with(holding(1, backend));
    let models = rig.models::<2>();
    rig.expect("m0/w", &noise(0, MIB));
    let (maps, remaps) = (rig.faults.calls_to("map"), rig.faults.calls_to("remap"));
    for round in 1..=10 {
        rig.expect(&format!("m{}/w", round % 2), &noise(round % 2, MIB));
    }
    assert_eq!((rig.faults.calls_to("map") - maps, rig.faults.calls_to("remap") - remaps), (0, 10));
    assert_eq!(rig.residency_stats().copied_bytes, 2 * SIZE);
    rig.put("m0/w", &noise(5, MIB));
    evict(&models[0]);
    assert_eq!((rig.residency_stats().copied_bytes, rig.faults.mapped_bytes(0)), (3 * SIZE, 0));
    rig.expect("m0/w", &noise(5, MIB));
    models.iter().for_each(|model| model.close().unwrap());
    eventually(|| rig.faults.mapped_bytes(0) == 0);
    assert_eq!((rig.residency_stats().wakes, rig.residency_stats().scopes(Host)), (12, 0));
}

fn a_write_through_a_raw_pointer_is_never_lost(backend: Backend) {
    let rig = Rig::with(holding(1, backend));
    let [model] = rig.models();
    let (buffer, mut expected) = (model.buffer("w").unwrap(), noise(0, MIB));
    evict(&model);
    let address = buffer.address().unwrap();
    for round in 0..3 {
        let ctx = rig.acquire(&naming(&model)).unwrap();
        if round == 1 {
            poke(&rig, &ctx, address);
            expected[..4].fill(7);
        }
        drop(ctx);
        let before = model.residency_stats().copied_bytes;
        evict(&model);
        assert_eq!(model.residency_stats().copied_bytes - before, if round < 2 { SIZE } else { 0 });
    }
    rig.expect("m0/w", &expected);
    assert_eq!(buffer.address().unwrap(), address);
}

fn an_eviction_waits_for_the_scopes_queued_work(backend: Backend) {
    let rig = Rig::on(backend);
    let [source, target] = rig.models();
    let ctx = rig.lease(0);
    let _work = keep_busy(&rig, &ctx, 1);
    ctx.copy(&source.buffer("w").unwrap(), &target.buffer("w").unwrap()).unwrap();
    [target, source].iter().for_each(evict);
    rig.expect("m1/w", &noise(0, MIB));
}

fn suspension_takes_every_scope_and_puts_each_back_as_it_was(backend: Backend) {
    let rig = Rig::with(holding(2, backend));
    let models = rig.models::<3>();
    rig.put("plain", &[9; 100]);
    models[1].pin().unwrap().wait().unwrap();
    let ctx = rig.acquire(&naming(&models[2])).unwrap();
    rig.suspend(ctxpool::checkpoint::SuspendLevel::Memory).unwrap();
    let prefetch = models[0].prefetch().unwrap();
    std::thread::sleep(BRIEF);
    assert_eq!((places(&models), rig.faults.mapped_bytes(0)), ([Host; 3], 0));

    rig.faults.fail_nth_call_to("map", 2, ErrorKind::OutOfMemory);
    assert_fails(rig.resume(), ErrorKind::OutOfMemory, "stays suspended");
    assert_eq!((places(&models), rig.faults.mapped_bytes(0)), ([Host; 3], 0));
    rig.resume().unwrap();
    assert_eq!(places(&models), [Host, Device, Device]);
    drop(ctx);
    prefetch.wait().unwrap();
    assert_eq!(places(&models), [Device, Device, Host]);
    (0..3).for_each(|seed| rig.expect(&format!("m{seed}/w"), &noise(seed, MIB)));
    rig.expect("plain", &[9; 100]);
}

fn a_failure_at_any_driver_call_of_a_swap_loses_nothing(backend: Backend) {
    let rig = Rig::with(holding(1, backend));
    let models = rig.models::<2>();
    for n in 1.. {
        rig.put("m1/w", &noise(n, MIB));
        rig.lease(0).synchronize().unwrap();
        rig.faults.fail_nth(n, ErrorKind::Driver);
        let outcome = rig.acquire(&naming(&models[0])).map(drop);
        rig.faults.heal();
        assert!(outcome.is_ok() || outcome.is_err_and(|error| error.to_string().contains("injected")));
        rig.expect("m0/w", &noise(0, MIB));
        rig.expect("m1/w", &noise(n, MIB));
        if rig.faults.injected() < n {
            assert!(n > 3, "a swap makes more calls than that");
            break;
        }
    }
    assert_eq!(rig.device(0).unwrap().used_bytes(), SIZE);
}

#[test]
fn many_who_ask_at_once_share_one_wake() {
    let rig = Rig::with(holding(1, Backend::Host));
    let [model] = rig.models();
    evict(&model);
    rig.faults.hold("copy");
    std::thread::scope(|threads| {
        (0..6).for_each(|_| _ = threads.spawn(|| drop(rig.acquire(&naming(&model)).unwrap())));
        eventually(|| rig.pool.stats().waiting == 6);
        assert_eq!(rig.pool.stats().active, 0, "a waiter holds no context");
        rig.faults.heal();
    });
    let stats = model.residency_stats();
    assert_eq!((stats.wakes, stats.misses, stats.hits), (1, 6, 0));
}

#[test]
fn a_long_queue_of_wakes_leaves_the_other_scopes_serving() {
    let rig = Rig::with(holding(8, Backend::Host));
    let models = rig.models::<16>();
    // Each has a copy now, so only wakes copy.
    models[..8].iter().for_each(|model| drop(rig.acquire(&naming(model)).unwrap()));
    rig.faults.hold("copy");
    let wakes: Vec<_> = models[8..].iter().map(|model| model.prefetch().unwrap()).collect();
    let resident = || places(&models).iter().filter(|&&place| place == Device).count();
    eventually(|| resident() <= 5);
    std::thread::sleep(BRIEF);
    assert_eq!(resident(), 5);
    drop(rig.acquire(&naming(&models[7]).timeout(BRIEF)).unwrap());
    rig.faults.heal();
    wakes.into_iter().for_each(|wake| wake.wait().unwrap());
}

#[test]
fn a_busy_victim_takes_only_its_holders_leases_until_it_has_left() {
    let rig = Rig::with(holding(1, Backend::Host));
    let [away, busy] = rig.models();
    let held = rig.acquire(&naming(&busy)).unwrap();
    let stranger_gets = || {
        let attempt = || rig.pool.try_acquire(&Owner::new("stranger"), &naming(&busy)).unwrap().is_some();
        std::thread::scope(|threads| threads.spawn(attempt).join().unwrap())
    };
    std::thread::scope(|threads| {
        let waiter = threads.spawn(|| drop(rig.acquire(&naming(&away)).unwrap()));
        eventually(|| !stranger_gets());
        let nested = rig.pool.acquire_with(&Owner::new("nested"), &naming(&busy).timeout(BRIEF)).unwrap();
        nested.zero(&busy.buffer("w").unwrap()).unwrap();
        drop(nested);
        assert!(!stranger_gets() && !waiter.is_finished());
        drop(held);
    });
    assert_eq!((away.residency(), busy.residency()), (Device, Host));
}

#[test]
fn a_long_lease_on_the_first_victim_does_not_starve_the_waiter() {
    let rig = Rig::with(holding(2, Backend::Host));
    let models = rig.models::<3>();
    let (_long, mut short) = (rig.hold(&naming(&models[1])), rig.hold(&naming(&models[2])));
    std::thread::scope(|threads| {
        let waiter = threads.spawn(|| drop(rig.acquire(&naming(&models[0])).unwrap()));
        // The second is never idle for as long as it takes new leases.
        let next = || rig.pool.try_acquire(&Owner::new("next"), &naming(&models[2])).unwrap();
        while let Some(lease) = threads.spawn(next).join().unwrap() {
            short = lease;
        }
        drop(short);
        waiter.join().unwrap();
    });
    assert_eq!(places(&models), [Device, Device, Host]);
}

#[test]
fn inside_a_lease_that_holds_room_a_shortage_evicts_idle_scopes_or_fails_at_once() {
    let rig = Rig::with(holding(2, Backend::Host).set("acquireTimeout", "1h"));
    let models = rig.models::<3>();
    let (ctx, other) = (rig.acquire(&naming(&models[1])).unwrap(), rig.hold(&naming(&models[2])));
    let allocate = || ctx.device().allocate(DType::U8, &[SIZE]);
    assert_fails(allocate(), ErrorKind::OutOfMemory, "no idle scope can leave");
    assert_fails(rig.acquire(&naming(&models[0])), ErrorKind::OutOfMemory, "cannot wake scope \"m0\"");
    assert_fails(models[1].evict(), ErrorKind::InvalidState, "inside a lease that names it");
    drop(other);
    allocate().unwrap();
    assert_eq!(places(&models), [Host, Device, Host]);
}

#[test]
fn leases_that_name_the_same_scopes_in_either_order_cannot_deadlock() {
    let rig = Rig::with(holding(2, Backend::Host));
    let models = rig.models::<4>();
    std::thread::scope(|threads| {
        for pair in [[0, 1], [1, 0], [2, 3], [3, 0], [1, 2]] {
            let (rig, pair) = (&rig, pair.map(|at| &models[at]));
            threads.spawn(move || {
                for _ in 0..30 {
                    let _ctx =
                        rig.acquire(&AcquireOptions::new().scopes(&pair).reserve_bytes(SIZE / 4)).unwrap();
                    assert_eq!(pair.map(Scope::residency), [Device; 2]);
                    rig.device(0).unwrap().allocate(DType::U8, &[SIZE / 4]).unwrap();
                }
            });
        }
    });
}

#[test]
fn an_acquire_that_waits_for_the_only_context_does_not_keep_its_holder_from_room() {
    let rig = Rig::with(holding(1, Backend::Host));
    let (models, pool) = (rig.models::<2>(), rig.limited_pool(1, 1).unwrap());
    let ctx = pool.acquire(&Owner::this_thread()).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| drop(pool.acquire_with(&Owner::this_thread(), &naming(&models[1])).unwrap()));
        eventually(|| pool.stats().waiting == 1);
        ctx.zero(&models[0].buffer("w").unwrap()).unwrap();
        drop(ctx);
    });
}

#[test]
fn a_closed_scope_serves_its_leases_and_waiters_and_frees_its_name_at_once() {
    let rig = Rig::with(holding(2, Backend::Host));
    let (old, pool) = (rig.model("m", 1), rig.limited_pool(1, 1).unwrap());
    let reads = |ctx: &Lease| {
        let mut bytes = vec![0u8; MIB];
        ctx.download(&old.buffer("w").unwrap(), &mut bytes).unwrap();
        assert!(bytes == noise(1, MIB));
    };
    let ctx = pool.acquire_with(&Owner::this_thread(), &naming(&old)).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| reads(&pool.acquire_with(&Owner::this_thread(), &naming(&old)).unwrap()));
        eventually(|| pool.stats().waiting == 1);
        old.close().unwrap();
        rig.model("m", 2);
        let late = threads.spawn(|| rig.acquire(&naming(&old)).map(drop));
        assert_fails(late.join().unwrap(), ErrorKind::InvalidState, "scope \"m\" is closed");
        reads(&ctx);
        drop(ctx);
    });
    assert_fails(old.buffer("w"), ErrorKind::InvalidState, "closed");
    assert_eq!(rig.device(0).unwrap().used_bytes(), SIZE);
    rig.expect("m/w", &noise(2, MIB));
}

#[test]
fn a_scope_on_two_devices_moves_whole_and_keeps_its_peers() {
    let rig =
        Rig::with(Runtime::builder().backend(Backend::Host).host_devices(2).memory_limit(SIZE + SIZE / 2));
    rig.enable_peer_access(0, 1).unwrap();
    let (wide, other) = (rig.evictable("wide"), rig.evictable("other"));
    let [near, far] = [(0, "wide/near"), (1, "wide/far")]
        .map(|(device, name)| rig.put_on(device, name, &noise(device as u64, MIB)));
    rig.put_on(1, "other/w", &noise(2, MIB));
    assert_eq!((wide.residency(), rig.device(0).unwrap().used_bytes()), (Host, 0));
    assert_eq!(rig.acquire(&naming(&other)).unwrap().device().index(), 1);
    rig.lease(0).copy(&far, &near).unwrap();
    assert_eq!((rig.read(&near) == noise(1, MIB), other.residency()), (true, Host));
}

#[test]
fn what_cannot_be_evictable_is_refused_with_the_reason() {
    let (rig, evictable) = (Rig::on(Backend::Host), ScopeOptions::new().evictable(true));
    let outer = rig.evictable("outer");
    assert_fails(outer.scope_with("inner", &evictable), ErrorKind::InvalidArgument, "\"outer\" is");
    rig.put("full/w", &[1]);
    assert_fails(rig.scope_with("full", &evictable), ErrorKind::InvalidArgument, "has buffers already");
    rig.scope("late/inner").unwrap();
    assert_fails(rig.scope_with("late", &evictable), ErrorKind::InvalidArgument, "opened before it");
    assert_fails(rig.scope_with("outer", &ScopeOptions::new()), ErrorKind::InvalidArgument, "other options");
    evict(&outer);
    assert_eq!(outer.scope("plain").unwrap().residency(), Host);
    outer.prefetch().unwrap().wait().unwrap();
}

#[test]
fn poison_and_a_close_end_every_wait_for_room() {
    for closes in [false, true] {
        let rig = Rig::with(holding(1, Backend::Host).set("acquireTimeout", "1h"));
        let [away, busy] = rig.models();
        let (_held, buffer, ctx) =
            (rig.hold(&naming(&busy)), away.buffer("w").unwrap(), rig.hold(&AcquireOptions::new()));
        std::thread::scope(|threads| {
            let prefetch = away.prefetch().unwrap();
            let waiters = [
                threads.spawn(|| rig.acquire(&naming(&away)).map(drop)),
                threads.spawn(|| ctx.zero(&buffer)),
            ];
            eventually(|| rig.pool.stats().waiting == 1);
            if closes {
                rig.close().unwrap()
            } else {
                rig.faults.poison(0)
            }
            for outcome in waiters.map(|waiter| waiter.join().unwrap()).into_iter().chain([prefetch.wait()]) {
                assert_eq!(
                    outcome.unwrap_err().kind(),
                    if closes { ErrorKind::InvalidState } else { ErrorKind::Fatal }
                );
            }
        });
    }
}
