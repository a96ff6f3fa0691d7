//! Writing and reading whole files, with the alignment that `O_DIRECT` asks for.

use std::ops::{Deref, DerefMut};
use std::path::Path;

use super::contract::ByteSink;
use super::fs::{Access, File, IoResult, Links};
use super::shard::Stamp;
use crate::error::{Bytes, Result, ensure};

/// Direct transfers start and end on a multiple of this, in the file and in memory.
pub(crate) const BLOCK: usize = 4096;
/// The size of one transfer: big enough for a disk and for PCIe.
pub(crate) const PIECE: usize = 4 << 20;
/// The size of one that the CPU copies, small enough to stay in a core's cache between copy and checksum.
pub(crate) const CACHED_PIECE: usize = 256 << 10;
/// A disk takes only so many pages in one request, so large transfers go faster from these.
const HUGE_PAGE: usize = 2 << 20;
/// Appends shorter than this are gathered into one write.
const GATHER_BELOW: usize = 64 << 10;

/// Heap memory that starts on a block boundary.
#[derive(Default)]
pub(crate) struct Aligned {
    memory: Vec<u8>,
    start: usize,
}

impl Aligned {
    /// Zeros, `bytes` of them rounded up to whole blocks.
    pub fn new(bytes: usize) -> Aligned {
        let bytes = bytes.next_multiple_of(BLOCK);
        let unit = if bytes >= HUGE_PAGE { HUGE_PAGE } else { BLOCK };
        let mut memory = vec![0u8; bytes + unit];
        let start = memory.as_ptr().addr().next_multiple_of(unit) - memory.as_ptr().addr();
        memory.truncate(start + bytes);
        if unit == HUGE_PAGE {
            // SAFETY: the range is the vector's own, and the advice changes none of its bytes.
            unsafe { libc::madvise(memory[start..].as_mut_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
        }
        Aligned { memory, start }
    }

    /// At least `bytes`, whatever they hold.
    pub fn at_least(&mut self, bytes: usize) -> &mut [u8] {
        if self.len() < bytes {
            *self = Aligned::new(bytes);
        }
        self
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}

/// A new file of at most a known size, written front to back. Large aligned slices go out with no copy.
pub(crate) struct FileSink {
    file: File,
    direct: bool,
    total: u64,
    written: u64,
    gathered: Aligned,
    waiting: usize,
}

impl FileSink {
    pub fn create(path: &Path, access: Access, total: u64) -> IoResult<FileSink> {
        let mut output = Self::create_plainly(path, access, total)?;
        output.direct = output.file.go_direct();
        if output.direct {
            output.file.allocate(total.next_multiple_of(BLOCK as u64))?;
        }
        Ok(output)
    }

    /// With nothing but appends, which is all that a mounted bucket may take.
    pub fn create_plainly(path: &Path, access: Access, total: u64) -> IoResult<FileSink> {
        let file = File::create(path, access)?;
        Ok(FileSink { file, direct: false, total, written: 0, gathered: Aligned::default(), waiting: 0 })
    }

    fn flush(&mut self) -> IoResult<()> {
        if self.waiting > 0 {
            let padded = if self.direct { self.waiting.next_multiple_of(BLOCK) } else { self.waiting };
            self.file.write(&self.gathered[..padded], self.written)?;
            self.written += std::mem::take(&mut self.waiting) as u64;
        }
        Ok(())
    }
}

impl ByteSink for FileSink {
    fn is_direct(&self) -> bool {
        self.direct
    }

    fn append(&mut self, mut data: &[u8]) -> IoResult<()> {
        let unit = if self.direct { BLOCK } else { 1 };
        while !data.is_empty() {
            let fits = self.waiting.is_multiple_of(unit) && data.as_ptr().addr().is_multiple_of(unit);
            let count;
            if fits && data.len() >= GATHER_BELOW {
                self.flush()?;
                count = data.len() - data.len() % unit;
                self.file.write(&data[..count], self.written)?;
                self.written += count as u64;
            } else {
                let most = if self.direct { PIECE } else { 2 * CACHED_PIECE };
                let room = self.gathered.at_least(self.total.clamp(1, most as u64) as usize);
                count = data.len().min(room.len() - self.waiting);
                room[self.waiting..][..count].copy_from_slice(&data[..count]);
                self.waiting += count;
                if self.waiting == room.len() {
                    self.flush()?;
                }
            }
            data = &data[count..];
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Result<Stamp> {
        self.flush()?;
        if self.direct && (self.written < self.total || !self.total.is_multiple_of(BLOCK as u64)) {
            self.file.truncate(self.written)?;
        }
        self.file.sync()?;
        Ok(Stamp::of(&self.file.stat_by_name()?))
    }
}

/// Reads a whole file, unless it is longer than `limit`.
pub(crate) fn read_bounded(path: &Path, links: Links, limit: u64) -> Result<Vec<u8>> {
    let (file, metadata) = File::open(path, links)?;
    let bytes = metadata.len();
    ensure!(
        bytes <= limit,
        Checkpoint,
        "{} is {}, over the limit of {} for such a file",
        path.display(),
        Bytes(bytes),
        Bytes(limit)
    );
    let mut content = vec![0; bytes as usize];
    file.read(&mut content, bytes as usize, 0)?;
    Ok(content)
}
