use std::fs;
use std::io::{Error, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};

use parking_lot::Mutex;
use tempfile::tempdir;

use super::*;
use crate::store::directory::generation_path;
use crate::store::fs::faults::inject;
use crate::store::inspect::{generations, keep};
use crate::store::verify::{VerifyOptions, verify, verify_with};

fn numbers(root: &Path) -> Vec<u64> {
    generations(root).unwrap().iter().map(|generation| generation.number).collect()
}

#[test]
fn shards_of_awkward_sizes_come_back_and_are_plain_safetensors() {
    let root = tempdir().unwrap();
    for bytes in [0, 1, 4095, 4096, 4097, 65_536, (2 << 20) + 13] {
        let data = pattern(3, bytes);
        let shards = save(root.path(), &[], &[("a/β", &data)]).unwrap();
        let (number, found) = read(root.path()).unwrap();
        assert!(found == [&data[..]], "{bytes} bytes");
        let file = fs::read(generation_path(root.path(), number).join(&shards[0].record.file)).unwrap();
        assert!(
            ::safetensors::SafeTensors::deserialize(&file).unwrap().tensor("a/β").unwrap().data() == data
        );
    }
}

#[test]
fn everything_is_synced_before_the_rename_and_the_directory_after_it() {
    let root = tempdir().unwrap();
    save(root.path(), &[], &[]).unwrap();
    let steps = Arc::new(Mutex::new(Vec::new()));
    let (seen, top) = (steps.clone(), root.path().to_owned());
    let _hook = inject(root.path(), move |action, path| {
        let name = if path == top { "root" } else { &path.file_name().unwrap().to_str().unwrap()[..8] };
        if action == "sync" || action == "rename" {
            seen.lock().push(format!("{action} {name}"));
        }
        Ok(())
    });
    save(root.path(), &[], &[("a", b"1")]).unwrap();
    assert_eq!(
        *steps.lock(),
        ["sync shard-00", "sync manifest", "sync .ctxpool", "rename .ctxpool", "sync root"]
    );
}

#[test]
fn an_unchanged_shard_is_linked_or_where_links_are_refused_copied() {
    let root = tempdir().unwrap();
    let data = pattern(1, 70_000);
    let first = save(root.path(), &[], &[("a", &data)]).unwrap();
    let inode =
        |number| generation_path(root.path(), number).join(&first[0].record.file).metadata().unwrap().ino();
    save(root.path(), &first, &[]).unwrap();
    assert_eq!(inode(1), inode(2));

    let refuse = |action: &str, _: &Path| match action {
        "link" => Err(ErrorKind::PermissionDenied.into()),
        _ => Ok(()),
    };
    let _hook = inject(root.path(), refuse);
    save(root.path(), &first, &[]).unwrap();
    assert_ne!(inode(2), inode(3));
    assert!(read(root.path()).unwrap() == (3, vec![data]));
}

#[test]
fn a_file_system_that_balks_at_direct_transfers_gets_buffered_ones() {
    let root = tempdir().unwrap();
    let balk = Mutex::new(false);
    let _hook = inject(root.path(), move |action, _| {
        let mut balk = balk.lock();
        *balk ^= action == "write" || action == "read";
        if *balk { Err(Error::from_raw_os_error(libc::EINVAL)) } else { Ok(()) }
    });
    let data = pattern(1, 300_000);
    save(root.path(), &[], &[("a", &data)]).unwrap();
    assert!(read(root.path()).unwrap() == (1, vec![data]));
}

#[test]
fn any_flipped_byte_is_found_and_its_file_named() {
    let root = tempdir().unwrap();
    let shards = save(root.path(), &[], &[("a", &pattern(1, 40))]).unwrap();
    for name in ["manifest.json", &shards[0].record.file] {
        let path = generation_path(root.path(), 1).join(name);
        let whole = fs::read(&path).unwrap();
        let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
        let put =
            |at: usize, byte| std::os::unix::fs::FileExt::write_all_at(&file, &[byte], at as u64).unwrap();
        // All but the middle of the header's padding.
        for at in (0..whole.len()).filter(|at| !(600..4090).contains(at)) {
            put(at, whole[at] ^ (1 << (at % 8)));
            assert_fails(read(root.path()), name);
            put(at, whole[at]);
        }
    }
    read(root.path()).unwrap();
}

#[test]
fn verify_names_every_damaged_shard_and_none_is_reused() {
    let root = tempdir().unwrap();
    let data = pattern(1, 5000);
    let shards = save(root.path(), &[], &["a", "b", "c", "d"].map(|name| (name, &data[..]))).unwrap();
    let (tell, told) = std::sync::mpsc::channel();
    let options =
        VerifyOptions::new().progress(move |it| tell.send((it.done_bytes, it.total_bytes)).unwrap());
    let (report, last) = (verify_with(root.path(), &options).unwrap(), told.try_iter().last().unwrap());
    assert_eq!((report.files, report.damage.len(), last), (5, 0, (20_000, 20_000)));

    let path = |index: usize| generation_path(root.path(), 1).join(&shards[index].record.file);
    // Rot, which the file system's own record of the file does not show.
    let (mut content, modified) =
        (fs::read(path(0)).unwrap(), path(0).metadata().unwrap().modified().unwrap());
    content[5000] ^= 1;
    fs::write(path(0), content).unwrap();
    fs::File::open(path(0)).unwrap().set_modified(modified).unwrap();
    fs::OpenOptions::new().write(true).open(path(1)).unwrap().set_len(6000).unwrap();
    fs::remove_file(path(2)).unwrap();
    let reusable = || {
        let writer =
            FolderWriter::open(root.path(), Access::Owner, &Sweeper::default(), |_| Ok(false)).unwrap();
        shards.iter().map(|shard| writer.can_reuse(1, shard)).collect::<Vec<_>>()
    };
    assert_eq!(reusable(), [true, false, false, true]);

    let damage = verify(root.path()).unwrap().damage;
    assert_eq!(damage.len(), 3);
    for ((found, shard), word) in
        damage.iter().zip(&shards).zip(["checksum of \"a\"", "truncated", "missing"])
    {
        assert!(found.file == shard.record.file && found.problem.contains(word), "{found:?}");
    }
    assert_eq!(reusable(), [false, false, false, true]);

    (0..2).for_each(|_| drop(save(root.path(), &[], &[]).unwrap()));
    assert_eq!(names(root.path()), [".ctxpool-lock", "gen-00000002", "gen-00000003"]);
}

#[test]
fn a_shard_that_is_a_link_to_elsewhere_is_refused() {
    let (root, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    let shards = save(root.path(), &[], &[("a", b"1")]).unwrap();
    let path = generation_path(root.path(), 1).join(&shards[0].record.file);
    fs::rename(&path, elsewhere.path().join("moved")).unwrap();
    symlink(elsewhere.path().join("moved"), &path).unwrap();
    assert_fails(read(root.path()), "is damaged");
}

#[test]
fn retention_spares_what_is_kept_being_read_or_not_ours() {
    let root = tempdir().unwrap();
    let next = || drop(save(root.path(), &[], &[("a", b"1")]).unwrap());
    fs::write(root.path().join("pages-1.img"), "theirs").unwrap();
    next();
    keep(root.path(), 1, true).unwrap();
    next();
    let reading = OpenGeneration::require(root.path(), Some(2)).unwrap();
    next();
    let note = generation_path(root.path(), 3).join("notes.txt");
    fs::write(&note, "theirs").unwrap();
    (0..3).for_each(|_| next());
    assert_eq!(numbers(root.path()), [1, 2, 5, 6]);
    assert!(generations(root.path()).unwrap()[0].kept);

    drop(reading);
    keep(root.path(), 1, false).unwrap();
    next();
    assert_eq!(numbers(root.path()), [6, 7]);
    assert_eq!(names(note.parent().unwrap()), ["notes.txt"]);
    assert_eq!(fs::read(root.path().join("pages-1.img")).unwrap(), b"theirs");
    assert_fails(keep(root.path(), 3, true), "no generation 3, only [6, 7]");
}

#[test]
fn a_newest_generation_that_lost_all_its_files_is_not_passed_over() {
    let root = tempdir().unwrap();
    (0..2).for_each(|_| drop(save(root.path(), &[], &[]).unwrap()));
    fs::remove_file(generation_path(root.path(), 2).join("manifest.json")).unwrap();
    assert_fails(read(root.path()), "gen-00000002/manifest.json");
    assert!(generations(root.path()).unwrap()[1].problem.is_some());
}

#[test]
fn a_second_writer_is_refused_and_the_next_knows_the_newest_generation() {
    let root = tempdir().unwrap();
    let open = || FolderWriter::open(root.path(), Access::Owner, &Sweeper::default(), |_| Ok(false));
    let first = open().unwrap();
    assert_fails(open(), "another writer");
    assert_eq!(first.last_id().unwrap(), None);
    drop(first);

    save(root.path(), &[], &[("a", b"1")]).unwrap();
    let id = OpenGeneration::require(root.path(), None).unwrap().manifest().unwrap().id;
    assert_eq!(open().unwrap().last_id().unwrap(), Some(id));
    assert_fails(read(&generation_path(root.path(), 1)), "name the directory above it");
}

#[test]
fn files_are_private_to_their_owner() {
    let parent = tempdir().unwrap();
    let root = parent.path().join("new");
    save(&root, &[], &[("a", b"1")]).unwrap();
    let generation = generation_path(&root, 1);
    let files = names(&generation).into_iter().map(|name| generation.join(name));
    for path in files.chain([root.join(".ctxpool-lock"), generation.clone(), root]) {
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0, "{path:?}");
    }
}
