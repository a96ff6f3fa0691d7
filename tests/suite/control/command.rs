//! The subcommands that need no running process.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use ctxpool::{Backend, DType, Runtime};
use serde_json::json;
use tempfile::TempDir;

use super::{ctxpool, run, wait};

/// Would clear the screen, start a line, and reverse the text after it.
const UNRULY: &str = "a\x1b[2J\n\u{9b}\u{202e}é";

/// A checkpoint directory, its path, and its only generation's.
fn saved() -> (TempDir, String, PathBuf) {
    let (gpu, folder) =
        (Runtime::builder().backend(Backend::Host).open().unwrap(), tempfile::tempdir().unwrap());
    gpu.allocate("weights", 0, DType::F32, &[32, 16]).unwrap();
    gpu.allocate(UNRULY, 0, DType::U8, &[1]).unwrap();
    let (path, generation) =
        (folder.path().display().to_string(), gpu.checkpoint(folder.path()).unwrap().path);
    (folder, path, generation)
}

#[test]
fn inspect_lists_buffers_with_their_names_escaped() {
    let (_folder, path, _) = saved();
    let (table, json) = (run(&["inspect", &path]), run(&["--json", "inspect", &path]));
    table.expect(
        0,
        &["Generation 1: 2 buffers", "weights", "[32, 16]", "2 KiB", r"a\u{1b}[2J\n\u{9b}\u{202e}é"],
    );
    for output in [&table.out, &json.out] {
        assert!(!output.contains(['\x1b', '\u{9b}', '\u{202e}']), "{output:?}");
    }
    let json = json.json(0);
    assert!(json["buffers"].as_array().unwrap().iter().any(|buffer| buffer["name"] == UNRULY), "{json}");
    assert_eq!(json["generations"][0]["number"], 1);
}

#[test]
fn exit_codes_tell_a_whole_checkpoint_from_a_damaged_and_a_missing_one() {
    let (_folder, path, generation) = saved();
    let whole = run(&["verify", &path]);
    whole.expect(0, &["Generation 1 is whole"]);
    assert_eq!(whole.err, "", "there is no bar without a terminal");

    let file = run(&["inspect", &path, "--json"]).json(0)["shards"][0]["file"].as_str().unwrap().to_owned();
    let mut bytes = std::fs::read(generation.join(&file)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::remove_file(generation.join(&file)).unwrap();
    std::fs::write(generation.join(&file), bytes).unwrap();
    run(&["verify", &path]).expect(3, &["DAMAGED", &file]);
    assert_eq!(run(&["verify", &path, "--json"]).json(3)["damage"][0]["file"], file);

    std::fs::remove_file(generation.join("manifest.json")).unwrap();
    for subcommand in ["inspect", "verify"] {
        run(&[subcommand, &path]).expect(3, &["manifest.json"]);
        run(&[subcommand, &path, "--generation", "9"]).expect(4, &["no generation 9"]);
        run(&[subcommand, &format!("{path}/absent")]).expect(4, &["does not exist"]);
        run(&[subcommand, generation.to_str().unwrap()]).expect(1, &["name the directory above it"]);
    }
}

#[test]
fn export_writes_the_file_that_the_scope_would_have() {
    let (gpu, folder) =
        (Runtime::builder().backend(Backend::Host).open().unwrap(), tempfile::tempdir().unwrap());
    let [directory, own, file] =
        ["run", "own", "out/model"].map(|it| format!("{}/{it}", folder.path().display()));
    let pool = gpu.limited_pool(1, 1).unwrap();
    let buffers = [
        ("large", DType::F32, 17 << 20),
        (UNRULY, DType::U8, 3),
        ("none", DType::F16, 0),
        ("z", DType::I64, 70_001),
    ];
    for (name, dtype, count) in buffers {
        let buffer = gpu.allocate(name, 0, dtype, &[count]).unwrap();
        let period: Vec<u8> = (1..=251).collect();
        let bytes = period.repeat(buffer.size_bytes() as usize / 251 + 1);
        pool.acquire(&ctxpool::Owner::this_thread())
            .unwrap()
            .upload(&buffer, &bytes[..buffer.size_bytes() as usize])
            .unwrap();
    }
    gpu.checkpoint(&directory).unwrap();
    gpu.export(&own).unwrap();
    gpu.allocate("later", 0, DType::U8, &[1]).unwrap();
    gpu.checkpoint(&directory).unwrap();

    assert_eq!(run(&["export", &directory, &file, "--json"]).json(0)["buffers"], 5);
    run(&["export", &directory, &file, "--generation", "1"]).expect(0, &["generation 1", "4 buffers"]);
    assert!(std::fs::read(&file).unwrap() == std::fs::read(&own).unwrap());
    assert_eq!(
        std::fs::metadata(&file).unwrap().permissions(),
        std::fs::metadata(&own).unwrap().permissions()
    );
}

#[test]
fn export_makes_plain_safetensors_of_a_compressed_generation() {
    let (gpu, folder) =
        (Runtime::builder().backend(Backend::Host).open().unwrap(), tempfile::tempdir().unwrap());
    let [directory, own, file] =
        ["run", "own", "model"].map(|it| format!("{}/{it}", folder.path().display()));
    let (buffer, values) = (gpu.allocate("w", 0, DType::I32, &[9000]).unwrap(), Vec::from_iter(0..9000));
    gpu.limited_pool(1, 1)
        .unwrap()
        .acquire(&ctxpool::Owner::this_thread())
        .unwrap()
        .upload::<i32>(&buffer, &values)
        .unwrap();
    gpu.checkpoint_with(&directory, &ctxpool::checkpoint::CheckpointOptions::new().compress(true)).unwrap();
    gpu.export(&own).unwrap();
    run(&["inspect", &directory]).expect(0, &["in format 2"]);
    run(&["export", &directory, &file]).expect(0, &["1 buffer"]);
    assert!(std::fs::read(&file).unwrap() == std::fs::read(&own).unwrap());
}

#[test]
fn an_export_that_fails_says_why_and_replaces_nothing() {
    let ((_folder, path, generation), elsewhere) = (saved(), tempfile::tempdir().unwrap());
    let file = format!("{}/model.safetensors", elsewhere.path().display());
    std::fs::write(&file, "old").unwrap();
    let shard = generation.join("shard-00000001-00000.safetensors");
    run(&["export", &path, shard.to_str().unwrap()]).expect(1, &["part of a checkpoint"]);
    run(&["export", &path, &path]).expect(1, &["is a directory"]);
    run(&["export", &path, "hdfs://name/model.safetensors"]).expect(1, &["not a URL"]);
    run(&["export", &path, &file, "--generation", "9"]).expect(4, &["no generation 9"]);

    let mut bytes = std::fs::read(&shard).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&shard, bytes).unwrap();
    run(&["export", &path, &file]).expect(3, &["is damaged"]);
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "old");
    assert_eq!(elsewhere.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let (_folder, path, _) = saved();
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: this only writes the two descriptors, which the files then own.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    };
    let mut command = ctxpool(&["verify", &path]);
    wait(command.env("TERM", "xterm").stderr(terminal.try_clone().unwrap()).spawn().unwrap()).expect(0, &[]);
    // Other tests' children may have inherited the terminal, so its end is marked rather than awaited.
    std::io::Write::write_all(&mut &terminal, b"\0").unwrap();
    let mut drawn = Vec::new();
    while drawn.last() != Some(&0) {
        drawn.push(1);
        screen.read_exact(drawn.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    assert!(String::from_utf8_lossy(&drawn).contains("verifying ["), "{drawn:?}");
}

#[test]
fn wrong_arguments_exit_with_2_and_no_address_is_assumed() {
    run(&[]).expect(2, &["Exit codes"]);
    run(&["status"]).expect(2, &["--address"]);
    run(&["status", "--address", "nowhere"]).expect(2, &["unix:PATH or 127.0.0.1:PORT"]);
    run(&["verify", "x", "--generation", "last"]).expect(2, &["--generation"]);
    assert_eq!(run(&["status", "--json"]).json(2)["exit_code"], 2);
}

#[test]
fn the_doctor_shows_devices_and_their_peer_access() {
    let doctor = |arguments| {
        let settings = [("CTXPOOL_BACKEND", "host"), ("CTXPOOL_HOST_DEVICES", "2")];
        wait(ctxpool(arguments).envs(settings).spawn().unwrap())
    };
    doctor(&["doctor"]).expect(0, &["host back end", "PEER ACCESS", "from 1", "cusolver"]);
    let json = doctor(&["doctor", "--json"]).json(0);
    assert_eq!(
        (&json["peer_access"], &json["full_suspend"]),
        (&json!([[true, true], [true, true]]), &json!(false))
    );
}

#[test]
fn the_doctor_says_what_to_do_when_there_is_no_gpu() {
    let mut doctor = ctxpool(&["doctor"]);
    doctor.env("CTXPOOL_BACKEND", "auto").env("CUDA_VISIBLE_DEVICES", "");
    wait(doctor.spawn().unwrap())
        .expect(3, &["Problem: ", "NVIDIA driver", "nvidia-smi", "CTXPOOL_BACKEND=host"]);
}
