//! The one error type. Its kind says whose fault it is; its message gives the numbers and the next step.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// The result of any ctxpool call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, broadly enough to branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong: a shape, type, device, range, name or setting.
    InvalidArgument,
    /// The object is closed, or the call is not allowed at this point.
    InvalidState,
    /// This back end, driver or device cannot do it.
    Unsupported,
    /// No context became available in time.
    PoolTimeout,
    /// The device, or the limit set on it, has no room.
    OutOfMemory,
    /// A matrix is singular or not positive definite, or an iteration did not converge.
    Numerical,
    /// A kernel did not compile or load. The message carries the compiler's log.
    Compile,
    /// A checkpoint, restore, suspend or resume failed.
    Checkpoint,
    /// The caller gave up, or something that this work depends on failed.
    Cancelled,
    /// The driver or the operating system refused. The device is still usable.
    Driver,
    /// The device is poisoned, and stays so until the process ends.
    Fatal,
    /// A bug in ctxpool.
    Internal,
}

/// A failed call. Cheap to clone, so that one failure can reach many waiters.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    kind: ErrorKind,
    message: String,
    detail: Detail,
    attachment: Option<AssertUnwindSafe<Arc<dyn Any + Send + Sync>>>,
}

/// What the crate's own retry loops need to know about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    /// A request to an object store failed. That is no sign that the data there is damaged.
    Unserved,
    None,
    /// The caller belongs to an embedder, which must wait for the gate to change and call again.
    WouldBlock,
    /// Freeing `bytes` on `device` could make the same call succeed.
    Shortage {
        device: usize,
        bytes: u64,
    },
    /// Freeing `bytes` of pinned host memory could make the same call succeed. It was asked for through `device`.
    HostShortage {
        device: usize,
        bytes: u64,
    },
    /// The call needs evicted regions, which are attached to the error. It could succeed once they are woken.
    Evicted,
    /// A buffer was written, undeclared, while a snapshot was copying it.
    Overtaken,
}

impl Error {
    /// An error of the application's own, for a callback or a task to return.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::detailed(kind, message, Detail::None)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub(crate) fn detailed(kind: ErrorKind, message: impl Into<String>, detail: Detail) -> Self {
        Self(Arc::new(Inner { kind, message: fit_to_show(kind, message.into()), detail, attachment: None }))
    }

    /// The error of a sequence of calls that stopped partway. It loses its detail, so that no retry loop repeats them.
    pub(crate) fn midway(self) -> Self {
        Self::new(self.0.kind, format!("{}; the calls before this one have been enqueued", self.0.message))
    }

    pub(crate) fn detail(&self) -> Detail {
        self.0.detail
    }

    /// The same error, with something that a layer above this module will look for.
    pub(crate) fn attach(&self, value: impl Any + Send + Sync) -> Self {
        let (Inner { kind, message, detail, .. }, value) = (&*self.0, Arc::new(value) as _);
        Self(Arc::new(Inner {
            kind: *kind,
            message: message.clone(),
            detail: *detail,
            attachment: Some(AssertUnwindSafe(value)),
        }))
    }

    pub(crate) fn attachment<T: Any>(&self) -> Option<&T> {
        self.0.attachment.as_ref()?.0.downcast_ref()
    }

    /// The same error, with what was being done put in front.
    pub(crate) fn during(&self, what: impl Display) -> Self {
        Self::detailed(self.0.kind, format!("{what}: {}", self.0.message), self.0.detail)
    }

    /// Turns the payload of a caught panic into an error.
    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::new(ErrorKind::Internal, format!("panic: {}", text.unwrap_or("no message")))
    }
}

/// Runs `work`, and turns a panic in it into an error.
#[inline]
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}

/// About `kept` bytes from each end of a longer message, since the cause comes first and the next step last.
pub(crate) fn without_middle(message: &str, kept: usize) -> String {
    let boundary = |from: usize| (from..).find(|&at| message.is_char_boundary(at)).unwrap_or(from);
    format!("{} ... {}", &message[..boundary(kept)], &message[boundary(message.len() - kept)..])
}

/// Messages quote names and paths, which can be of any length and hold anything, and they end up in logs and terminals.
/// A compiler's log keeps its lines.
fn fit_to_show(kind: ErrorKind, mut message: String) -> String {
    let is_log = kind == ErrorKind::Compile;
    let half = if is_log { 16_000 } else { 2_000 };
    if message.len() > 2 * half + 100 {
        message = without_middle(&message, half);
    }
    let is_plain = |c: char| {
        (is_log && matches!(c, '\n' | '\t'))
            || !(c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'))
    };
    match message.chars().all(is_plain) {
        true => message,
        false => message
            .chars()
            .map(|c| if is_plain(c) { c.into() } else { c.escape_debug().to_string() })
            .collect(),
    }
}

/// `err!(Kind, "format", args..)` builds an [`Error`].
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// `ensure!(condition, Kind, "format", args..)` returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::err!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, err};

/// A byte count as people read it in a message: `512 B`, `1.5 GiB`.
#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let (unit, name) = (1u64 << (10 * power), UNITS[power as usize]);
        if self.0.is_multiple_of(unit) {
            write!(f, "{} {name}", self.0 / unit)
        } else {
            write!(f, "{:.1} {name}", self.0 as f64 / unit as f64)
        }
    }
}
