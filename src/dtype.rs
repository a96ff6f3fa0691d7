//! Element types: every safetensors type of a byte or more.

use std::fmt;

use crate::error::{Result, ensure, err};

/// The most dimensions that a buffer can have.
pub(crate) const MAX_RANK: usize = 32;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $size:literal,)+) => {
        /// The type of a buffer's elements, all little-endian.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)+
        }

        impl DType {
            /// In declaration order, which the Java enum shares.
            pub(crate) const ALL: &[DType] = &[$(DType::$variant),+];

            /// The bytes in one element.
            #[inline]
    pub const fn size(self) -> u64 {
                match self { $(DType::$variant => $size,)+ }
            }

            /// The name that safetensors gives this type.
            pub const fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)+ }
            }
        }
    };
}

dtypes! {
    /// One byte, 0 or 1.
    Bool "BOOL" 1,
    /// Unsigned 8-bit integer.
    U8 "U8" 1,
    /// Signed 8-bit integer.
    I8 "I8" 1,
    /// 8-bit float with 5 exponent bits.
    F8E5M2 "F8_E5M2" 1,
    /// 8-bit float with 4 exponent bits.
    F8E4M3 "F8_E4M3" 1,
    /// 8-bit power-of-two scale.
    F8E8M0 "F8_E8M0" 1,
    /// 8-bit float with 4 exponent bits, no infinity and no negative zero.
    F8E4M3Fnuz "F8_E4M3FNUZ" 1,
    /// 8-bit float with 5 exponent bits, no infinity and no negative zero.
    F8E5M2Fnuz "F8_E5M2FNUZ" 1,
    /// Signed 16-bit integer.
    I16 "I16" 2,
    /// Unsigned 16-bit integer.
    U16 "U16" 2,
    /// IEEE half precision.
    F16 "F16" 2,
    /// bfloat16.
    BF16 "BF16" 2,
    /// Signed 32-bit integer.
    I32 "I32" 4,
    /// Unsigned 32-bit integer.
    U32 "U32" 4,
    /// IEEE single precision.
    F32 "F32" 4,
    /// A complex number of two `F32`.
    C64 "C64" 8,
    /// IEEE double precision.
    F64 "F64" 8,
    /// Signed 64-bit integer.
    I64 "I64" 8,
    /// Unsigned 64-bit integer.
    U64 "U64" 8,
}

impl DType {
    pub(crate) fn from_name(name: &str) -> Option<DType> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// The size of a buffer of this type. Every size and dimension fits a Java `long`.
    #[inline]
    pub(crate) fn bytes_for(self, shape: &[u64]) -> Result<u64> {
        check_rank(shape.len())?;
        // Zeros are left out of the product, so that an empty buffer's strides cannot overflow either.
        let extent = shape.iter().try_fold(self.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)));
        match extent {
            Some(bytes) if i64::try_from(bytes).is_ok() => Ok(if shape.contains(&0) { 0 } else { bytes }),
            _ => Err(err!(InvalidArgument, "the size of {self} {shape:?} overflows 63 bits")),
        }
    }
}

#[inline]
pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, InvalidArgument, "a shape has at most {MAX_RANK} dimensions, not {rank}");
    Ok(())
}

impl DType {
    /// Whether it is one of the floats that a copy can convert between.
    pub(crate) fn converts(self) -> bool {
        matches!(self, DType::F32 | DType::F16 | DType::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type whose slices can be uploaded and downloaded.
///
/// `u8` is the raw bytes of any buffer. Other integers fit the integer types of their width, and `u16` and
/// `i16` also carry the bits of `F16` and `BF16`. `f16` and `bf16` are those of version 2 of the crate `half`.
pub trait Element: Copy + Send + Sync + sealed::Sealed {}

pub(crate) mod sealed {
    pub trait Sealed: bytemuck::Pod {
        /// Whether a slice of this type can stand for elements of `dtype`.
        fn fits(dtype: super::DType) -> bool;
    }
}

impl Element for u8 {}
impl sealed::Sealed for u8 {
    fn fits(_: DType) -> bool {
        true
    }
}

macro_rules! elements {
    ($($type:ty => $($fits:ident)|+,)+) => {$(
        impl Element for $type {}
        impl sealed::Sealed for $type {
            fn fits(dtype: DType) -> bool {
                [$(DType::$fits),+].contains(&dtype)
            }
        }
    )+};
}

elements! {
    i8 => I8 | U8,
    u16 => I16 | U16 | F16 | BF16,
    i16 => I16 | U16 | F16 | BF16,
    half::f16 => F16,
    half::bf16 => BF16,
    u32 => I32 | U32,
    i32 => I32 | U32,
    u64 => I64 | U64,
    i64 => I64 | U64,
    f32 => F32 | C64,
    f64 => F64,
}
