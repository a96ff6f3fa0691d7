//! Scopes: name prefixes that are checkpointed, restored, evicted and closed on their own.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::scopes::OpenScope;
use super::{Core, ScopeOptions};
use crate::allocator::ScopeAllocator;
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::memory::{Buffer, Init, ScopeSet};
use crate::pool::AcquireOptions;
use crate::prefix::check_name;

/// The named buffers of one model, tenant or partition. `gpu.scope("a")?.buffer("w")` is `gpu.buffer("a/w")`.
///
/// Clones are the same scope, and dropping one frees nothing.
#[derive(Clone)]
pub struct Scope {
    core: Arc<Core>,
    open: Arc<OpenScope>,
}

impl Scope {
    pub(super) fn root(core: Arc<Core>) -> Scope {
        Scope { core, open: Arc::default() }
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.core
    }

    pub(crate) fn prefix(&self) -> &Arc<str> {
        &self.open.prefix
    }

    /// What a lease that names it holds.
    #[inline]
    pub(crate) fn set(&self) -> &Arc<ScopeSet> {
        &self.open.set
    }

    pub(crate) fn is_evictable(&self) -> bool {
        self.open.options.evictable
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.open.closed.load(SeqCst)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.core.gate.check_not_closed()?;
        ensure!(!self.is_closed(), InvalidState, "scope {:?} is closed", self.name());
        Ok(())
    }

    /// A name of this scope's as the root knows it.
    pub(crate) fn full_name(&self, name: &str) -> Result<String> {
        self.check_open()?;
        check_name(name)?;
        let full = format!("{}{name}", self.open.prefix);
        check_name(&full).map(|()| full)
    }

    /// The full name, such as `a/b`. Empty for the root.
    pub fn name(&self) -> &str {
        self.open.prefix.strip_suffix('/').unwrap_or_default()
    }

    /// The scope of this name inside this one: the one that is open, or else a new, plain one.
    pub fn scope(&self, name: &str) -> Result<Scope> {
        self.open_inner(name, None)
    }

    /// [`scope`](Self::scope) with options. It is an error if it is open with others, or is to be evictable and
    /// has buffers already.
    ///
    /// ```
    /// use ctxpool::{AcquireOptions, DType, Owner, Residency, Runtime, ScopeOptions};
    ///
    /// let gpu = Runtime::open()?;
    /// let pool = gpu.limited_pool(8, 8)?;
    /// let model = gpu.scope_with("model", &ScopeOptions::new().evictable(true))?;
    /// model.allocate("weights", 0, DType::F32, &[64, 64])?;
    /// model.evict()?.wait()?;
    /// let ctx = pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new().scope(&model))?;
    /// assert_eq!(model.residency(), Residency::Device);
    /// # Ok::<(), ctxpool::Error>(())
    /// ```
    pub fn scope_with(&self, name: &str, options: &ScopeOptions) -> Result<Scope> {
        self.open_inner(name, Some(options))
    }

    fn open_inner(&self, name: &str, options: Option<&ScopeOptions>) -> Result<Scope> {
        let open = self.core.open_scope(&self.open, format!("{}/", self.full_name(name)?).into(), options)?;
        Ok(Scope { core: self.core.clone(), open })
    }

    /// The scopes inside this one that are open, at any depth, by their names in this scope.
    pub fn scopes(&self) -> Result<BTreeMap<String, Scope>> {
        self.check_open()?;
        let inner =
            self.core.scopes.under(self.prefix()).into_iter().filter(|open| open.prefix != *self.prefix());
        let inner = inner.map(|open| Scope { core: self.core.clone(), open });
        Ok(inner.map(|scope| (scope.name()[self.prefix().len()..].to_owned(), scope)).collect())
    }

    /// The bytes in the buffers and allocators of this scope and of those inside it, wherever they are.
    pub fn size_bytes(&self) -> Result<u64> {
        self.check_open().map(|()| self.core.memory.shared.names.bytes_under(self.prefix()))
    }

    /// As [`Scope::scope`], but `None` unless it has been opened before or has buffers.
    #[cfg(feature = "grpc")]
    pub(crate) fn existing_scope(&self, name: &str) -> Result<Option<Scope>> {
        let prefix = format!("{}/", self.full_name(name)?);
        let is_open = !self.core.scopes.under(&prefix).is_empty();
        let exists = is_open || self.core.memory.shared.names.first_under(&prefix).is_some();
        if exists { self.scope(name).map(Some) } else { Ok(None) }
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

    /// Lends this scope's memory on a device to another library.
    pub fn allocator(&self, device: usize) -> Result<ScopeAllocator> {
        let (heap, names) = (self.core.memory.device(device)?.heap(), &self.core.memory.shared.names);
        self.check_open()?;
        Ok(ScopeAllocator::new(heap, self.set().regions.first().cloned(), names.raw_bytes_of(self.prefix())))
    }

    /// The buffer of this name, which must exist.
    pub fn buffer(&self, name: &str) -> Result<Buffer> {
        let found = self.full_name(name).map(|full| self.core.memory.shared.names.get(&full));
        let found = match found {
            Ok(Some(buffer)) if !self.is_closed() => Some(buffer),
            _ if self.is_closed() => self.buffers()?.remove(name),
            _ => found?,
        };
        found.ok_or_else(|| {
            err!(InvalidArgument, "there is no buffer named {:?}", format!("{}{name}", self.prefix()))
        })
    }

    /// This scope's buffers and those of the scopes inside it, by their names in this scope.
    pub fn buffers(&self) -> Result<BTreeMap<String, Buffer>> {
        // The names may be a new scope's by now, so whether this one is open is asked afterwards.
        let named = self.core.memory.shared.names.under(self.prefix());
        let buffers = match self.check_open() {
            Ok(()) => named,
            Err(closed) => self.core.buffers_left_to_leases(&self.open).ok_or(closed)?,
        };
        let local =
            |buffer: Buffer| Some((buffer.name()?.strip_prefix(&**self.prefix())?.to_owned(), buffer));
        Ok(buffers.into_iter().filter_map(local).collect())
    }

    /// Closes this scope's buffers and the scopes inside it, and frees the name. For the root, closes the runtime.
    ///
    /// An evictable scope's buffers stay until the leases that name it, or are waiting to, have ended.
    pub fn close(&self) -> Result<()> {
        if self.prefix().is_empty() {
            return self.core.close();
        }
        self.core.close_scope(&self.open);
        Ok(())
    }
}

impl AcquireOptions {
    /// Promises that the lease writes no named buffer outside `scope`, so that other scopes' checkpoints
    /// neither wait for it nor hold it. A call that breaks the promise is refused.
    ///
    /// An evictable scope is on its device for as long as the lease lasts, and that device is the default.
    pub fn scope(self, scope: &Scope) -> Self {
        AcquireOptions { scopes: Some(scope.set().clone()), ..self }
    }

    /// [`scope`](Self::scope) for several. The lease gets all of them or none.
    pub fn scopes(self, scopes: &[&Scope]) -> Self {
        AcquireOptions {
            scopes: Some(Arc::new(ScopeSet::union(scopes.iter().map(|scope| &**scope.set())))),
            ..self
        }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({:?})", self.name())
    }
}
