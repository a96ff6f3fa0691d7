//! The other tests here mean something only if the stand-in does refuse.

use super::*;

#[test]
fn the_stand_in_ends_a_process_that_breaks_a_rule() {
    let Some(rule) = child_part() else {
        let machine = Machine::with_cards(&[90, 90]).set("STAND_IN_PEERS", 1).set("STAND_IN_WSL", 1);
        for rule in ["no context", "two contexts", "destroyed", "not granted", "host's pointer", "locked"] {
            let output = machine.child(rule).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                !output.status.success() && said.contains("stand-in driver") && said.contains(rule),
                "{said}"
            );
        }
        return;
    };
    // SAFETY: this only sets a limit, which keeps the abort from leaving a core file.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
    call("cuInit", &[]);
    enter(1);
    let (far_event, far_memory) = (make("cuEventCreate", &[]), make("cuMemAlloc_v2", &[8]));
    enter(0);
    let (stream, host) = (make("cuStreamCreateWithPriority", &[]), Box::into_raw(Box::new(0u64)) as u64);
    let calls: &[(&str, &[u64])] = match &*rule {
        "no context" => &[("cuCtxSetCurrent", &[0]), ("cuCtxSynchronize", &[])],
        "two contexts" => &[("cuEventRecord", &[far_event, stream])],
        "destroyed" => &[("cuStreamDestroy_v2", &[stream]), ("cuStreamQuery", &[stream])],
        "not granted" => &[("cuMemsetD8Async", &[far_memory, 0, 8, stream])],
        "host's pointer" => {
            &[("cuMemHostRegister_v2", &[host, 8]), ("cuMemsetD8Async", &[host, 0, 8, stream])]
        }
        _ => &[("cuCheckpointProcessLock", &[std::process::id().into()]), ("cuCtxSynchronize", &[])],
    };
    calls.iter().for_each(|(function, arguments)| _ = call(function, arguments));
}
