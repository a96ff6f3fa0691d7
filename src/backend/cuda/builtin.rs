//! Runs the kernels in `builtin.cu`.
//!
//! The host cuts the work into pieces, one for each block, and lists them in a table of pinned memory that
//! the GPU reads in place. Everything is set up when the card opens, so a full card can still be copied out
//! and fingerprinted.

use std::ffi::c_void;
use std::ptr::null_mut;

use crossbeam_channel::{Receiver, Sender};

use super::api::{CUevent, CUfunction, CUmodule, CUstream, sys};
use super::bound::Bound;
use super::module;
use crate::backend::fingerprint::{Sum, WORD};
use crate::backend::{MapFloats, Span, Transfer};
use crate::dtype::DType;
use crate::error::{Result, ensure};

const THREADS: u32 = 256;
const TABLES: usize = 16;
const PIECES_PER_TABLE: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(C)]
struct Piece {
    from: u64,
    to: u64,
    bytes: u64,
    group: u64,
}

pub(super) struct Builtin {
    module: CUmodule,
    copy_many: CUfunction,
    fingerprint: CUfunction,
    pub rearrange: CUfunction,
    map_floats: CUfunction,
    memory: *mut Piece,
    /// For each table, the last launch that read it.
    last_use: Vec<CUevent>,
    unclaimed: (Sender<usize>, Receiver<usize>),
}

/// The sole right to fill and launch one table.
struct PieceTable<'a> {
    owner: &'a Builtin,
    index: usize,
    pieces: usize,
}

/// Small enough to spread `total` over every multiprocessor, large enough to hide the read of the table.
fn piece_bytes(total: u64) -> u64 {
    (total / PIECES_PER_TABLE as u64).clamp(16 << 10, 512 << 10).next_power_of_two()
}

/// The offsets and lengths of a range's pieces.
fn cut(bytes: u64, step: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..bytes).step_by(step as usize).map(move |offset| (offset, step.min(bytes - offset)))
}

impl Builtin {
    pub fn new(cu: &Bound) -> Result<Self> {
        let mut builtin = Self {
            module: module::load(cu, concat!(include_str!("builtin.ptx"), "\0").as_bytes())?,
            copy_many: null_mut(),
            fingerprint: null_mut(),
            rearrange: null_mut(),
            map_floats: null_mut(),
            memory: null_mut(),
            last_use: Vec::new(),
            unclaimed: crossbeam_channel::bounded(TABLES),
        };
        builtin.set_up(cu).inspect_err(|_| builtin.destroy(cu))?;
        Ok(builtin)
    }

    fn set_up(&mut self, cu: &Bound) -> Result<()> {
        self.copy_many = module::function(cu, self.module, "copy_many")?;
        self.fingerprint = module::function(cu, self.module, "fingerprint")?;
        self.rearrange = module::function(cu, self.module, "rearrange")?;
        self.map_floats = module::function(cu, self.module, "map_floats")?;
        let (mut memory, bytes) = (null_mut(), TABLES * PIECES_PER_TABLE * size_of::<Piece>());
        // SAFETY: this only writes the address.
        cu.check(unsafe { cu.cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP) })?;
        self.memory = memory.cast();
        for index in 0..TABLES {
            self.last_use.push(cu.create_event(false)?);
            let _ = self.unclaimed.0.send(index);
        }
        Ok(())
    }

    /// No launch is in flight, and none follows.
    pub fn destroy(&self, cu: &Bound) {
        // SAFETY: all of these are ours, and out of use.
        unsafe {
            self.last_use.iter().for_each(|&event| _ = cu.cuEventDestroy_v2(event));
            if !self.memory.is_null() {
                let _ = cu.cuMemFreeHost(self.memory.cast());
            }
            let _ = cu.cuModuleUnload(self.module);
        }
    }

    pub fn copy_many(&self, cu: &Bound, stream: CUstream, copies: &[Transfer]) -> Result<()> {
        let step = piece_bytes(copies.iter().map(|copy| copy.bytes).sum());
        let pieces = copies.iter().flat_map(|copy| {
            cut(copy.bytes, step).map(|(at, bytes)| Piece {
                from: copy.from + at,
                to: copy.to + at,
                bytes,
                group: 0,
            })
        });
        let mut pieces = pieces.peekable();
        while pieces.peek().is_some() {
            self.claim(cu)?.run(cu, stream, self.copy_many, &mut pieces)?;
        }
        Ok(())
    }

    pub fn fingerprint(&self, cu: &Bound, stream: CUstream, groups: &[&[Span]]) -> Result<Vec<u128>> {
        let mut total = 0;
        for range in groups.iter().copied().flatten() {
            ensure!(range.address.is_multiple_of(WORD), Internal, "{range:x?} is not aligned to a word");
            total += range.bytes;
        }
        let step = piece_bytes(total);
        let pieces = groups.iter().zip(0..).flat_map(|(ranges, group)| {
            let mut words = 0;
            ranges.iter().flat_map(move |range| {
                let first = words;
                words += range.bytes.div_ceil(WORD);
                cut(range.bytes, step).map(move |(at, bytes)| Piece {
                    from: range.address + at,
                    to: first + at / WORD,
                    bytes,
                    group,
                })
            })
        });
        let mut pieces = pieces.peekable();
        let mut sums = vec![Sum::default(); groups.len()];
        // One table is filled or read while another runs. Waiting for a table with one in hand could deadlock.
        let mut running: Option<PieceTable> = None;
        while pieces.peek().is_some() {
            let mut table = match self.claim_idle(cu)? {
                Some(table) => table,
                None => {
                    running.take().map_or(Ok(()), |table| table.collect(cu, &mut sums))?;
                    self.claim(cu)?
                }
            };
            table.run(cu, stream, self.fingerprint, &mut pieces)?;
            running.replace(table).map_or(Ok(()), |table| table.collect(cu, &mut sums))?;
        }
        let lengths: Vec<_> = groups.iter().map(|group| Sum::of_lengths(group)).collect();
        running.map_or(Ok(()), |table| table.collect(cu, &mut sums))?;
        Ok(sums.into_iter().zip(lengths).map(|(sum, lengths)| sum.finish(lengths)).collect())
    }

    pub fn map_floats(&self, cu: &Bound, stream: CUstream, job: &MapFloats) -> Result<()> {
        #[repr(C)]
        struct Argument([u64; 5], [u32; 3]);
        let [from, to] = job.types.map(|dtype| match dtype {
            DType::F32 => 0,
            DType::F16 => 1,
            DType::BF16 => 2,
            _ => 3,
        });
        let argument = Argument(
            [job.from, job.to, job.elements, job.bias, job.columns],
            [from, to, job.activation as u32],
        );
        let blocks = job.elements.div_ceil(4 * u64::from(THREADS)).min(1 << 16) as u32;
        // SAFETY: this is the kernel's argument, and by the driver's contract the ranges are mapped.
        unsafe { launch(cu, stream, self.map_floats, blocks, argument) }
    }

    fn claim_idle(&self, cu: &Bound) -> Result<Option<PieceTable<'_>>> {
        for index in self.unclaimed.1.try_iter().take(TABLES) {
            let table = PieceTable { owner: self, index, pieces: 0 };
            // SAFETY: the event lives as long as `self`.
            if cu.finished(unsafe { cu.cuEventQuery(self.last_use[index]) })? {
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    fn claim(&self, cu: &Bound) -> Result<PieceTable<'_>> {
        if let Some(table) = self.claim_idle(cu)? {
            return Ok(table);
        }
        let index = self.unclaimed.1.recv().expect("the sender lives as long as the receiver");
        let table = PieceTable { owner: self, index, pieces: 0 };
        table.wait(cu).map(|()| table)
    }
}

/// Launches a kernel of `builtin.cu`, each of which has one parameter.
///
/// # Safety
///
/// `argument` is what the kernel takes, and the memory that it names stays mapped until the kernel has run.
pub(super) unsafe fn launch<T>(
    cu: &Bound,
    stream: CUstream,
    kernel: CUfunction,
    blocks: u32,
    mut argument: T,
) -> Result<()> {
    let mut parameters = [(&raw mut argument).cast::<c_void>()];
    // SAFETY: the caller vouches for the argument.
    cu.check(unsafe {
        cu.cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters.as_mut_ptr(), null_mut())
    })
}

impl PieceTable<'_> {
    fn start(&self) -> *mut Piece {
        self.owner.memory.wrapping_add(self.index * PIECES_PER_TABLE)
    }

    fn wait(&self, cu: &Bound) -> Result<()> {
        // SAFETY: the event lives as long as its owner.
        cu.check(unsafe { cu.cuEventSynchronize(self.owner.last_use[self.index]) })
    }

    /// Launches a kernel on as many of the pieces as fit.
    fn run(
        &mut self,
        cu: &Bound,
        stream: CUstream,
        kernel: CUfunction,
        pieces: impl Iterator<Item = Piece>,
    ) -> Result<()> {
        let start = self.start();
        for piece in pieces.take(PIECES_PER_TABLE) {
            // SAFETY: the table is claimed, its last launch has finished, and it has room.
            unsafe { start.add(self.pieces).write(piece) };
            self.pieces += 1;
        }
        // SAFETY: by the driver's contract the pieces are mapped. The event keeps the table from reuse.
        unsafe {
            launch(cu, stream, kernel, self.pieces as u32, start)?;
            cu.check(cu.cuEventRecord(self.owner.last_use[self.index], stream))
                .inspect_err(|_| _ = cu.cuStreamSynchronize(stream))
        }
    }

    /// Adds up what the fingerprint kernel left.
    fn collect(self, cu: &Bound, sums: &mut [Sum]) -> Result<()> {
        self.wait(cu)?;
        // SAFETY: these pieces were written, and the kernel has finished with them.
        for piece in unsafe { std::slice::from_raw_parts(self.start(), self.pieces) } {
            sums[piece.group as usize].add(Sum(piece.from, piece.to));
        }
        Ok(())
    }
}

impl Drop for PieceTable<'_> {
    fn drop(&mut self) {
        let _ = self.owner.unclaimed.0.send(self.index);
    }
}
