//! Work that starts the instant the cut lifts, while the snapshot is still being copied.

use ctxpool::checkpoint::PendingCheckpoint;
use ctxpool::{AcquireOptions, ScopeOptions};

use super::*;

on_both!(
    readers_go_on_and_writers_wait_before_the_copy_is_even_enqueued,
    a_copy_that_cannot_be_enqueued_lets_the_writers_go,
    no_kind_of_write_gets_into_the_copy,
    a_buffer_that_is_closed_or_evicted_keeps_its_memory_for_the_copy,
    a_pointer_that_is_out_holds_work_and_a_first_one_waits,
    a_block_that_starts_writing_waits_for_the_copy,
    a_broken_promise_is_never_saved,
);

/// A long buffer, which crosses the bus alone, and short ones of odd sizes, which go together.
const SIZES: [usize; 4] = [8 * MIB, 100_003, 4099, 24];

struct Race {
    scope: Scope,
    buffers: Vec<Buffer>,
    options: CheckpointOptions,
    folder: TempDir,
    rig: Rig,
}

fn on_each_tier(backend: Backend, scope: &ScopeOptions, test: impl Fn(&Race)) {
    for (_, options) in tiers().into_iter().take(2) {
        let rig = Rig::on(backend);
        let scope = rig.scope_with("m", scope).unwrap();
        let buffers = SIZES.iter().map(|&size| rig.put(&format!("m/{size}"), &noise(1, size))).collect();
        let race = Race { scope, buffers, options, folder: in_memory(), rig };
        // Compiles the kernel, which would otherwise outlast the race.
        let spare = race.rig.put("spare", &[0; 4]);
        poke(&race.rig, &race.lease(), spare.address().unwrap());
        race.lease().synchronize().unwrap();
        test(&race);
    }
}

impl Race {
    fn lease(&self) -> Lease {
        self.rig.pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new().scope(&self.scope)).unwrap()
    }

    /// Returns while the copy has long to go.
    fn start(&self) -> PendingCheckpoint {
        let on_gpu = self.rig.backend() == Backend::Cuda;
        self.rig.faults.repeat_copies(if on_gpu { 200 } else { 30 });
        self.scope.checkpoint_async_with(&self.folder, &self.options).unwrap()
    }

    #[track_caller]
    fn expect_saved(&self, pending: PendingCheckpoint) {
        pending.wait().unwrap();
        self.rig.faults.heal();
        let other = Rig::on(Backend::Host);
        other.restore(&self.folder).unwrap();
        SIZES.iter().for_each(|&size| other.expect(&size.to_string(), &noise(1, size)));
    }
}

fn readers_go_on_and_writers_wait_before_the_copy_is_even_enqueued(backend: Backend) {
    on_each_tier(backend, &ScopeOptions::new(), |race| {
        let (faults, read) = (&race.rig.faults, [&race.buffers[0]]);
        ["copy", "copy_many"].into_iter().for_each(|method| faults.hold(method));
        let pending = race.start();
        race.lease().interop(&read, &[], |_| Ok(())).unwrap();
        race.lease().synchronize().unwrap();
        std::thread::scope(|threads| {
            let writer = threads.spawn(|| race.lease().zero(&race.buffers[0]).unwrap());
            std::thread::sleep(Duration::from_millis(30));
            let has_waited = !writer.is_finished();
            faults.heal();
            assert!(has_waited);
        });
        race.expect_saved(pending);
    });
}

fn a_copy_that_cannot_be_enqueued_lets_the_writers_go(backend: Backend) {
    on_each_tier(backend, &ScopeOptions::new(), |race| {
        ["copy", "copy_many"].into_iter().for_each(|method| race.rig.faults.fail(method, ErrorKind::Driver));
        let pending = race.start();
        race.lease().zero(&race.buffers[0]).unwrap();
        assert_fails(pending.wait(), ErrorKind::Driver, "injected");
        race.rig.faults.heal();
        race.rig.expect(race.buffers[0].name().unwrap(), &vec![0; SIZES[0]]);
    });
}

fn no_kind_of_write_gets_into_the_copy(backend: Backend) {
    let writes: [fn(&Race, &Lease, &Buffer); 3] = [
        |_, ctx, buffer| ctx.zero(buffer).unwrap(),
        |_, ctx, buffer| ctx.upload(&buffer.slice(3, 5).unwrap(), &[0u8; 5]).unwrap(),
        |race, ctx, buffer| {
            let zeros = race.rig.device(0).unwrap().allocate(DType::U8, buffer.shape()).unwrap();
            ctx.copy(&zeros, buffer).unwrap();
        },
    ];
    for write in writes {
        on_each_tier(backend, &ScopeOptions::new(), |race| {
            let pending = race.start();
            // A lease for each, or all would be behind the first.
            let leases: Vec<_> = race
                .buffers
                .iter()
                .map(|_| race.rig.pool.acquire_with(&Owner::new("writer"), &AcquireOptions::new()).unwrap())
                .collect();
            leases.iter().zip(&race.buffers).for_each(|(ctx, buffer)| write(race, ctx, buffer));
            drop(leases);
            race.expect_saved(pending);
            race.buffers.iter().for_each(|buffer| assert_eq!(race.rig.read(buffer)[3..8], [0; 5]));
        });
    }
}

fn a_buffer_that_is_closed_or_evicted_keeps_its_memory_for_the_copy(backend: Backend) {
    on_each_tier(backend, &ScopeOptions::new(), |race| {
        let pending = race.start();
        race.buffers.iter().for_each(Buffer::close);
        for size in SIZES {
            race.scope.allocate(&format!("next {size}"), 0, DType::U8, &[size as u64]).unwrap();
        }
        race.expect_saved(pending);
    });
    on_each_tier(backend, &ScopeOptions::new().evictable(true), |race| {
        let pending = race.start();
        race.scope.evict().unwrap().wait().unwrap();
        race.expect_saved(pending);
    });
}

fn a_pointer_that_is_out_holds_work_and_a_first_one_waits(backend: Backend) {
    for (drains, is_out) in [(true, true), (false, true), (true, false), (false, false)] {
        on_each_tier(backend, &ScopeOptions::new().drain_device(drains), |race| {
            let early = is_out.then(|| race.buffers[0].address().unwrap());
            let pending = race.start();
            poke(&race.rig, &race.lease(), early.unwrap_or_else(|| race.buffers[0].address().unwrap()));
            race.lease().synchronize().unwrap();
            race.expect_saved(pending);
            assert_eq!(race.rig.read(&race.buffers[0])[..4], [7; 4]);
        });
    }
}

fn a_block_that_starts_writing_waits_for_the_copy(backend: Backend) {
    on_each_tier(backend, &ScopeOptions::new(), |race| {
        let kept: Vec<_> = race.buffers.iter().map(|it| it.retain_for_interop().unwrap()).collect();
        let (pending, ctx, long) = (race.start(), race.lease(), &race.buffers[0]);
        ctx.interop(&[long], &[], |lent| {
            assert_fails(
                lent.start_writing(&[&race.buffers[1]]),
                ErrorKind::InvalidArgument,
                "did not declare",
            );
            lent.start_writing(&[long])?;
            ctx.synchronize()
        })
        .unwrap();
        poke(&race.rig, &ctx, kept[0].address());
        drop(ctx);
        race.expect_saved(pending);
    });
}

fn a_broken_promise_is_never_saved(backend: Backend) {
    let rig = Rig::on(backend);
    let kept = rig.put("w", &noise(1, 8 * MIB)).retain_for_interop().unwrap();
    poke(&rig, &rig.lease(0), rig.put("spare", &[0; 4]).retain_for_interop().unwrap().address());
    let (folder, off_device) = (in_memory(), CheckpointOptions::new().device_snapshot_limit(0));
    let race = || {
        let pending = rig.checkpoint_async_with(&folder, &off_device).unwrap();
        let ctx = rig.lease(0);
        poke(&rig, &ctx, kept.address());
        ctx.synchronize().unwrap();
        drop(ctx);
        pending.wait()
    };
    // The write wins the race unless this thread is kept from running.
    let failure = (0..20).find_map(|round| {
        rig.faults.repeat_copies(1);
        rig.put("w", &noise(10 + round, 8 * MIB));
        rig.faults.repeat_copies(100);
        race().err()
    });
    assert!(failure.unwrap().to_string().contains(r#""w" was written while the checkpoint was copying it"#));

    rig.put("w", &noise(2, 8 * MIB));
    race().unwrap();
    rig.faults.heal();
    rig.restore(&folder).unwrap();
    rig.expect("w", &noise(2, 8 * MIB));
}

#[test]
fn a_checkpoint_that_waits_is_taken_again_after_a_broken_promise() {
    let (rig, folder) = (Rig::on(Backend::Host), in_memory());
    let kept = rig.put("w", &[1; 100]).retain_for_interop().unwrap();
    rig.faults.hold("copy");
    let copies = rig.faults.calls_to("copy");
    std::thread::scope(|threads| {
        let saving = threads.spawn(|| rig.checkpoint(&folder).unwrap());
        eventually(|| rig.faults.calls_to("copy") > copies);
        poke(&rig, &rig.lease(0), kept.address());
        rig.faults.heal();
        assert_eq!(saving.join().unwrap().generation, 1);
    });
    assert_eq!(rig.faults.calls_to("fingerprint"), 2);
    rig.put("w", &[0; 100]);
    rig.restore(&folder).unwrap();
    rig.expect("w", &[&[7; 4][..], &[1; 96]].concat());
}

#[test]
fn state_that_the_checkpoint_drops_last_may_write_a_buffer() {
    struct Tidy(Arc<Rig>);
    impl Checkpointable for Tidy {
        fn save(&self) -> Result<Vec<u8>> {
            std::thread::scope(|threads| threads.spawn(|| self.0.unregister("tidy")).join().unwrap())?;
            Ok(Vec::new())
        }

        fn restore(&self, _: &[u8]) -> Result<()> {
            Ok(())
        }
    }
    impl Drop for Tidy {
        fn drop(&mut self) {
            self.0.lease(0).zero(&self.0.buffer("w").unwrap()).unwrap();
        }
    }
    let (rig, folder) = (Arc::new(Rig::on(Backend::Host)), in_memory());
    rig.put("w", &[1; 100]);
    rig.register("tidy", Arc::new(Tidy(rig.clone()))).unwrap();
    rig.checkpoint(&folder).unwrap();
    rig.expect("w", &[0; 100]);
    rig.restore(&folder).unwrap();
    rig.expect("w", &[1; 100]);
}

#[test]
fn a_block_may_start_writing_while_its_scope_is_waiting_to_leave() {
    let rig = Rig::on(Backend::Host);
    let scope = rig.scope_with("m", &ScopeOptions::new().evictable(true)).unwrap();
    let buffer = rig.put("m/w", &[1]);
    let leaving = rig.lease(0).interop(&[&buffer], &[], |lent| {
        let leaving = std::thread::scope(|threads| threads.spawn(|| scope.evict()).join().unwrap())?;
        std::thread::sleep(Duration::from_millis(50));
        lent.start_writing(&[&buffer]).map(|()| leaving)
    });
    leaving.unwrap().wait().unwrap();
}
