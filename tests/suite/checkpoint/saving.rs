use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use ctxpool::checkpoint::{RestoreOptions, VerifyOptions, inspect, verify_with};

use super::*;

on_both!(
    every_tier_saves_the_moment_of_the_cut,
    a_snapshot_takes_the_room_there_is_and_gives_it_back,
    an_allocation_waits_for_the_snapshot_rather_than_fails,
    reserved_pinned_memory_is_used_again_and_again,
    only_changed_shards_are_written_even_by_a_new_runtime,
    a_buffer_over_64_mib_is_stored_as_ranges,
    names_are_data_and_never_paths,
);

fn every_tier_saves_the_moment_of_the_cut(backend: Backend) {
    let sizes = [0, 1, 15, 16, 4097, 70_001, 300_000, 400_002, 300_004, 5 * MIB + 3];
    for (tier, options) in tiers() {
        let (rig, directory) = (Rig::on(backend), on_disk());
        let fill = |seed: u64| {
            (0u64..).zip(sizes).for_each(|(at, size)| _ = rig.put(&format!("b{at}"), &noise(seed + at, size)))
        };
        fill(0);
        let slow = (tier != SnapshotTier::WriteThrough).then(|| SlowDisk::at(&directory));
        let pending = rig.checkpoint_async_with(&directory, &options).unwrap();
        fill(100);
        assert!(slow.is_none() || !pending.is_done());
        drop(slow);
        let saved = pending.wait().unwrap();
        let total = sizes.iter().sum::<usize>() as u64;
        assert_eq!((saved.tier, saved.buffers, saved.bytes, saved.bytes_written), (tier, 10, total, total));

        let fresh = Rig::on(backend);
        for rig in [&rig, &fresh] {
            assert_eq!(rig.restore(&directory).unwrap().bytes, total);
            (0..).zip(sizes).for_each(|(at, size)| rig.expect(&format!("b{at}"), &noise(at, size)));
        }
    }
}

fn a_snapshot_takes_the_room_there_is_and_gives_it_back(backend: Backend) {
    let (rig, directory) = (Rig::with(Runtime::builder().backend(backend).memory_limit(7 << 20)), on_disk());
    (0..4).for_each(|at| _ = rig.put(&format!("b{at}"), &noise(at, MIB)));
    let mapped = rig.faults.mapped_bytes(0);
    // Two of the four fit on the device, and the limit on pinned memory holds no more than the others.
    let options = CheckpointOptions::new().pinned_snapshot_limit(2 << 20);
    assert_eq!(rig.checkpoint_with(&directory, &options).unwrap().tier, SnapshotTier::Pinned);
    let options = options.pinned_snapshot_limit(1 << 20).incremental(false);
    assert_eq!(rig.checkpoint_with(&directory, &options).unwrap().tier, SnapshotTier::WriteThrough);
    assert_eq!(rig.faults.mapped_bytes(0), mapped);
    for generation in [1, 2] {
        let fresh = Rig::on(backend);
        fresh.restore_with(&directory, &RestoreOptions::new().generation(generation)).unwrap();
        (0..4).for_each(|at| fresh.expect(&format!("b{at}"), &noise(at, MIB)));
    }
}

fn an_allocation_waits_for_the_snapshot_rather_than_fails(backend: Backend) {
    let (rig, directory) = (Rig::with(Runtime::builder().backend(backend).memory_limit(6 << 20)), on_disk());
    rig.put("a", &noise(1, 2 * MIB));
    let slow = SlowDisk::at(&directory);
    let pending = rig.checkpoint_async(&directory).unwrap();
    std::thread::scope(|threads| {
        let allocation = threads.spawn(|| rig.allocate("b", 0, DType::U8, &[4 << 20]));
        std::thread::sleep(Duration::from_millis(30));
        assert!(!allocation.is_finished());
        drop(slow);
        allocation.join().unwrap().unwrap();
    });
    assert_eq!(pending.wait().unwrap().tier, SnapshotTier::Device);
}

fn reserved_pinned_memory_is_used_again_and_again(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), in_memory());
    rig.put("a", &noise(1, 100_000));
    rig.reserve_pinned(1 << 20).unwrap();
    let pins = rig.faults.calls_to("pin");
    let options = tiers()[1].1.clone().incremental(false);
    (0..3).for_each(|_| assert_eq!(rig.checkpoint_with(&directory, &options).unwrap().tier, tiers()[1].0));
    assert_eq!(rig.faults.calls_to("pin"), pins);
}

fn only_changed_shards_are_written_even_by_a_new_runtime(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), on_disk());
    let mut data = noise(1, MIB);
    ["a", "b", "c"].iter().for_each(|name| _ = rig.put(name, &data));
    rig.checkpoint(&directory).unwrap();
    assert_eq!(rig.checkpoint(&directory).unwrap().bytes_written, 0);
    // The same bytes in another order.
    data.rotate_left(16);
    rig.put("b", &data);
    let saved = rig.checkpoint(&directory).unwrap();
    assert_eq!(saved.bytes_written, MIB as u64);
    assert_eq!(shards(&saved.path).iter().filter(|it| it.metadata().unwrap().nlink() > 1).count(), 2);
    drop(rig);

    let fresh = Rig::on(backend);
    fresh.put("new", &[7; 100]);
    fresh.restore(&directory).unwrap();
    fresh.expect("b", &data);
    fresh.buffer("a").unwrap().close();
    assert_eq!(fresh.checkpoint(&directory).unwrap().bytes_written, 100);
    let unlinked = fresh.checkpoint_with(&directory, &CheckpointOptions::new().incremental(false)).unwrap();
    assert!(shards(&unlinked.path).iter().all(|shard| shard.metadata().unwrap().nlink() == 1));
}

fn a_buffer_over_64_mib_is_stored_as_ranges(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), on_disk());
    let mut data = noise(1, 64 * MIB + 4);
    let buffer = rig.allocate("big", 0, DType::F32, &[data.len() as u64 / 4]).unwrap();
    rig.lease(0).upload(&buffer, &data).unwrap();
    assert_eq!(shards(&rig.checkpoint(&directory).unwrap().path).len(), 3);
    data[64 * MIB] ^= 1;
    rig.lease(0).upload(&buffer, &data).unwrap();
    assert_eq!(rig.checkpoint(&directory).unwrap().bytes_written, 4);
    rig.lease(0).zero(&buffer).unwrap();
    rig.restore(&directory).unwrap();
    rig.expect("big", &data);

    let file = directory.path().join("whole.safetensors");
    rig.export(&file).unwrap();
    let loaded = rig.scope("copy").unwrap().load(&file, 0).unwrap();
    assert!(loaded["big"].shape() == buffer.shape() && rig.read(&loaded["big"]) == data);
}

fn names_are_data_and_never_paths(backend: Backend) {
    let (rig, parent) = (Rig::on(backend), on_disk());
    let directory = parent.path().join("a/b");
    let names =
        ["../../x", "/", "__metadata__", "__metadata__~", "π/層\n\0\"\\😀", "w[0:4]", &"n".repeat(4096)];
    (0..).zip(names).for_each(|(at, name)| _ = rig.put(name, &noise(at, 9)));
    rig.checkpoint(&directory).unwrap();
    let fresh = Rig::on(backend);
    fresh.restore(&directory).unwrap();
    (0..).zip(names).for_each(|(at, name)| fresh.expect(name, &noise(at, 9)));
    assert_eq!((entries(&parent), entries(parent.path().join("a"))), (vec!["a".into()], vec!["b".into()]));
}

#[test]
fn a_write_through_a_raw_pointer_is_not_missed() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let buffer = rig.put("a", &[0; 1000]);
    rig.checkpoint(&directory).unwrap();
    let lease = rig.lease(0);
    // SAFETY: a host device's memory is the process's own, and the checkpoint has drained its streams.
    unsafe { (buffer.address().unwrap() as *mut u8).add(999).write(1) };
    drop(lease);
    assert_eq!(rig.checkpoint(&directory).unwrap().bytes_written, 1000);
}

#[test]
fn buffers_that_stay_the_same_end_up_in_shards_that_stay_the_same() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    (0..300).for_each(|at| _ = rig.put(&format!("b{at}"), &noise(at, 10_000)));
    let step = |seed: u64| {
        (0..300u64).step_by(30).for_each(|at| _ = rig.put(&format!("b{at}"), &noise(seed + at, 10_000)));
        rig.checkpoint(&directory).unwrap().bytes_written
    };
    assert_eq!([1000, 2000, 3000, 4000].map(step), [3_000_000, 3_000_000, 100_000, 100_000]);
    let fresh = Rig::on(Backend::Host);
    fresh.restore(&directory).unwrap();
    (0..300)
        .for_each(|at| fresh.expect(&format!("b{at}"), &noise(at + 4000 * u64::from(at % 30 == 0), 10_000)));
}

#[test]
fn a_scope_that_grows_by_a_buffer_at_a_time_does_not_pile_up_files() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    for at in 0..80 {
        rig.put(&format!("b{at}"), &noise(at, 50));
        assert!(shards(&rig.checkpoint(&directory).unwrap().path).len() <= 33);
    }
    rig.restore(&directory).unwrap();
    (0..80).for_each(|at| rig.expect(&format!("b{at}"), &noise(at, 50)));
}

#[test]
fn where_links_are_refused_unchanged_shards_are_copied() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &noise(1, 5000));
    let _hook = inject(directory.path(), |action, _| match action {
        "link" => Err(std::io::ErrorKind::Unsupported.into()),
        _ => Ok(()),
    });
    (0..3).for_each(|_| assert_eq!(rig.checkpoint(&directory).unwrap().bytes_written, 5000));
    let third = verify_with(&directory, &VerifyOptions::new().generation(3)).unwrap();
    assert!(third.generation == 3 && third.damage.is_empty());
}

#[test]
fn a_restarted_job_cannot_bury_its_progress() {
    let (first, directory) = (Rig::on(Backend::Host), in_memory());
    first.put("a", &[1]);
    first.checkpoint(&directory).unwrap();
    let second = Rig::on(Backend::Host);
    assert_fails(second.checkpoint(&directory), ErrorKind::Checkpoint, "neither wrote nor restored");
    assert_fails(first.scope("s").unwrap().checkpoint(&directory), ErrorKind::Checkpoint, "neither wrote");
    second.restore(&directory).unwrap();
    second.checkpoint(&directory).unwrap();
    assert_fails(first.checkpoint(&directory), ErrorKind::Checkpoint, "a newer writer");
    first.checkpoint_with(&directory, &CheckpointOptions::new().overwrite(true)).unwrap();

    let slow = SlowDisk::at(&directory);
    let pending = first.checkpoint_async(&directory).unwrap();
    let overwrite = CheckpointOptions::new().overwrite(true);
    assert_fails(second.checkpoint_with(&directory, &overwrite), ErrorKind::Checkpoint, "another writer");
    drop(slow);
    assert_eq!(pending.wait().unwrap().generation, 4);
}

#[test]
fn options_set_retention_marks_and_file_modes() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &[1]);
    let save = |options: CheckpointOptions| rig.checkpoint_with(&directory, &options);
    assert_fails(save(CheckpointOptions::new().retain(0)), ErrorKind::InvalidArgument, "at least 1");
    save(CheckpointOptions::new().keep(true)).unwrap();
    (0..4).for_each(|_| _ = save(CheckpointOptions::new().retain(3)).unwrap());
    assert_eq!(numbers(&directory), [1, 3, 4, 5]);

    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    let usual = directory.path().join("usual");
    std::fs::write(&usual, "").unwrap();
    let open = save(CheckpointOptions::new().retain(1).owner_only(false)).unwrap();
    assert_eq!((numbers(&directory), mode(&shards(&open.path)[0])), (vec![1, 6], mode(&usual)));
    assert_eq!(mode(&shards(&save(CheckpointOptions::new()).unwrap().path)[0]), 0o600);
}

#[test]
fn progress_climbs_to_the_total_and_the_manifest_describes_the_process() {
    let (rig, directory) = (Rig::on_host_devices(2), in_memory());
    rig.put_on(1, "s/a", &noise(1, 5 * MIB));
    let _scratch = rig.device(0).unwrap().allocate(DType::F32, &[10]).unwrap();
    Counter::register(&rig, "s/step");
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sink = seen.clone();
    let options = CheckpointOptions::new()
        .progress(move |it| sink.lock().unwrap().push((it.done_bytes, it.total_bytes)));
    rig.scope("s").unwrap().checkpoint_with(&directory, &options).unwrap();
    assert_eq!(*seen.lock().unwrap(), [(2 << 20, 5 << 20), (5 << 20, 5 << 20)]);

    let found = inspect(&directory, None).unwrap();
    assert_eq!(
        (&*found.scope, &*found.backend, found.devices.len(), found.state["step"]),
        ("s", "host", 2, 8)
    );
    assert_eq!((&*found.pools[0].kind, found.pools[0].max_size), ("limited", 8));
    assert_eq!(found.buffers.iter().map(|it| (&*it.name, it.device)).collect::<Vec<_>>(), [("a", 1)]);
}

#[test]
fn closing_waits_for_a_checkpoint_that_is_being_written() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    rig.put("a", &noise(1, 100));
    let slow = SlowDisk::at(&directory);
    let pending = rig.checkpoint_async(&directory).unwrap();
    std::thread::scope(|threads| {
        let closing = threads.spawn(|| rig.close());
        std::thread::sleep(Duration::from_millis(30));
        assert!(!closing.is_finished());
        drop(slow);
    });
    assert_eq!((pending.wait().unwrap().generation, rig.faults.mapped_bytes(0)), (1, 0));
    assert_fails(rig.checkpoint(&directory), ErrorKind::InvalidState, "closed");
}
