//! A network that fails, and writers and readers that race.

use std::os::unix::process::ExitStatusExt;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::alone;

#[test]
fn a_save_and_a_restore_get_past_one_fault_at_any_request() {
    let Some(server) = Server::start() else { return };
    let (url, rig, mut value) = (&server.url, Rig::on(Backend::Host), 0);
    (0..2).for_each(|_| _ = save(&rig, url, 0).unwrap());
    for fate in [Fate::Reset, Fate::Answered(503), Fate::CutOff, Fate::ReplyLost] {
        for nth in 0.. {
            let requests = server.spoil(&[], nth, move || fate);
            value += 1;
            let generation =
                save(&rig, url, value).unwrap_or_else(|error| panic!("{fate:?} at {nth}: {error}"));
            assert_eq!((generation, newest(url)), (u64::from(value) + 2, value), "{fate:?} at {nth}");
            if requests.load(SeqCst) <= nth {
                assert!(nth >= 10, "there were only {nth} requests");
                break;
            }
        }
    }
}

#[test]
fn a_first_save_gets_past_a_reset_of_each_swap() {
    let Some(server) = Server::start() else { return };
    for nth in 0..3 {
        let (url, swaps) = (format!("{}/{nth}", server.url), server.spoil(SWAP, nth, || Fate::Reset));
        assert_eq!((save(&Rig::on(Backend::Host), &url, 1).unwrap(), swaps.load(SeqCst)), (1, 4));
    }
}

#[test]
fn a_request_that_lands_long_after_its_client_gave_up_changes_nothing() {
    let Some(server) = Server::start() else { return };
    let (url, (_, rig)) = (&server.url, old_and_new(&server.url));
    keep(url, 1, true).unwrap();
    server.spoil(SWAP, 0, || Fate::Late);
    keep(url, 1, false).and_then(|()| keep(url, 1, true)).unwrap();
    assert_eq!(server.deliver(), 1);
    for (words, nth) in [(SWAP, 0), (SWAP, 1), (&["PUT ", "shard-"], 0), (&["POST ", "delete"], 0)] {
        server.spoil(words, nth, || Fate::Late);
        let last = (2..5).map(|value| save(&rig, url, value).unwrap()).max().unwrap();
        assert_eq!(
            (server.deliver(), numbers(url), newest(url)),
            (1, vec![1, last - 1, last], 4),
            "{words:?}"
        );
    }
}

#[test]
fn a_store_that_fails_is_not_damage() {
    let Some(server) = Server::start() else { return };
    let (url, (rig, _)) = (&server.url, old_and_new(&server.url));
    save(&rig, url, 2).unwrap();
    for word in ["manifest-", "shard-"] {
        server.decide(move |request| if request.contains(word) { Fate::Answered(403) } else { Fate::Passed });
        assert_fails(verify(url), ErrorKind::Checkpoint, "403");
        let message = rig.restore(url).unwrap_err().to_string();
        assert!(message.contains("403") && !message.contains("fall back"), "{message}");
    }
}

#[test]
fn a_stalled_request_is_tried_again_and_a_server_that_stays_down_fails_the_save() {
    let Some(server) = Server::start() else { return };
    let (url, rig) = (&server.url, Rig::on(Backend::Host));
    server::configure(url, &server.endpoint, &[("timeout", "1s")]);
    save(&rig, url, 1).unwrap();
    for (value, words, nth) in [(2, &["PUT ", "shard-"][..], 0), (3, SWAP, 1), (4, &["GET ", "shard-"], 0)] {
        let requests = server.spoil(words, nth, || Fate::Stalled);
        assert_eq!((save(&rig, url, value).unwrap(), newest(url)), (value.into(), value));
        assert!(requests.load(SeqCst) > nth + 1);
    }
    server.decide(|request| if request.contains("manifest-") { Fate::Answered(403) } else { Fate::Passed });
    assert_fails(save(&rig, url, 5), ErrorKind::Checkpoint, "403");
    server.decide(|_| Fate::Answered(503));
    assert_fails(save(&rig, url, 5), ErrorKind::Checkpoint, "503");
    server.decide(|_| Fate::Passed);
    assert_eq!((newest(url), save(&rig, url, 6).unwrap()), (4, 5));
    assert_eq!(server.keys("shard-").len(), 2);
}

#[test]
fn a_server_that_ignores_conditions_is_refused() {
    let Some(server) = Server::start() else { return };
    server.decide(|request| if request.contains("if-match") { Fate::Answered(200) } else { Fate::Passed });
    (0..2).for_each(|_| {
        assert_fails(save(&Rig::on(Backend::Host), &server.url, 1), ErrorKind::Checkpoint, "ignores If-Match")
    });
}

#[test]
fn a_writer_that_is_overtaken_at_any_request_never_commits_over_its_replacement() {
    let Some(server) = Server::start() else { return };
    for nth in 0.. {
        let url = format!("{}/{nth}", server.url);
        let ((old, new), there) = (old_and_new(&url), url.clone());
        let replacement = new.clone();
        let requests = server.spoil(&[], nth, move || {
            // Enough for its collector to delete all that the old one has made or counts on.
            (10..13).for_each(|value| _ = save(&replacement, &there, value).unwrap());
            Fate::Passed
        });
        let outcome = save(&old, &url, 2);
        if requests.load(SeqCst) <= nth {
            assert!(nth >= 6 && outcome.is_ok(), "{nth}: {outcome:?}");
            break;
        }
        assert_fails(outcome, ErrorKind::Checkpoint, "a newer writer");
        assert_eq!(newest(&url), 12, "at {nth}");
        save(&new, &url, 13).unwrap();
        assert_eq!(server.keys(&format!("run/{nth}/ctxpool-objects/")).len(), 5, "at {nth}");
    }
}

#[test]
fn a_generation_that_is_kept_during_a_save_stays() {
    let Some(server) = Server::start() else { return };
    let (url, rig) = (server.url.clone(), Rig::on(Backend::Host));
    (1..3).for_each(|value| _ = save(&rig, &url, value).unwrap());
    server.spoil(SWAP, 1, move || keep(&url, 1, true).map(|()| Fate::Passed).unwrap());
    save(&rig, &server.url, 3).unwrap();
    assert_eq!(numbers(&server.url), [1, 2, 3]);
    rig.restore_with(&server.url, &RestoreOptions::new().generation(1)).unwrap();
    rig.expect("step", &[1]);
}

#[test]
fn a_reader_whose_generation_is_collected_fails_with_nothing_changed() {
    let Some(server) = Server::start() else { return };
    for (at, words) in
        [&["GET ", "manifest-"][..], &["list-type"], &["GET ", "0001.safetensors"]].into_iter().enumerate()
    {
        let url = format!("{}/{at}", server.url);
        let ((writer, reader), there) = (old_and_new(&url), url.clone());
        reader.put("step", &[9]);
        server.spoil(words, 0, move || {
            (2..4).for_each(|value| _ = save(&writer, &there, value).unwrap());
            Fate::Passed
        });
        assert_fails(reader.restore(&url), ErrorKind::Checkpoint, "was retired meanwhile");
        reader.expect("step", &[9]);
        assert_eq!((reader.restore(&url).unwrap().generation, server.keys("damaged").len()), (3, 0));
    }
}

#[test]
fn sigkill_at_seeded_requests_leaves_the_last_commit_whole() {
    if let Some(url) = alone::child_part() {
        let rig = Rig::on(Backend::Host);
        let first = rig.restore(&url).unwrap().generation as u8 + 1;
        (first..u8::MAX).for_each(|value| println!("\ncommitted {}", save(&rig, &url, value).unwrap()));
        panic!("it was not killed");
    }
    let Some(server) = Server::start() else { return };
    let (mut random, url) = (StdRng::seed_from_u64(14), &server.url);
    old_and_new(url);
    let mut last = 1;
    for _ in 0..20 {
        let (tell, told) = crossbeam_channel::bounded::<u32>(1);
        let fate = if random.random() { Fate::Reset } else { Fate::ReplyLost };
        server.spoil(&[], random.random_range(4..18), move || {
            // SAFETY: this only sends a signal, to a child that has not been waited for.
            unsafe { libc::kill(told.recv().unwrap() as i32, libc::SIGKILL) };
            fate
        });
        let mut child = alone::child(
            "checkpoint::buckets::faults::sigkill_at_seeded_requests_leaves_the_last_commit_whole",
            url,
        );
        let child = child.envs(server.variables()).stdout(std::process::Stdio::piped()).spawn().unwrap();
        tell.send(child.id()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGKILL));
        // Its last request may still be on its way.
        std::thread::sleep(Duration::from_millis(50));
        let said = String::from_utf8(output.stdout).unwrap();
        let committed =
            said.lines().rev().find_map(|line| line.strip_prefix("committed ")?.parse().ok()).unwrap_or(last);
        last = newest(url).into();
        assert!((committed..=committed + 1).contains(&last), "{committed}, {last}");
    }
    let rig = Rig::on(Backend::Host);
    rig.restore(url).unwrap();
    save(&rig, url, 0).unwrap();
    assert!(last > 5 && server.keys("ctxpool-objects").len() == 5, "{last}: {:?}", server.keys(""));
}
