//! Checkpoints with the option `compress`.

use std::fs;

use ctxpool::checkpoint::{RestoreOptions, inspect, verify};

use super::*;

fn compressed() -> CheckpointOptions {
    CheckpointOptions::new().compress(true)
}

/// Makes a BF16 buffer whose upper bytes have eight values, so that it can shrink to 11 bits in 16.
fn put_weights(rig: &Rig, name: &str, seed: u64, count: usize) -> Vec<u8> {
    let mut bytes = noise(seed, 2 * count);
    bytes.iter_mut().skip(1).step_by(2).for_each(|upper| *upper = (*upper & 0x83) | 0x3c);
    let buffer = rig.get_or_allocate(name, 0, DType::BF16, &[count as u64]).unwrap();
    rig.lease(0).upload(&buffer, &bytes).unwrap();
    bytes
}

on_both!(a_compressed_checkpoint_is_smaller_and_restores_from_every_tier);

fn a_compressed_checkpoint_is_smaller_and_restores_from_every_tier(backend: Backend) {
    for (tier, options) in tiers() {
        let (rig, directory) = (Rig::on(backend), on_disk());
        let weights = put_weights(&rig, "weights", 1, 1_600_001);
        rig.put("odd", &noise(2, 1001));
        rig.put("none", &[]);
        let saved = rig.checkpoint_with(&directory, &options.compress(true)).unwrap();
        let on_disk: u64 = shards(&saved.path).iter().map(|it| it.metadata().unwrap().len()).sum();
        assert_eq!((saved.tier, saved.bytes_written + 2 * 4096), (tier, on_disk));
        assert!(on_disk < saved.bytes * 70 / 100, "{on_disk} of {}", saved.bytes);
        assert!(verify(&directory).unwrap().damage.is_empty());

        // Once by way of spare memory, and once straight into place.
        for limit in [u64::MAX, 0] {
            put_weights(&rig, "weights", 9, 1_600_001);
            rig.buffer("odd").unwrap().close();
            rig.restore_with(&directory, &RestoreOptions::new().staging_limit(limit)).unwrap();
            rig.expect("weights", &weights);
            rig.expect("odd", &noise(2, 1001));
        }
    }
}

#[test]
fn shards_are_reused_only_between_generations_that_are_compressed_alike() {
    let (first, directory) = (Rig::on(Backend::Host), in_memory());
    let weights = put_weights(&first, "weights", 1, 100_000);
    let save = |rig: &Rig, options: &CheckpointOptions| {
        let written = rig.checkpoint_with(&directory, options).unwrap().bytes_written;
        let reader = Rig::on(Backend::Host);
        reader.restore(&directory).unwrap();
        reader.expect("weights", &weights);
        (written, inspect(&directory, None).unwrap().format_version)
    };
    assert_eq!(save(&first, &CheckpointOptions::new()), (200_000, 1));
    let (small, version) = save(&first, &compressed());
    assert!((1..140_000).contains(&small) && version == 2, "{small}");

    let next = Rig::on(Backend::Host);
    next.restore(&directory).unwrap();
    assert_eq!(save(&next, &compressed()), (0, 2));
    let no_links = inject(directory.path(), |action, _| match action {
        "link" => Err(std::io::ErrorKind::Unsupported.into()),
        _ => Ok(()),
    });
    assert_eq!(save(&next, &compressed()), (small, 2));
    drop(no_links);
    assert_eq!(save(&next, &CheckpointOptions::new()), (200_000, 1));
    next.close().unwrap();
    assert_eq!(numbers(&directory), [4, 5]);
    assert_no_debris(&directory);
}

#[test]
fn a_damaged_frame_changes_nothing_and_is_not_linked_again() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    put_weights(&rig, "weights", 1, 300_000);
    let shard = shards(&rig.checkpoint_with(&directory, &compressed()).unwrap().path).remove(0);
    let mut bytes = fs::read(&shard).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&shard, bytes).unwrap();
    let live = put_weights(&rig, "weights", 2, 300_000);
    assert_fails(rig.restore(&directory), ErrorKind::Checkpoint, "the checksum of a frame");
    rig.expect("weights", &live);
    assert_eq!(verify(&directory).unwrap().damage.len(), 1);

    put_weights(&rig, "weights", 1, 300_000);
    rig.checkpoint_with(&directory, &compressed()).unwrap();
    assert!(verify(&directory).unwrap().damage.is_empty());
}
