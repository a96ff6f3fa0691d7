//! A step that fails halfway, and callbacks that use the device.

use ctxpool::{AcquireOptions, Error};

use super::*;

fn lease_on(rig: &Rig, scopes: &[&Scope]) -> Lease {
    rig.pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new().scopes(scopes)).unwrap()
}

#[test]
fn a_step_that_fails_or_panics_tears_its_scope_until_a_restore_or_the_users_word() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let [scope, other] = ["a", "b"].map(|name| rig.scope(name).unwrap());
    let w = rig.put("a/w", &[1]);
    lease_on(&rig, &[&scope]).step(|ctx| ctx.upload(&w, &[2u8])).unwrap();
    scope.checkpoint(&directory).unwrap();

    let halfway = |ctx: &ctxpool::Context| {
        ctx.upload(&w, &[3u8]).and(Err::<(), _>(Error::new(ErrorKind::Numerical, "no")))
    };
    assert_fails(lease_on(&rig, &[&scope]).step(halfway), ErrorKind::Numerical, "no");
    assert_eq!([&scope, &other, &*rig.gpu].map(|it| it.is_torn().unwrap()), [true, false, true]);
    let overwrite = CheckpointOptions::new().overwrite(true);
    assert_fails(
        scope.checkpoint_with(&directory, &overwrite),
        ErrorKind::Checkpoint,
        "a step on scope \"a\" failed",
    );
    assert_fails(rig.export(directory.path().join("model")), ErrorKind::Checkpoint, "halfway");
    other.export(directory.path().join("empty")).unwrap();
    scope.load(directory.path().join("empty"), 0).unwrap();
    assert!(scope.is_torn().unwrap());
    scope.restore(&directory).unwrap();
    rig.expect("a/w", &[2]);
    scope.checkpoint(&directory).unwrap();

    let panics = || rig.lease(0).step(|_| -> Result<()> { panic!("asked for by a test") });
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
    other.mark_whole().unwrap();
    assert_fails(other.checkpoint(in_memory()), ErrorKind::Checkpoint, "a step on the runtime");
    rig.mark_whole().unwrap();
    scope.checkpoint(&directory).unwrap();
}

#[test]
fn a_closed_scope_leaves_no_mark_for_the_next_of_its_name() {
    let rig = Rig::on(Backend::Host);
    let [first, second] = ["a", "b"].map(|name| rig.scope(name).unwrap());
    let lease = lease_on(&rig, &[&first, &second]);
    first.close().unwrap();
    let again = rig.scope("a").unwrap();
    lease.abort();
    assert!(!again.is_torn().unwrap() && second.is_torn().unwrap());
    second.close().unwrap();
    assert!(!rig.is_torn().unwrap());
}

#[test]
fn a_progress_listener_that_runs_short_fails_rather_than_wait_for_its_own_checkpoint() {
    for has_regions in [false, true] {
        let rig = Rig::with(
            Runtime::builder()
                .backend(Backend::Host)
                .memory_limit(10 * MIB as u64)
                .set("acquireTimeout", "1h"),
        );
        if has_regions {
            rig.scope_with("model", &ctxpool::ScopeOptions::new().evictable(true)).unwrap();
        }
        rig.put("w", &noise(1, 4 * MIB));
        let (device, refusals, directory) =
            (rig.device(0).unwrap().clone(), Arc::new(AtomicU64::new(0)), in_memory());
        let seen = refusals.clone();
        let listener = move |_| {
            let refused = device
                .allocate(DType::U8, &[3 * MIB as u64])
                .is_err_and(|it| it.kind() == ErrorKind::OutOfMemory);
            seen.fetch_add(u64::from(refused), SeqCst);
        };
        rig.checkpoint_with(&directory, &CheckpointOptions::new().progress(listener.clone())).unwrap();
        assert!(refusals.swap(0, SeqCst) > 0);
        rig.restore_with(&directory, &ctxpool::checkpoint::RestoreOptions::new().progress(listener)).unwrap();
        assert!(refusals.load(SeqCst) > 0);
    }
}

#[test]
fn a_restore_mends_only_the_inner_scopes_that_it_brings_back() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let [early, late] = ["early", "late"].map(|name| rig.scope(name).unwrap());
    rig.put("early/w", &[1]);
    rig.checkpoint(&directory).unwrap();
    rig.put("late/w", &[1]);
    early.mark_torn().and(late.mark_torn()).unwrap();
    rig.restore(&directory).unwrap();
    assert_eq!([&early, &late].map(|scope| scope.is_torn().unwrap()), [false, true]);
}

#[test]
fn state_that_allocates_as_it_is_saved_waits_for_another_scopes_snapshot() {
    struct Hungry(ctxpool::Device);
    impl Checkpointable for Hungry {
        fn save(&self) -> Result<Vec<u8>> {
            self.0.allocate(DType::U8, &[4 * MIB as u64]).map(|_| Vec::new())
        }
        fn restore(&self, _: &[u8]) -> Result<()> {
            Ok(())
        }
    }
    let rig = Rig::with(Runtime::builder().backend(Backend::Host).memory_limit(10 * MIB as u64));
    let ([a, b], directory) = (["a", "b"].map(|name| rig.scope(name).unwrap()), in_memory());
    rig.put("a/w", &noise(1, 4 * MIB));
    b.register("hungry", Arc::new(Hungry(rig.device(0).unwrap().clone()))).unwrap();
    let slow = SlowDisk::at(&directory);
    let pending = a.checkpoint_async(&directory).unwrap();
    slow.await_writer();
    std::thread::scope(|threads| {
        let saving = threads.spawn(|| b.checkpoint(in_memory()));
        std::thread::sleep(Duration::from_millis(50));
        drop(slow);
        saving.join().unwrap().unwrap();
    });
    assert_eq!(pending.wait().unwrap().tier, SnapshotTier::Device);
}
