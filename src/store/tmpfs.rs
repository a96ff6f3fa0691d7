//! Reading a file that is in memory.
//!
//! `pread` is the quickest way, except the first time: it then moves each page to the kernel's active list, under one
//! lock, which halves what sixteen threads get. A sequential mapping leaves the lists alone and costs more for each
//! page. Nothing tells which list a page is on, so each stretch goes the way that was cheaper last time.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::contract::ByteSource;
use super::fs::{File, IoResult};

/// A shorter stretch is not worth a mapping, and says little about the cost.
const LEAST: u64 = 8 << 20;
/// One stretch in this many goes the dearer way, in case that has changed.
const TRIAL: u64 = 16;

/// The nanoseconds for each MiB of the last stretch that was read, and of the last that was mapped.
static COSTS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(0)];
static STRETCHES: AtomicU64 = AtomicU64::new(0);

/// Reads `range` of a file, which may be anywhere.
pub(super) fn input<'a, F: Borrow<File> + 'a>(
    file: F,
    range: Range<u64>,
    direct: bool,
) -> Box<dyn ByteSource + 'a> {
    let is_timed = range.end - range.start >= LEAST && file.borrow().is_in_memory();
    let is_cheaper = COSTS[1].load(Relaxed) < COSTS[0].load(Relaxed);
    let maps = is_timed && is_cheaper != (STRETCHES.fetch_add(1, Relaxed) % TRIAL == 1);
    let mapping = if maps { MappedRange::new(file.borrow(), range) } else { None };
    Box::new(Stretch { file, direct, mapping, is_timed, spent: Duration::ZERO, bytes: 0 })
}

struct Stretch<F> {
    file: F,
    /// Whether it may bypass the page cache.
    direct: bool,
    mapping: Option<MappedRange>,
    is_timed: bool,
    spent: Duration,
    bytes: u64,
}

impl<F: Borrow<File>> ByteSource for Stretch<F> {
    fn read(&mut self, into: &mut [u8], needed: usize, offset: u64) -> IoResult<()> {
        let began = Instant::now();
        if !self.mapping.as_ref().is_some_and(|mapping| mapping.copy(offset, &mut into[..needed])) {
            self.file.borrow().read(into, needed, offset)?;
        }
        self.spent += began.elapsed();
        self.bytes += needed as u64;
        Ok(())
    }

    fn go_direct(&self) -> bool {
        self.direct && self.file.borrow().go_direct()
    }
}

impl<F> Drop for Stretch<F> {
    fn drop(&mut self) {
        let began = Instant::now();
        let way = usize::from(self.mapping.take().is_some());
        if self.is_timed && self.bytes >= LEAST {
            COSTS[way].store((self.spent + began.elapsed()).as_nanos() as u64 / (self.bytes >> 20), Relaxed);
        }
    }
}

struct MappedRange {
    map: MmapRaw,
    range: Range<u64>,
}

impl MappedRange {
    fn new(file: &File, range: Range<u64>) -> Option<MappedRange> {
        let bytes = (range.end - range.start) as usize;
        let map = MmapOptions::new().offset(range.start).len(bytes).map_raw_read_only(file).ok()?;
        let _ = map.advise(Advice::Sequential);
        Some(MappedRange { map, range })
    }

    /// Says whether it filled `into`. The kernel makes the copy, since touching the mapping of a file that someone has
    /// truncated would kill the process.
    fn copy(&self, offset: u64, into: &mut [u8]) -> bool {
        let iov_len = into.len();
        if offset < self.range.start || offset + iov_len as u64 > self.range.end {
            return false;
        }
        let from = libc::iovec {
            iov_base: self.map.as_mut_ptr().wrapping_add((offset - self.range.start) as usize).cast(),
            iov_len,
        };
        let to = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len };
        // SAFETY: it writes only `into`, which is borrowed exclusively.
        unsafe { libc::process_vm_writev(libc::getpid(), &from, 1, &to, 1, 0) == iov_len as isize }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::fs::Links;

    #[test]
    fn a_mapped_file_is_read_at_any_offset_and_one_that_is_truncated_is_an_error() {
        let mut made = tempfile::NamedTempFile::new().unwrap();
        let content: Vec<u8> = (0..5 << 20).map(|at: u32| (at % 251) as u8).collect();
        std::io::Write::write_all(&mut made, &content).unwrap();
        let (file, start) = (File::open(made.path(), Links::Refuse).unwrap().0, (3 << 20) + 5);
        let (mapping, mut into) = (MappedRange::new(&file, start..5 << 20).unwrap(), vec![0; 1 << 20]);
        assert!(mapping.copy(start, &mut into) && into == content[start as usize..][..1 << 20]);

        made.as_file().set_len(start + 100_000).unwrap();
        let (spent, mapping) = (Duration::ZERO, Some(mapping));
        let mut stretch = Stretch { file, direct: false, mapping, is_timed: false, spent, bytes: 0 };
        assert!(stretch.read(&mut into, 1 << 20, start).unwrap_err().is_damage());
    }
}
