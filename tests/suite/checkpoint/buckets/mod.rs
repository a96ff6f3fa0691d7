//! Checkpoints in an object store.

mod faults;
mod models;
mod server;

use ctxpool::checkpoint::{RestoreOptions, keep, verify};
use server::{Fate, Server};

use super::format::fixture;
use super::*;

const HOUR: Duration = Duration::from_secs(3600);
/// The two requests of a save that swap the head: it takes an epoch, and commits.
const SWAP: &[&str] = &["PUT ", "ctxpool-head.json"];

fn save(rig: &Rig, url: &str, value: u8) -> Result<u64> {
    rig.put("w", &noise(value.into(), 1000));
    rig.put("step", &[value]);
    rig.checkpoint(url).map(|saved| saved.generation)
}

/// The value that the newest generation was saved with.
fn newest(url: &str) -> u8 {
    let reader = Rig::on(Backend::Host);
    reader.restore(url).unwrap();
    let value = reader.read(&reader.buffer("step").unwrap())[0];
    reader.expect("w", &noise(value.into(), 1000));
    reader.buffer("frozen").iter().for_each(|_| reader.expect("frozen", &noise(1, MIB)));
    value
}

/// A process that has saved a 1, and another that has restored it. Every later generation reuses one shard.
fn old_and_new(url: &str) -> (Arc<Rig>, Arc<Rig>) {
    let [old, new] = [(); 2].map(|()| Arc::new(Rig::on(Backend::Host)));
    old.put("frozen", &noise(1, MIB));
    save(&old, url, 1).unwrap();
    new.restore(url).unwrap();
    (old, new)
}

/// Runs a test on a folder, and in a bucket.
fn on_every_store(test: fn(&str)) {
    test(in_memory().path().to_str().unwrap());
    Server::start().inspect(|server| test(&server.url));
}

#[test]
fn every_store_saves_what_changed_and_brings_it_back() {
    on_every_store(|url| {
        for (compress, (_, options)) in [false, true, false].into_iter().zip(tiers()) {
            let (url, options) =
                (format!("{url}/{compress} é%20/{}", rand::random::<u32>()), options.compress(compress));
            let (first, next) = (Rig::on(Backend::Host), Rig::on(Backend::Host));
            assert!(first.restore_if_present(&url).unwrap().is_none());
            first.put("frozen", &noise(1, 3 * MIB));
            first.put("live", &noise(2, MIB));
            Counter::register(&first, "step").0.store(7, SeqCst);
            assert!(first.checkpoint_with(&url, &options).unwrap().bytes_written > 0);
            assert_eq!(first.checkpoint_with(&url, &options).unwrap().bytes_written, 0);

            next.restore(&url).unwrap();
            for seed in 3..6 {
                next.put("live", &noise(seed, MIB));
                let written =
                    next.checkpoint_async_with(&url, &options).unwrap().wait().unwrap().bytes_written;
                assert!((1..2 * MIB as u64).contains(&written), "{written}");
            }
            first.restore_with(&url, &RestoreOptions::new().generation(4).staging_limit(0)).unwrap();
            first.expect("frozen", &noise(1, 3 * MIB));
            first.expect("live", &noise(4, MIB));
            assert_eq!((Counter::register(&next, "step").get(), numbers(&url)), (7, vec![4, 5]));
            assert!(verify(&url).unwrap().damage.is_empty());
        }
    });
}

#[test]
fn every_store_retains_the_newest_and_the_kept() {
    on_every_store(|url| {
        let rig = Rig::on(Backend::Host);
        assert_fails(keep(url, 1, true), ErrorKind::Checkpoint, "there is no checkpoint");
        rig.put("w", &[0]);
        rig.checkpoint_with(url, &CheckpointOptions::new().keep(true)).unwrap();
        rig.checkpoint(url).unwrap();
        keep(url, 2, true).unwrap();
        rig.buffer("w").unwrap().close();
        (3..7).for_each(|value| _ = save(&rig, url, value).unwrap());
        let kept = generations(url).unwrap().iter().map(|it| (it.number, it.kept)).collect::<Vec<_>>();
        assert_eq!(kept, [(1, true), (2, true), (5, false), (6, false)]);
        assert_fails(keep(url, 3, true), ErrorKind::Checkpoint, "no generation 3");
        keep(url, 1, false).unwrap();
        rig.checkpoint_with(url, &CheckpointOptions::new().retain(1)).unwrap();
        assert_eq!((numbers(url), newest(url)), (vec![2, 7], 6));
        let reader = Rig::on(Backend::Host);
        reader.restore_with(url, &RestoreOptions::new().generation(2)).unwrap();
        reader.expect("w", &[0]);
    });
}

#[test]
fn every_store_lets_a_replacement_win_and_refuses_a_stranger() {
    on_every_store(|url| {
        let (old, new) = old_and_new(url);
        (2..5).for_each(|value| _ = save(&old, url, value).unwrap());
        assert_fails(
            save(&Rig::on(Backend::Host), url, 9),
            ErrorKind::Checkpoint,
            "neither wrote nor restored",
        );
        let _series = new.checkpoint_every(url, HOUR, &CheckpointOptions::new()).unwrap();
        assert_fails(save(&old, url, 5), ErrorKind::Checkpoint, "a newer writer");
        assert_eq!((save(&new, url, 10).unwrap(), newest(url)), (5, 10));
        assert_fails(save(&old, url, 6), ErrorKind::Checkpoint, "a newer writer");
    });
}

#[test]
fn debris_on_any_page_of_a_listing_is_cleared_and_other_objects_are_not() {
    let Some(server) = Server::start() else { return };
    let (rig, url) = (Rig::on(Backend::Host), &server.url);
    rig.put("frozen", &noise(1, MIB));
    save(&rig, url, 1).unwrap();
    // They sort first, so the shards that count are on the second page.
    (0..1010).for_each(|at| server.put(&format!("run/ctxpool-objects/shard-00000000-{at}.safetensors"), &[]));
    ["run/notes", "run/ctxpool-objects/notes"].iter().for_each(|key| server.put(key, b"mine"));
    assert_eq!(newest(url), 1);
    assert_eq!(rig.checkpoint(url).unwrap().bytes_written, 0);
    (2..4).for_each(|value| _ = save(&rig, url, value).unwrap());
    let counts = ["shard-", "manifest-", "notes"].map(|word| server.keys(word).len());
    assert_eq!((counts, newest(url)), ([3, 2, 2], 3));
}

#[test]
fn a_shard_that_is_damaged_or_gone_is_named_and_not_reused() {
    let Some(server) = Server::start() else { return };
    let (rig, url) = (Rig::on(Backend::Host), &server.url);
    for is_gone in [false, true] {
        save(&rig, url, 1).unwrap();
        let shard = server.keys("/shard-").pop().unwrap();
        let mut bytes = server.get(&shard);
        *bytes.last_mut().unwrap() ^= 1;
        if is_gone {
            server.delete(&shard)
        } else {
            server.put(&shard, &bytes)
        }
        assert_fails(rig.restore(url), ErrorKind::Checkpoint, &format!("{shard} is damaged"));
        assert_eq!(verify(url).unwrap().damage.len(), 1);
        assert!(rig.checkpoint(url).unwrap().bytes_written > 0);
        assert_eq!(newest(url), 1);
    }
}

#[test]
fn nothing_that_is_wrong_looks_like_an_empty_directory() {
    let Some(server) = Server::start() else { return };
    let (rig, url) = (Rig::on(Backend::Host), &server.url);
    let refused = |url: &str, cause: &str| {
        for error in [rig.restore_if_present(url).unwrap_err(), save(&rig, url, 1).unwrap_err()] {
            let message = error.to_string();
            assert!(message.contains(cause) && !message.contains("-value"), "{message}");
        }
    };
    server::configure("s3://absent", &server.endpoint, &[]);
    refused("s3://absent/run", "NoSuchBucket");
    server::configure("s3://unreachable", &format!("http://{}", server::listen().local_addr().unwrap()), &[]);
    refused("s3://unreachable/run", "Connection refused");
    for (setting, cause) in [
        (("access_key_id", "other"), "InvalidAccessKeyId"),
        (("secret_access_key", "wrong-value"), "SignatureDoesNotMatch"),
        (("token", "token-value"), "InvalidToken"),
    ] {
        server::configure(url, &server.endpoint, &[setting]);
        refused(url, cause);
    }
    server::configure(url, &server.endpoint, &[]);

    server.put("run/copied/gen-00000001/manifest.json", b"{}");
    refused(&format!("{url}/copied"), "a copy of a checkpoint's folder");
    save(&rig, url, 1).unwrap();
    refused(&format!("{url}/ctxpool-head.json"), "is a file");
    let downloaded = in_memory();
    std::fs::write(downloaded.path().join("ctxpool-head.json"), "{}").unwrap();
    refused(downloaded.path().to_str().unwrap(), "name that by its URL");
    let head = String::from_utf8(server.get("run/ctxpool-head.json")).unwrap();
    for (text, cause) in
        [(&head[..head.len() - 1], "is damaged"), (&head.replacen(":2,", ":3,", 1), "newer ctxpool")]
    {
        server.put("run/ctxpool-head.json", text.as_bytes());
        refused(url, cause);
    }
    server.delete("run/ctxpool-head.json");
    refused(url, "no ctxpool-head.json");
}

#[test]
fn the_command_reads_a_bucket_and_has_a_process_save_there() {
    let Some(server) = Server::start() else { return };
    let (rig, folder, url) = (Rig::on(Backend::Host), in_memory(), format!("{}/job", server.url));
    let control = rig.serve("127.0.0.1:0", &server.url).unwrap();
    let (address, file) = (control.address().to_string(), folder.path().join("model.safetensors"));
    let says = |arguments: &[&str], words: &str| {
        let output = crate::control::ctxpool(arguments).envs(server.variables()).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(said.contains(words), "{said}");
    };
    says(&["inspect", &url], "nothing was ever committed there");
    for (variable, value, words) in [
        ("AWS_ACCESS_KEY_ID", format!("{}\n", server::KEY), "nothing was ever committed there"),
        ("AWS_SESSION_TOKEN", String::new(), "nothing was ever committed there"),
        ("AWS_ACCESS_KEY_ID", "two\nlines".into(), "AWS_ACCESS_KEY_ID holds"),
        ("AWS_ENDPOINT_URL", server.endpoint.replace("http://", ""), "must be a URL"),
    ] {
        let output = crate::control::ctxpool(&["inspect", &url])
            .envs(server.variables())
            .env(variable, value)
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
    rig.put("w", &[1]);
    rig.checkpoint_with(&url, &CheckpointOptions::new().compress(true).retain(3)).unwrap();
    rig.put("w", &[2]);
    (0..2).for_each(|_| says(&["checkpoint", "job", "-a", &address], &url));
    says(&["checkpoint", "s3://other/job", "-a", &address], "not under the root");
    says(&["inspect", &url], "in format 2");
    says(&["verify", &url], "Generation 3 is whole");
    says(&["export", &url, file.to_str().unwrap(), "--generation", "1"], "1 buffer");
    rig.load(&file, 0).unwrap();
    rig.expect("w", &[1]);

    let kinds = [
        ("odd", DType::U8, 3),
        ("wide", DType::I64, 5),
        ("split", DType::F32, 17 << 20),
        ("none", DType::F16, 0),
    ];
    let content = |dtype: DType, count: u64| noise(count, (count * dtype.size()) as usize);
    for (name, dtype, count) in kinds {
        let buffer = rig.allocate(name, 0, dtype, &[count]).unwrap();
        rig.lease(0).upload(&buffer, &content(dtype, count)).unwrap();
    }
    rig.checkpoint(folder.path().join("local")).unwrap();
    let (other, object) = (Rig::on(Backend::Host), format!("{}/model.safetensors", server.url));
    says(&["export", folder.path().join("local").to_str().unwrap(), &object], "5 buffers");
    other.load(&object, 0).unwrap();
    kinds.iter().for_each(|&(name, dtype, count)| other.expect(name, &content(dtype, count)));
}

/// The manual's recipe for Kubernetes, with this test for the kubelet.
#[test]
fn a_pod_that_loses_its_node_carries_on_from_the_bucket() {
    if let Some(job) = crate::alone::child_part() {
        let rig = Rig::on(Backend::Host);
        if rig.restore_if_present(&job).unwrap().is_none() {
            save(&rig, &job, 0).unwrap();
        }
        let step = rig.read(&rig.buffer("step").unwrap())[0] + 1;
        rig.put("w", &noise(step.into(), 1000));
        rig.put("step", &[step]);
        std::fs::write("stepped", "").unwrap();
        return std::thread::sleep(LONG);
    }
    let Some(server) = Server::start() else { return };
    let job = format!("{}/job-1", server.url);
    // The second is lost with no warning, so the third repeats its step.
    for (is_warned, saved) in [(true, 1), (false, 1), (true, 2)] {
        let disk = in_memory();
        let socket = format!("unix:{}/control.sock", disk.path().display());
        let variables = [("CTXPOOL_CONTROL_ADDRESS", &*socket), ("CTXPOOL_CONTROL_ROOT", &server.url)];
        let mut pod = crate::alone::child(std::thread::current().name().unwrap(), &job);
        let mut pod = pod.envs(server.variables()).envs(variables).current_dir(&disk).spawn().unwrap();
        let exec =
            |line: &[&str]| crate::control::ctxpool(line).envs(variables).output().unwrap().status.success();
        eventually(|| disk.path().join("stepped").exists());
        let went_well = exec(&["status"])
            && (!is_warned || exec(&["checkpoint", "job-1", "--continuing", "--timeout", "100s"]));
        pod.kill().and_then(|()| pod.wait()).unwrap();
        assert_eq!((went_well, newest(&job)), (true, saved));
    }
}

/// These files must never be written again: they stand for the buckets that users already have.
#[test]
fn a_released_bucket_still_opens_and_takes_the_next_generation() {
    let Some(server) = Server::start() else { return };
    let head = fixture!("bucket": "ctxpool-head.json");
    let objects = fixture!("bucket/ctxpool-objects":
        "manifest-00000001-1.json", "shard-00000001-1000000000.safetensors",
        "manifest-00000002-2.json", "shard-00000002-2000000000.compressed", "shard-00000002-2000000001.compressed");
    head.iter().for_each(|(name, bytes)| server.put(&format!("run/{name}"), bytes));
    objects.iter().for_each(|(name, bytes)| server.put(&format!("run/ctxpool-objects/{name}"), bytes));
    let rig = Rig::on(Backend::Host);
    for generation in [1, 2] {
        rig.restore_with(&server.url, &RestoreOptions::new().generation(generation)).unwrap();
        rig.expect("step", &[generation as u8]);
        rig.expect("frozen", &[9; 5]);
    }
    rig.checkpoint_with(&server.url, &CheckpointOptions::new().retain(1)).unwrap();
    assert_eq!(numbers(&server.url), [1, 3]);
}
