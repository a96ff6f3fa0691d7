//! A process and its replacement, saving to one directory.

use ctxpool::checkpoint::RestoreOptions;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A process that has saved a 1, and another that has restored it.
fn old_and_new() -> (Rig, Rig, TempDir) {
    let (old, new, directory) = (Rig::on(Backend::Host), Rig::on(Backend::Host), in_memory());
    save(&old, &directory, 1).unwrap();
    new.restore(&directory).unwrap();
    (old, new, directory)
}

fn save(rig: &Rig, directory: &TempDir, value: u8) -> Result<u64> {
    rig.put("w", &[value]);
    rig.checkpoint(directory).map(|saved| saved.generation)
}

fn newest(directory: &TempDir) -> u8 {
    let reader = Rig::on(Backend::Host);
    reader.restore(directory).unwrap();
    reader.read(&reader.buffer("w").unwrap())[0]
}

fn register(rig: &Rig, directory: &TempDir) -> Result<()> {
    rig.checkpoint_every(directory, HOUR, &CheckpointOptions::new()).map(drop)
}

#[test]
fn the_replacement_supersedes_what_the_old_writer_added_since_and_fences_it() {
    for registers in [false, true] {
        let (old, new, directory) = old_and_new();
        (2..6).for_each(|value| _ = save(&old, &directory, value).unwrap());
        assert_eq!(newest(&directory), 5);
        if registers {
            register(&new, &directory).unwrap();
            assert_fails(save(&old, &directory, 6), ErrorKind::Checkpoint, "a newer writer");
        }
        assert_eq!(save(&new, &directory, 10).unwrap(), 6);
        assert_fails(save(&old, &directory, 7), ErrorKind::Checkpoint, "a newer writer");
        assert_eq!((save(&new, &directory, 11).unwrap(), newest(&directory)), (7, 11));
    }
}

#[test]
fn a_writer_that_had_only_registered_is_superseded_too() {
    let (_, old, directory) = old_and_new();
    register(&old, &directory).unwrap();
    let new = Rig::on(Backend::Host);
    new.restore(&directory).unwrap();
    save(&old, &directory, 2).unwrap();
    assert_eq!((save(&new, &directory, 3).unwrap(), newest(&directory)), (3, 3));
}

#[test]
fn the_replacement_waits_for_a_save_that_is_under_way() {
    let (old, new, directory) = old_and_new();
    old.put("w", &[2]);
    let slow = SlowDisk::at(&directory);
    let last = old.checkpoint_async(&directory).unwrap();
    slow.await_writer();
    std::thread::scope(|threads| {
        let registering = threads.spawn(|| register(&new, &directory));
        std::thread::sleep(Duration::from_millis(30));
        assert!(!registering.is_finished());
        drop(slow);
        registering.join().unwrap().unwrap();
    });
    assert_eq!((last.wait().unwrap().generation, save(&new, &directory, 3).unwrap()), (2, 3));
}

#[test]
fn a_rollback_by_the_old_writer_does_not_win_it_the_directory_back() {
    let (old, new, directory) = old_and_new();
    old.restore(&directory).unwrap();
    register(&new, &directory).unwrap();
    assert_fails(save(&old, &directory, 2), ErrorKind::Checkpoint, "a newer writer");
    save(&new, &directory, 3).unwrap();
}

#[test]
fn any_other_lineage_is_still_refused() {
    let (_, first, directory) = old_and_new();
    let [sibling, earlier] = [(); 2].map(|()| Rig::on(Backend::Host));
    sibling.restore(&directory).unwrap();
    save(&first, &directory, 2).unwrap();
    assert_fails(save(&sibling, &directory, 3), ErrorKind::Checkpoint, "neither wrote nor restored");
    earlier.restore_with(&directory, &RestoreOptions::new().generation(1)).unwrap();
    assert_fails(save(&earlier, &directory, 3), ErrorKind::Checkpoint, "neither wrote nor restored");

    let (late, elsewhere) = (Rig::on(Backend::Host), in_memory());
    late.restore(&directory).unwrap();
    save(&sibling, &elsewhere, 9).unwrap();
    std::fs::rename(elsewhere.path().join("gen-00000001"), directory.path().join("gen-00000003")).unwrap();
    assert_fails(save(&late, &directory, 4), ErrorKind::Checkpoint, "neither wrote nor restored");
}

#[test]
fn failing_unattended_checkpoints_show_in_health_and_leave_it_healthy() {
    let (old, new, directory) = old_and_new();
    let periodic =
        old.checkpoint_every(&directory, Duration::from_millis(2), &CheckpointOptions::new()).unwrap();
    register(&new, &directory).unwrap();
    eventually(|| old.health().checkpoint_problems.iter().any(|line| line.contains("a newer writer")));
    assert!(old.health().is_healthy() && new.health().checkpoint_problems.is_empty());
    periodic.stop();
    assert_eq!(old.health().checkpoint_problems, [""; 0]);

    let full = inject(directory.path(), |action, _| match action {
        "write" => Err(std::io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    (0..2).for_each(|_| assert!(new.checkpoint_async(&directory).unwrap().wait().is_err()));
    let [line] = &new.health().checkpoint_problems[..] else { panic!("{:?}", new.health()) };
    assert!(line.contains("2 in a row") && line.contains("free some space"), "{line}");
    drop(full);
    save(&new, &directory, 2).unwrap();
    assert_eq!(new.health().checkpoint_problems, [""; 0]);
}

#[test]
fn a_series_with_overwrite_does_not_take_the_directory_back() {
    let (old, new, directory) = old_and_new();
    let overwrite = CheckpointOptions::new().overwrite(true);
    let _series = old.checkpoint_every(&directory, Duration::from_millis(2), &overwrite).unwrap();
    register(&new, &directory).unwrap();
    eventually(|| old.health().checkpoint_problems.iter().any(|line| line.contains("a newer writer")));
    save(&new, &directory, 2).unwrap();
    old.checkpoint_with(&directory, &overwrite).unwrap();
}

#[test]
fn a_directory_that_keeps_failing_shows_though_another_works() {
    let (rig, good, bad) = (Rig::on(Backend::Host), in_memory(), in_memory());
    let _full = inject(bad.path(), |action, _| match action {
        "write" => Err(std::io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    for shown in [0, 1] {
        rig.checkpoint_async(&bad).unwrap().wait().unwrap_err();
        save(&rig, &good, 1).unwrap();
        assert_eq!(rig.health().checkpoint_problems.len(), shown);
    }
}
