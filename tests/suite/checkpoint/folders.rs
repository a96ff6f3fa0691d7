//! Models as they lie in a folder, and as they are replaced there.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use super::*;

/// A file in which each tensor is one byte.
pub(super) fn file_of(tensors: &[(&str, u8)], metadata: &[(&str, &str)]) -> Vec<u8> {
    let views = tensors.iter().map(|(name, value)| {
        (*name, TensorView::new(Dtype::U8, vec![1], std::slice::from_ref(value)).unwrap())
    });
    let metadata = metadata.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
    safetensors::serialize(views, Some(metadata)).unwrap()
}

/// Each file has one tensor, and a name that ends in `.json` is an index of those before it since the last index.
fn folder_of(files: &[(&str, &str, u8)]) -> TempDir {
    let (folder, mut homes) = (in_memory(), serde_json::Map::new());
    for &(file, tensor, value) in files {
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if file.ends_with(".json") {
            fs::write(path, serde_json::json!({ "weight_map": std::mem::take(&mut homes) }).to_string())
                .unwrap();
        } else {
            homes.insert(tensor.into(), file.into());
            fs::write(path, file_of(&[(tensor, value)], &[])).unwrap();
        }
    }
    folder
}

/// The tensors and their values, as in `a1 b2`.
fn load(path: impl AsRef<Path>) -> Result<String> {
    let rig = Rig::on(Backend::Host);
    let loaded = rig.load(path, 0)?;
    Ok(loaded
        .iter()
        .map(|(name, buffer)| format!("{name}{}", rig.read(buffer)[0]))
        .collect::<Vec<_>>()
        .join(" "))
}

const SHARDED: [(&str, &str, u8); 3] = [
    ("model-00001-of-00002.safetensors", "a", 1),
    ("model-00002-of-00002.safetensors", "b", 2),
    ("model.safetensors.index.json", "", 0),
];

#[test]
fn a_series_loads_only_whole_whatever_its_naming_scheme() {
    for scheme in [
        "model-0000N-of-00002.safetensors",
        "model_0000N-of-00002.safetensors",
        "model.fp16-0000N-of-00002.safetensors",
        "model-0000N-of-00002.fp16.safetensors",
        "model.safetensors-0000N-of-00002.safetensors",
        "model-N-of-000002.SafeTensors",
    ] {
        let [zeroth, first, second] = ["0", "1", "2"].map(|number| scheme.replace('N', number));
        let (zeroth, first, second) = ((&*zeroth, "z", 0), (&*first, "a", 1), (&*second, "b", 2));
        assert_eq!(load(folder_of(&[first, second])).unwrap(), "a1 b2");
        assert_eq!(load(folder_of(&[zeroth, first, second])).unwrap(), "a1 b2 z0");
        assert_fails(load(folder_of(&[second])), ErrorKind::Checkpoint, "number 1 is missing");
        assert_fails(load(folder_of(&[zeroth, first])), ErrorKind::Checkpoint, "number 2 is missing");
    }
    let mixed = [SHARDED[0], ("model-00002-of-00002.fp16.safetensors", "b", 2)];
    assert_fails(load(folder_of(&mixed)), ErrorKind::Checkpoint, "is missing");
}

#[test]
fn a_variants_index_counts_unless_there_is_a_plain_one() {
    for index in ["model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"] {
        let variant = [("x.safetensors", "a", 5), ("y.safetensors", "b", 6), (index, "", 0)];
        assert_eq!(load(folder_of(&[&SHARDED[..], &variant].concat())).unwrap(), "a1 b2");
        let alone = folder_of(&variant);
        assert_eq!(load(&alone).unwrap(), "a5 b6");
        fs::remove_file(alone.path().join("y.safetensors")).unwrap();
        assert_fails(load(&alone), ErrorKind::Checkpoint, "y.safetensors");
    }
}

#[test]
fn a_file_beside_an_index_has_to_be_a_copy() {
    let beside = |file| folder_of(&[&SHARDED[..], &[file]].concat());
    for ordinary in [
        ("consolidated.safetensors", "renamed", 7),
        ("model.safetensors", "a", 1),
        ("model.fp16.safetensors", "a", 7),
        ("pytorch_model.bin", "a", 7),
        ("model.safetensors.sha256", "a", 7),
        ("checkpoint-500/model.safetensors", "a", 7),
    ] {
        assert_eq!(load(beside(ordinary)).unwrap(), "a1 b2");
    }
    for odd in [
        ("model.safetensors", "a", 7),
        ("consolidated.safetensors", "a", 7),
        ("adapter_model.safetensors", "c", 7),
        ("extra.safetensors.part", "c", 7),
        ("model-00001-of-00002.safetensors.aria2", "c", 7),
        ("2_Dense/model.safetensors", "c", 7),
        ("2_Dense/pytorch_model.bin", "c", 7),
        ("model.v2.safetensors", "a", 7),
    ] {
        let folder = beside(odd);
        assert_fails(load(&folder), ErrorKind::Checkpoint, odd.0.split('/').next().unwrap());
        assert_eq!(load(folder.path().join(SHARDED[2].0)).unwrap(), "a1 b2");
    }
}

#[test]
fn an_index_does_not_vouch_for_a_short_series_nor_need_its_consolidated_file() {
    assert_fails(load(folder_of(&[SHARDED[0], SHARDED[2]])), ErrorKind::Checkpoint, "number 2 is missing");
    let folder = folder_of(&SHARDED);
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    fs::write(folder.path().join("consolidated.safetensors"), pointer).unwrap();
    assert_eq!(load(&folder).unwrap(), "a1 b2");
}

#[test]
fn a_model_that_is_replaced_during_a_load_gives_one_version_or_an_error() {
    let single = [("model.safetensors", "a", 1)];
    for (files, in_place, expected) in
        [(&single[..], false, Some("a1")), (&single, true, None), (&SHARDED, false, None)]
    {
        let folder = folder_of(files);
        let (path, reads) = (folder.path().join(files[0].0), AtomicU64::new(0));
        let after_the_header = move |action: &str, path: &Path| {
            if action == "read" && reads.fetch_add(1, SeqCst) == 2 {
                if !in_place {
                    fs::remove_file(path)?;
                }
                fs::write(path, file_of(&[("a", 9)], &[]))?;
                // The clock may not have ticked since it was first written.
                fs::File::open(path)?.set_modified(std::time::UNIX_EPOCH)?;
            }
            Ok(())
        };
        let _hook = inject(&path, after_the_header);
        match expected {
            Some(expected) => assert_eq!(load(&folder).unwrap(), expected),
            None => assert_fails(load(&folder), ErrorKind::Checkpoint, "changed while it was being loaded"),
        }
    }
}

#[test]
fn metadata_and_tied_names_survive_a_load_a_checkpoint_and_an_export() {
    let (rig, folder) = (Rig::on(Backend::Host), in_memory());
    let file = folder.path().join("model.safetensors");
    fs::write(
        &file,
        file_of(&[("embedding", 1)], &[("head", "embedding"), ("format", "flax"), ("licence", "MIT")]),
    )
    .unwrap();
    let exported = |scope: &Scope| {
        scope.export(&file).unwrap();
        let metadata =
            SafeTensors::read_metadata(&fs::read(&file).unwrap()).unwrap().1.metadata().clone().unwrap();
        let mut entries: Vec<_> = metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
        entries.sort();
        entries.join(" ")
    };
    let [scope, restored] = ["m", "restored"].map(|name| rig.scope(name).unwrap());
    scope.load(&file, 0).unwrap();
    assert_eq!(exported(&rig), "format=pt m/head=m/embedding");
    scope.checkpoint(folder.path().join("saved")).unwrap();
    restored.restore(folder.path().join("saved")).unwrap();
    assert_eq!([exported(&scope), exported(&restored)], ["format=flax head=embedding licence=MIT"; 2]);
    rig.checkpoint(folder.path().join("all")).unwrap();
    let next = Rig::on(Backend::Host);
    next.restore(folder.path().join("all")).unwrap();
    assert_eq!(exported(&next.scope("m").unwrap()), "format=flax head=embedding licence=MIT");
    rig.put("m/head", &[2]);
    assert_eq!(exported(&scope), "format=flax licence=MIT");

    fs::write(&file, file_of(&[("embedding", 2)], &[("version", "2")])).unwrap();
    restored.load(&file, 0).unwrap();
    assert_eq!(exported(&restored), "format=pt version=2");
    restored.restore(folder.path().join("saved")).unwrap();
    assert_eq!(exported(&restored), "format=flax head=embedding licence=MIT");
}

#[test]
fn an_export_keeps_the_permissions_of_the_file_that_it_replaces_unless_told_otherwise() {
    let (rig, folder) = (Rig::on(Backend::Host), in_memory());
    let file = folder.path().join("model.safetensors");
    let mode = |options: CheckpointOptions| {
        rig.export_with(&file, &options).unwrap();
        file.metadata().unwrap().permissions().mode() & 0o777
    };
    assert_eq!(mode(CheckpointOptions::new()), 0o600);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o664)).unwrap();
    assert_eq!(
        [mode(CheckpointOptions::new()), mode(CheckpointOptions::new().owner_only(true))],
        [0o664, 0o600]
    );
}
