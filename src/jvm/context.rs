//! `NativeContext`: copies and waits on a context.
//!
//! A Java array is read and written by region, a piece at a time, so the collector is never held off for
//! longer than one piece takes.

use std::marker::PhantomData;

use super::convert::count;
use super::env::{Env, Global, Object, Primitive};
use super::events::complete;
use super::pool::context;
use crate::context::{HostSink, HostSource};
use crate::dtype::Element;
use crate::error::{Result, ensure, err};
use crate::memory::{Buffer, PinnedBuffer};
use crate::pool::{Context, Part};

/// Part of a Java array, which any thread can reach.
pub(super) struct Array<T> {
    array: Global,
    start: usize,
    element: PhantomData<T>,
}

impl<T: Primitive> Array<T> {
    pub fn whole(env: Env, array: Object) -> Result<Array<T>> {
        Ok(Array { array: env.global(array)?, start: 0, element: PhantomData })
    }

    fn region(&self, offset: u64, copy: impl FnOnce(Env, Object, i32)) -> Result<()> {
        let env =
            Env::current().ok_or_else(|| err!(Internal, "a thread that copies an array is not attached"))?;
        copy(env, self.array.get(), (self.start + offset as usize / size_of::<T>()) as i32);
        env.check()
    }
}

impl<T: Primitive + Sync> HostSource for Array<T> {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.region(offset, |env, array, start| {
            T::get_region(env, array, start, bytemuck::cast_slice_mut(into))
        })
    }

    fn on_helper(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        Env::attached(|_| work())
    }
}

impl<T: Primitive + Sync> HostSink for Array<T> {
    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.region(offset, |env, array, start| T::set_region(env, array, start, bytemuck::cast_slice(from)))
    }

    fn on_helper(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        Env::attached(|_| work())
    }
}

/// Part of a direct `ByteBuffer`. Java may touch it meanwhile, so Rust never holds a reference to it.
struct Direct(usize);

impl HostSource for Direct {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        // SAFETY: the range was checked against the buffer, which the call's reference keeps alive.
        unsafe {
            std::ptr::copy_nonoverlapping(
                (self.0 + offset as usize) as *const u8,
                into.as_mut_ptr(),
                into.len(),
            )
        };
        Ok(())
    }
}

impl HostSink for Direct {
    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        // SAFETY: as for `read`, and Java has refused a read-only buffer.
        unsafe {
            std::ptr::copy_nonoverlapping(from.as_ptr(), (self.0 + offset as usize) as *mut u8, from.len())
        };
        Ok(())
    }
}

/// One upload or download, apart from its host memory.
struct HostCopy {
    context: Context,
    buffer: Buffer,
    upload: bool,
    /// In host values. `None` is the whole buffer.
    offset: Option<u64>,
    start: usize,
    length: usize,
}

impl HostCopy {
    fn run<T: Primitive + Element>(&self, capacity: usize, host: impl HostSource + HostSink) -> Result<()> {
        let HostCopy { start, length, .. } = *self;
        ensure!(
            start + length <= capacity,
            InvalidArgument,
            "{length} values from index {start} are out of range for an array of {capacity}"
        );
        let mut part = self.offset.map_or(Part::whole::<T>(length), |offset| Part::at::<T>(offset, length));
        part.type_name = T::NAME;
        match self.upload {
            true => self.context.upload_from(&self.buffer, part, &host),
            false => self.context.download_into(&self.buffer, part, &host),
        }
    }

    fn array<T: Primitive + Element>(&self, env: Env, array: Object) -> Result<()> {
        self.run::<T>(
            env.length(array)?,
            Array::<T> { array: env.global(array)?, start: self.start, element: PhantomData },
        )
    }
}

natives! { NativeContext;
    gated fn streamHandle(pool: u64, token: u64) -> u64 {
        context(pool, token)?.stream_handle()
    }

    /// `kind` is the JVM's letter for the array's element, or `N` for a direct `ByteBuffer`.
    gated fn transfer[env](
        pool: u64,
        token: u64,
        buffer: Buffer,
        upload: bool,
        whole: bool,
        offset: i64,
        kind: i32,
        host: Object,
        start: i32,
        length: i32,
    ) {
        let offset = Some(count("an offset", offset)?).filter(|_| !whole);
        let (start, length) = (count("an index", start)? as usize, count("a length", length)? as usize);
        let call = HostCopy { context: context(pool, token)?, buffer, upload, offset, start, length };
        match kind as u8 {
            b'B' => call.array::<u8>(env, host),
            b'S' => call.array::<i16>(env, host),
            b'I' => call.array::<i32>(env, host),
            b'J' => call.array::<i64>(env, host),
            b'F' => call.array::<f32>(env, host),
            b'D' => call.array::<f64>(env, host),
            _ => env.direct_bytes(host).and_then(|(address, capacity)| call.run::<u8>(capacity, Direct(address as usize + start))),
        }
    }

    gated fn transferAsync(pool: u64, token: u64, buffer: Buffer, upload: bool, pinned: PinnedBuffer, offset: i64, future: u64) {
        let start = if upload { Context::upload_async } else { Context::download_async };
        complete(future, start(&context(pool, token)?, &buffer, &pinned, count("an offset", offset)?)?);
        Ok(())
    }

    gated fn copy(pool: u64, token: u64, from: Buffer, to: Buffer) {
        context(pool, token)?.copy(&from, &to)
    }

    gated fn zero(pool: u64, token: u64, buffer: Buffer) {
        context(pool, token)?.zero(&buffer)
    }

    gated fn synchronize(pool: u64, token: u64) {
        context(pool, token)?.synchronize()
    }

    gated fn completion(pool: u64, token: u64, future: u64) {
        complete(future, context(pool, token)?.completion()?);
        Ok(())
    }
}
