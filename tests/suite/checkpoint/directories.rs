//! Checkpoint directories as people type, mount and fill them.

use std::fs;

use ctxpool::checkpoint::{keep, verify};

use super::*;

#[test]
fn a_url_or_a_shells_shorthand_makes_no_folder() {
    let (rig, base) = (Rig::on(Backend::Host), in_memory());
    let typed = [
        "s3://b/run",
        "S3A://b",
        "hdfs:///run",
        "file:///run",
        "~/run",
        "~me/run",
        "$HOME/run",
        " \"gs://b\"",
        "C:/run",
    ];
    for path in typed.map(|typed| base.path().join(typed)) {
        let (hour, options) = (Duration::from_secs(3600), CheckpointOptions::new());
        for outcome in [
            rig.checkpoint(&path).map(drop),
            rig.checkpoint_every(&path, hour, &options).map(drop),
            rig.restore_if_present(&path).map(drop),
            rig.export(path.join("model")),
            rig.load(&path, 0).map(drop),
            rig.serve("127.0.0.1:0", &path).map(drop),
            generations(&path).map(drop),
        ] {
            assert_fails(outcome, ErrorKind::InvalidArgument, "as the name of a folder");
        }
    }
    assert_eq!(entries(&base), [""; 0]);
    fs::create_dir(base.path().join("~me")).unwrap();
    ["~me/run", "run-12:30", "a~b"]
        .iter()
        .for_each(|meant| _ = rig.checkpoint(base.path().join(meant)).unwrap());
}

#[test]
fn a_generation_that_is_copied_in_under_any_number_is_saved_on_from() {
    for number in 1..6 {
        let (rig, old, new) = (Rig::on(Backend::Host), in_memory(), in_memory());
        rig.put("frozen", &noise(0, MIB));
        rig.put("trained", &noise(0, MIB));
        (0..3).for_each(|_| {
            _ = rig.checkpoint_with(&old, &CheckpointOptions::new().incremental(false)).unwrap()
        });
        fs::rename(old.path().join("gen-00000003"), new.path().join(format!("gen-{number:08}"))).unwrap();
        rig.restore(&new).unwrap();
        for step in 1..4 {
            rig.put("trained", &noise(step, MIB));
            rig.checkpoint(&new).unwrap();
            assert!(verify(&new).unwrap().damage.is_empty());
        }
    }
}

#[test]
fn a_save_does_as_much_beside_many_kept_generations_as_beside_few_and_notices_their_release() {
    let (rig, directory) = (Rig::on(Backend::Host), in_memory());
    let operations_after_keeping = |count| {
        (0..count)
            .for_each(|_| _ = rig.checkpoint_with(&directory, &CheckpointOptions::new().keep(true)).unwrap());
        let operations = Arc::new(AtomicU64::new(0));
        let counted = operations.clone();
        let _hook = inject(directory.path(), move |_, _| Ok(_ = counted.fetch_add(1, SeqCst)));
        rig.checkpoint_with(&directory, &CheckpointOptions::new().keep(true)).unwrap();
        operations.load(SeqCst)
    };
    assert_eq!(operations_after_keeping(20), operations_after_keeping(80));

    keep(&directory, 50, false).unwrap();
    rig.checkpoint(&directory).unwrap();
    assert!(!numbers(&directory).contains(&50));
    fs::remove_file(directory.path().join("gen-00000060/keep")).unwrap();
    (0..14).for_each(|_| _ = rig.checkpoint(&directory).unwrap());
    assert_eq!((numbers(&directory).contains(&60), numbers(&directory).len()), (false, 102));
}

#[test]
fn a_message_quotes_a_bounded_part_of_a_path_and_escapes_it() {
    let rig = Rig::on(Backend::Host);
    let message = |name: &str| rig.restore(Path::new("/nowhere").join(name)).unwrap_err().to_string();
    assert!(message(&"é".repeat(100_000)).len() < 5000);
    assert!(message("a\nb\u{1b}[2J\u{202e}").contains(r"/nowhere/a\nb\u{1b}[2J\u{202e}"));
}
