//! Checkpoints, exports, restores and loads of evictable scopes.

use ctxpool::Residency::{Device, Disk, Host};

use super::*;

on_both!(an_evicted_scope_is_saved_from_its_copy, more_scopes_than_fit_are_saved_and_restored_together);

fn an_evicted_scope_is_saved_from_its_copy(backend: Backend) {
    for place in [Host, Disk] {
        let (directory, limit) = (in_memory(), if place == Host { 1 << 30 } else { 0 });
        let path = |name: &str| directory.path().join(name);
        let rig =
            Rig::with(Runtime::builder().backend(backend).host_memory_limit(limit).spill_to(path("spill")));
        let (model, sizes) = (rig.evictable("m"), [0, 3, 3 * MIB + 5, 70_000]);
        let addresses =
            sizes.map(|size| rig.put(&format!("m/{size}"), &noise(size as u64, size)).address().unwrap());
        let first = model.checkpoint(path("saved")).unwrap();
        evict(&model);
        assert_eq!(
            model.checkpoint(path("saved")).unwrap().bytes_written,
            0,
            "the copy has the same fingerprints"
        );
        assert_eq!(model.checkpoint(path("afresh")).unwrap().bytes_written, first.bytes);
        model.export(path("file")).unwrap();
        assert_eq!((model.residency(), model.residency_stats().wakes), (place, 0));

        model.close().unwrap();
        rig.trim().unwrap();
        assert!(rig.evictable("restored").restore(path("afresh")).unwrap().addresses_kept());
        rig.evictable("loaded").load(path("file"), 0).unwrap();
        for (size, address) in sizes.into_iter().zip(addresses) {
            assert_eq!(rig.buffer(&format!("restored/{size}")).unwrap().address().unwrap(), address);
            ["restored", "loaded"]
                .iter()
                .for_each(|scope| rig.expect(&format!("{scope}/{size}"), &noise(size as u64, size)));
        }
    }
}

fn more_scopes_than_fit_are_saved_and_restored_together(backend: Backend) {
    let (rig, directory, plain_directory) = (Rig::with(holding(2, backend)), in_memory(), in_memory());
    let models = rig.models::<5>();
    rig.put("plain", &[9; 100]);
    let before = places(&models);
    rig.checkpoint(&directory).unwrap();
    assert_eq!(places(&models), before);

    // Saved from plain scopes, one shard holds parts of several.
    let roomy = Rig::on(backend);
    roomy.restore(&directory).unwrap();
    (0..5).for_each(|seed| _ = roomy.put(&format!("m{seed}/small"), &[seed; 7]));
    roomy.checkpoint(&plain_directory).unwrap();

    rig.put("m0/w", &noise(9, MIB));
    rig.buffer("m3/w").unwrap().close();
    rig.put("plain", &[0; 100]);
    assert_eq!(rig.restore(&plain_directory).unwrap().buffers, 11);
    rig.checkpoint(&plain_directory).unwrap();
    for seed in 0..5 {
        rig.expect(&format!("m{seed}/w"), &noise(seed, MIB));
        rig.expect(&format!("m{seed}/small"), &[seed as u8; 7]);
    }
    rig.expect("plain", &[9; 100]);
}

#[test]
fn a_load_makes_room_for_all_of_itself_or_changes_nothing() {
    let (roomy, directory) = (Rig::on(Backend::Host), in_memory());
    let (two, three) = (directory.path().join("two"), directory.path().join("three"));
    (0..2).for_each(|seed| _ = roomy.put(&seed.to_string(), &noise(seed, MIB)));
    roomy.export(&two).unwrap();
    roomy.put("2", &noise(2, MIB));
    roomy.export(&three).unwrap();

    let rig = Rig::with(holding(2, Backend::Host));
    let (models, new) = (rig.models::<2>(), rig.evictable("new"));
    assert_fails(new.load(&three, 0), ErrorKind::OutOfMemory, "no room for 3 MiB");
    assert_eq!(places(&models), [Device; 2]);
    new.load(&two, 0).unwrap();
    assert_eq!(places(&models), [Host; 2]);
    rig.put("new/1", &noise(9, MIB));
    evict(&new);
    new.load(&two, 0).unwrap();
    evict(&new);
    rig.expect("new/1", &noise(1, MIB));
}
