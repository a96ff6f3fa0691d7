//! Where a product's matrices are, and copying blocks of them to and from a device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::Direction::{FromDevice, ToDevice};
use super::together;
use crate::backend::{Span, Transfer};
use crate::context::{HostSink, HostSource};
use crate::error::{Result, ensure, err};
use crate::memory::{Buffer, Chunk, Heap, Memory, PIECE, PinnedBuffer, Use};
use crate::parallel::cores;
use crate::stream::Stream;

/// A thread is worth starting for this many chunks.
const CHUNKS_PER_THREAD: u64 = 2;
const MOST_THREADS: u64 = 6;

#[derive(Clone, Copy)]
pub(crate) enum Matrix<'a> {
    Source(&'a dyn HostSource),
    Sink(&'a dyn HostSink),
    Pinned(&'a PinnedBuffer),
    Device(&'a Buffer),
}

impl<'a> Matrix<'a> {
    /// Checks that `a`, `b` and `c` are open, are this runtime's, are on healthy devices, and leave `c` to itself.
    pub(super) fn check(matrices: &[Matrix<'_>; 3], memory: &Memory) -> Result<()> {
        for (name, matrix) in ["a", "b", "c"].into_iter().zip(matrices) {
            let heap = match matrix {
                Matrix::Pinned(pinned) => pinned.check_open().map(|()| pinned.heap())?,
                Matrix::Device(buffer) => buffer.check_open().map(|()| buffer.heap())?,
                _ => continue,
            };
            ensure!(
                Arc::ptr_eq(&heap.shared, &memory.shared),
                InvalidArgument,
                "{name} belongs to another runtime"
            );
            if let Matrix::Device(buffer) = matrix {
                heap.driver().poison().check(buffer.device())?;
            }
            ensure!(
                name == "c" || !matrix.span().overlaps(matrices[2].span()),
                InvalidArgument,
                "the product writes c, which overlaps {name}; give it a buffer of its own"
            );
        }
        Ok(())
    }

    /// Empty for ordinary memory.
    fn span(self) -> Span {
        match self {
            Matrix::Pinned(pinned) => pinned.part(0, pinned.size_bytes()).unwrap_or_default(),
            Matrix::Device(buffer) => buffer.span(),
            _ => Span::default(),
        }
    }

    pub(super) fn usage(self, writes: bool) -> Option<Use<'a>> {
        match self {
            Matrix::Pinned(pinned) => Some(if writes { pinned.write() } else { pinned.read() }),
            Matrix::Device(buffer) => Some(if writes { buffer.write() } else { buffer.read() }),
            _ => None,
        }
    }

    /// Whether a device can compute on it where it lies. The libraries take 32-bit strides.
    pub(super) fn is_resident_on(self, device: usize) -> bool {
        let Matrix::Device(buffer) = self else { return false };
        buffer.heap().is_local_to(device) && buffer.shape()[1] <= i32::MAX as u64
    }
}

/// Some rows of a matrix, and where they are on the device.
#[derive(Clone, Debug)]
pub(super) struct MatrixBlock {
    pub rows: Range<u64>,
    /// Within each row.
    pub bytes: Range<u64>,
    pub address: u64,
    pub pitch: u64,
}

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToDevice,
    FromDevice,
}

/// One device's way to a matrix.
pub(super) struct MatrixAccess<'a> {
    matrix: Matrix<'a>,
    /// The bytes in a row.
    pub pitch: u64,
    pub address: u64,
    heap: &'a Heap,
    /// A stream of the card that has the matrix, if this device cannot reach it.
    relay: Option<Arc<Stream>>,
}

impl<'a> MatrixAccess<'a> {
    pub fn new(matrix: Matrix<'a>, pitch: u64, heap: &'a Heap) -> Result<MatrixAccess<'a>> {
        let relay = match matrix {
            Matrix::Device(buffer) if !buffer.heap().is_reachable_from(heap.index) => {
                Some(buffer.heap().service_stream()?)
            }
            _ => None,
        };
        Ok(MatrixAccess { matrix, pitch, address: matrix.span().address, heap, relay })
    }

    /// Enqueues a copy of a block to the device or from it. It may wait for some or all of that.
    pub fn copy(&self, stream: &Arc<Stream>, block: &MatrixBlock, direction: Direction) -> Result<()> {
        if block.rows.is_empty() || block.bytes.is_empty() {
            return Ok(());
        }
        if self.relay.is_none() && matches!(self.matrix, Matrix::Pinned(_) | Matrix::Device(_)) {
            return copy_rows(stream, block, self.in_matrix(block), (block.address, block.pitch), direction);
        }
        let (next, count) = (AtomicU64::new(0), block.piece_count());
        let pieces = || std::iter::from_fn(|| block.piece(next.fetch_add(1, Relaxed)));
        let work = || match direction {
            ToDevice => self.stage_in(stream, pieces()),
            FromDevice => self.stage_out(stream, pieces()),
        };
        let helper = || match self.matrix {
            Matrix::Source(source) => source.on_helper(&work),
            Matrix::Sink(sink) => sink.on_helper(&work),
            _ => work(),
        };
        let threads = (count / CHUNKS_PER_THREAD).min(MOST_THREADS).min(cores() as u64).max(1);
        let copied = together((0..threads).map(|_| &helper)).map(drop);
        copied.and(self.relay.iter().try_for_each(Stream::synchronize))
    }

    /// Where a block starts in the matrix, and its pitch there.
    fn in_matrix(&self, block: &MatrixBlock) -> (u64, u64) {
        (self.address + block.rows.start * self.pitch + block.bytes.start, self.pitch)
    }

    /// The runs of a packed piece, each with its offset in the matrix.
    fn runs<'b>(
        &self,
        piece: &MatrixBlock,
        packed: &'b mut [u8],
    ) -> impl Iterator<Item = (u64, &'b mut [u8])> {
        let (start, pitch) = self.in_matrix(piece);
        let run = if piece.width() == pitch { piece.size() } else { piece.width() };
        (start..).step_by(pitch as usize).zip(packed[..piece.size() as usize].chunks_mut(run as usize))
    }

    fn chunk(&self, piece: &MatrixBlock) -> Result<Chunk<'a>> {
        self.heap.shared.staging.take(self.heap.index, piece.size())
    }

    fn stage_in(&self, stream: &Arc<Stream>, pieces: impl Iterator<Item = MatrixBlock>) -> Result<()> {
        for piece in pieces {
            let mut chunk = self.chunk(&piece)?;
            match (&self.relay, self.matrix) {
                (Some(relay), _) => through(&mut chunk, relay, &piece, self.in_matrix(&piece), FromDevice)?,
                (None, Matrix::Source(source)) => {
                    self.runs(&piece, chunk.bytes()?)
                        .try_for_each(|(offset, run)| source.read(offset, run))?;
                }
                _ => return Err(err!(Internal, "the matrix cannot be read")),
            }
            through(&mut chunk, stream, &piece, (piece.address, piece.pitch), ToDevice)?;
        }
        Ok(())
    }

    fn stage_out(&self, stream: &Arc<Stream>, pieces: impl Iterator<Item = MatrixBlock>) -> Result<()> {
        for piece in pieces {
            let mut chunk = self.chunk(&piece)?;
            through(&mut chunk, stream, &piece, (piece.address, piece.pitch), FromDevice)?;
            match (&self.relay, self.matrix) {
                (Some(relay), _) => through(&mut chunk, relay, &piece, self.in_matrix(&piece), ToDevice)?,
                (None, Matrix::Sink(sink)) => {
                    self.runs(&piece, chunk.bytes()?)
                        .try_for_each(|(offset, run)| sink.write(offset, run))?;
                }
                _ => return Err(err!(Internal, "the matrix cannot be written")),
            }
        }
        Ok(())
    }
}

/// Enqueues a copy of a piece from a chunk, where it is packed, to a place in device memory, or back.
fn through(
    chunk: &mut Chunk<'_>,
    stream: &Arc<Stream>,
    piece: &MatrixBlock,
    place: (u64, u64),
    direction: Direction,
) -> Result<()> {
    chunk.copy_with(stream, |packed| copy_rows(stream, piece, (packed, piece.width()), place, direction))
}

/// Copies as many rows and bytes as `block` has. Each side is an address and a pitch.
fn copy_rows(
    stream: &Stream,
    block: &MatrixBlock,
    outside: (u64, u64),
    on_device: (u64, u64),
    direction: Direction,
) -> Result<()> {
    let ((from, from_pitch), (to, to_pitch)) =
        if direction == ToDevice { (outside, on_device) } else { (on_device, outside) };
    let first = Transfer { from, to, bytes: block.width() };
    stream.driver().copy_rows(stream.raw(), first, block.height(), from_pitch, to_pitch)
}

impl MatrixBlock {
    fn width(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn height(&self) -> u64 {
        self.rows.end - self.rows.start
    }

    fn size(&self) -> u64 {
        self.width() * self.height()
    }

    /// The rows in a piece that fits a chunk, and the pieces in a row.
    fn grid(&self) -> (u64, u64) {
        ((PIECE / self.width()).max(1), self.width().div_ceil(PIECE))
    }

    fn piece_count(&self) -> u64 {
        let (rows, across) = self.grid();
        self.height().div_ceil(rows) * across
    }

    fn piece(&self, index: u64) -> Option<MatrixBlock> {
        let (rows, across) = self.grid();
        let (row, byte) = (index / across * rows, index % across * PIECE);
        (index < self.piece_count()).then(|| MatrixBlock {
            rows: self.rows.start + row..self.rows.end.min(self.rows.start + row + rows),
            bytes: self.bytes.start + byte..self.bytes.end.min(self.bytes.start + byte + PIECE),
            address: self.address + row * self.pitch + byte,
            pitch: self.pitch,
        })
    }
}
