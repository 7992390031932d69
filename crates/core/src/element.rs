//! The element types, as values and as Rust types.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::{Result, error};

/// The type of a buffer's elements. Those that NCCL has come first, with its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum DataType {
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// IEEE half precision.
    F16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// bfloat16.
    Bf16,
    /// OCP 8-bit float with 4 exponent bits.
    F8E4M3,
    /// OCP 8-bit float with 5 exponent bits.
    F8E5M2,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
    /// A [`Bool`].
    Bool,
    /// The 8-bit float with 4 exponent bits of AMD's gfx942: no infinity or negative zero, and 240 at most.
    #[doc(hidden)]
    F8E4M3Fnuz,
    /// The same with 5 exponent bits, and 57,344 at most.
    #[doc(hidden)]
    F8E5M2Fnuz,
}

impl DataType {
    /// Every type, in the order of the discriminants.
    pub const ALL: &[Self] = {
        use DataType::*;
        &[I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2, I16, U16, Bool, F8E4M3Fnuz, F8E5M2Fnuz]
    };

    /// The types that NCCL has.
    #[doc(hidden)]
    pub const NCCL: &[Self] = Self::ALL.split_at(Self::I16 as usize).0;

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::Bool => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64 | Self::Bf16) || self.is_fp8()
    }

    /// Whether it is an 8-bit float, in either encoding.
    #[doc(hidden)]
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz)
    }

    /// What it stands for where 8-bit floats have gfx942's encoding.
    #[doc(hidden)]
    pub const fn as_fnuz(self) -> Self {
        match self {
            Self::F8E4M3 => Self::F8E4M3Fnuz,
            Self::F8E5M2 => Self::F8E5M2Fnuz,
            other => other,
        }
    }

    /// The bytes in a buffer of `len` elements, if there can be one.
    #[doc(hidden)]
    pub fn bytes_of(self, len: usize) -> Result<usize> {
        let bytes = len.checked_mul(self.size()).filter(|&bytes| bytes <= isize::MAX as usize);
        bytes.ok_or_else(|| error!(InvalidArgument, "len {len} is more than any memory holds"))
    }

    /// The name used in messages, such as `bf16`.
    pub const fn name(self) -> &'static str {
        const NAMES: &[&str] = &[
            "i8",
            "u8",
            "i32",
            "u32",
            "i64",
            "u64",
            "f16",
            "f32",
            "f64",
            "bf16",
            "f8e4m3",
            "f8e5m2",
            "i16",
            "u16",
            "bool",
            "f8e4m3fnuz",
            "f8e5m2fnuz",
        ];
        NAMES[self as usize]
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The bits of an OCP 8-bit float with 4 exponent bits: no infinities, and 448 at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an OCP 8-bit float with 5 exponent bits, whose largest finite value is 57,344.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

/// A truth value: any byte but 0 is true. Rust's `bool` cannot serve, since a peer may send any byte.
///
/// A sum or maximum is *or*, and a product or minimum is *and*. Two or more ranks reduce to 0 or 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(pub u8);

/// A Rust type that collectives can carry. Sealed, because the safe calls rely on its size matching [`Self::TYPE`].
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// The same type as a value.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: DataType = DataType::$variant;
        }
        const _: () = assert!(size_of::<$rust>() == DataType::$variant.size());
    )*};
}

elements!(
    Bool => Bool, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    f16 => F16, f32 => F32, f64 => F64, bf16 => Bf16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2
);
