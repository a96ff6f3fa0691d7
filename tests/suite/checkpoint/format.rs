use std::fs;

use ctxpool::KernelSource;
use ctxpool::checkpoint::verify;
use safetensors::SafeTensors;

use super::*;

on_both!(a_format_1_checkpoint_still_opens, a_format_2_checkpoint_still_opens);

macro_rules! fixture {
    ($folder:literal: $($name:literal),+) => {
        [$(($name, &include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/", $folder, "/", $name))[..])),+]
    };
}
pub(super) use fixture;

/// These files must never be written again: they stand for every checkpoint that users already have.
fn a_format_1_checkpoint_still_opens(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), on_disk());
    let generation = directory.path().join("gen-00000002");
    fs::create_dir(&generation).unwrap();
    let files = fixture!(
        "format-1/gen-00000002":
        "manifest.json",
        "shard-00000001-00000.safetensors",
        "shard-00000002-00000.safetensors",
        "shard-00000002-00001.safetensors"
    );
    files.iter().for_each(|(name, bytes)| fs::write(generation.join(name), bytes).unwrap());
    assert!(verify(&directory).unwrap().damage.is_empty());

    // The second time round, it is what this code has made of it.
    for generation in [2, 3] {
        assert_eq!(rig.restore(&directory).unwrap().generation, generation);
        let found = rig.buffers().unwrap().into_iter();
        let found: Vec<_> =
            found.map(|(name, it)| (name, it.dtype(), it.shape().to_vec(), rig.read(&it))).collect();
        let weights = [1f32, 2., 3., 4., 5., 6.].map(f32::to_le_bytes).concat();
        let expected = [
            ("__metadata__".to_owned(), DType::U8, vec![3], vec![7, 8, 9]),
            ("empty".into(), DType::BF16, vec![0, 4], vec![]),
            ("layer/权重".into(), DType::F32, vec![2, 3], weights),
            ("ranged".into(), DType::I16, vec![4, 6], (0..48).collect()),
        ];
        assert_eq!(found, expected);
        rig.checkpoint(&directory).unwrap();
    }
    assert_eq!(Counter::register(&rig, "step").get(), 42);
    let source = KernelSource::Cuda("extern \"C\" __global__ void idle() {}".into());
    assert_eq!(*rig.kernel("idle").unwrap().source(), source);
}

/// Nor must these.
fn a_format_2_checkpoint_still_opens(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), on_disk());
    let generation = directory.path().join("gen-00000001");
    fs::create_dir(&generation).unwrap();
    let files = fixture!("format-2/gen-00000001": "manifest.json", "shard-00000001-00000.compressed");
    files.iter().for_each(|(name, bytes)| fs::write(generation.join(name), bytes).unwrap());
    assert_eq!(rig.restore(&directory).unwrap().buffers, 5);
    let expected = [
        ("bytes", DType::U8, vec![7, 8, 9]),
        ("empty", DType::F16, vec![]),
        ("floats", DType::F32, (0..1000).flat_map(|it| (it as f32).sqrt().to_le_bytes()).collect()),
        ("ids", DType::I64, (0..100i64).flat_map(i64::to_le_bytes).collect()),
        (
            "two frames",
            DType::BF16,
            (0..140_000u32).flat_map(|it| (0x3f80 + (it / 1000) as u16).to_le_bytes()).collect(),
        ),
    ];
    for (name, dtype, bytes) in expected {
        assert_eq!(rig.buffer(name).unwrap().dtype(), dtype);
        rig.expect(name, &bytes);
    }
    assert_eq!(Counter::register(&rig, "step").get(), 42);
}

/// Leaves the checkpoint in `SAMPLE_CHECKPOINT` if that is set, for Python's safetensors to read as well.
#[test]
fn every_shard_is_plain_safetensors() {
    use DType::*;
    let (rig, scratch) = (Rig::on(Backend::Host), on_disk());
    let directory = std::env::var_os("SAMPLE_CHECKPOINT").map_or(scratch.path().to_owned(), PathBuf::from);
    let dtypes = [
        Bool, U8, I8, F8E5M2, F8E4M3, F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz, I16, U16, F16, BF16, I32, U32, F32,
        C64, F64, I64, U64,
    ];
    for dtype in dtypes {
        for shape in [&[][..], &[0, 2], &[3, 5]] {
            let buffer = rig.allocate(&format!("{dtype} {shape:?}"), 0, dtype, shape).unwrap();
            rig.lease(0).upload(&buffer, &noise(1, buffer.size_bytes() as usize)).unwrap();
        }
    }
    ["__metadata__", "π/\"\n😀"].iter().for_each(|name| _ = rig.put(name, &noise(1, 3)));
    rig.allocate("large", 0, F32, &[(16 << 20) + 1]).unwrap();

    let mut names = Vec::new();
    for shard in shards(&rig.checkpoint(&directory).unwrap().path) {
        let bytes = fs::read(shard).unwrap();
        for (name, tensor) in SafeTensors::deserialize(&bytes).unwrap().iter() {
            let offset = tensor.data().as_ptr().addr() - bytes.as_ptr().addr();
            assert!(offset.is_multiple_of(tensor.dtype().bitsize() / 8), "{name} is not aligned");
            assert!(name.starts_with("large[") || tensor.data() == noise(1, tensor.data().len()), "{name}");
            names.push(name.to_owned());
        }
    }
    assert_eq!(names.len(), 3 * dtypes.len() + 2 + 3);
    assert!(
        ["F8_E4M3 [3, 5]", "__metadata__~", "large[16777216:16777217]"]
            .iter()
            .all(|it| names.contains(&it.to_string()))
    );
}
