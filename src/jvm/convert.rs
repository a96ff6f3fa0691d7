//! Java values as Rust values, and back.

use std::time::Duration;

use smallvec::SmallVec;

use super::env::{Env, Object, Primitive};
use crate::dtype::{DType, check_rank};
use crate::error::{Result, ensure, err};

/// A parameter of a native method.
pub(super) trait Input: Sized {
    type Raw;
    fn from_java(env: Env, raw: Self::Raw) -> Result<Self>;
}

/// The result of a native method.
pub(super) trait Output {
    type Raw;
    /// What is returned beside an exception.
    const NOTHING: Self::Raw;
    fn into_java(self, env: Env) -> Result<Self::Raw>;
}

macro_rules! unchanged {
    ($($type:ty = $nothing:expr,)+) => {$(
        impl Input for $type {
            type Raw = $type;
            #[inline]
            fn from_java(_: Env, raw: $type) -> Result<$type> {
                Ok(raw)
            }
        }

        impl Output for $type {
            type Raw = $type;
            const NOTHING: $type = $nothing;
            #[inline]
            fn into_java(self, _: Env) -> Result<$type> {
                Ok(self)
            }
        }
    )+};
}

// A `u64` is a Java `long`'s bits. One that users choose comes as an `i64`, through `count`.
unchanged! { () = (), bool = false, i32 = 0, i64 = 0, u64 = 0, f64 = 0.0, Object = Object::NULL, }

/// A number that must not be negative.
#[inline]
pub(super) fn count(what: &str, value: impl Into<i64>) -> Result<u64> {
    let value = value.into();
    u64::try_from(value).map_err(|_| err!(InvalidArgument, "{what} cannot be negative, but is {value}"))
}

/// A device's index, from an `int`.
#[inline]
pub(super) fn device_index(index: i32) -> Result<usize> {
    count("a device's index", index).map(|index| index as usize)
}

/// From a `long` of nanoseconds, negative for none.
impl Input for Option<Duration> {
    type Raw = i64;
    fn from_java(_: Env, nanos: i64) -> Result<Self> {
        Ok(u64::try_from(nanos).ok().map(Duration::from_nanos))
    }
}

/// From an ordinal.
impl Input for DType {
    type Raw = i32;
    #[inline]
    fn from_java(_: Env, ordinal: i32) -> Result<DType> {
        DType::ALL
            .get(ordinal as usize)
            .copied()
            .ok_or_else(|| err!(Internal, "unknown element type {ordinal}"))
    }
}

/// From a `long[]`.
pub(super) struct Shape(pub SmallVec<[u64; 4]>);

impl Input for Shape {
    type Raw = Object;
    #[inline]
    fn from_java(env: Env, array: Object) -> Result<Shape> {
        let rank = env.length(array)?;
        check_rank(rank)?;
        let mut shape = SmallVec::from_elem(0u64, rank);
        let signed: &mut [i64] = bytemuck::cast_slice_mut(&mut shape);
        i64::get_region(env, array, 0, signed);
        ensure!(
            signed.iter().all(|&dim| dim >= 0),
            InvalidArgument,
            "the shape {signed:?} has a negative dimension"
        );
        Ok(Shape(shape))
    }
}

impl Input for String {
    type Raw = Object;
    fn from_java(env: Env, string: Object) -> Result<String> {
        env.string(string)
    }
}

impl Input for Option<String> {
    type Raw = Object;
    fn from_java(env: Env, string: Object) -> Result<Self> {
        (!string.is_null()).then(|| env.string(string)).transpose()
    }
}

impl Input for Vec<String> {
    type Raw = Object;
    fn from_java(env: Env, array: Object) -> Result<Self> {
        let string = |index| {
            let local = env.element(array, index)?;
            let string = env.string(local)?;
            env.delete(local);
            Ok(string)
        };
        (0..env.length(array)?).map(string).collect()
    }
}

impl<T: Primitive> Input for Vec<T> {
    type Raw = Object;
    fn from_java(env: Env, array: Object) -> Result<Self> {
        let mut values = vec![T::zeroed(); env.length(array)?];
        T::get_region(env, array, 0, &mut values);
        Ok(values)
    }
}

impl Output for String {
    type Raw = Object;
    const NOTHING: Object = Object::NULL;
    fn into_java(self, env: Env) -> Result<Object> {
        env.new_string(&self)
    }
}

impl Output for Vec<String> {
    type Raw = Object;
    const NOTHING: Object = Object::NULL;
    fn into_java(self, env: Env) -> Result<Object> {
        env.new_strings(&self)
    }
}

impl<T: Primitive> Output for Vec<T> {
    type Raw = Object;
    const NOTHING: Object = Object::NULL;
    fn into_java(self, env: Env) -> Result<Object> {
        env.new_array(&self)
    }
}

/// `None` is null.
impl<T: Output<Raw = Object>> Output for Option<T> {
    type Raw = Object;
    const NOTHING: Object = Object::NULL;
    fn into_java(self, env: Env) -> Result<Object> {
        self.map_or(Ok(Object::NULL), |value| value.into_java(env))
    }
}
