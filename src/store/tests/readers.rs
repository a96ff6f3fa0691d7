use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::tempdir;

use super::*;
use crate::store::directory::{generation_path, is_shard_name};
use crate::store::model::Model;
use crate::store::{model, safetensors};

/// Gives an edited manifest the checksum that it needs to get as far as the parser.
fn sealed(mut text: Vec<u8>) -> Vec<u8> {
    if text.len() >= 38 {
        let checksum = format!("{:08x}", crc_fast::crc32_iscsi(&text[38..]));
        text[30..38].copy_from_slice(checksum.as_bytes());
    }
    text
}

fn sample_manifest() -> &'static str {
    static TEXT: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    TEXT.get_or_init(|| {
        let root = tempdir().unwrap();
        save(root.path(), &[], &[("a", &[1; 10]), ("b", &[2; 20])]).unwrap();
        fs::read_to_string(generation_path(root.path(), 1).join("manifest.json")).unwrap()
    })
}

fn file_of(json: &str, data_bytes: usize) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes(), json.as_bytes(), &vec![0; data_bytes]].concat()
}

fn write_model_file(path: &Path, names: &[&str]) {
    let tensors: Vec<Tensor> = names.iter().map(|name| tensor(name, 4)).collect();
    fs::write(path, [render(&tensors, Default::default()).unwrap(), vec![0; 4 * names.len()]].concat())
        .unwrap();
}

#[test]
fn a_manifest_that_is_not_consistent_is_refused_with_the_reason() {
    for (from, to, reason) in [
        ("shard-00000001-00000", "../gen-00000002/shard-00000001-00000", "not the name of a shard"),
        ("shard-00000001-00000", "/shard-00000001-00000", "not the name of a shard"),
        ("-00001.safe", "-00000.safe", "listed twice"),
        ("\"name\":\"b\"", "\"name\":\"a\"", "listed twice"),
        ("\"buffer\":\"b\"", "\"buffer\":\"c\"", "stored but not listed"),
        ("[10]", "[11]", "do not add up"),
        ("\"bytes\":10", "\"offset\":1,\"bytes\":10", "do not add up"),
        ("[10]", "[4294967296,4294967296]", "overflows"),
        ("\"device\":0", "\"device\":1", "not listed"),
        ("\"U8\"", "\"U7\"", "U7"),
        ("4096", "409600000000", "cannot have a header"),
    ] {
        let text = sealed(sample_manifest().replacen(from, to, 1).into_bytes());
        let why = Manifest::parse(&text).unwrap_err();
        assert!(why.contains(reason), "{to}: {why}");
    }
}

#[test]
fn a_newer_format_and_an_oversized_manifest_are_refused_by_name() {
    let root = tempdir().unwrap();
    let path = root.path().join("manifest.json");
    for text in [&sample_manifest().replacen(":1,", ":3,", 1), "{ \"more\": [], \"format_version\": 3 }"] {
        fs::write(&path, text).unwrap();
        assert_fails(Manifest::read(&path), "format version 3");
    }
    fs::File::create(&path).unwrap().set_len(1 << 40).unwrap();
    assert_fails(Manifest::read(&path), "1 TiB, over the limit of 256 MiB");
}

#[test]
fn a_bad_safetensors_file_is_refused_with_the_reason() {
    let root = tempdir().unwrap();
    let path = root.path().join("model.safetensors");
    let entry = |dtype: &str, shape: &str, from, to| {
        format!(r#"{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{from},{to}]}}"#)
    };
    let (first, second) = (entry("F32", "[1]", 0, 4), entry("F32", "[1]", 4, 8));
    for (content, reason) in [
        (vec![1, 2], "only 2 bytes"),
        (u64::MAX.to_le_bytes().to_vec(), "over the limit"),
        (99_000_000u64.to_le_bytes().to_vec(), "only 0 follow"),
        (b"version 1 of a pointer".to_vec(), "Git LFS"),
        (file_of(&format!(r#"{{"{}":{first}}}"#, "n".repeat(5000)), 4), "at most 4096 bytes"),
        (
            file_of(&format!(r#"{{"a":{}}}"#, entry("F32", &format!("{:?}", [1; 33]), 0, 4)), 4),
            "at most 32 dim",
        ),
        (file_of("[]", 0), "an object of tensors"),
        (file_of(&format!(r#"{{"a":{first}}}"#), 3), "truncated"),
        (file_of(&format!(r#"{{"a":{first}}}"#), 5), "holds 5"),
        (file_of(&format!(r#"{{"a":{second}}}"#), 8), "starts at byte 4"),
        (file_of(&format!(r#"{{"a":{first},"b":{first}}}"#), 4), "starts at byte 0"),
        (file_of(&format!(r#"{{"a":{first},"a":{second}}}"#), 8), "appears twice"),
        (file_of(&format!(r#"{{"a":{}}}"#, entry("F32", "[2]", 0, 4)), 4), "8 bytes"),
        (file_of(&format!(r#"{{"a":{}}}"#, entry("F4", "[8]", 0, 4)), 4), "smaller than a byte"),
    ] {
        fs::write(&path, content).unwrap();
        assert_fails(Model::open(&path), reason);
    }
}

#[test]
fn a_tensor_may_be_called_metadata() {
    let tensors = [tensor("__metadata__", 1), tensor("__metadata__~", 2), tensor("\"\n\0", 0)];
    let header = render(&tensors, Default::default()).unwrap();
    assert_eq!(safetensors::parse(&header[8..], 3).unwrap().tensors, tensors);
    assert_eq!(::safetensors::SafeTensors::deserialize(&[header, vec![0; 3]].concat()).unwrap().len(), 3);
}

#[test]
fn a_sharded_model_is_found_by_its_index_or_its_folder() {
    let root = tempdir().unwrap();
    let [one, two] = [1, 2].map(|part| format!("model-0000{part}-of-00002.safetensors"));
    let found = |path: &Path| -> Vec<String> {
        Model::open(path)
            .unwrap()
            .files
            .into_iter()
            .flat_map(|file| file.tensors)
            .map(|(_, it)| it.name)
            .collect()
    };
    assert_fails(Model::open(root.path()), "no .safetensors file");
    write_model_file(&root.path().join(&one), &["a", "b"]);
    assert_fails(Model::open(root.path()), "1 of the 2 files");
    write_model_file(&root.path().join(&two), &["c"]);
    assert_eq!(found(root.path()), ["a", "b", "c"]);
    write_model_file(&root.path().join("consolidated.safetensors"), &["a"]);
    assert_fails(Model::open(root.path()), "\"a\" is in both");

    let index = root.path().join("model.safetensors.index.json");
    let put_c_in = |home: &str| {
        fs::write(
            &index,
            format!("\u{feff}{{\"weight_map\":{{\"a\":{one:?},\"b\":{one:?},\"c\":{home:?}}}}}"),
        )
    };
    put_c_in(&two).unwrap();
    assert_eq!(found(root.path()), ["a", "b", "c"]);
    assert_eq!(found(&index), ["a", "b", "c"]);
    for (home, reason) in
        [(&*one, "does not hold it"), ("../x", "inside"), ("/x", "inside"), ("x", "cannot open")]
    {
        put_c_in(home).unwrap();
        assert_fails(Model::open(&index), reason);
    }
}

/// Where to cut, how much, and what to put there.
type Edit = (prop::sample::Index, usize, Vec<u8>);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    const WORDS: &[&str] = &[
        "",
        "0",
        "1",
        "9",
        "-1",
        "1e9",
        "4096",
        "9223372036854775807",
        "18446744073709551615",
        "null",
        "\"",
        "[",
        "]",
        "{",
        "}",
        ",",
        "../",
        "/",
        "\\u0000",
        "a",
        "b",
        "\"offset\":5,",
        "F64",
    ];
    let word = prop::sample::select(WORDS).prop_map(|word| word.as_bytes().to_vec());
    vec((any::<prop::sample::Index>(), 0..4usize, prop_oneof![4 => word, 1 => vec(any::<u8>(), 0..3)]), 1..3)
}

fn edited(text: &[u8], edits: Vec<Edit>) -> Vec<u8> {
    let mut text = text.to_vec();
    for (at, cut, insert) in edits {
        let at = at.index(text.len());
        text.splice(at..(at + cut).min(text.len()), insert);
    }
    text
}

// `PROPTEST_CASES` makes these run for longer.
proptest! {
    #![proptest_config(Config {
        cases: Config::default().cases.max(4000),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_mangled_manifest_is_refused_or_consistent(edits in edits()) {
        if let Ok(manifest) = Manifest::parse(&sealed(edited(sample_manifest().as_bytes(), edits))) {
            let stored: u64 = manifest.shards.iter().map(|shard| shard.data_bytes()).sum();
            prop_assert_eq!(stored, manifest.buffers.iter().map(|buffer| buffer.bytes).sum::<u64>());
            for shard in &manifest.shards {
                prop_assert!(is_shard_name(&shard.file) && !shard.file.contains('/'));
                for part in &shard.parts {
                    prop_assert!(part.offset + part.bytes <= manifest.buffers[part.index].bytes);
                }
            }
        }
    }

    #[test]
    fn a_mangled_header_is_read_as_the_reference_reads_it(edits in edits()) {
        let matrix = Tensor { name: "b".into(), dtype: DType::F32, shape: vec![2, 3], bytes: 24 };
        let header = render(&[matrix, tensor("e", 0), tensor("a", 9)], Default::default()).unwrap();
        let json = edited(header[8..].trim_ascii_end(), edits);
        let file = [&(json.len() as u64).to_le_bytes(), &json[..], &[0; 33]].concat();
        let ours = safetensors::parse(&json, 33).map(|contents| contents.tensors);
        prop_assert!(ours.iter().all(|tensors| tensors.iter().map(|it| it.bytes).sum::<u64>() == 33));
        if let (Ok(ours), Ok(theirs)) = (ours, ::safetensors::SafeTensors::deserialize(&file)) {
            prop_assert_eq!(ours.len(), theirs.len());
            for Tensor { name, shape, bytes, .. } in ours {
                let view = theirs.tensor(&name).unwrap();
                let their_shape: Vec<u64> = view.shape().iter().map(|&dim| dim as u64).collect();
                prop_assert_eq!((shape, bytes), (their_shape, view.data().len() as u64));
            }
        }
    }

    #[test]
    fn a_mangled_index_never_points_outside_its_folder(edits in edits()) {
        let text = edited(br#"{"weight_map":{"a":"x.safetensors","b":"sub/y"}}"#, edits);
        for file in model::index::parse_index(&text).unwrap_or_default().values() {
            prop_assert!(!file.starts_with('/') && file.split('/').all(|step| step != ".."));
        }
    }
}
