//! The one wrapper that every entry point goes through. It turns errors and panics into exceptions.

use jni::sys::jvalue;

use super::convert::Output;
use super::env::Env;
use crate::error::{Detail, Error, ErrorKind, Result, catch_panic};

/// Defines the static native methods of a class in `io.ctxpool`.
///
/// Parameters are [`Input`](super::convert::Input)s and the body gives a `Result` of an
/// [`Output`](super::convert::Output). `[env]` names the JNI environment. A `gated` method has one more Java
/// parameter in front, the calling thread's id, and throws `Blocked` where a `plain` one would wait.
macro_rules! natives {
    ($class:ident; $(
        $(#[$doc:meta])*
        $kind:ident fn $name:ident $([$env:ident])? ($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )+) => {$(
        natives!(@$kind $class $name [$($env)?] ($($arg: $type),*) (natives!(@result $($result)?)) $body);
    )+};
    (@result) => { () };
    (@result $result:ty) => { $result };
    (@plain $($method:tt)+) => { natives!(@define [] $($method)+); };
    (@gated $($method:tt)+) => { natives!(@define [caller] $($method)+); };
    (
        @define [$($caller:ident)?] $class:ident $name:ident [$($env:ident)?]
        ($($arg:ident: $type:ty),*) ($result:ty) $body:block
    ) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        #[unsafe(export_name = concat!("Java_io_ctxpool_", stringify!($class), "_", stringify!($name)))]
        extern "system" fn $name(
            env: $crate::jvm::env::Env,
            _class: $crate::jvm::env::Object,
            $($caller: u64,)?
            $($arg: <$type as $crate::jvm::convert::Input>::Raw),*
        ) -> <$result as $crate::jvm::convert::Output>::Raw {
            let call = || -> $crate::error::Result<$result> {
                $(let $env = env;)?
                $(let $arg = <$type as $crate::jvm::convert::Input>::from_java(env, $arg)?;)*
                $body
            };
            $(let call = || $crate::gate::Caller { id: $caller, embedded: true }.run(call);)?
            $crate::jvm::bridge::guard(env, call)
        }
    };
}

#[inline]
pub(super) fn guard<T: Output>(env: Env, call: impl FnOnce() -> Result<T>) -> T::Raw {
    catch_panic(|| call()?.into_java(env)).unwrap_or_else(|error| {
        throw(env, &error);
        T::NOTHING
    })
}

/// The number by which `Errors.create` knows an error.
pub(super) fn code(error: &Error) -> i32 {
    match (error.detail(), error.kind()) {
        (Detail::WouldBlock, _) => 0,
        (_, ErrorKind::InvalidArgument) => 1,
        (_, ErrorKind::InvalidState) => 2,
        (_, ErrorKind::PoolTimeout) => 3,
        (_, ErrorKind::OutOfMemory) => 4,
        (_, ErrorKind::Checkpoint) => 5,
        (_, ErrorKind::Fatal) => 6,
        (_, ErrorKind::Numerical) => 7,
        (_, ErrorKind::Cancelled) => 8,
        (_, ErrorKind::Unsupported | ErrorKind::Compile | ErrorKind::Driver | ErrorKind::Internal) => 9,
    }
}

#[cold]
fn throw(env: Env, error: &Error) {
    // What the JVM has thrown itself, such as an OutOfMemoryError, is the better account.
    if env.has_exception() {
        return;
    }
    let (device, bytes) = match error.detail() {
        Detail::Shortage { device, bytes } | Detail::HostShortage { device, bytes } => {
            (device as i32, bytes as i64)
        }
        _ => (-1, 0),
    };
    if let Ok(message) = env.new_string(&error.to_string()) {
        let args = [jvalue { i: code(error) }, message.value(), jvalue { i: device }, jvalue { j: bytes }];
        env.throw_from(
            c"io/ctxpool/Errors",
            c"create",
            c"(ILjava/lang/String;IJ)Ljava/lang/RuntimeException;",
            &args,
        );
    }
}
