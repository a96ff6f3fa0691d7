//! One scope's operations beside another's leases, work and cuts.

use ctxpool::checkpoint::RestoreOptions;

use super::*;
use crate::alone;

on_both!(
    operations_wait_for_their_own_scopes_work_and_not_for_anothers,
    an_escaped_address_keeps_the_device_drain_unless_the_scope_opts_out,
);

fn within(timeout: Duration) -> CheckpointOptions {
    CheckpointOptions::new().timeout(timeout)
}

fn operations_wait_for_their_own_scopes_work_and_not_for_anothers(backend: Backend) {
    // The other tests' runtimes wait for the whole card as they open and close, and the driver holds everyone up for it.
    if backend == Backend::Cuda && alone::child_part().is_none() {
        let test = "checkpoint::scopes::independence::cuda::operations_wait_for_their_own_scopes_work_and_not_for_anothers";
        return alone::run(alone::child(test, "alone"));
    }
    let (rig, directory) = (Rig::on(backend), in_memory());
    let (small, busy, file) =
        (rig.scope("small").unwrap(), rig.scope("busy").unwrap(), directory.path().join("model"));
    let (source, target) = (rig.put("source", &[2; 64]), rig.put("small/w", &[1; 64]));
    small.checkpoint(&directory).unwrap();
    small.restore(&directory).unwrap();

    // One context does the small scope's work, and then the other's.
    let (owner, pool) = (Owner::new("both"), rig.limited_pool(1, 1).unwrap());
    let ctx = pool.acquire_with(&owner, &naming(&small)).unwrap();
    let _own = keep_busy(&rig, &ctx, 1);
    ctx.copy(&source, &target).unwrap();
    drop(ctx);
    let ctx = pool.acquire_with(&owner, &naming(&busy)).unwrap();
    let _others = keep_busy(&rig, &ctx, 40);
    let done = ctx.completion().unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| ctx.synchronize().unwrap());
        small.checkpoint(&directory).unwrap();
        small.export(&file).unwrap();
        rig.hold(&naming(&small)).zero(&target).unwrap();
        small.restore(&directory).unwrap();
        small.load(&file, 0).unwrap();
        rig.expect("small/w", &[2; 64]);
        small.close().unwrap();
        assert!(!done.is_done(), "something waited for the other scope's work");
    });
}

fn an_escaped_address_keeps_the_device_drain_unless_the_scope_opts_out(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), in_memory());
    let careful = rig.scope_with("careful", &ScopeOptions::new().drain_device(false)).unwrap();
    for (scope, drains) in [(careful, 0), (rig.scope("usual").unwrap(), 1)] {
        let buffer = scope.allocate("w", 0, DType::U8, &[4]).unwrap();
        scope.checkpoint(directory.path().join(scope.name())).unwrap();
        buffer.address().unwrap();
        scope.checkpoint(directory.path().join(scope.name())).unwrap();
        assert_eq!(rig.faults.calls_to("synchronize_device"), drains);
    }
}

/// Holds its scope's cut from the moment that it is reached until it is released.
struct Blocking(std::sync::Barrier);

impl Checkpointable for Blocking {
    fn save(&self) -> Result<Vec<u8>> {
        self.0.wait();
        self.0.wait();
        Ok(Vec::new())
    }

    fn restore(&self, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_cut_that_is_waiting_or_held_holds_up_only_related_scopes() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let [waiting, held, free] = ["p/waiting", "p/held", "p/free"].map(|name| rig.scope(name).unwrap());
    let (blocking, path) =
        (Arc::new(Blocking(std::sync::Barrier::new(2))), |name: &str| directory.path().join(name));
    held.register("state", blocking.clone()).unwrap();
    let lease = rig.hold(&naming(&waiting));
    std::thread::scope(|threads| {
        threads.spawn(|| waiting.checkpoint(path("waiting")).unwrap());
        threads.spawn(|| held.checkpoint(path("held")).unwrap());
        blocking.0.wait();
        eventually(|| rig.pool.try_acquire(&Owner::new("probe"), &naming(&waiting)).unwrap().is_none());

        let buffer = free.allocate("w", 0, DType::U8, &[4]).unwrap();
        rig.acquire(&naming(&free).timeout(Duration::ZERO)).unwrap().zero(&buffer).unwrap();
        free.checkpoint(path("free")).unwrap();
        free.restore(path("free")).unwrap();
        let parent = rig.scope("p").unwrap();
        assert_fails(
            parent.checkpoint_with(path("p"), &within(BRIEF)),
            ErrorKind::Checkpoint,
            "of one around or inside it",
        );
        assert_fails(
            held.export_with(path("file"), &within(BRIEF)),
            ErrorKind::Checkpoint,
            "an earlier checkpoint",
        );
        blocking.0.wait();
        drop(lease);
    });
}

#[test]
fn a_timeout_covers_the_scopes_queued_work() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let (scope, buffer) = (rig.scope("a").unwrap(), rig.put("a/w", &[1]));
    scope.checkpoint(&directory).unwrap();
    rig.lease(0).zero(&buffer).unwrap();
    let ctx = rig.lease(0);
    let _work = keep_busy(&rig, &ctx, 60);
    ctx.zero(&buffer).unwrap();
    drop(ctx);
    assert_fails(
        scope.checkpoint_with(&directory, &within(Duration::ZERO)),
        ErrorKind::Checkpoint,
        "queued on the device",
    );
    let brief = RestoreOptions::new().timeout(Duration::ZERO);
    assert_fails(scope.restore_with(&directory, &brief), ErrorKind::Checkpoint, "queued on the device");
    rig.expect("a/w", &[0]);
}

#[test]
fn a_restore_reads_its_files_while_work_goes_on() {
    let (rig, directory) = (Arc::new(Rig::on(Backend::Host)), in_memory());
    rig.put("w", &noise(1, MIB));
    rig.checkpoint(&directory).unwrap();
    let (own, reads) = (rig.clone(), Arc::new(AtomicU64::new(0)));
    let count = reads.clone();
    let _hook = inject(directory.path(), move |action, _| {
        if action == "read" {
            let lease = own.pool.try_acquire(&Owner::new("during"), &AcquireOptions::new()).unwrap();
            lease.expect("a file was read under the cut").zero(&own.buffer("w").unwrap()).unwrap();
            count.fetch_add(1, SeqCst);
        }
        Ok(())
    });
    rig.restore(&directory).unwrap();
    assert!(reads.load(SeqCst) > 1);
    rig.expect("w", &noise(1, MIB));
}

#[test]
fn a_lease_that_needs_a_waiting_restores_memory_gets_it() {
    let (rig, directory) =
        (Rig::with(Runtime::builder().backend(Backend::Host).memory_limit(8 * SIZE)), in_memory());
    rig.put("w", &noise(1, 4 * MIB));
    rig.checkpoint(&directory).unwrap();
    let ctx = rig.lease(0);
    ctx.zero(&rig.buffer("w").unwrap()).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| rig.restore(&directory).unwrap());
        let is_cutting =
            || rig.pool.try_acquire(&Owner::new("probe"), &AcquireOptions::new()).unwrap().is_none();
        threads.spawn(move || eventually(is_cutting)).join().unwrap();
        ctx.device().allocate(DType::U8, &[4 * SIZE]).unwrap();
        drop(ctx);
    });
    rig.expect("w", &noise(1, 4 * MIB));
}

struct Slow;

impl Checkpointable for Slow {
    fn save(&self) -> Result<Vec<u8>> {
        std::thread::sleep(Duration::from_millis(20));
        Ok(Vec::new())
    }

    fn restore(&self, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

#[test]
fn overlapping_cuts_do_not_starve_a_lease_that_names_no_scope() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    for index in 0..12 {
        let scope = rig.scope(&format!("s{index}")).unwrap();
        scope.register("state", Arc::new(Slow)).unwrap();
        scope
            .checkpoint_every(
                directory.path().join(scope.name()),
                Duration::from_micros(1),
                &CheckpointOptions::new(),
            )
            .unwrap();
        std::thread::sleep(Duration::from_millis(2));
    }
    for _ in 0..5 {
        let committed = rig.checkpoint_stats().committed;
        eventually(|| rig.checkpoint_stats().committed > committed + 24);
        rig.acquire(&AcquireOptions::new().timeout(Duration::from_secs(5))).unwrap();
    }
    rig.close().unwrap();
}

#[test]
fn a_thousand_scopes_that_fall_due_together_are_all_saved() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let scopes: Vec<Scope> = (0..1000).map(|index| rig.scope(&format!("s{index}")).unwrap()).collect();
    let due = Instant::now() + Duration::from_secs(1);
    let periodic = |scope: &Scope| {
        scope.allocate("w", 0, DType::U8, &[16]).unwrap();
        let period = due.saturating_duration_since(Instant::now()).max(Duration::from_millis(500));
        scope
            .checkpoint_every(directory.path().join(scope.name()), period, &CheckpointOptions::new())
            .unwrap()
    };
    let timers: Vec<_> = scopes.iter().map(periodic).collect();
    eventually(|| timers.iter().all(|timer| timer.latest().is_some()));
    rig.close().unwrap();
    assert!(timers.iter().all(|timer| timer.latest().unwrap().is_ok()));
}
