//! Compressed shards: what goes in comes out, and nothing else does.

use std::fs;

use crc_fast::crc32_iscsi;
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tempfile::{TempDir, tempdir};

use super::*;
use crate::store::folder::GenerationFolder;
use crate::store::frame::{Decoder, Encoder, FrameHead, HEAD, MAX_DATA};
use crate::store::io::{BLOCK, FileSink};
use crate::store::manifest::ShardRecord;
use crate::store::shard::ShardWriter;

/// Like floats: the top byte of each element has a few values, and the others any.
fn weights(random: &mut StdRng, width: usize, count: usize) -> Vec<u8> {
    let mut data = vec![0; width * count];
    random.fill_bytes(&mut data);
    data.iter_mut().skip(width - 1).step_by(width).for_each(|top| *top &= 0x83);
    data
}

/// Writes parts, each a width and its data, in pieces of `piece` bytes.
fn shard_of(parts: &[(usize, Vec<u8>)], piece: usize) -> (TempDir, ShardRecord) {
    let records = parts.iter().map(|(width, data)| PartRecord {
        buffer: "w".into(),
        offset: 0,
        bytes: data.len() as u64,
        crc32c: 0,
        index: 0,
        width: *width,
    });
    let (root, name) = (tempdir().unwrap(), "shard-1-1.compressed");
    let folder = root.path().join("gen-00000001");
    fs::create_dir(&folder).unwrap();
    let mut shard = ShardWriter::create(
        |bytes| Ok(Box::new(FileSink::create(&folder.join(name), Access::Owner, bytes)?)),
        name,
        &[0; BLOCK],
        records.collect(),
        0,
    )
    .unwrap();
    all_of(parts).chunks(piece).for_each(|piece| shard.write(piece).unwrap());
    (root, shard.finish().unwrap().record)
}

fn all_of(parts: &[(usize, Vec<u8>)]) -> Vec<u8> {
    parts.iter().map(|(_, data)| &data[..]).collect::<Vec<_>>().concat()
}

fn read_back(root: &TempDir, record: &ShardRecord, blocks: usize) -> Result<Vec<u8>> {
    let (folder, mut room, mut data) =
        (GenerationFolder::unlocked(root.path(), 1), Aligned::new(blocks * BLOCK), Vec::new());
    let mut reader = ShardReader::open(&folder, record, &mut Aligned::default())?;
    loop {
        match reader.read(&mut room)? {
            0 => return Ok(data),
            count => data.extend_from_slice(&room[..count]),
        }
    }
}

#[test]
fn parts_of_any_widths_and_sizes_come_back_through_pieces_of_any_size() {
    let random = &mut StdRng::seed_from_u64(14);
    for round in 0..24 {
        let part = |random: &mut StdRng| {
            let width = 1 << random.random_range(0..4);
            let count =
                [0, 1, random.random_range(2..3000), MAX_DATA / width + random.random_range(0..3) - 1];
            let count = count[random.random_range(0..4)];
            (width, weights(random, width, count))
        };
        let mut parts: Vec<_> = (0..round % 6).map(|_| part(random)).collect();
        if round == 5 {
            // Its frames span several reads of the file.
            parts.push((4, weights(random, 4, 3 << 19)));
        }
        let (root, record) = shard_of(&parts, [1001, MAX_DATA, usize::MAX][round % 3]);
        assert!(
            read_back(&root, &record, random.random_range(1..200)).unwrap() == all_of(&parts),
            "round {round}"
        );
    }
}

#[test]
fn a_plane_that_does_not_shrink_is_stored_as_it_is() {
    let (random, mut encoder) = (&mut StdRng::seed_from_u64(1), Encoder::new());
    let data = weights(random, 2, 50_000);
    let (frame, low) = (encoder.encode(&data, 2), data.iter().step_by(2).copied().collect::<Vec<_>>());
    assert!(frame[HEAD + 8..].starts_with(&low) && frame.len() < 70_000, "{}", frame.len());
    assert_eq!(encoder.encode(&low, 1).len(), HEAD + 4 + low.len());
    assert!(encoder.encode(&[0; MAX_DATA], 4).len() < 200);
}

#[test]
fn every_changed_byte_of_a_compressed_shard_is_found() {
    let random = &mut StdRng::seed_from_u64(2);
    let (root, mut record) = shard_of(&[(2, weights(random, 2, 100)), (1, vec![5; 90])], 64);
    let path = root.path().join("gen-00000001").join(&record.file);
    let whole = fs::read(&path).unwrap();
    for at in BLOCK..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1 << random.random_range(0..8);
        fs::write(&path, changed).unwrap();
        assert_fails(read_back(&root, &record, 1), "is damaged");
    }
    for (bytes, cause) in
        [(whole.len() - 1, "in the middle of a frame"), (whole.len() + 1, "after its last frame")]
    {
        fs::write(&path, &[&whole[..], &[0]].concat()[..bytes]).unwrap();
        record.frames_bytes = Some((bytes - BLOCK) as u64);
        assert_fails(read_back(&root, &record, 1), cause);
    }
}

fn with_checksum(mut frame: Vec<u8>) -> Vec<u8> {
    let checksum = crc32_iscsi(&frame[4..]);
    frame[..4].copy_from_slice(&checksum.to_le_bytes());
    frame
}

fn decode(frame: &[u8]) -> Result<Vec<u8>, String> {
    let head = FrameHead::parse(frame.first_chunk().unwrap())?;
    let mut data = vec![0; head.data_bytes];
    Decoder::new().decode(head, frame.get(..head.frame_bytes).ok_or("it is cut short")?, &mut data)?;
    Ok(data)
}

#[test]
fn a_frame_that_lies_about_its_size_is_refused_though_its_checksum_matches() {
    let honest = Encoder::new().encode(&[0; 4000], 1).to_vec();
    for (claim, cause) in [
        (3999, "does not expand"),
        (4001, "does not expand"),
        (MAX_DATA as u32 + 1, "cannot hold"),
        (u32::MAX, "cannot hold"),
    ] {
        let mut frame = honest.clone();
        frame[8..12].copy_from_slice(&claim.to_le_bytes());
        let why = decode(&with_checksum(frame)).unwrap_err();
        assert!(why.contains(cause), "{claim}: {why}");
    }
}

#[test]
fn mutated_frames_with_matching_checksums_never_panic() {
    let (random, mut encoder, mut outcomes) = (&mut StdRng::seed_from_u64(3), Encoder::new(), [0; 2]);
    for _ in 0..4000 {
        let (width, count) = (1 << random.random_range(0..4), random.random_range(1..300));
        let mut frame = encoder.encode(&weights(random, width, count), width).to_vec();
        for _ in 0..random.random_range(1..4) {
            let reach = if random.random() { frame.len() } else { HEAD + 4 * width };
            frame[random.random_range(4..reach)] = random.random();
        }
        outcomes[usize::from(decode(&with_checksum(frame)).is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}
