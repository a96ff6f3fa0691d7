//! Host pages, got the fastest way to pin: huge pages, first touched by several threads.

use crate::backend::Span;
use crate::error::{Bytes, Result, ensure, err};

const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;
/// What one thread is given to touch, at the least.
const SHARE: u64 = 32 << 20;

/// Zeroed, page-aligned host memory.
pub(crate) struct Mapping {
    whole: Span,
    usable: Span,
}

impl Mapping {
    pub fn new(bytes: u64) -> Result<Mapping> {
        // Touching more than there is would have the kernel kill the process.
        if let Some(available) = (bytes >= SHARE).then(available_memory).flatten() {
            ensure!(
                bytes <= available,
                OutOfMemory,
                "cannot pin {} of host memory: only {} is available",
                Bytes(bytes),
                Bytes(available)
            );
        }
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let bytes = Mapping::length_for(bytes);
        let length = bytes.saturating_add(alignment - PAGE);
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), length as usize, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let cause = std::io::Error::last_os_error();
            return Err(err!(OutOfMemory, "cannot map {} of host memory: {cause}", Bytes(bytes)));
        }
        let whole = Span { address: start as u64, bytes: length };
        let mapping =
            Mapping { whole, usable: Span { address: whole.address.next_multiple_of(alignment), bytes } };
        mapping.advise(libc::MADV_HUGEPAGE);
        mapping.touch();
        Ok(mapping)
    }

    pub fn length_for(bytes: u64) -> u64 {
        bytes.max(1).checked_next_multiple_of(PAGE).unwrap_or(u64::MAX)
    }

    /// Whole pages, at least as long as was asked for.
    pub fn span(&self) -> Span {
        self.usable
    }

    /// Gives the pages back, and keeps the addresses readable and writable.
    pub(super) fn discard(&self) {
        self.advise(libc::MADV_DONTNEED);
    }

    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the range is this mapping's own, and stays mapped whatever the advice.
        unsafe { libc::madvise(self.usable.address as *mut _, self.usable.bytes as usize, advice) };
    }

    fn touch(&self) {
        let span = self.usable;
        let next = std::sync::atomic::AtomicU64::new(span.address);
        let work = || {
            loop {
                let from = next.fetch_add(SHARE, std::sync::atomic::Ordering::Relaxed);
                if from >= span.end() {
                    break;
                }
                for address in (from..span.end().min(from + SHARE)).step_by(PAGE as usize) {
                    // SAFETY: the address is in the mapping, which nobody else has seen yet.
                    unsafe { (address as *mut u8).write_volatile(0) };
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..(span.bytes / SHARE).min(crate::parallel::cores() as u64) {
                // Those that do start share the work of any that cannot.
                let _ = std::thread::Builder::new().name("ctxpool-touch".into()).spawn_scoped(scope, work);
            }
            work();
        });
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that nothing else refers to any more.
        unsafe { libc::munmap(self.whole.address as *mut _, self.whole.bytes as usize) };
    }
}

/// What the machine, and the process's control group, could still give.
pub(crate) fn available_memory() -> Option<u64> {
    let field = |file: &str, key: &str| {
        let text = std::fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse::<u64>().ok()
    };
    let machine = field("/proc/meminfo", "MemAvailable:")?.saturating_mul(1024);
    let group = field("/sys/fs/cgroup/memory.max", "").map(|limit| {
        let unevictable =
            ["anon ", "shmem "].map(|key| field("/sys/fs/cgroup/memory.stat", key).unwrap_or(0));
        limit.saturating_sub(unevictable.iter().sum())
    });
    Some(machine.min(group.unwrap_or(u64::MAX)))
}
