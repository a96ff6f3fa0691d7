//! Lending a context to other CUDA libraries.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::Library;
use crate::context::{Submit, check_writable};
use crate::error::{Result, ensure, err};
use crate::gate::Touch;
use crate::memory::{Buffer, Use, lend_again};
use crate::stream::Stream;

/// What an interop block may hand to other CUDA libraries. None of it is valid after the block.
pub struct Interop<'a> {
    handles: Arc<Handles>,
    block: PhantomData<&'a ()>,
}

/// A block's library handles, each borrowed when it is first asked for. Java can hold this past the block.
pub(crate) struct Handles {
    stream: Arc<Stream>,
    touch: Touch,
    /// The [identities](Buffer::identity) of the buffers that it declared.
    declared: Vec<usize>,
    /// `None` once the block has ended.
    lent: Mutex<Option<Vec<(Library, u64)>>>,
}

impl Handles {
    pub fn get(&self, library: Library) -> Result<u64> {
        let mut lent = self.lent.lock();
        let lent = lent.as_mut().ok_or_else(closed)?;
        match lent.iter().find(|(kind, _)| *kind == library) {
            Some(&(_, handle)) => Ok(handle),
            None => {
                let handle = self.stream.driver().lend_handle(self.stream.raw(), library)?;
                lent.push((library, handle));
                Ok(handle)
            }
        }
    }

    /// See [`Interop::start_writing`]. The buffers count as written until the block ends, since their declared read has
    /// had a write come in the middle of it.
    pub fn start_writing(&self, buffers: &[&Buffer]) -> Result<()> {
        let lent = self.lent.lock();
        lent.as_ref().ok_or_else(closed)?;
        let declared: HashSet<_> = self.declared.iter().collect();
        for buffer in buffers {
            ensure!(
                declared.contains(&buffer.identity()),
                InvalidArgument,
                "this interop block did not declare {buffer}, so it cannot start to write it"
            );
            check_writable(&self.touch, buffer)?;
        }
        let uses: Vec<Use> = buffers.iter().map(|buffer| buffer.write()).collect();
        lend_again(&self.stream, &uses)
    }
}

fn closed() -> crate::Error {
    err!(InvalidState, "the interop block is closed")
}

impl Interop<'_> {
    /// The `CUstream`. Work on it is ordered with every other use of the declared buffers.
    pub fn stream_handle(&self) -> u64 {
        self.handles.stream.raw().handle
    }

    /// A `cublasHandle_t` that is set to the stream. Its modes are reset after the block.
    pub fn cublas_handle(&self) -> Result<u64> {
        self.handles.get(Library::Cublas)
    }

    /// A `cusolverDnHandle_t` that is set to the stream. Its modes are reset after the block.
    pub fn cusolver_handle(&self) -> Result<u64> {
        self.handles.get(Library::Cusolver)
    }

    /// Says that from here on the block writes these buffers, which it declared as read. Only the work that follows
    /// waits for their other readers, such as a checkpoint's copy.
    pub fn start_writing(&self, buffers: &[&Buffer]) -> Result<()> {
        self.handles.start_writing(buffers)
    }

    #[cfg(feature = "jvm")]
    pub(crate) fn handles(&self) -> &Arc<Handles> {
        &self.handles
    }
}

impl Drop for Interop<'_> {
    fn drop(&mut self) {
        let Handles { stream, lent, .. } = &*self.handles;
        for (library, handle) in lent.lock().take().into_iter().flatten() {
            stream.driver().return_handle(stream.raw(), library, handle);
        }
    }
}

pub(crate) fn interop<T>(
    submit: &dyn Submit,
    reads: &[&Buffer],
    writes: &[&Buffer],
    block: impl FnOnce(&Interop<'_>) -> Result<T>,
) -> Result<T> {
    let uses: Vec<Use> =
        reads.iter().map(|buffer| buffer.read()).chain(writes.iter().map(|buffer| buffer.write())).collect();
    // The block's own failure stays out of the call's result, since a shortage there would run it twice.
    let (mut block, mut outcome) = (Some(block), None);
    submit.call(|work| {
        let driver = &work.heap().shared.driver;
        work.lend(&uses, |stream| {
            driver.with_context(stream.device, &mut || {
                let handles = Handles {
                    stream: work.stream().clone(),
                    touch: work.touch().clone(),
                    declared: reads.iter().chain(writes).map(|buffer| buffer.identity()).collect(),
                    lent: Mutex::new(Some(Vec::new())),
                };
                let lent = Interop { handles: Arc::new(handles), block: PhantomData };
                outcome = block.take().map(|block| block(&lent));
            })
        })
    })?;
    let outcome = outcome.unwrap_or_else(|| Err(err!(Internal, "an interop block did not run")));
    outcome.map_err(|error| crate::Error::new(error.kind(), error.to_string()))
}
