//! A full suspension among neighbours. Each card has 4096 MiB, of which a context takes 600.

use ctxpool::ErrorKind::{OutOfMemory, Unsupported};
use ctxpool::checkpoint::SuspendLevel::Full;

use super::*;

/// Sets the free MiB of each card, as `nvidia-smi` gives them.
fn list(file: &str, free: [&str; 2]) {
    let line = |card: usize| format!("GPU-abababab-abab-abab-abab-ababababab0{card}, 4096, {}\n", free[card]);
    std::fs::write(file, line(0) + &line(1)).unwrap();
}

fn machines() -> [(&'static str, Machine); 3] {
    let machine = || Machine::with_cards(&[90, 90]).utilities();
    [
        ("NVML", machine()),
        ("a container", machine().set("STAND_IN_CONTAINER", 1)),
        ("no NVML", machine().remove("lib/libnvidia-ml.so.1")),
    ]
}

/// Suspends a runtime on card 0, with so much free before the release and after it.
fn suspended(before: [&str; 2], after: [&str; 2]) -> Rig {
    let rig = Rig::new(cuda().devices(&[0]));
    rig.put("x", 0, &[2], &[1., 2.]);
    list("listing", before);
    list("listing-once-released", after);
    rig.gpu.suspend(Full).unwrap();
    rig
}

#[track_caller]
fn resume(rig: &Rig, free: [&str; 2]) {
    list("listing", free);
    rig.gpu.resume().unwrap();
    assert_eq!(rig.get("x"), [1., 2.]);
}

#[test]
fn a_card_that_this_process_never_used_has_no_say() {
    on_each(machines, |_| {
        resume(&suspended(["3400", "100"], ["4000", "3000"]), ["4000", "100"]);
        resume(&suspended(["3400", "[N/A]"], ["4000", "[N/A]"]), ["4000", "[N/A]"]);
    });
}

#[test]
fn a_resume_waits_for_room_on_a_card_that_only_another_library_uses() {
    on_each(machines, |_| {
        call("cuInit", &[]);
        enter(1);
        make("cuMemAlloc_v2", &[1000 << 20]);
        let rig = suspended(["3400", "2400"], ["4000", "4000"]);
        list("listing", ["4000", "1500"]);
        assert_fails(rig.gpu.resume(), OutOfMemory, "GPU 1 has 1.5 GiB free");
        list("listing", ["500", "1700"]);
        assert_fails(rig.gpu.resume(), OutOfMemory, "GPU 0 has 500 MiB free");
        resume(&rig, ["4000", "1700"]);
    });
}

#[test]
fn where_nvml_knows_the_process_a_neighbour_on_its_own_card_does_not_skew_what_it_needs() {
    on(
        || Machine::with_cards(&[90, 90]).utilities(),
        || {
            // The neighbour frees 2000 MiB during the release, and takes them again.
            resume(&suspended(["1400", "0"], ["4000", "0"]), ["2000", "0"]);
            // It takes what this process gives up, as it is given up.
            call("cuInit", &[]);
            enter(0);
            make("cuMemAlloc_v2", &[1000 << 20]);
            let rig = suspended(["1000", "0"], ["1000", "0"]);
            assert_fails(rig.gpu.resume(), OutOfMemory, "GPU 0 has 1000 MiB free");
            resume(&rig, ["2000", "0"]);
        },
    );
}

#[test]
fn a_full_suspend_whose_resume_could_not_be_checked_is_refused() {
    on(
        || Machine::with_cards(&[90]).utilities().remove("bin/nvidia-smi"),
        || {
            let rig = Rig::new(cuda());
            assert_fails(rig.gpu.suspend(Full), Unsupported, "nvidia-smi");
            assert_eq!(rig.gpu.suspend_level(), None);
        },
    );
}
