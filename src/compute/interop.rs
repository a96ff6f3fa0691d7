//! Lending a context to other CUDA libraries.

use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::{Driver, Library, RawStream};
use crate::context::Submit;
use crate::error::{Result, err};
use crate::memory::{Buffer, Use};

/// What an interop block may hand to other CUDA libraries. None of it is valid after the block.
pub struct Interop<'a> {
    handles: Arc<Handles>,
    block: PhantomData<&'a ()>,
}

/// A block's library handles, each borrowed when it is first asked for. Java can hold this past the block.
pub(crate) struct Handles {
    driver: Arc<dyn Driver>,
    stream: RawStream,
    /// `None` once the block has ended.
    lent: Mutex<Option<Vec<(Library, u64)>>>,
}

impl Handles {
    pub fn get(&self, library: Library) -> Result<u64> {
        let mut lent = self.lent.lock();
        let lent = lent.as_mut().ok_or_else(|| err!(InvalidState, "the interop block is closed"))?;
        match lent.iter().find(|(kind, _)| *kind == library) {
            Some(&(_, handle)) => Ok(handle),
            None => {
                self.driver.lend_handle(self.stream, library).inspect(|&handle| lent.push((library, handle)))
            }
        }
    }
}

impl Interop<'_> {
    /// The `CUstream`. Work on it is ordered with every other use of the declared buffers.
    pub fn stream_handle(&self) -> u64 {
        self.handles.stream.handle
    }

    /// A `cublasHandle_t` that is set to the stream. Its modes are reset after the block.
    pub fn cublas_handle(&self) -> Result<u64> {
        self.handles.get(Library::Cublas)
    }

    /// A `cusolverDnHandle_t` that is set to the stream. Its modes are reset after the block.
    pub fn cusolver_handle(&self) -> Result<u64> {
        self.handles.get(Library::Cusolver)
    }

    #[cfg(feature = "jvm")]
    pub(crate) fn handles(&self) -> &Arc<Handles> {
        &self.handles
    }
}

impl Drop for Interop<'_> {
    fn drop(&mut self) {
        let Handles { driver, stream, lent } = &*self.handles;
        for (library, handle) in lent.lock().take().into_iter().flatten() {
            driver.return_handle(*stream, library, handle);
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
                let handles = Handles { driver: driver.clone(), stream, lent: Mutex::new(Some(Vec::new())) };
                let lent = Interop { handles: Arc::new(handles), block: PhantomData };
                outcome = block.take().map(|block| block(&lent));
            })
        })
    })?;
    let outcome = outcome.unwrap_or_else(|| Err(err!(Internal, "an interop block did not run")));
    outcome.map_err(|error| crate::Error::new(error.kind(), error.to_string()))
}
