use std::sync::atomic::AtomicBool;

use ctxpool::AcquireOptions;
use ctxpool::checkpoint::{RestoreOptions, SuspendLevel, SuspendOptions};

use super::*;

/// Buffers in several pieces of backing, one of them across two, with gaps between them.
fn scatter(rig: &Rig) -> impl Fn() {
    let gaps = [63 << 20, 1000, 130 << 20];
    let mut kept = Vec::new();
    let gaps = (0..).zip(gaps).map(|(at, gap)| {
        let gap = rig.allocate_uninitialized(&format!("gap{at}"), 0, DType::U8, &[gap]).unwrap();
        kept.push(rig.put(&format!("b{at}"), &noise(at, [MIB + 77, 1, 5000][at as usize])));
        gap
    });
    gaps.collect::<Vec<_>>().iter().for_each(Buffer::close);
    kept.push(rig.put("empty", &[]));
    kept.push(rig.device(0).unwrap().allocate(DType::U8, &[300]).unwrap());
    rig.lease(0).upload(&kept[4], &noise(4, 300)).unwrap();
    move || (0..).zip(&kept).for_each(|(at, it)| assert!(rig.read(it) == noise(at, it.size_bytes() as usize)))
}

on_both!(
    suspending_frees_the_memory_and_resuming_brings_it_all_back,
    threads_at_work_lose_nothing_to_suspensions,
    a_checkpoint_while_suspended_makes_no_driver_call,
    a_resume_that_finds_the_memory_taken_can_be_tried_again,
);

fn suspending_frees_the_memory_and_resuming_brings_it_all_back(backend: Backend) {
    let rig = Rig::on(backend);
    let check = scatter(&rig);
    rig.resume().unwrap();
    let mut pins = Vec::new();
    for _ in 0..3 {
        let before = rig.faults.calls_to("pin");
        (0..2).for_each(|_| rig.suspend(SuspendLevel::Memory).unwrap());
        pins.push(rig.faults.calls_to("pin") - before);
        assert_eq!((rig.faults.mapped_bytes(0), rig.suspend_level()), (0, Some(SuspendLevel::Memory)));
        rig.resume().unwrap();
        assert_eq!(rig.suspend_level(), None);
        check();
    }
    assert_eq!(pins, [1, 0, 0]);
}

fn threads_at_work_lose_nothing_to_suspensions(backend: Backend) {
    let (rig, done, rounds) = (Rig::on(backend), AtomicBool::new(false), AtomicU64::new(0));
    let work = |name: &str| {
        for round in (0..).take_while(|_| !done.load(SeqCst)) {
            rig.put(name, &noise(round, 4000));
            rig.expect(name, &noise(round, 4000));
            rounds.fetch_add(1, SeqCst);
        }
    };
    std::thread::scope(|threads| {
        ["a", "b", "c"].iter().for_each(|name| _ = threads.spawn(|| work(name)));
        let cycle = |_| {
            let before = rounds.load(SeqCst);
            eventually(|| rounds.load(SeqCst) > before + 3);
            rig.suspend(SuspendLevel::Memory).and_then(|()| rig.resume())
        };
        let outcome = (0..10).try_for_each(cycle);
        done.store(true, SeqCst);
        outcome.unwrap();
    });
}

fn a_checkpoint_while_suspended_makes_no_driver_call(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), on_disk());
    let _check = scatter(&rig);
    rig.checkpoint(&directory).unwrap();
    rig.put("b2", &noise(9, 5000));
    rig.suspend(SuspendLevel::Memory).unwrap();
    let calls = rig.faults.calls();
    assert_eq!(rig.checkpoint(&directory).unwrap().bytes_written, 5001);
    rig.export(directory.path().join("parked.safetensors")).unwrap();
    rig.buffer("b1").unwrap().close();
    assert_eq!(rig.faults.calls(), calls);

    let fresh = Rig::on(backend);
    fresh.restore(&directory).unwrap();
    fresh.scope("file").unwrap().load(directory.path().join("parked.safetensors"), 0).unwrap();
    for prefix in ["", "file/"] {
        fresh.expect(&format!("{prefix}b0"), &noise(0, MIB + 77));
        fresh.expect(&format!("{prefix}b2"), &noise(9, 5000));
    }
}

fn a_resume_that_finds_the_memory_taken_can_be_tried_again(backend: Backend) {
    let rig = Rig::on(backend);
    let check = scatter(&rig);
    rig.suspend(SuspendLevel::Memory).unwrap();
    rig.faults.set_free_memory(0, 100 << 20);
    assert_fails(rig.resume(), ErrorKind::OutOfMemory, "100 MiB free");
    rig.faults.heal();
    rig.faults.fail_nth_call_to("map", 3, ErrorKind::OutOfMemory);
    assert_fails(rig.resume(), ErrorKind::OutOfMemory, "stays suspended");
    assert_eq!(rig.faults.mapped_bytes(0), 0);
    rig.resume().unwrap();
    check();
}

#[test]
fn on_the_host_a_suspension_unmaps_and_holds_the_callers() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &[1]);
    rig.suspend(SuspendLevel::Full).unwrap();
    assert_eq!((rig.faults.calls_to("unmap"), rig.faults.calls_to("release_process")), (1, 1));
    let brief = Duration::from_millis(20);
    let acquired = rig.pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new().timeout(brief));
    assert_fails(acquired, ErrorKind::PoolTimeout, "suspended");
    rig.checkpoint(&directory).unwrap();
    assert_fails(
        rig.restore_with(&directory, &RestoreOptions::new().timeout(brief)),
        ErrorKind::Checkpoint,
        "suspended",
    );
    std::thread::scope(|threads| {
        let waiters =
            [threads.spawn(|| rig.expect("a", &[1])), threads.spawn(|| _ = rig.restore(&directory).unwrap())];
        std::thread::sleep(brief);
        assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
        rig.resume().unwrap();
    });
}

#[test]
fn a_suspension_that_fails_at_any_step_leaves_the_runtime_running() {
    let rig = Rig::on(Backend::Host);
    let check = scatter(&rig);
    rig.trim().unwrap();
    let steps = [("check_release_process", 1), ("pin", 1), ("copy", 2), ("unmap", 3), ("release_process", 1)];
    for (method, nth) in steps {
        rig.faults.fail_nth_call_to(method, nth, ErrorKind::Unsupported);
        assert_fails(rig.suspend(SuspendLevel::Full), ErrorKind::Unsupported, method);
        assert_eq!(rig.suspend_level(), None);
        check();
    }
}

#[test]
fn when_the_driver_cannot_take_the_process_back_the_parked_data_can_still_be_saved() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &noise(1, 5000));
    rig.suspend(SuspendLevel::Memory).unwrap();
    rig.suspend(SuspendLevel::Full).unwrap();
    rig.faults.set_free_memory(0, 1 << 20);
    assert_fails(rig.resume(), ErrorKind::OutOfMemory, "stays suspended");
    rig.faults.heal();
    rig.faults.fail("reclaim_process", ErrorKind::Fatal);
    assert_fails(rig.resume(), ErrorKind::Fatal, "poisoned");
    assert_eq!(rig.suspend_level(), Some(SuspendLevel::Full));
    rig.checkpoint(&directory).unwrap();
    rig.close().unwrap();
    assert_eq!(rig.faults.calls_while_released(), [""; 0]);

    let fresh = Rig::on(Backend::Host);
    fresh.restore(&directory).unwrap();
    fresh.expect("a", &noise(1, 5000));
}

#[test]
fn a_suspension_waits_for_a_checkpoint_that_still_needs_the_device() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &noise(1, 5 * MIB));
    let slow = SlowDisk::at(&directory);
    let pending = rig.checkpoint_async(&directory).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| rig.suspend(SuspendLevel::Full).unwrap());
        std::thread::sleep(Duration::from_millis(30));
        drop(slow);
    });
    pending.wait().unwrap();
    rig.close().unwrap();
    assert_eq!((rig.faults.calls_while_released().len(), rig.faults.calls_to("reclaim_process")), (0, 1));
}

#[test]
fn a_caller_resumes_on_demand_once_there_is_room() {
    let rig = Rig::on(Backend::Host);
    rig.put("a", &[1]);
    rig.suspend_with(SuspendLevel::Full, &SuspendOptions::new().resume_on_demand(true)).unwrap();
    rig.faults.fail_nth_call_to("reclaim_process", 1, ErrorKind::OutOfMemory);
    rig.expect("a", &[1]);
    assert_eq!((rig.suspend_level(), rig.faults.calls_to("reclaim_process")), (None, 2));
}

#[test]
fn one_setting_suspends_when_idle_and_resumes_on_demand() {
    let builder = Runtime::builder().backend(Backend::Host);
    let rig = Rig::with(builder.suspend_when_idle(SuspendLevel::Memory, Duration::from_millis(10)));
    let lease = rig.lease(0);
    rig.put("a", &[1]);
    std::thread::sleep(Duration::from_millis(40));
    assert_eq!(rig.suspend_level(), None);
    drop(lease);
    for _ in 0..3 {
        eventually(|| rig.suspend_level() == Some(SuspendLevel::Memory));
        rig.expect("a", &[1]);
    }
}

#[test]
fn a_process_that_only_takes_leases_suspends_when_idle() {
    let builder = Runtime::builder().backend(Backend::Host);
    let rig = Rig::with(builder.suspend_when_idle(SuspendLevel::Full, Duration::from_millis(10)));
    for _ in 0..3 {
        eventually(|| rig.suspend_level() == Some(SuspendLevel::Full));
        let _lease = rig.lease(0);
        assert_eq!((rig.suspend_level(), rig.faults.opened_devices()), (None, vec![]));
    }
}

#[test]
fn state_that_needs_a_lease_fails_at_once_while_suspended_unless_that_ends_on_demand() {
    let (rig, directory) = (Arc::new(Rig::on(Backend::Host)), in_memory());
    rig.put("w", &[1]);
    let inner = Arc::downgrade(&rig);
    let lease = move || inner.upgrade().unwrap().pool.acquire(&Owner::this_thread()).map(drop);
    rig.register("state", Arc::new(Callback(lease))).unwrap();
    rig.suspend(SuspendLevel::Memory).unwrap();
    assert_fails(rig.checkpoint(&directory), ErrorKind::Checkpoint, "a callback cannot use the device");
    rig.resume().unwrap();

    rig.suspend_with(SuspendLevel::Memory, &SuspendOptions::new().resume_on_demand(true)).unwrap();
    assert_eq!((rig.checkpoint(&directory).unwrap().buffers, rig.suspend_level()), (1, None));
}
