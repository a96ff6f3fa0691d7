//! Contexts and leases as Rust programs use them.

use std::fmt;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::{PoolInner, Token};
use crate::backend::Span;
use crate::compute::{self, Blas, Interop, Launch, Op, Recording, Solver, Target};
use crate::context::{AsHalves, HostSink, HostSource, SliceSink, Submit, Work};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, err};
use crate::memory::{Buffer, Device, PinnedBuffer};
use crate::stream::Completion;

/// A compute stream, a copy stream and scratch memory on one device.
///
/// Calls enqueue work and return, in order with every other context's use of the same buffers. Calls from
/// several threads are serialised. Once the context has gone back to its pool they fail.
pub struct Context {
    inner: Arc<PoolInner>,
    token: Token,
}

/// A context for one unit of work. Dropping it gives the context back without waiting for the device.
///
/// No checkpoint falls in the middle of one. Nothing is undone if its work fails halfway: see [`Lease::abort`].
#[derive(Debug)]
pub struct Lease(Context);

impl Lease {
    pub(super) fn new(inner: Arc<PoolInner>, token: Token) -> Lease {
        Lease(Context::new(inner, token))
    }

    /// Ends it after its work has failed halfway. The scopes that it named, or else the whole runtime, are then torn:
    /// nothing saves them until a restore, or [`Scope::mark_whole`](crate::Scope::mark_whole).
    pub fn abort(self) {
        self.0.inner.tear(self.0.token);
    }

    /// Runs `work` and ends the lease, by [`abort`](Self::abort) if that fails or panics.
    pub fn step<T, E>(self, work: impl FnOnce(&Context) -> Result<T, E>) -> Result<T, E> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&self)));
        if !matches!(outcome, Ok(Ok(_))) {
            self.abort();
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Deref for Lease {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.inner.release(self.0.token);
    }
}

impl Submit for Context {
    fn run(&self, call: &mut dyn FnMut(&mut Work<'_>) -> Result<()>) -> Result<()> {
        let (context, touch) = self.inner.resolve(self.token)?;
        context.run(&touch, call)
    }
}

impl Context {
    pub(crate) fn new(inner: Arc<PoolInner>, token: Token) -> Context {
        Context { inner, token }
    }

    pub(crate) fn call<T>(&self, call: impl FnMut(&mut Work<'_>) -> Result<T>) -> Result<T> {
        (self as &dyn Submit).call(call)
    }

    /// The device that it works on.
    pub fn device(&self) -> &Device {
        self.inner.device_of(self.token)
    }

    /// The compute stream's `CUstream`. Use it only inside a lease or an interop block.
    pub fn stream_handle(&self) -> Result<u64> {
        let (context, touch) = self.inner.resolve(self.token)?;
        context.stream_handle(&touch)
    }

    /// Fills a buffer from a slice of the same size. On return the slice has been consumed. `f32` values are rounded
    /// for a buffer of F16 or BF16.
    pub fn upload<T: Element>(&self, buffer: &Buffer, from: &[T]) -> Result<()> {
        self.upload_from(buffer, Part::whole::<T>(from.len()), &bytemuck::cast_slice::<T, u8>(from))
    }

    /// Fills part of a buffer, starting `offset` values of `T` into it.
    pub fn upload_at<T: Element>(&self, buffer: &Buffer, offset: u64, from: &[T]) -> Result<()> {
        self.upload_from(buffer, Part::at::<T>(offset, from.len()), &bytemuck::cast_slice::<T, u8>(from))
    }

    /// Reads a buffer into a slice of the same size. On return the slice has been filled. F16 and BF16 can be read as
    /// `f32`.
    pub fn download<T: Element>(&self, buffer: &Buffer, into: &mut [T]) -> Result<()> {
        self.download_into(
            buffer,
            Part::whole::<T>(into.len()),
            &SliceSink::new(bytemuck::cast_slice_mut(into)),
        )
    }

    /// Reads part of a buffer, starting `offset` values of `T` into it.
    pub fn download_at<T: Element>(&self, buffer: &Buffer, offset: u64, into: &mut [T]) -> Result<()> {
        self.download_into(
            buffer,
            Part::at::<T>(offset, into.len()),
            &SliceSink::new(bytemuck::cast_slice_mut(into)),
        )
    }

    /// Reads a buffer into a new vector.
    pub fn download_vec<T: Element>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        let mut values =
            vec![T::zeroed(); (buffer.size_bytes() / Part::whole::<T>(0).width_in(buffer)?) as usize];
        self.download(buffer, &mut values).map(|()| values)
    }

    pub(crate) fn upload_from(&self, buffer: &Buffer, part: Part, source: &dyn HostSource) -> Result<()> {
        let (span, halves) = (part.of(buffer)?, AsHalves(source, buffer.dtype()));
        self.call(|work| {
            work.upload(buffer, span, if part.is_converted_for(buffer) { &halves } else { source })
        })
    }

    pub(crate) fn download_into(&self, buffer: &Buffer, part: Part, sink: &dyn HostSink) -> Result<()> {
        let (span, halves) = (part.of(buffer)?, AsHalves(sink, buffer.dtype()));
        self.call(|work| {
            work.download(buffer, span, if part.is_converted_for(buffer) { &halves } else { sink })
        })
    }

    /// Starts filling a buffer from pinned memory at a byte offset, on the copy stream.
    pub fn upload_async(&self, buffer: &Buffer, from: &PinnedBuffer, offset: u64) -> Result<Completion> {
        self.call(|work| {
            work.copy_pinned(buffer, from, offset, true).and_then(|stream| work.completion(&stream))
        })
    }

    /// Starts copying a buffer into pinned memory at a byte offset, on the copy stream.
    pub fn download_async(&self, buffer: &Buffer, into: &PinnedBuffer, offset: u64) -> Result<Completion> {
        self.call(|work| {
            work.copy_pinned(buffer, into, offset, false).and_then(|stream| work.completion(&stream))
        })
    }

    /// Copies one buffer to another with the same type and number of elements. One may be on another device.
    ///
    /// Within a device it also converts between F32, F16 and BF16, to the nearest. What is too large becomes infinite.
    pub fn copy(&self, from: &Buffer, to: &Buffer) -> Result<()> {
        match Op::copy(from, to)? {
            Op::Copy(_) if from.device() != to.device() => self.call(|work| work.copy_across(from, to)),
            op => self.take(&[from.read(), to.write()], op),
        }
    }

    /// Fills a buffer with zeros.
    pub fn zero(&self, buffer: &Buffer) -> Result<()> {
        self.take(&[buffer.write()], Op::Zero(buffer.span()))
    }

    /// Matrix products and vector operations.
    pub fn blas(&self) -> Blas<'_> {
        Blas(self)
    }

    /// Factorisations and linear systems.
    pub fn solver(&self) -> Solver<'_> {
        Solver(self)
    }

    /// Enqueues a kernel, once its arguments have been checked against its parameters.
    pub fn launch(&self, launch: &Launch) -> Result<()> {
        launch.run(self)
    }

    /// Enqueues a recording's calls, as one piece of work. Nothing is enqueued if one of its buffers is closed.
    pub fn run(&self, recording: &Recording) -> Result<()> {
        self.run_with(recording, &[])
    }

    /// [`run`](Self::run) where the second buffer of each pair takes the place of the first, whose type and shape it has.
    pub fn run_with(&self, recording: &Recording, bindings: &[(&Buffer, &Buffer)]) -> Result<()> {
        recording.run(self, bindings)
    }

    /// Runs code that calls other CUDA libraries, with the device's CUDA context current. What it enqueues on
    /// the lent stream is ordered with every other use of the declared buffers. It cannot call this context.
    pub fn interop<T>(
        &self,
        reads: &[&Buffer],
        writes: &[&Buffer],
        block: impl FnOnce(&Interop<'_>) -> Result<T>,
    ) -> Result<T> {
        compute::interop(self, reads, writes, block)
    }

    /// Waits for the work enqueued so far.
    pub fn synchronize(&self) -> Result<()> {
        let (context, touch) = self.inner.resolve(self.token)?;
        context.synchronize(&touch)
    }

    /// A future for the work enqueued so far. It outlasts the lease.
    pub fn completion(&self) -> Result<Completion> {
        let (context, touch) = self.inner.resolve(self.token)?;
        context.completion(&touch)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} on device {})", self.token.slot(), self.device().index())
    }
}

/// Some host values, and where they go in a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    /// What the caller calls the values' type.
    pub type_name: &'static str,
    fits: fn(DType) -> bool,
    width: u64,
    /// In values. `None` is the whole buffer.
    offset: Option<u64>,
    count: u64,
}

impl Part {
    pub fn whole<T: Element>(count: usize) -> Part {
        let type_name = std::any::type_name::<T>();
        Part { type_name, fits: T::fits, width: size_of::<T>() as u64, offset: None, count: count as u64 }
    }

    pub fn at<T: Element>(offset: u64, count: usize) -> Part {
        Part { offset: Some(offset), ..Part::whole::<T>(count) }
    }

    fn is_converted_for(self, buffer: &Buffer) -> bool {
        let are_floats = self.width == 4 && (self.fits)(DType::F32);
        are_floats && matches!(buffer.dtype(), DType::F16 | DType::BF16)
    }

    /// The bytes of the buffer that each stands for, if they suit it.
    fn width_in(self, buffer: &Buffer) -> Result<u64> {
        if self.is_converted_for(buffer) {
            return Ok(2);
        }
        ensure!(
            (self.fits)(buffer.dtype()),
            InvalidArgument,
            "{} values do not match the type of {buffer}; use the matching type, or bytes",
            self.type_name
        );
        Ok(self.width)
    }

    /// The span that they cover.
    fn of(self, buffer: &Buffer) -> Result<Span> {
        let (Part { type_name, count, .. }, width) = (self, self.width_in(buffer)?);
        let room = buffer.size_bytes() / width;
        let Some(offset) = self.offset else {
            ensure!(
                count == room,
                InvalidArgument,
                "{buffer} holds {room} {type_name} values, not {count}; for a part, use a slice or an offset"
            );
            return Ok(buffer.span());
        };
        match offset.checked_add(count) {
            Some(end) if end <= room => {
                Ok(Span { address: buffer.span().address + offset * width, bytes: count * width })
            }
            _ => Err(err!(
                InvalidArgument,
                "{count} {type_name} values from offset {offset} are out of range for {buffer}, which holds {room}"
            )),
        }
    }
}
