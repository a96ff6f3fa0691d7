use std::sync::atomic::AtomicBool;
use std::sync::{Barrier, Mutex};

use ctxpool::AcquireOptions;

use super::*;

on_both!(
    an_invariant_kept_inside_leases_holds_in_every_checkpoint,
    a_callback_may_use_the_device_but_not_ask_for_a_cut,
);

fn an_invariant_kept_inside_leases_holds_in_every_checkpoint(backend: Backend) {
    const WORKERS: u64 = 4;
    let (rig, directory, reader) = (Rig::on(backend), in_memory(), Rig::on(Backend::Host));
    let (steps, saved_steps) = (Counter::register(&rig, "steps"), Counter::register(&reader, "steps"));
    let done = AtomicBool::new(false);
    let pair = |worker| {
        ["a", "b"].map(|side| rig.allocate(&format!("{side}{worker}"), 0, DType::U64, &[512]).unwrap())
    };
    let work = |[a, b]: [Buffer; 2]| {
        for step in (1u64..).take_while(|_| !done.load(SeqCst)) {
            let lease = rig.lease(0);
            lease.upload(&a, &[step; 512]).unwrap();
            std::thread::yield_now();
            steps.0.fetch_add(1, SeqCst);
            lease.copy(&a, &b).unwrap();
        }
    };
    let mut found = Vec::new();
    std::thread::scope(|threads| {
        (0..WORKERS).map(pair).for_each(|pair| _ = threads.spawn(move || work(pair)));
        for (_, options) in tiers().iter().cycle().take(18) {
            let before = steps.get();
            eventually(|| steps.get() > before);
            found.push(
                rig.checkpoint_with(&directory, options).and_then(|_| reader.restore(&directory)).map(|_| {
                    let read =
                        |side, worker| reader.read(&reader.buffer(&format!("{side}{worker}")).unwrap());
                    let sum = (0..WORKERS)
                        .map(|it| u64::from_le_bytes(read("a", it)[..8].try_into().unwrap()))
                        .sum::<u64>();
                    (0..WORKERS).all(|it| read("a", it) == read("b", it)) && sum == saved_steps.get()
                }),
            );
        }
        done.store(true, SeqCst);
    });
    assert!(found.into_iter().all(Result::unwrap));
}

fn a_callback_may_use_the_device_but_not_ask_for_a_cut(backend: Backend) {
    let (rig, directory) = (Arc::new(Rig::on(backend)), in_memory());
    let (inner, path) = (Arc::downgrade(&rig), directory.path().to_owned());
    let callback = move || {
        let rig = inner.upgrade().unwrap();
        rig.put("late", &[4; 100]);
        assert_fails(rig.checkpoint(&path), ErrorKind::InvalidState, "callback");
        assert_fails(rig.restore(&path), ErrorKind::InvalidState, "callback");
        Ok(())
    };
    rig.register("state", Arc::new(Callback(callback))).unwrap();
    rig.checkpoint(&directory).unwrap();
    rig.restore(&directory).unwrap();
    let fresh = Rig::on(backend);
    fresh.restore(&directory).unwrap();
    fresh.expect("late", &[4; 100]);
}

/// Runs `test` while another thread holds a lease.
fn while_leased(rig: &Rig, options: AcquireOptions, test: impl FnOnce()) {
    let (held, done) = (Barrier::new(2), Mutex::new(()));
    std::thread::scope(|threads| {
        let _done = done.lock();
        let holder = std::thread::Builder::new().name("dawdler".into()).spawn_scoped(threads, || {
            let _lease = rig.pool.acquire_with(&Owner::this_thread(), &options).unwrap();
            held.wait();
            drop(done.lock());
        });
        holder.unwrap();
        held.wait();
        test();
    });
}

#[test]
fn a_cut_that_times_out_or_is_given_up_does_no_harm() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    while_leased(&rig, AcquireOptions::new(), || {
        let hasty = CheckpointOptions::new().timeout(Duration::from_millis(20));
        assert_fails(rig.checkpoint_with(&directory, &hasty), ErrorKind::Checkpoint, "dawdler");
        let asked = Instant::now();
        let fickle = CheckpointOptions::new().give_up_if(move || asked.elapsed() > Duration::from_millis(20));
        assert_fails(rig.checkpoint_with(&directory, &fickle), ErrorKind::Cancelled, "given up");
        rig.put("a", &[1]);
    });
    assert_eq!(rig.checkpoint(&directory).unwrap().generation, 1);
    let stats = rig.checkpoint_stats();
    assert_eq!((stats.committed, stats.failed), (1, 1), "only the timeout is a failure");
}

#[test]
fn a_lease_that_names_another_scope_holds_up_nothing() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a/w", &[1]);
    while_leased(&rig, AcquireOptions::new().scope(&rig.scope("b").unwrap()), || {
        assert_eq!(rig.scope("a").unwrap().checkpoint(&directory).unwrap().buffers, 1);
        assert_eq!(rig.scope("a").unwrap().restore(&directory).unwrap().buffers, 1);
    });
}

#[test]
fn threads_that_all_checkpoint_from_inside_their_leases_do_not_deadlock() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &[1]);
    let (all_leased, options) = (Barrier::new(4), CheckpointOptions::new().timeout(Duration::from_secs(5)));
    let work = || {
        let _lease = rig.lease(0);
        all_leased.wait();
        rig.checkpoint_with(&directory, &options).unwrap();
    };
    std::thread::scope(|threads| (0..4).for_each(|_| _ = threads.spawn(work)));
    assert_eq!(numbers(&directory), [3, 4]);
}

#[test]
fn a_buffer_closed_during_a_write_through_is_saved_whole() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let (scope, other) = (rig.scope("a").unwrap(), rig.scope("b").unwrap());
    let buffer = rig.put("a/w", &noise(1, 5000));
    let slow = SlowDisk::at(&directory);
    let big = rig.put("a/big", &noise(2, 7 * MIB));
    std::thread::scope(|threads| {
        threads.spawn(|| scope.checkpoint_with(&directory, &tiers()[2].1).unwrap());
        slow.await_writer();
        [buffer, big].iter().for_each(Buffer::close);
        other.allocate("zeros", 0, DType::U8, &[7 << 20]).unwrap().address().unwrap();
        drop(slow);
    });
    scope.restore(&directory).unwrap();
    rig.expect("a/w", &noise(1, 5000));
    rig.expect("a/big", &noise(2, 7 * MIB));
}

fn hasty() -> CheckpointOptions {
    CheckpointOptions::new().timeout(Duration::from_millis(20))
}

#[test]
fn a_lease_that_was_handed_on_belongs_to_the_thread_that_last_used_it() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let (buffer, lease) = (rig.put("a", &[1]), rig.lease(0));
    std::thread::scope(|threads| _ = threads.spawn(|| lease.zero(&buffer).unwrap()));
    assert_fails(rig.checkpoint_with(&directory, &hasty()), ErrorKind::Checkpoint, "open leases");
    lease.zero(&buffer).unwrap();
    rig.checkpoint(&directory).unwrap();
}

#[test]
fn a_scope_that_closes_during_an_outer_checkpoint_takes_its_state_with_its_buffers() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let inner = rig.scope("a").unwrap();
    rig.put("a/w", &[1]);
    Counter::register(&inner, "step").set(7);
    // State is saved in name order, so this comes after the step.
    rig.register("z", Arc::new(Callback(move || inner.close()))).unwrap();
    assert_eq!(rig.checkpoint(&directory).unwrap().buffers, 0);
    let fresh = Rig::on(Backend::Host);
    fresh.restore(&directory).unwrap();
    assert_eq!(Counter::register(&fresh, "a/step").get(), 0);
}

#[test]
fn a_load_of_new_names_does_not_let_a_checkpoint_through_its_callers_lease() {
    let (rig, models, directory) = (Arc::new(Rig::on(Backend::Host)), in_memory(), in_memory());
    let file = models.path().join("model.safetensors");
    rig.put("w", &[1]);
    rig.export(&file).unwrap();
    let (other, went_through) = (rig.clone(), Arc::new(Mutex::new(Vec::new())));
    let outcomes = went_through.clone();
    let _hook = inject(models.path(), move |_, _| {
        let save = || other.checkpoint_with(&directory, &hasty()).is_ok();
        outcomes.lock().unwrap().push(std::thread::scope(|threads| threads.spawn(save).join().unwrap()));
        Ok(())
    });
    let _lease = rig.lease(0);
    rig.scope("m").unwrap().load(&file, 0).unwrap();
    assert_eq!(went_through.lock().unwrap().iter().max(), Some(&false));
}

#[test]
fn the_pressure_listener_can_checkpoint_and_evict_a_scope_to_make_room_for_a_restore() {
    let (source, saved, evicted) = (Rig::on(Backend::Host), in_memory(), in_memory());
    source.put("w", &noise(1, 10 * MIB));
    source.checkpoint(&saved).unwrap();
    let victim = Arc::new(Mutex::new(None::<Scope>));
    let (taken, path) = (victim.clone(), evicted.path().to_owned());
    let evict = move |_, _| {
        let scope = taken.lock().unwrap().take().unwrap();
        let asked = Instant::now();
        scope
            .checkpoint_with(&path, &CheckpointOptions::new().give_up_if(move || asked.elapsed() > LONG))
            .unwrap();
        scope.close().unwrap();
    };
    let builder = Runtime::builder().backend(Backend::Host).memory_limit(16 << 20);
    let rig = Rig::with(builder.on_memory_pressure(evict));
    rig.put("a/w", &noise(2, 10 * MIB));
    *victim.lock().unwrap() = Some(rig.scope("a").unwrap());
    rig.scope("b").unwrap().restore(&saved).unwrap();
    rig.expect("b/w", &noise(1, 10 * MIB));
    assert_eq!(generations(&evicted).unwrap()[0].buffers, 1);
}

#[test]
fn spare_memory_is_mapped_while_the_fingerprint_runs() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    // The second save has files to compare with, but has yet to learn how much tends to change.
    for seed in [1, 2] {
        rig.put("w", &noise(seed, 17 * MIB));
        let before = rig.faults.calls_to("map");
        rig.faults.hold("fingerprint");
        std::thread::scope(|threads| {
            let saving = threads.spawn(|| rig.checkpoint(&directory).unwrap());
            let started = Instant::now();
            eventually(|| rig.faults.calls_to("map") > before || started.elapsed() > LONG / 2);
            let early = rig.faults.calls_to("map") - before;
            rig.faults.heal();
            assert_eq!(saving.join().unwrap().tier, SnapshotTier::Device);
            assert_eq!((early, rig.faults.calls_to("map") - before), (1, 1));
        });
    }
    rig.put("w", &noise(3, 17 * MIB));
    rig.restore(&directory).unwrap();
    rig.expect("w", &noise(2, 17 * MIB));
}

#[test]
fn a_small_change_does_not_keep_a_large_guess_for_its_write() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("frozen", &noise(1, 40 * MIB));
    rig.put("trained", &noise(2, MIB));
    rig.checkpoint(&directory).unwrap();
    rig.put("trained", &noise(3, MIB));
    let (before, faults) = (rig.faults.mapped_bytes(0), rig.faults.clone());
    let (tell, told) = std::sync::mpsc::channel();
    let options = CheckpointOptions::new().progress(move |_| tell.send(faults.mapped_bytes(0)).unwrap());
    assert_eq!(rig.checkpoint_with(&directory, &options).unwrap().bytes_written, MIB as u64);
    assert_eq!(told.try_iter().max(), Some(before + 2 * MIB as u64));
}
