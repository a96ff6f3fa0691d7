//! How much memory each GPU has free, asked from outside the process.
//!
//! The driver's checkpoint locks NVML along with CUDA, so a call to either from this process would wait for the
//! resume that it is meant to decide on.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::error::{Result, err};

const PROGRAM: &str = "nvidia-smi";
/// Without persistence mode, the program first has to bring up every idle GPU.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct CardMemory {
    pub total: u64,
    pub free: u64,
}

/// The memory of the GPUs with these UUIDs.
pub(super) fn of(uuids: &[u128]) -> Result<Vec<CardMemory>> {
    let mut command = Command::new(PROGRAM);
    command.args(["--query-gpu=uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]);
    output(command, PATIENCE)
        .and_then(|listing| uuids.iter().map(|&uuid| find(&listing, uuid)).collect())
        .map_err(|why| err!(Unsupported, "a full suspend asks {PROGRAM} for the free memory, but {why}"))
}

fn output(mut command: Command, patience: Duration) -> Result<String, String> {
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut child = child.map_err(|cause| format!("it does not start: {cause}"))?;
    let (mut pipe, (sender, receiver)) =
        (child.stdout.take().expect("it is piped"), crossbeam_channel::bounded(1));
    let read = move || {
        let mut text = String::new();
        let _ = sender.send(pipe.read_to_string(&mut text).map(|_| text));
    };
    let text = std::thread::Builder::new()
        .name("ctxpool-smi".into())
        .spawn(read)
        .map(|_| receiver.recv_timeout(patience));
    // It has said all that it will. One that is stuck in the driver may never end, so nobody waits here.
    let _ = child.kill();
    let _ = std::thread::Builder::new().name("ctxpool-smi".into()).spawn(move || child.wait());
    match text {
        Ok(Ok(Ok(text))) => Ok(text),
        Ok(Err(_)) => Err(format!("it has not answered in {patience:?}")),
        Err(cause) | Ok(Ok(Err(cause))) => Err(format!("its answer cannot be read: {cause}")),
    }
}

fn find(listing: &str, uuid: u128) -> Result<CardMemory, String> {
    let bytes = |mib: &str| mib.parse::<u64>().ok()?.checked_mul(1 << 20);
    let parse = |line: &str| {
        let [name, total, free] = line.split(',').map(str::trim).collect::<Vec<_>>()[..] else { return None };
        let found = u128::from_str_radix(&name.strip_prefix("GPU-")?.replace('-', ""), 16).ok()?;
        (found == uuid).then_some(CardMemory { total: bytes(total)?, free: bytes(free)? })
    };
    listing.lines().find_map(parse).ok_or_else(|| {
        format!("it gives none for GPU {uuid:032x}, as it does not for a MIG instance: {:?}", listing.trim())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_found_by_its_uuid_and_one_without_figures_is_an_error() {
        let listing = "GPU-00000000-0000-0000-0000-00000000000a, [N/A], [N/A]\n\
                       GPU-00000000-0000-0000-0001-00000000000b, 81559, 1024\n";
        assert_eq!(find(listing, 1 << 48 | 0xb), Ok(CardMemory { total: 81559 << 20, free: 1 << 30 }));
        assert!(find(listing, 0xa).unwrap_err().contains("[N/A]"));
        assert!(find(listing, 0xc).is_err());
    }

    #[test]
    fn a_program_that_is_missing_or_silent_is_an_error() {
        assert!(output(Command::new("/no/such/program"), PATIENCE).unwrap_err().contains("does not start"));
        let mut silent = Command::new("sleep");
        silent.arg("600");
        assert!(output(silent, Duration::from_millis(20)).unwrap_err().contains("has not answered"));
    }
}
