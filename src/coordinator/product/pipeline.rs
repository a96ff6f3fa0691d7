//! One device's share of a product, with its copies hidden behind its compute.
//!
//! A tile of `c` stays on the device while the depth, `k`, passes through. The first half of the depth goes in
//! slabs that start thin, so compute starts after a small upload and the uploads then draw ahead. The rest goes
//! by panels of rows that end thin, each downloaded while the next is computed.
//!
//! The host does the waiting, and enqueues a copy only when it can start. Partitions share their card's copy
//! engines, and one that queued all its uploads at once would keep the other from starting.

use std::ops::Range;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use super::matrix::{Direction, MatrixAccess, MatrixBlock};
use super::tiling::{Tiling, steps, tiles};
use super::{DeviceShare, join, spawn};
use crate::backend::{Gemm, Operand, Span};
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::stream::{Event, Stream};

/// cuBLAS is near its full speed from this depth, and from this many rows of a wide matrix.
const THINNEST: u64 = 512;
const THICKEST_SLAB: u64 = 2048;
/// A panel moves at least this many bytes, and at most about this many.
const PANEL_BYTES: Range<u64> = 1 << 20..384 << 20;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

/// Rows and columns of a matrix.
type Rectangle = [Range<u64>; 2];

pub(super) struct Pipeline<'a> {
    share: &'a DeviceShare,
    dtype: DType,
    matrices: [MatrixAccess<'a>; 3],
}

/// The device's copy of a tile.
struct TileBuffer {
    address: u64,
    /// In elements.
    stride: u64,
    holds: Option<Rectangle>,
    last_read: Option<Arc<Event>>,
}

enum ToDownload {
    /// Rows of `c`, once this event has passed.
    Panel(Event, MatrixBlock),
    /// The last panel of a tile has been sent.
    TileEnds,
}

/// The uploading and computing half of a pipeline.
struct Feeder<'a> {
    pipeline: &'a Pipeline<'a>,
    /// For each matrix, with the one in use first.
    slots: [Vec<TileBuffer>; 3],
    outputs: Sender<ToDownload>,
}

impl<'a> Pipeline<'a> {
    pub fn new(share: &'a DeviceShare, dtype: DType, matrices: [MatrixAccess<'a>; 3]) -> Pipeline<'a> {
        Pipeline { share, dtype, matrices }
    }

    /// When this returns, even with an error, none of its work is left on the device.
    pub fn run(&self) -> Result<()> {
        let ((outputs, panels), (tile_ended, freed)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let outcome = std::thread::scope(|scope| {
            let drain = spawn(scope, move || self.drain(panels, tile_ended))?;
            let fed = Feeder { pipeline: self, slots: self.slots(), outputs }.feed(freed);
            join(drain).and(fed)
        });
        self.share.streams.iter().map(Stream::synchronize).fold(outcome, Result::and)
    }

    fn slots(&self) -> [Vec<TileBuffer>; 3] {
        let (tiling, mut next) = (&self.share.tiling, self.share.workspace.span().address);
        std::array::from_fn(|at| {
            let (bytes, count) = tiling.slots()[at];
            let slot = |_| {
                next += bytes;
                TileBuffer {
                    address: next - bytes,
                    stride: tiling.tile.shapes()[at][1],
                    holds: None,
                    last_read: None,
                }
            };
            (0..count).map(slot).collect()
        })
    }

    fn drain(&self, panels: Receiver<ToDownload>, tile_ended: Sender<()>) -> Result<()> {
        let download = &self.share.streams[2];
        for output in panels {
            match output {
                ToDownload::Panel(computed, block) => {
                    computed.synchronize()?;
                    self.matrices[C].copy(download, &block, Direction::FromDevice)?;
                }
                ToDownload::TileEnds => {
                    download.synchronize()?;
                    let _ = tile_ended.send(());
                }
            }
        }
        Ok(())
    }
}

impl Feeder<'_> {
    fn feed(mut self, freed: Receiver<()>) -> Result<()> {
        let DeviceShare { rows, tiling: Tiling { whole, tile, resident, .. }, .. } = self.pipeline.share;
        let results = tiles(0..whole.n, tile.n)
            .flat_map(|columns| tiles(rows.clone(), tile.m).map(move |rows| [rows, columns.clone()]));
        for (index, result) in results.enumerate() {
            if !resident[C] && index >= self.slots[C].len() {
                freed.recv().map_err(|_| stopped())?;
            }
            self.claim(C, &result)?;
            for depth in tiles(0..whole.k, tile.k) {
                self.block(&result, depth)?;
            }
            self.outputs.send(ToDownload::TileEnds).map_err(|_| stopped())?;
        }
        Ok(())
    }

    /// Makes a tile the current one of its matrix. Returns whether it has yet to be uploaded.
    fn claim(&mut self, matrix: usize, region: &Rectangle) -> Result<bool> {
        let slots = &mut self.slots[matrix];
        let holds = |slot: &TileBuffer| slot.holds.as_ref() == Some(region);
        if slots.first().is_none_or(holds) {
            return Ok(false);
        }
        slots.rotate_left(1);
        if holds(&slots[0]) {
            return Ok(false);
        }
        slots[0].last_read.take().iter().try_for_each(|read| read.synchronize())?;
        slots[0].holds = Some(region.clone());
        Ok(true)
    }

    /// Adds one tile of `a` times one of `b` to a tile of `c`, and sends that off if it is then complete.
    fn block(&mut self, [rows, columns]: &Rectangle, depth: Range<u64>) -> Result<()> {
        let DeviceShare { tiling, streams: [compute, ..], .. } = self.pipeline.share;
        let load_a = self.claim(A, &[rows.clone(), depth.clone()])?;
        let load_b = self.claim(B, &[depth.clone(), columns.clone()])?;
        let store = depth.end == tiling.whole.k && !tiling.resident[C];
        let length = depth.end - depth.start;
        let middle = match (load_a || load_b, store) {
            (false, _) => depth.start,
            (true, false) => depth.end,
            (true, true) if length < 4 * THINNEST => depth.start,
            (true, true) => depth.start + length / 2 / THINNEST * THINNEST,
        };
        let slabs = |range, rise| steps(range, THINNEST, THICKEST_SLAB, rise, false);
        for slab in slabs(depth.start..middle, depth.start == 0) {
            self.upload(&[(load_a, A, [rows, &slab]), (load_b, B, [&slab, columns])])?;
            self.multiply(rows, &slab, columns)?;
        }
        let rest = middle..depth.end;
        if !rest.is_empty() || depth.is_empty() {
            for slab in slabs(rest.clone(), false) {
                self.upload(&[(load_b, B, [&slab, columns])])?;
            }
            let row_bytes =
                (rest.end - rest.start + columns.end - columns.start) * self.pipeline.dtype.size();
            let least = (PANEL_BYTES.start / row_bytes).max(1).next_multiple_of(THINNEST);
            let most =
                ((PANEL_BYTES.end / row_bytes).min((rows.end - rows.start) / 4) / least).max(1) * least;
            let panels = match load_a || store {
                true => steps(rows.clone(), least, most, load_a && middle == 0, store),
                false => vec![rows.clone()],
            };
            for panel in panels {
                self.upload(&[(load_a, A, [&panel, &rest])])?;
                self.multiply(&panel, &rest, columns)?;
                if store {
                    let output = ToDownload::Panel(compute.event()?, self.locate(C, [&panel, columns]));
                    self.outputs.send(output).map_err(|_| stopped())?;
                }
            }
        }
        let read = Arc::new(compute.event()?);
        self.slots[..C]
            .iter_mut()
            .filter_map(|slots| slots.first_mut())
            .for_each(|slot| slot.last_read = Some(read.clone()));
        Ok(())
    }

    /// Where part of a matrix's current tile is on the device.
    fn locate(&self, matrix: usize, [rows, columns]: [&Range<u64>; 2]) -> MatrixBlock {
        let (access, width) = (&self.pipeline.matrices[matrix], self.pipeline.dtype.size());
        let (base, pitch, top, left) = match self.slots[matrix].first() {
            Some(TileBuffer { address, stride, holds: Some([rows, columns]), .. }) => {
                (*address, stride * width, rows.start, columns.start)
            }
            _ => (access.address, access.pitch, 0, 0),
        };
        let address = base + (rows.start - top) * pitch + (columns.start - left) * width;
        MatrixBlock { rows: rows.clone(), bytes: columns.start * width..columns.end * width, address, pitch }
    }

    /// Uploads those of the parts that are wanted, and waits for them.
    fn upload(&self, parts: &[(bool, usize, [&Range<u64>; 2])]) -> Result<()> {
        let stream = &self.pipeline.share.streams[1];
        let mut wanted = parts.iter().filter(|(wanted, ..)| *wanted).peekable();
        if wanted.peek().is_none() {
            return Ok(());
        }
        wanted.try_for_each(|&(_, matrix, part)| {
            self.pipeline.matrices[matrix].copy(stream, &self.locate(matrix, part), Direction::ToDevice)
        })?;
        stream.synchronize()
    }

    fn multiply(&self, rows: &Range<u64>, depth: &Range<u64>, columns: &Range<u64>) -> Result<()> {
        let (dtype, compute) = (self.pipeline.dtype, &self.pipeline.share.streams[0]);
        let [m, k, n] = [rows, depth, columns].map(|range| range.end - range.start);
        let [a, b, c] = [(A, [rows, depth]), (B, [depth, columns]), (C, [rows, columns])]
            .map(|(matrix, part)| self.locate(matrix, part));
        if k == 0 {
            // What lies between these rows is padding, or more of `c` and so zeros too.
            let bytes = (m - 1) * c.pitch + n * dtype.size();
            return compute.driver().zero(compute.raw(), Span { address: c.address, bytes });
        }
        let [a, b, c] = [a, b, c].map(|block| Operand::new(block.address, block.pitch / dtype.size()));
        let gemm =
            Gemm { beta: if depth.start == 0 { 0.0 } else { 1.0 }, ..Gemm::new(dtype, [m, n, k], a, b, c) };
        compute.driver().gemm(compute.raw(), &gemm, Span::default())
    }
}

/// No caller sees this: [`Pipeline::run`] reports the error that stopped the downloads instead.
fn stopped() -> crate::Error {
    err!(Internal, "the downloads of a product have stopped")
}
