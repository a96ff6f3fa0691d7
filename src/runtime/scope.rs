//! Scopes: name prefixes that are checkpointed, restored and closed on their own.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dashmap::DashMap;

use super::Core;
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::memory::{Buffer, Init, Names};
use crate::pool::AcquireOptions;

/// The named buffers of one model, tenant or partition. `gpu.scope("a")?.buffer("w")` is `gpu.buffer("a/w")`.
///
/// Clones are the same scope, and dropping one frees nothing.
#[derive(Clone)]
pub struct Scope {
    core: Arc<Core>,
    /// Empty for the root. Otherwise it ends in `/`.
    prefix: Arc<str>,
    closed: Arc<AtomicBool>,
}

/// The closed flags of the scopes that are open, by prefix.
#[derive(Default)]
pub(super) struct Scopes(DashMap<Arc<str>, Arc<AtomicBool>>);

impl Scope {
    pub(super) fn root(core: Arc<Core>) -> Scope {
        Scope { core, prefix: "".into(), closed: Arc::default() }
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.core
    }

    pub(crate) fn prefix(&self) -> &Arc<str> {
        &self.prefix
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.core.gate.check_not_closed()?;
        ensure!(!self.closed.load(SeqCst), InvalidState, "scope {:?} is closed", self.name());
        Ok(())
    }

    /// A name of this scope's as the root knows it.
    pub(crate) fn full_name(&self, name: &str) -> Result<String> {
        self.check_open()?;
        Names::check(name)?;
        let full = format!("{}{name}", self.prefix);
        Names::check(&full).map(|()| full)
    }

    /// The full name, such as `a/b`. Empty for the root.
    pub fn name(&self) -> &str {
        self.prefix.strip_suffix('/').unwrap_or_default()
    }

    /// The scope of this name inside this one. After it has been closed, the name starts a new, empty one.
    pub fn scope(&self, name: &str) -> Result<Scope> {
        let prefix: Arc<str> = format!("{}/", self.full_name(name)?).into();
        let closed = self.core.scopes.0.entry(prefix.clone()).or_default().clone();
        Ok(Scope { core: self.core.clone(), prefix, closed })
    }

    /// As [`Scope::scope`], but `None` unless it has been opened before or has buffers.
    #[cfg(feature = "grpc")]
    pub(crate) fn existing_scope(&self, name: &str) -> Result<Option<Scope>> {
        let prefix = format!("{}/", self.full_name(name)?);
        let is_open = self.core.scopes.0.iter().any(|open| open.key().starts_with(&prefix));
        let exists = is_open || !self.core.memory.shared.names.under(&prefix).is_empty();
        exists.then(|| self.scope(name)).transpose()
    }

    /// A new named buffer of zeros, which belongs to this scope until either is closed.
    pub fn allocate(&self, name: &str, device: usize, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        self.named(name, device, dtype, shape, Init::Zeros, false)
    }

    /// A new named buffer that holds whatever its memory held before.
    pub fn allocate_uninitialized(
        &self,
        name: &str,
        device: usize,
        dtype: DType,
        shape: &[u64],
    ) -> Result<Buffer> {
        self.named(name, device, dtype, shape, Init::Anything, false)
    }

    /// The buffer of this name, made of zeros if there is none. Racing callers get the same one. It is an
    /// error if it exists with another device, type or shape.
    pub fn get_or_allocate(&self, name: &str, device: usize, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        self.named(name, device, dtype, shape, Init::Zeros, true)
    }

    pub(crate) fn named(
        &self,
        name: &str,
        device: usize,
        dtype: DType,
        shape: &[u64],
        init: Init,
        or_get: bool,
    ) -> Result<Buffer> {
        let buffer =
            self.core.memory.device(device)?.named(&self.full_name(name)?, dtype, shape, init, or_get)?;
        // A close that came meanwhile may have missed it.
        self.check_open().inspect_err(|_| self.core.memory.shared.names.discard(&buffer))?;
        Ok(buffer)
    }

    /// The buffer of this name, which must exist.
    pub fn buffer(&self, name: &str) -> Result<Buffer> {
        let full = self.full_name(name)?;
        self.core
            .memory
            .shared
            .names
            .get(&full)
            .ok_or_else(|| err!(InvalidArgument, "there is no buffer named {full:?}"))
    }

    /// This scope's buffers and those of the scopes inside it, by their names in this scope.
    pub fn buffers(&self) -> Result<BTreeMap<String, Buffer>> {
        self.check_open()?;
        let local = |buffer: &Buffer| buffer.name().unwrap_or_default()[self.prefix.len()..].to_owned();
        Ok(self
            .core
            .memory
            .shared
            .names
            .under(&self.prefix)
            .into_iter()
            .map(|buffer| (local(&buffer), buffer))
            .collect())
    }

    /// Closes this scope's buffers and the scopes inside it. For the root, closes the runtime.
    pub fn close(&self) -> Result<()> {
        if self.prefix.is_empty() {
            return self.core.close();
        }
        if self.closed.load(SeqCst) {
            return Ok(());
        }
        // While the scope is still open, since a final checkpoint's callbacks may use it.
        self.core.engine.before_removal(&self.prefix);
        if !self.closed.swap(true, SeqCst) {
            self.core.engine.close_scope(&self.prefix);
            self.core.scopes.0.retain(|prefix, closed| {
                let inside = prefix.starts_with(&*self.prefix);
                closed.fetch_or(inside, SeqCst);
                !inside
            });
            self.core.engine.empty_scope(&self.prefix);
        }
        Ok(())
    }
}

impl AcquireOptions {
    /// Promises that the lease writes no named buffer outside `scope`, so that other scopes' checkpoints
    /// neither wait for it nor hold it. A call that breaks the promise is refused.
    pub fn scope(self, scope: &Scope) -> Self {
        AcquireOptions { scope: Some(scope.prefix.clone()).filter(|prefix| !prefix.is_empty()), ..self }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({:?})", self.name())
    }
}
