//! One run of a kernel, checked against the kernel before it reaches the driver.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::kernel::Loaded;
use super::ptx::{Class, Parameter};
use super::{Kernel, Op, Target};
use crate::backend::{Geometry, RawStream};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Heap, Use};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];

/// A kernel with its grid and its arguments, in order. It can be launched any number of times.
///
/// The number, size and kind of the arguments are checked. What the kernel does with them is not: an access
/// out of bounds corrupts other buffers or poisons the device.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    kernel: Kernel,
    geometry: Geometry,
    arguments: Vec<Argument>,
}

#[derive(Clone, Debug)]
struct Argument {
    class: Class,
    bytes: SmallVec<[u8; 8]>,
    /// With whether the kernel writes it.
    buffer: Option<(Buffer, bool)>,
}

impl Launch {
    /// `grid` counts blocks and `block` counts threads, in x, y and z. An empty grid does nothing.
    ///
    /// # Safety
    ///
    /// Whenever it is launched, the kernel must keep to its own memory and the buffers that are declared with
    /// [`reads`](Self::reads) and [`writes`](Self::writes). It could reach pinned memory that Rust has borrowed.
    pub unsafe fn new(kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Launch {
        Launch {
            kernel: kernel.clone(),
            geometry: Geometry { grid, block, shared_bytes: 0 },
            arguments: Vec::new(),
        }
    }

    /// Sets each block's dynamic shared memory.
    pub fn shared_bytes(mut self, bytes: u32) -> Launch {
        self.geometry.shared_bytes = bytes;
        self
    }

    /// Adds a pointer to a buffer that the kernel only reads.
    pub fn reads(self, buffer: &Buffer) -> Launch {
        self.push(Class::Integer, &buffer.span().address.to_le_bytes(), Some((buffer.clone(), false)))
    }

    /// Adds a pointer to a buffer that the kernel writes, and may read too.
    pub fn writes(self, buffer: &Buffer) -> Launch {
        self.push(Class::Integer, &buffer.span().address.to_le_bytes(), Some((buffer.clone(), true)))
    }

    /// Adds a number.
    pub fn value<T: Element>(self, value: T) -> Launch {
        let integer = [DType::I8, DType::I16, DType::I32, DType::I64].into_iter().any(T::fits);
        self.push(if integer { Class::Integer } else { Class::Float }, bytemuck::bytes_of(&value), None)
    }

    /// Adds a structure, passed by value.
    pub fn bytes(self, bytes: &[u8]) -> Launch {
        self.push(Class::Bits, bytes, None)
    }

    fn push(mut self, class: Class, bytes: &[u8], buffer: Option<(Buffer, bool)>) -> Launch {
        self.arguments.push(Argument { class, bytes: SmallVec::from_slice(bytes), buffer });
        self
    }

    /// The buffers among its arguments.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &(Buffer, bool)> {
        self.arguments.iter().filter_map(|argument| argument.buffer.as_ref())
    }

    pub(crate) fn run(&self, target: &dyn Target) -> Result<()> {
        let uses =
            self.buffers().map(|(buffer, writes)| if *writes { buffer.write() } else { buffer.read() });
        target.take(&uses.collect::<SmallVec<[Use; 8]>>(), Op::Launch(Cow::Borrowed(self)))
    }

    pub(super) fn check_on(&self, heap: &Heap) -> Result<()> {
        self.check(self.kernel.on(heap)?)
    }

    pub(super) fn enqueue(&self, heap: &Heap, stream: RawStream, at: impl Fn(u64) -> u64) -> Result<()> {
        if self.geometry.grid.contains(&0) {
            return Ok(());
        }
        let pointer =
            |it: &Argument| it.buffer.as_ref().map(|(buffer, _)| at(buffer.span().address).to_le_bytes());
        let pointers: SmallVec<[_; 16]> = self.arguments.iter().map(pointer).collect();
        let values = self.arguments.iter().zip(&pointers);
        let values: SmallVec<[&[u8]; 16]> =
            values.map(|(it, pointer)| pointer.as_ref().map_or(&it.bytes[..], |bytes| bytes)).collect();
        heap.driver().launch(stream, self.kernel.on(heap)?.raw, &self.geometry, &values)
    }

    fn check(&self, Loaded { raw, parameters }: &Loaded) -> Result<()> {
        let (name, Geometry { grid, block, shared_bytes }) = (self.kernel.name(), self.geometry);
        ensure!(
            parameters.len() == self.arguments.len(),
            InvalidArgument,
            "kernel {name:?} takes {} arguments, not {}",
            parameters.len(),
            self.arguments.len()
        );
        for (index, (parameter, argument)) in parameters.iter().zip(&self.arguments).enumerate() {
            let given = Parameter { class: argument.class, bytes: argument.bytes.len() };
            ensure!(
                parameter.accepts(given),
                InvalidArgument,
                "argument {index} of kernel {name:?} must be {parameter}, not {given}"
            );
        }
        let within =
            |sizes: [u32; 3], most: [u32; 3]| sizes.into_iter().zip(most).all(|(size, most)| size <= most);
        ensure!(within(grid, MAX_GRID), InvalidArgument, "a grid is at most {MAX_GRID:?}, not {grid:?}");
        ensure!(
            within(block, MAX_BLOCK) && (1..=raw.max_threads).contains(&block.iter().product()),
            InvalidArgument,
            "a block of kernel {name:?} has 1 to {} threads within {MAX_BLOCK:?}, not {block:?}",
            raw.max_threads
        );
        ensure!(
            shared_bytes <= raw.max_shared_bytes,
            InvalidArgument,
            "kernel {name:?} can have {} bytes of dynamic shared memory, not {shared_bytes}",
            raw.max_shared_bytes
        );
        Ok(())
    }
}
