//! What needs a process of its own. Each test runs this binary again, and plays the child's part there.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;

use ctxpool::checkpoint::SuspendLevel;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::alone::{self, child_part, run};

fn child(test: &str, part: impl std::fmt::Display) -> std::process::Command {
    alone::child(&format!("checkpoint::processes::{test}"), part)
}

fn signal(process: u32, signal: i32) {
    // SAFETY: this only sends a signal, to a process of this test's.
    unsafe { libc::kill(process as i32, signal) };
}

/// Checkpoints one step after another, and dies `delay` after the `nth` file operation has begun.
fn save_until_killed(directory: &Path, nth: u64, delay: Duration) -> ! {
    let rig = Rig::on_host_devices(3);
    let step = Counter::register(&rig, "step");
    rig.restore_if_present(directory).unwrap();
    let count = AtomicU64::new(0);
    let _hook = inject(directory, move |_, _| {
        if count.fetch_add(1, SeqCst) == nth {
            let killer = std::thread::spawn(move || {
                std::thread::sleep(delay);
                signal(std::process::id(), libc::SIGKILL);
            });
            delay.is_zero().then(|| killer.join());
        }
        Ok(())
    });
    loop {
        step.set(step.get() + 1);
        (0..3).for_each(|at| _ = rig.put_on(at, &format!("b{at}"), &noise(step.get() * at as u64, 20_000)));
        rig.checkpoint_with(directory, &tiers()[step.get() as usize % 3].1).unwrap();
        println!("\ncommitted {}", step.get());
    }
}

#[test]
fn sigkill_at_seeded_moments_always_leaves_the_last_commit_whole() {
    if let Some(part) = child_part() {
        let [nth, micros, directory] = part.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{part}") };
        let delay = Duration::from_micros(micros.parse().unwrap());
        save_until_killed(Path::new(directory), nth.parse().unwrap(), delay);
    }
    let (mut random, mut left_debris) = (StdRng::seed_from_u64(200), 0);
    let kills: usize = std::env::var("RUN_KILLS").map_or(200, |kills| kills.parse().unwrap());
    for _ in 0..kills / 20 {
        let (reader, directory) = (Rig::on_host_devices(3), in_memory());
        let step = Counter::register(&reader, "step");
        for _ in 0..20 {
            let (nth, micros) = (random.random_range(0..110), random.random_range(-200..200).max(0));
            let part = format!("{nth} {micros} {}", directory.path().display());
            let output = child("sigkill_at_seeded_moments_always_leaves_the_last_commit_whole", &part)
                .output()
                .unwrap();
            assert_eq!(
                output.status.signal(),
                Some(libc::SIGKILL),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
            let said = String::from_utf8(output.stdout).unwrap();
            let committed = said.lines().rev().find_map(|line| line.strip_prefix("committed ")?.parse().ok());
            let committed = committed.unwrap_or(step.get());

            if reader.restore_if_present(&directory).unwrap().is_some() {
                (0..3).for_each(|at| reader.expect(&format!("b{at}"), &noise(step.get() * at, 20_000)));
            }
            // It may have died between a commit and saying so.
            assert!((committed..=committed + 1).contains(&step.get()), "{part}: {committed}, {}", step.get());
            left_debris += usize::from(entries(&directory).iter().any(|name| name.contains("pending")));
        }
        reader.checkpoint(&directory).unwrap();
        reader.close().unwrap();
        assert_no_debris(&directory);
    }
    assert!(left_debris > kills / 4, "only {left_debris} kills came in the middle of a save");
}

fn addresses_come_back(test: &str, backend: Backend) {
    let Some(directory) = child_part() else {
        let directory = on_disk();
        (0..2).for_each(|_| run(child(test, directory.path().display())));
        return assert_eq!(numbers(&directory), [1, 2]);
    };
    let rig = Rig::on(backend);
    match rig.restore_if_present(&directory).unwrap() {
        None => {
            let gap = rig.allocate("gap", 0, DType::U8, &[200 << 20]).unwrap();
            let target = rig.put("target", &noise(1, 1000));
            rig.put("pointer", &target.address().unwrap().to_le_bytes());
            gap.close();
        }
        Some(restored) => {
            assert!(restored.addresses_kept(), "{restored:?}");
            rig.expect("pointer", &rig.buffer("target").unwrap().address().unwrap().to_le_bytes());
            rig.expect("target", &noise(1, 1000));
        }
    }
    rig.checkpoint(&directory).unwrap();
}

#[test]
fn a_new_process_gets_the_same_addresses() {
    addresses_come_back("a_new_process_gets_the_same_addresses", Backend::Host);
}

#[test]
#[ignore = "needs a GPU"]
fn a_new_process_gets_the_same_addresses_on_cuda() {
    addresses_come_back("a_new_process_gets_the_same_addresses_on_cuda", Backend::Cuda);
}

#[test]
fn sigterm_takes_a_final_checkpoint_and_ends_the_process() {
    if let Some(directory) = child_part() {
        let rig = Rig::on(Backend::Host);
        let step = Counter::register(&rig, "step");
        rig.checkpoint_on_sigterm(directory, LONG, &CheckpointOptions::new()).unwrap();
        let started = Instant::now();
        while started.elapsed() < LONG {
            let _lease = rig.lease(0);
            step.set(step.get() + 1);
            rig.put("step", &step.get().to_le_bytes());
            (step.get() == 10).then(|| println!("\nworking"));
        }
        return;
    }
    let directory = in_memory();
    let test = "sigterm_takes_a_final_checkpoint_and_ends_the_process";
    let mut process = child(test, directory.path().display()).spawn().unwrap();
    let mut said = BufReader::new(process.stdout.take().unwrap()).lines();
    assert!(said.any(|line| line.unwrap() == "working"));
    signal(process.id(), libc::SIGTERM);
    assert_eq!(process.wait().unwrap().signal(), Some(libc::SIGTERM));

    let rig = Rig::on(Backend::Host);
    rig.restore(&directory).unwrap();
    let step = Counter::register(&rig, "step").get();
    assert!(step >= 10);
    rig.expect("step", &step.to_le_bytes());
}

#[test]
#[ignore = "needs a GPU"]
fn a_full_suspend_on_cuda_keeps_everything_valid() {
    if child_part().is_none() {
        return run(child("a_full_suspend_on_cuda_keeps_everything_valid", ""));
    }
    let (rig, directory) = (Rig::on(Backend::Cuda), on_disk());
    let [a, c] = ["a", "c"].map(|name| rig.allocate(name, 0, DType::F32, &[2, 2]).unwrap());
    rig.put("data", &noise(1, 3 * MIB));
    let lease = rig.lease(0);
    lease.upload(&a, &[1f32, 2., 3., 4.]).unwrap();
    let (busy, unused) = (Rig::on(Backend::Cuda), Runtime::builder().backend(Backend::Cuda).open().unwrap());
    busy.put("other", &[1]);
    assert_fails(rig.suspend(SuspendLevel::Full), ErrorKind::InvalidState, "another runtime");
    assert_eq!(rig.suspend_level(), None);
    drop(busy);
    for _ in 0..2 {
        lease.zero(&c).unwrap();
        rig.suspend(SuspendLevel::Full).unwrap();
        assert_fails(Runtime::builder().backend(Backend::Cuda).open(), ErrorKind::InvalidState, "given up");
        assert_fails(unused.allocate("w", 0, DType::U8, &[1]), ErrorKind::InvalidState, "given up");
        rig.checkpoint(&directory).unwrap();
        rig.resume().unwrap();
        let mut product = [0f32; 4];
        lease.blas().gemm(&a, &a, &c).unwrap();
        lease.download(&c, &mut product).unwrap();
        assert_eq!(product, [7., 10., 15., 22.]);
        rig.expect("data", &noise(1, 3 * MIB));
    }
    assert_eq!(rig.faults.calls_while_released(), [""; 0]);
    rig.restore(&directory).unwrap();
    rig.expect("data", &noise(1, 3 * MIB));
}
