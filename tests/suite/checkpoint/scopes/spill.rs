//! The host limit, and the spill folder.

use std::os::unix::fs::{FileExt, PermissionsExt};

use ctxpool::Residency::{Device, Disk, Host};

use super::*;

on_both!(the_coldest_copies_go_to_disk_and_come_back_whole, a_suspension_that_the_host_cannot_hold_spills);

fn spill_files(folder: &Path) -> Vec<PathBuf> {
    let inside = |own: PathBuf| entries(&own).into_iter().map(move |name| own.join(name));
    entries(folder).into_iter().flat_map(|name| inside(folder.join(name))).collect()
}

fn the_coldest_copies_go_to_disk_and_come_back_whole(backend: Backend) {
    let folder = on_disk();
    let rig = Rig::with(holding(1, backend).host_memory_limit(2 * SIZE).spill_to(&folder));
    let models = rig.models::<5>();
    assert_eq!(places(&models), [Disk, Disk, Host, Host, Device]);
    for path in spill_files(folder.path()) {
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&path), mode(path.parent().unwrap())), (0o600, 0o700));
    }
    // The limit covers all pinned memory, and the application's comes before copies.
    let pinned = rig.device(0).unwrap().allocate_pinned(2 * SIZE).unwrap();
    assert_eq!(places(&models), [Disk, Disk, Disk, Disk, Device]);
    assert_fails(
        rig.device(0).unwrap().allocate_pinned(1),
        ErrorKind::OutOfMemory,
        "hostMemoryLimit is 2 MiB",
    );
    drop(pinned);
    (0..5).chain(0..5).for_each(|seed| rig.expect(&format!("m{seed}/w"), &noise(seed, MIB)));
    models.iter().for_each(|model| model.close().unwrap());
    eventually(|| spill_files(folder.path()).is_empty());
}

fn a_suspension_that_the_host_cannot_hold_spills(backend: Backend) {
    let (folder, directory) = (on_disk(), in_memory());
    let rig = Rig::with(Runtime::builder().backend(backend).host_memory_limit(SIZE).spill_to(&folder));
    let content = noise(1, 19 * MIB + 77);
    rig.evictable("m");
    let gone = rig.put("m/gone", &noise(2, 5 * MIB));
    ["plain", "m/w"].iter().for_each(|name| _ = rig.put(name, &content));
    rig.suspend(ctxpool::checkpoint::SuspendLevel::Memory).unwrap();
    assert_eq!((spill_files(folder.path()).len(), rig.faults.mapped_bytes(0)), (2, 0));
    gone.close();
    rig.checkpoint(&directory).unwrap();
    rig.resume().unwrap();
    for _ in 0..2 {
        ["plain", "m/w"].iter().for_each(|name| rig.expect(name, &content));
        rig.restore(&directory).unwrap();
    }
}

#[test]
fn with_a_full_host_and_no_folder_nothing_leaves_and_the_error_says_why() {
    let rig = Rig::with(holding(1, Backend::Host).host_memory_limit(SIZE / 2));
    let [model] = rig.models();
    assert_fails(model.evict().unwrap().wait(), ErrorKind::OutOfMemory, "or set spillTo");
    assert_fails(
        rig.allocate("more", 0, DType::U8, &[SIZE]),
        ErrorKind::OutOfMemory,
        "hostMemoryLimit is 512 KiB",
    );
    assert_eq!(model.residency(), Device);
    rig.expect("m0/w", &noise(0, MIB));
}

#[test]
fn a_full_or_vanished_folder_keeps_the_scope_on_the_device() {
    let parent = on_disk();
    let folder = parent.path().join("spill");
    let rig = Rig::with(holding(1, Backend::Host).host_memory_limit(0).spill_to(&folder));
    let [model] = rig.models();
    for step in ["create", "write", "sync"] {
        let full = move |action: &str, _: &Path| {
            if action == step { Err(std::io::ErrorKind::StorageFull.into()) } else { Ok(()) }
        };
        let _full = inject(&folder, full);
        assert_fails(model.evict().unwrap().wait(), ErrorKind::Driver, "free some space");
        assert_fails(rig.allocate("more", 0, DType::U8, &[SIZE]), ErrorKind::Driver, "\"m0\" cannot leave");
        assert_eq!((model.residency(), spill_files(&folder)), (Device, Vec::new()));
    }
    evict(&model);
    rig.expect("m0/w", &noise(0, MIB));

    // The file that would have let it leave with no copy has gone too.
    std::fs::remove_dir_all(&folder).unwrap();
    assert_fails(model.evict().unwrap().wait(), ErrorKind::Driver, "spill");
    std::fs::create_dir(&folder).unwrap();
    evict(&model);
    rig.expect("m0/w", &noise(0, MIB));
}

#[test]
fn a_damaged_file_never_wakes_and_is_never_saved() {
    let damages: [fn(&Path); 3] = [
        |file| std::fs::File::options().write(true).open(file).unwrap().write_all_at(b"?!", 70_000).unwrap(),
        |file| std::fs::File::options().write(true).open(file).unwrap().set_len(4096).unwrap(),
        |file| std::fs::remove_file(file).unwrap(),
    ];
    for damage in damages {
        let (folder, directory) = (on_disk(), in_memory());
        let rig = Rig::with(holding(1, Backend::Host).host_memory_limit(0).spill_to(&folder));
        let [damaged, _] = rig.models();
        damage(&spill_files(folder.path())[0]);
        assert_fails(
            rig.acquire(&naming(&damaged)),
            ErrorKind::Driver,
            "cannot wake scope \"m0\": its spill file is damaged",
        );
        assert_fails(rig.lease(0).zero(&damaged.buffer("w").unwrap()), ErrorKind::Driver, "damaged");
        assert_fails(rig.checkpoint(&directory), ErrorKind::Driver, "damaged");
        assert_eq!((damaged.residency(), numbers(&directory)), (Disk, vec![]));
        rig.expect("m1/w", &noise(1, MIB));
    }
}
