//! A matrix product over all devices. Each takes some rows of `a`, and all of `b`, and makes those rows of `c`.
//!
//! The devices use different parts of the same operands at once, which stream ordering would not allow. So the
//! caller claims the operands whole, waits for their earlier uses, and holds them, with a pass, until every
//! device has finished. The threads that drive the devices work under that claim and that pass.

mod matrix;
mod pipeline;
mod tiling;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use matrix::Matrix;
pub(crate) use tiling::Extent;

use super::Coordinator;
use super::distribution::FreeMemory;
use crate::context::SliceSink;
use crate::dtype::{DType, Element};
use crate::error::{Bytes, Error, ErrorKind, Result, ensure, err};
use crate::gate::{Caller, would_block};
use crate::memory::{Buffer, Device, Init, PinnedBuffer, Use, submit};
use crate::pool::{AcquireOptions, Lease, Owner};
use crate::stream::Stream;
use matrix::MatrixAccess;
use pipeline::Pipeline;
use tiling::Tiling;

/// A product of fewer operations than this measures overheads, not devices.
const WORTH_MEASURING: f64 = 1e6;
/// A device with less room than this, or than an eighth of its capacity, counts as full.
const LEAST_ROOM: u64 = 64 << 20;

/// One device's part of a product.
struct DeviceShare {
    device: Device,
    rows: Range<u64>,
    tiling: Tiling,
    workspace: Buffer,
    /// For compute, uploads and downloads.
    streams: [Arc<Stream>; 3],
    leases: [Lease; 2],
}

impl Coordinator {
    /// `a·b` for row-major `f32` or `f64` matrices, with the rows shared out by the current distribution.
    ///
    /// Copies overlap with compute, and the matrices may be larger than the devices' memory.
    pub fn distributed_matrix_multiply<T: Element>(
        &self,
        a: &[T],
        b: &[T],
        a_rows: u64,
        a_columns: u64,
        b_columns: u64,
    ) -> Result<Vec<T>> {
        let dtype = [DType::F32, DType::F64].into_iter().find(|&dtype| T::fits(dtype) && size_of::<T>() > 1);
        let dtype = dtype.ok_or_else(|| unsupported(std::any::type_name::<T>()))?;
        let extent = Extent { m: a_rows, k: a_columns, n: b_columns };
        let (mut c, count) = (Vec::new(), extent.check_lengths(a.len(), b.len())?);
        c.try_reserve_exact(count).map_err(|_| {
            err!(InvalidArgument, "the host has no room for a product of {a_rows} by {b_columns} values")
        })?;
        c.resize(count, T::zeroed());
        let (a, b) = (bytemuck::cast_slice::<T, u8>(a), bytemuck::cast_slice::<T, u8>(b));
        let sink = SliceSink::new(bytemuck::cast_slice_mut(&mut c));
        self.multiply(dtype, extent, [Matrix::Source(&a), Matrix::Source(&b), Matrix::Sink(&sink)])?;
        drop(sink);
        Ok(c)
    }

    /// `c = a·b` for matrices at the start of pinned buffers, which is the fastest way from the host.
    pub fn distributed_matrix_multiply_pinned(
        &self,
        dtype: DType,
        [a, b, c]: [&PinnedBuffer; 3],
        a_rows: u64,
        a_columns: u64,
        b_columns: u64,
    ) -> Result<()> {
        let extent = Extent { m: a_rows, k: a_columns, n: b_columns };
        for ((name, pinned), shape) in [("a", a), ("b", b), ("c", c)].into_iter().zip(extent.shapes()) {
            let bytes = dtype.bytes_for(&shape)?;
            ensure!(
                bytes <= pinned.size_bytes(),
                InvalidArgument,
                "{name} is to be {dtype}{shape:?}, which takes {}, but its pinned buffer has {} bytes",
                Bytes(bytes),
                pinned.size_bytes()
            );
        }
        self.multiply(dtype, extent, [a, b, c].map(Matrix::Pinned))
    }

    /// `c = a·b` for matrices on any of the devices. It has finished when this returns.
    pub fn distributed_matrix_multiply_buffers(&self, a: &Buffer, b: &Buffer, c: &Buffer) -> Result<()> {
        let (&[m, k], &[_, n]) = (a.shape(), b.shape()) else {
            return Err(err!(InvalidArgument, "a and b must be matrices, but are {a} and {b}"));
        };
        let extent = Extent { m, k, n };
        ensure!(
            [a, b, c]
                .iter()
                .zip(extent.shapes())
                .all(|(buffer, shape)| buffer.shape() == shape && buffer.dtype() == a.dtype()),
            InvalidArgument,
            "cannot multiply {a} by {b} into {c}: they need one type, and the shapes [m, k], [k, n] and [m, n]"
        );
        self.multiply(a.dtype(), extent, [a, b, c].map(Matrix::Device))
    }

    /// The matrices are known to be large enough for the extent.
    pub(crate) fn multiply(&self, dtype: DType, extent: Extent, matrices: [Matrix<'_>; 3]) -> Result<()> {
        if !matches!(dtype, DType::F32 | DType::F64) {
            return Err(unsupported(dtype));
        }
        Matrix::check(&matrices, &self.memory)?;
        let splitter = self.splitter.lock().clone();
        let mut weights = splitter.weights()?;
        if extent.m == 0 || extent.n == 0 {
            return Ok(());
        }
        let FreeMemory { fair, spare, .. } = FreeMemory::of(&self.memory, |at| weights[at] > 0.0)?;
        let devices = &self.memory.devices;
        let full = |at: usize| fair[at] < least_room(&devices[at]);
        if !(0..devices.len()).all(full) {
            (0..devices.len()).filter(|&at| full(at)).for_each(|at| weights[at] = 0.0);
        }
        let mut shares = Vec::new();
        for (device, rows) in
            devices.iter().zip(splitter.cut_rows(extent.m, &weights)).filter(|(_, rows)| !rows.is_empty())
        {
            shares.push(self.prepare(device, rows, spare[device.index()], dtype, extent, &matrices)?);
        }
        let times = self.run(&shares, dtype, extent, &matrices)?;
        let operations = |rows: u64| 2.0 * rows as f64 * extent.k as f64 * extent.n as f64;
        if operations(extent.m) >= WORTH_MEASURING {
            for (DeviceShare { device, rows, .. }, time) in shares.iter().zip(times) {
                splitter.measure(device.index(), operations(rows.end - rows.start), time);
            }
        }
        Ok(())
    }

    /// Gets a device's streams and memory.
    fn prepare(
        &self,
        device: &Device,
        rows: Range<u64>,
        mut budget: u64,
        dtype: DType,
        extent: Extent,
        matrices: &[Matrix<'_>; 3],
    ) -> Result<DeviceShare> {
        let leases = [self.lease(device.index())?, self.lease(device.index())?];
        let (compute, upload) = leases[0].call(|work| Ok((work.stream().clone(), work.copy_stream()?)))?;
        let download = leases[1].call(|work| Ok(work.stream().clone()))?;
        let extent = Extent { m: rows.end - rows.start, ..extent };
        let resident = matrices.map(|matrix| matrix.is_resident_on(device.index()));
        let least = least_room(device);
        // Less is tried if the budget was too hopeful.
        loop {
            let tiling = Tiling::new(extent, dtype.size(), resident, budget.max(least));
            match device.anonymous(DType::U8, &[tiling.bytes()], Init::Anything) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && budget.min(tiling.bytes()) > least =>
                {
                    budget = budget.min(tiling.bytes()) / 2;
                }
                workspace => {
                    let (device, streams) = (device.clone(), [compute, upload, download]);
                    return Ok(DeviceShare { device, rows, tiling, workspace: workspace?, streams, leases });
                }
            }
        }
    }

    /// A cut lets a caller's later leases through once it has one, so taking several cannot deadlock.
    fn lease(&self, device: usize) -> Result<Lease> {
        let (owner, options) = (Owner::new("a distributed product"), AcquireOptions::new().device(device));
        if Caller::current().embedded {
            return self.scheduler.pool.try_acquire(&owner, &options)?.ok_or_else(would_block);
        }
        self.scheduler.pool.acquire_with(&owner, &options)
    }

    /// Returns how long each share took.
    fn run(
        &self,
        shares: &[DeviceShare],
        dtype: DType,
        extent: Extent,
        matrices: &[Matrix<'_>; 3],
    ) -> Result<Vec<Duration>> {
        let operands = matrices.iter().enumerate().filter_map(|(at, matrix)| matrix.usage(at == 2));
        let uses: Vec<Use> = operands.chain(shares.iter().map(|share| share.workspace.write())).collect();
        let drive = |share: &DeviceShare| {
            let (device, began) = (share.device.index(), Instant::now());
            let access = |at: usize| {
                MatrixAccess::new(matrices[at], extent.shapes()[at][1] * dtype.size(), share.device.heap())
            };
            let pipeline = Pipeline::new(share, dtype, [access(0)?, access(1)?, access(2)?]);
            self.scheduler.busy_with(device, || pipeline.run()).map(|()| began.elapsed())
        };
        shares[0].leases[0].call(|work| {
            let _grants = work.heap().keep_grants();
            submit(work.stream(), &uses, || {
                work.stream().synchronize()?;
                together(shares.iter().map(|share| || drive(share)))
            })
        })
    }
}

fn least_room(device: &Device) -> u64 {
    LEAST_ROOM.min(device.heap().capacity() / 8)
}

fn unsupported(dtype: impl std::fmt::Display) -> Error {
    err!(InvalidArgument, "a distributed product takes F32 or F64, not {dtype}")
}

/// Runs the first job here and each other on a thread of its own, and waits for them all.
fn together<T: Send>(mut jobs: impl Iterator<Item = impl FnOnce() -> Result<T> + Send>) -> Result<Vec<T>> {
    let Some(first) = jobs.next() else { return Ok(Vec::new()) };
    std::thread::scope(|scope| {
        let others: Vec<_> = jobs.map(|job| spawn(scope, job)).collect();
        let mut results = vec![first()];
        results.extend(others.into_iter().map(|thread| thread.and_then(join)));
        results.into_iter().collect()
    })
}

type Thread<'scope, T> = std::thread::ScopedJoinHandle<'scope, Result<T>>;

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    job: impl FnOnce() -> Result<T> + Send + 'scope,
) -> Result<Thread<'scope, T>> {
    let thread = std::thread::Builder::new().name("ctxpool-product".into()).spawn_scoped(scope, job);
    thread.map_err(|cause| err!(Driver, "cannot start a thread for a product: {cause}"))
}

fn join<T>(thread: Thread<'_, T>) -> Result<T> {
    thread.join().unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}
