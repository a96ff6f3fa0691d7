//! File systems that are not POSIX, each mocked by the operations that it refuses.

use std::io::Error;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// The error with which a mount refuses an action on a path, if it does.
type Mount = fn(&str, &Path) -> Option<i32>;

fn lustre(action: &str, _: &Path) -> Option<i32> {
    (action == "lock").then_some(libc::ENOSYS)
}

fn gcsfuse(action: &str, _: &Path) -> Option<i32> {
    [("link", libc::ENOSYS), ("rename", libc::EMFILE)].iter().find(|it| it.0 == action).map(|it| it.1)
}

fn mountpoint(action: &str, path: &Path) -> Option<i32> {
    let reopens = action == "create" && path.exists();
    (reopens || ["link", "rename", "truncate"].contains(&action)).then_some(libc::EPERM)
}

fn mount(directory: &TempDir, mount: Mount) -> Injected {
    inject(directory.path(), move |action, path| {
        mount(action, path).map(Error::from_raw_os_error).map_or(Ok(()), Err)
    })
}

fn save(rig: &Rig, directory: &TempDir, value: u8) -> Result<u64> {
    rig.put("frozen", &noise(0, MIB));
    rig.put("w", &[value]);
    rig.checkpoint(directory).map(|saved| saved.generation)
}

fn restored(directory: &TempDir) -> (Rig, u8) {
    let rig = Rig::on(Backend::Host);
    rig.restore(directory).unwrap();
    rig.expect("frozen", &noise(0, MIB));
    let value = rig.read(&rig.buffer("w").unwrap())[0];
    (rig, value)
}

#[test]
fn each_mount_saves_retains_and_lets_a_replacement_win() {
    for kind in [lustre, gcsfuse, mountpoint] {
        let (mut old, directory) = (Rig::on(Backend::Host), on_disk());
        let _mount = mount(&directory, kind);
        save(&old, &directory, 0).unwrap();
        for value in 1..3 {
            let (new, _) = restored(&directory);
            save(&old, &directory, 99).unwrap();
            new.checkpoint_every(&directory, HOUR, &CheckpointOptions::new()).unwrap().stop();
            assert_fails(save(&old, &directory, 99), ErrorKind::Checkpoint, "a newer writer");
            save(&new, &directory, value).unwrap();
            std::mem::replace(&mut old, new).close().unwrap();
        }
        old.close().unwrap();
        assert_eq!((numbers(&directory), restored(&directory).1), (vec![4, 5], 2));
        assert_no_debris(&directory);
    }
}

#[test]
fn a_save_to_a_mounted_bucket_that_stops_at_any_operation_leaves_a_whole_generation() {
    let (mut rig, directory, mut value) = (Rig::on(Backend::Host), in_memory(), 0);
    (0..2).for_each(|_| _ = save(&rig, &directory, value).unwrap());
    for last in 0.. {
        let count = Arc::new(AtomicU64::new(0));
        let seen = count.clone();
        let dying = inject(directory.path(), move |action, path| {
            let code =
                if seen.fetch_add(1, SeqCst) >= last { Some(libc::ESTALE) } else { gcsfuse(action, path) };
            code.map(Error::from_raw_os_error).map_or(Ok(()), Err)
        });
        let outcome = save(&rig, &directory, value + 1);
        rig.close().unwrap();
        drop(dying);
        let before = value;
        (rig, value) = restored(&directory);
        assert!(value == before + 1 || (value == before && outcome.is_err()), "at {last}: {outcome:?}");
        assert!(generations(&directory).unwrap().iter().all(|it| it.problem.is_none()), "at {last}");
        if count.load(SeqCst) <= last {
            assert!(last > 30 && outcome.is_ok(), "{last}");
            break;
        }
    }
    assert_no_debris(&directory);
}

#[test]
fn without_locks_a_writer_that_is_overtaken_does_not_commit() {
    for (also_saves, expected) in [(false, (vec![1], 1)), (true, (vec![1, 2], 3))] {
        let (old, directory) = (Rig::on(Backend::Host), Arc::new(in_memory()));
        save(&old, &directory, 1).unwrap();
        let (new, there, writes) = (restored(&directory).0, directory.clone(), AtomicU64::new(0));
        let _mount = inject(directory.path(), move |action, path| {
            if action == "write" && path.ends_with("manifest.json") && writes.fetch_add(1, SeqCst) == 0 {
                new.checkpoint_every(&*there, HOUR, &CheckpointOptions::new()).unwrap().stop();
                if also_saves {
                    save(&new, &there, 3).unwrap();
                }
            }
            lustre(action, path).map(Error::from_raw_os_error).map_or(Ok(()), Err)
        });
        save(&old, &directory, 2).unwrap_err();
        assert_eq!((numbers(&*directory), restored(&directory).1), expected);
    }
}

#[test]
fn a_replacement_that_registers_leaves_a_generation_in_flight_alone() {
    let (old, directory) = (Rig::on(Backend::Host), Arc::new(in_memory()));
    save(&old, &directory, 1).unwrap();
    let (new, there) = (restored(&directory).0, directory.clone());
    let _mount = inject(directory.path(), move |action, path| {
        if action == "write" && path.ends_with("manifest.json") {
            let before = entries(path.parent().unwrap());
            new.checkpoint_every(&*there, HOUR, &CheckpointOptions::new()).unwrap().stop();
            assert_eq!(entries(path.parent().unwrap()), before);
        }
        gcsfuse(action, path).or(lustre(action, path)).map(Error::from_raw_os_error).map_or(Ok(()), Err)
    });
    assert_fails(save(&old, &directory, 2), ErrorKind::Checkpoint, "a newer writer");
    assert_eq!(restored(&directory).1, 1);
}

#[test]
fn a_strangers_file_in_a_failed_generation_does_not_commit_it() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    save(&rig, &directory, 1).unwrap();
    let full = mount(&directory, |action, path| {
        gcsfuse(action, path)
            .or((action == "write" && path.ends_with("manifest.json")).then_some(libc::ENOSPC))
    });
    save(&rig, &directory, 2).unwrap_err();
    std::fs::write(directory.path().join("gen-00000002/.fuse_hidden0001"), "").unwrap();
    save(&rig, &directory, 2).unwrap_err();
    drop(full);
    let _mount = mount(&directory, gcsfuse);
    assert_eq!(restored(&directory).1, 1);
    assert_eq!((save(&rig, &directory, 3).unwrap(), restored(&directory).1), (2, 3));
}

#[test]
fn a_mount_that_cannot_commit_is_refused_at_registration() {
    let cannot_rename: Mount = |action, _| (action == "rename").then_some(libc::EXDEV);
    let cannot_delete: Mount =
        |action, path| mountpoint(action, path).or((action == "remove").then_some(libc::EPERM));
    for (kind, advice) in [(cannot_rename, "renames a folder"), (cannot_delete, "cannot remove")] {
        let (rig, directory) = (Rig::on(Backend::Host), in_memory());
        let _mount = mount(&directory, kind);
        assert_fails(
            rig.checkpoint_every(&directory, HOUR, &CheckpointOptions::new()),
            ErrorKind::Checkpoint,
            advice,
        );
        assert_eq!(numbers(&directory), [0; 0]);
    }
}
