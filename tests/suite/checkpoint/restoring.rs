use std::sync::atomic::AtomicBool;

use ctxpool::checkpoint::{RestoreOptions, inspect};
use ctxpool::{Error, KernelSource};

use super::*;

on_both!(
    a_rollback_overwrites_in_place_makes_what_is_missing_and_leaves_the_rest,
    a_checkpoint_opens_on_the_host_and_comes_back_unchanged,
);

fn a_rollback_overwrites_in_place_makes_what_is_missing_and_leaves_the_rest(backend: Backend) {
    for staging in [u64::MAX, MIB as u64, 0] {
        let (rig, directory) = (Rig::on(backend), on_disk());
        let names = ["a", "b", "c", "small", "gone"];
        let data = |seed, at: u64| noise(seed + at, if at < 3 { 700_001 } else { 33 });
        let buffers: Vec<_> = (0..).zip(names).map(|(at, name)| rig.put(name, &data(0, at))).collect();
        let step = Counter::register(&rig, "step");
        step.set(7);
        rig.checkpoint(&directory).unwrap();
        (0..).zip(names).for_each(|(at, name)| _ = rig.put(name, &data(9, at)));
        rig.put("other", &[5; 700]);
        buffers[4].close();
        step.set(8);

        let mapped = rig.faults.mapped_bytes(0);
        let restored = rig.restore_with(&directory, &RestoreOptions::new().staging_limit(staging)).unwrap();
        assert_eq!((restored.generation, restored.buffers, step.get()), (1, 5, 7));
        assert!(restored.addresses_kept() && rig.faults.mapped_bytes(0) == mapped);
        (0..4).for_each(|at| assert!(rig.read(&buffers[at as usize]) == data(0, at)));
        rig.expect("gone", &data(0, 4));
        rig.expect("other", &[5; 700]);
    }
}

fn a_checkpoint_opens_on_the_host_and_comes_back_unchanged(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), on_disk());
    rig.put("a", &noise(1, 600_001));
    rig.put("b", &noise(2, 77));
    rig.checkpoint(&directory).unwrap();
    let host = Rig::on(Backend::Host);
    host.restore(&directory).unwrap();
    host.expect("a", &noise(1, 600_001));
    host.put("b", &noise(3, 77));
    // Only if both back ends take the same fingerprints.
    assert_eq!(host.checkpoint(&directory).unwrap().bytes_written, 77);
    rig.restore(&directory).unwrap();
    rig.expect("b", &noise(3, 77));
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_come_back_even_by_way_of_the_host() {
    let (rig, directory) = (Rig::on(Backend::Cuda), on_disk());
    let ptx = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }\n";
    rig.load_kernel("idle", KernelSource::Ptx(ptx.into())).unwrap();
    rig.checkpoint(&directory).unwrap();
    let host = Rig::on(Backend::Host);
    host.restore(&directory).unwrap();
    host.checkpoint(&directory).unwrap();
    assert_eq!(inspect(&directory, Some(2)).unwrap().kernels, ["idle"]);

    let fresh = Rig::on(Backend::Cuda);
    fresh.restore(&directory).unwrap();
    let (kernel, lease) = (fresh.kernel("idle").unwrap(), fresh.lease(0));
    lease.launch(&crate::kernels::launch(&kernel, [1; 3], [1; 3])).unwrap();
    lease.synchronize().unwrap();
}

#[test]
fn only_a_directory_with_nothing_committed_counts_as_absent() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let missing = directory.path().join("missing");
    std::fs::write(directory.path().join("theirs"), "").unwrap();
    assert!(rig.restore_if_present(&missing).unwrap().is_none() && !missing.exists());
    assert!(rig.restore_if_present(&directory).unwrap().is_none());
    assert_fails(rig.restore(&missing), ErrorKind::Checkpoint, "does not exist");
    assert_fails(rig.restore_if_present(directory.path().join("theirs")), ErrorKind::Checkpoint, "theirs");
    let saved = rig.checkpoint(&directory).unwrap();
    assert_eq!(rig.restore_if_present(&directory).unwrap().unwrap().buffers, 0);
    assert_fails(rig.restore_if_present(&saved.path), ErrorKind::Checkpoint, "the directory above it");
    let third = RestoreOptions::new().generation(3);
    assert_fails(rig.restore_if_present_with(&directory, &third), ErrorKind::Checkpoint, "no generation 3");
    assert_eq!(rig.faults.opened_devices(), [0; 0]);
}

#[test]
fn a_mismatch_or_a_shortage_changes_nothing() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &[1; 4]);
    rig.put("b", &[2; 4]);
    rig.put("c", &noise(1, MIB));
    rig.checkpoint(&directory).unwrap();
    for (dtype, shape) in [(DType::I8, &[4][..]), (DType::U8, &[2, 2])] {
        let other = Rig::on(Backend::Host);
        other.put("a", &[9; 4]);
        other.allocate("b", 0, dtype, shape).unwrap();
        assert_fails(other.restore(&directory), ErrorKind::Checkpoint, "was saved as U8[4]");
        other.expect("a", &[9; 4]);
        assert_eq!(other.buffers().unwrap().len(), 2);
    }
    let small = Rig::with(Runtime::builder().backend(Backend::Host).memory_limit(100_000));
    assert_fails(small.restore(&directory), ErrorKind::OutOfMemory, "no room for 1.0 MiB");
    assert_eq!((small.buffers().unwrap().len(), small.device(0).unwrap().used_bytes()), (0, 0));
}

#[test]
fn buffers_go_to_mapped_devices_or_to_those_that_there_are() {
    let (rig, directory) = (Rig::on_host_devices(3), in_memory());
    (0..3).for_each(|device| _ = rig.put_on(device, &format!("b{device}"), &noise(device as u64, 500)));
    rig.put_on(0, "beside", &[1; 9]);
    rig.checkpoint(&directory).unwrap();

    let two = Rig::on_host_devices(2);
    two.put_on(0, "beside", &[2; 9]);
    let nowhere = RestoreOptions::new().map_device(0, 2);
    assert_fails(two.restore_with(&directory, &nowhere), ErrorKind::InvalidArgument, "no device 2");
    let restored = two.restore_with(&directory, &RestoreOptions::new().map_device(0, 1)).unwrap();
    assert!(restored.relocated.contains(&"b0".into()) && restored.relocated.contains(&"b2".into()));
    assert_eq!(["b0", "b1", "b2", "beside"].map(|name| two.buffer(name).unwrap().device()), [1, 1, 0, 0]);
    two.checkpoint(&directory).unwrap();
    rig.restore(&directory).unwrap();
    for rig in [&two, &rig] {
        (0..3).for_each(|at| rig.expect(&format!("b{at}"), &noise(at, 500)));
        rig.expect("beside", &[1; 9]);
    }
}

#[test]
fn a_buffer_whose_address_is_taken_moves_and_displaces_no_other() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let buffers = ["a", "b", "c"].map(|name| rig.put(name, &[1; 1000]));
    rig.checkpoint(&directory).unwrap();
    buffers.iter().for_each(Buffer::close);
    rig.put("squatter", &[2; 10]);
    assert_eq!(rig.restore(&directory).unwrap().relocated, ["a"]);
    rig.expect("a", &[1; 1000]);
    rig.expect("squatter", &[2; 10]);
}

#[test]
fn a_scope_is_saved_and_restored_on_its_own_under_any_name() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    ["a/w", "a/inner/w", "ab/w"].iter().for_each(|name| _ = rig.put(name, name.as_bytes()));
    let (a, b) = (rig.scope("a").unwrap(), rig.scope("b").unwrap());
    Counter::register(&a, "step").set(3);
    assert_eq!(a.checkpoint(&directory).unwrap().buffers, 2);
    a.close().unwrap();
    assert_fails(a.checkpoint(&directory), ErrorKind::InvalidState, "closed");
    b.restore(&directory).unwrap();
    assert_eq!(rig.buffers().unwrap().keys().collect::<Vec<_>>(), ["ab/w", "b/inner/w", "b/w"]);
    rig.expect("b/inner/w", b"a/inner/w");
    assert_eq!((Counter::register(&rig, "b/step").get(), Counter::register(&rig, "a/step").get()), (3, 0));
}

#[test]
fn state_with_no_owner_is_carried_forward_and_delivered_on_register() {
    let (first, directory) = (Rig::on(Backend::Host), in_memory());
    Counter::register(&first, "step").set(41);
    assert_fails(first.register("step", Arc::<Counter>::default()), ErrorKind::InvalidArgument, "already");
    first.checkpoint(&directory).unwrap();
    let second = Rig::on(Backend::Host);
    second.restore(&directory).unwrap();
    second.checkpoint(&directory).unwrap();

    let third = Rig::on(Backend::Host);
    third.restore(&directory).unwrap();
    assert_fails(
        third.register("step", Arc::new(Callback(|| panic!("unwell")))),
        ErrorKind::Checkpoint,
        "unwell",
    );
    assert_eq!(Counter::register(&third, "step").get(), 41);
    assert!(third.unregister("step").unwrap() && !third.unregister("step").unwrap());
    third.checkpoint(&directory).unwrap();
    assert!(inspect(&directory, None).unwrap().state.is_empty());
}

#[test]
fn a_restore_that_fails_halfway_blocks_checkpoints_until_one_succeeds() {
    let (rig, directory, elsewhere) = (Rig::on(Backend::Host), in_memory(), in_memory());
    let (scope, broken) = (rig.scope("s").unwrap(), Arc::new(AtomicBool::new(false)));
    let flag = broken.clone();
    let state =
        move || if flag.load(SeqCst) { Err(Error::new(ErrorKind::Internal, "unwell")) } else { Ok(()) };
    scope.register("state", Arc::new(Callback(state))).unwrap();
    scope.checkpoint(&directory).unwrap();

    broken.store(true, SeqCst);
    assert_fails(scope.checkpoint(&directory), ErrorKind::Checkpoint, "could not save its state \"s/state\"");
    assert_fails(scope.restore(&directory), ErrorKind::Checkpoint, "unwell");
    broken.store(false, SeqCst);
    assert_fails(scope.checkpoint(&directory), ErrorKind::Checkpoint, "until a restore succeeds");
    assert_fails(rig.checkpoint(&elsewhere), ErrorKind::Checkpoint, "until a restore succeeds");
    rig.scope("t").unwrap().checkpoint(&elsewhere).unwrap();
    scope.restore(&directory).unwrap();
    assert_eq!(scope.checkpoint(&directory).unwrap().generation, 2);
}
