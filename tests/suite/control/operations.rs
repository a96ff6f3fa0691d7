//! Operations on a running process: their results, their order, and clients that go away.

use std::process::Child;
use std::time::Duration;

use ctxpool::checkpoint::{self, CheckpointOptions, SuspendLevel};
use ctxpool::{AcquireOptions, Backend, DType, Owner, Pool, PoolOptions};
use serde_json::json;

use super::{Served, eventually, wait};

on_both!(a_scope_is_saved_while_suspended_and_rolled_back_to_a_chosen_generation);

fn kill(mut client: Child) {
    client.kill().unwrap();
    client.wait().unwrap();
}

/// Asks on another thread, since one that holds a lease passes a cut.
fn holds_newcomers(pool: &Pool) -> bool {
    let ask = || pool.try_acquire(&Owner::new("newcomer"), &AcquireOptions::new()).unwrap().is_none();
    std::thread::scope(|threads| threads.spawn(ask).join().unwrap())
}

fn a_scope_is_saved_while_suspended_and_rolled_back_to_a_chosen_generation(backend: Backend) {
    let served = Served::on(backend);
    let (gpu, pool) = (&served.gpu, served.gpu.limited_pool(1, 1).unwrap());
    let [ours, theirs] = ["a/w", "b/w"].map(|name| gpu.allocate(name, 0, DType::I32, &[1]).unwrap());
    let ctx = pool.current_on(&Owner::this_thread(), 0).unwrap();
    let set = |value: i32| [&ours, &theirs].map(|buffer| ctx.upload(buffer, &[value]).unwrap());
    let save = |more: &[&str]| served.run(&[&["checkpoint", "job", "--scope", "a", "--json"], more].concat());

    set(1);
    served.run(&["suspend"]).expect(0, &["Suspended"]);
    let status = served.status();
    assert_eq!(
        (&status["suspended"], &status["devices"][0]["state"]),
        (&json!("memory"), &json!("suspended"))
    );
    assert_eq!(save(&["--keep"]).json(0)["buffers"], 1);
    served.run(&["resume"]).expect(0, &["Resumed"]);
    served.run(&["resume"]).expect(0, &["not suspended"]);
    set(2);
    assert_eq!(
        [save(&[]), save(&["--retain", "1"])].map(|saved| saved.json(0)["generation"].clone()),
        [2, 3]
    );
    let left = checkpoint::generations(served.directory("job")).unwrap();
    assert_eq!(left.iter().map(|generation| generation.number).collect::<Vec<_>>(), [1, 3]);

    served.run(&["restore", "job"]).expect(2, &["a checkpoint of scope \"a\""]);
    served
        .run(&["restore", "job", "--scope", "a", "--generation", "1"])
        .expect(0, &["Restored generation 1"]);
    let values = [&ours, &theirs].map(|buffer| {
        let mut value = [0i32];
        ctx.download(buffer, &mut value).map(|()| value[0]).unwrap()
    });
    assert_eq!(values, [1, 2]);
}

#[test]
fn refusals_have_their_reasons_and_exit_codes() {
    let (served, other) = (Served::on(Backend::Host), Served::on(Backend::Host));
    served.run(&["checkpoint", "../outside"]).expect(2, &["not under the root"]);
    served.run(&["checkpoint", "job", "--scope", "typo"]).expect(2, &["no scope named \"typo\""]);
    assert_eq!(served.run(&["restore", "job", "--json"]).json(4)["exit_code"], 4);

    other.gpu.checkpoint(served.directory("job")).unwrap();
    served.run(&["checkpoint", "job"]).expect(1, &["overwrite"]);
    served.run(&["checkpoint", "job/gen-00000002", "--overwrite"]).expect(1, &["the directory above it"]);
    served.run(&["checkpoint", "job", "--overwrite"]).expect(0, &["Saved generation 2"]);

    let pool = served.gpu.limited_pool(1, 1).unwrap();
    let lease = pool.acquire(&Owner::new("slow worker")).unwrap();
    served.run(&["suspend", "--cut-timeout", "20ms"]).expect(1, &["slow worker"]);
    drop(lease);

    served.faults.poison(0);
    served.run(&["status"]).expect(3, &["POISONED", "device 0 is poisoned"]);
    served.run(&["checkpoint", "job"]).expect(1, &["poisoned"]);
}

#[test]
fn a_checkpoint_from_outside_retains_what_the_application_did_even_after_a_restart() {
    let (first, served) = (Served::on(Backend::Host), Served::on(Backend::Host));
    let job = served.directory("job");
    let left = || checkpoint::generations(&job).unwrap().iter().map(|it| it.number).collect::<Vec<_>>();
    first.gpu.allocate("weights", 0, DType::F32, &[4]).unwrap();
    (0..3).for_each(|_| _ = first.gpu.checkpoint_with(&job, &CheckpointOptions::new().retain(4)).unwrap());
    served.gpu.restore(&job).unwrap();
    (0..2).for_each(|_| served.run(&["checkpoint", "job"]).expect(0, &[]));
    assert_eq!(left(), [2, 3, 4, 5]);
    served.gpu.checkpoint(&job).unwrap();
    served.run(&["checkpoint", "job"]).expect(0, &[]);
    assert_eq!(left(), [6, 7]);
}

#[test]
fn a_damaged_newest_manifest_does_not_cost_the_generations_that_the_application_retains() {
    let served = Served::on(Backend::Host);
    let (job, options) = (served.directory("job"), CheckpointOptions::new().retain(9));
    served.gpu.allocate("weights", 0, DType::F32, &[4]).unwrap();
    let saved = [(); 4].map(|()| served.gpu.checkpoint_with(&job, &options).unwrap());
    std::fs::write(saved[3].path.join("manifest.json"), "").unwrap();
    served.run(&["restore", "job", "--generation", "3"]).expect(0, &[]);
    served.run(&["checkpoint", "job", "--overwrite"]).expect(0, &["Saved generation 5"]);
    assert_eq!(checkpoint::generations(&job).unwrap().len(), 5);
}

#[test]
fn a_checkpoint_that_comes_before_the_application_has_started_commits_nothing() {
    let served = Served::on(Backend::Host);
    let (job, hook) = (served.directory("job"), ["checkpoint", "job", "--continuing"]);
    served.run(&["checkpoint", "job"]).expect(1, &["no named buffers and no state"]);
    served.gpu.allocate("weights", 0, DType::F32, &[4]).unwrap();
    served.run(&hook).expect(1, &["may not have finished starting"]);
    assert!(served.gpu.restore_if_present(&job).unwrap().is_none());
    served.gpu.checkpoint(&job).unwrap();
    served.run(&hook).expect(0, &["Saved generation 2"]);

    let restarted = Served::on(Backend::Host);
    std::fs::rename(&job, restarted.directory("job")).unwrap();
    restarted.gpu.allocate("weights", 0, DType::F32, &[4]).unwrap();
    restarted.run(&["checkpoint", "job"]).expect(1, &["neither wrote nor restored"]);
    restarted.gpu.restore(restarted.directory("job")).unwrap();
    restarted.run(&hook).expect(0, &["Saved generation 3"]);
}

#[test]
fn a_client_that_goes_while_it_waits_lets_held_threads_go_on_and_changes_nothing() {
    let served = Served::on(Backend::Host);
    let pool = served.gpu.pool(PoolOptions::limited(2, 2).name("main")).unwrap();
    let _holds_up_the_cut = pool.acquire(&Owner::new("slow worker")).unwrap();
    let is_held = || holds_newcomers(&pool);
    for request in [&["checkpoint", "job"][..], &["suspend"]] {
        let client = served.start(request);
        eventually(is_held);
        served.run(&["status"]).expect(0, &["holding new leases", "slow worker", "main", request[0]]);
        kill(client);
        eventually(|| !is_held());
    }
    served.run(&["checkpoint", "job", "--timeout", "100ms"]).expect(6, &["within 100ms"]);
    served.await_operations(0);
    assert!(!is_held() && served.gpu.suspend_level().is_none());
    assert!(checkpoint::generations(served.directory("job")).unwrap().is_empty());
}

#[test]
fn a_checkpoint_that_has_begun_is_finished_for_a_client_that_has_gone() {
    let served = Served::on(Backend::Host);
    served.gpu.allocate("weights", 0, DType::F32, &[64]).unwrap();
    served.faults.hold("synchronize_device");
    let client = served.start(&["checkpoint", "job"]);
    eventually(|| served.faults.calls_to("synchronize_device") > 0);
    kill(client);
    assert_eq!(served.status()["operations"][0]["directory"], "job");
    served.faults.heal();
    served.await_operations(0);
    let first = checkpoint::VerifyOptions::new().generation(1);
    assert!(checkpoint::verify_with(served.directory("job"), &first).unwrap().damage.is_empty());
}

#[test]
fn a_suspension_that_has_begun_is_undone_for_a_client_that_has_gone() {
    let served = Served::on(Backend::Host);
    served.gpu.allocate("weights", 0, DType::F32, &[64]).unwrap();
    served.faults.hold("synchronize_device");
    let client = served.start(&["suspend"]);
    eventually(|| served.faults.calls_to("synchronize_device") > 0);
    kill(client);
    // By the time that the server has answered this, it has seen the other connection end.
    served.await_operations(1);
    served.faults.heal();
    served.await_operations(0);
    assert_eq!(served.gpu.suspend_level(), None);
}

#[test]
fn overlapping_operations_queue_up_to_a_cap_that_shuts_out_neither_status_nor_resume() {
    let served = Served::on(Backend::Host);
    served.gpu.checkpoint(served.directory("job")).unwrap();
    served.gpu.suspend(SuspendLevel::Memory).unwrap();
    let queued: Vec<Child> = (0..16).map(|_| served.start(&["restore", "job"])).collect();
    served.await_operations(16);
    served.run(&["checkpoint", "job"]).expect(1, &["16 operations are running or queued"]);
    served.run(&["resume"]).expect(0, &["Resumed"]);
    queued.into_iter().for_each(|client| wait(client).expect(0, &["Restored generation 1"]));
}

#[test]
fn a_suspension_can_end_on_the_applications_demand() {
    let served = Served::on(Backend::Host);
    let pool = served.gpu.limited_pool(1, 1).unwrap();
    served.run(&["suspend", "--level", "FULL", "--resume-on-demand"]).expect(0, &[]);
    assert_eq!(served.gpu.suspend_level(), Some(SuspendLevel::Full));
    pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new().timeout(Duration::from_secs(20)))
        .unwrap();
    assert_eq!(served.gpu.suspend_level(), None);
}

#[test]
fn closing_the_server_drops_an_operation_that_waits() {
    let served = Served::on(Backend::Host);
    let pool = served.gpu.limited_pool(2, 2).unwrap();
    let _holds_up_the_cut = pool.acquire(&Owner::new("slow worker")).unwrap();
    let is_held = || holds_newcomers(&pool);
    let client = served.start(&["checkpoint", "job"]);
    eventually(is_held);
    served.server.close();
    wait(client).expect(5, &["connection was lost"]);
    eventually(|| !is_held());
}

#[test]
fn status_shows_where_each_evictable_scope_is() {
    let served = Served::on(Backend::Host);
    let evictable = ctxpool::ScopeOptions::new().evictable(true);
    let [hot, cold] = ["hot", "cold"].map(|name| served.gpu.scope_with(name, &evictable).unwrap());
    for scope in [&hot, &cold] {
        scope.allocate("w", 0, DType::U8, &[4096]).unwrap();
        scope.evict().unwrap().wait().unwrap();
    }
    hot.pin().unwrap().wait().unwrap();

    let status = served.status();
    let row =
        |at: usize| ["name", "residency", "bytes", "pinned"].map(|field| status["scopes"][at][field].clone());
    assert_eq!(
        json!([row(0), row(1)]),
        json!([["cold", "host", 4096, false], ["hot", "device", 4096, true]])
    );
    assert_eq!([&status["residency"]["evictions"], &status["residency"]["wakes"]], [2, 1]);
    served.run(&["status"]).expect(0, &["EVICTIONS", "cold", "device (pinned)"]);
}

#[test]
fn a_checkpoint_from_outside_is_as_readable_as_the_programs_own_and_status_warns_of_failures() {
    use std::os::unix::fs::PermissionsExt;

    let served = Served::on(Backend::Host);
    served.gpu.allocate("w", 0, DType::I32, &[1]).unwrap();
    let mode = |path: &std::path::Path| path.join("manifest.json").metadata().unwrap().permissions().mode();
    let own =
        |name, options| mode(&served.gpu.checkpoint_with(served.directory(name), &options).unwrap().path);
    let private = own("private", CheckpointOptions::new());
    let shared = own("shared", CheckpointOptions::new().owner_only(false));
    let from_outside =
        |name| mode(served.run(&["checkpoint", name, "--json"]).json(0)["path"].as_str().unwrap().as_ref());
    assert_eq!(["private", "shared", "new"].map(from_outside), [private, shared, shared]);
    served.run(&["checkpoint", "s3://bucket/run"]).expect(2, &["not a URL"]);

    let (often, options) = (Duration::from_millis(2), CheckpointOptions::new());
    served.gpu.checkpoint_every(served.directory("private"), often, &options).unwrap();
    served.gpu.limited_pool(1, 1).unwrap().acquire(&Owner::this_thread()).unwrap().abort();
    eventually(|| served.status()["checkpoint_problems"][0].is_string());
    served
        .run(&["status"])
        .expect(0, &["WARNING: periodic checkpoints of the runtime are failing", "halfway"]);
}
