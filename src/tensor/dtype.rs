//! The element types of tensors.

use half::{bf16, f16};

/// A tensor's element type. It displays with NumPy's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    #[strum(to_string = "float32")]
    F32,
    #[strum(to_string = "float16")]
    F16,
    #[strum(to_string = "bfloat16")]
    Bf16,
    #[strum(to_string = "float64")]
    F64,
    #[strum(to_string = "int8")]
    I8,
    #[strum(to_string = "int16")]
    I16,
    #[strum(to_string = "int32")]
    I32,
    #[strum(to_string = "int64")]
    I64,
    #[strum(to_string = "uint8")]
    U8,
    #[strum(to_string = "uint16")]
    U16,
    #[strum(to_string = "uint32")]
    U32,
    #[strum(to_string = "uint64")]
    U64,
    /// One byte for each truth value. It can be moved, but not summed.
    #[strum(to_string = "bool")]
    Bool,
    /// Any 8-bit float. It can be moved, but not summed.
    #[strum(to_string = "float8")]
    F8,
}

impl DType {
    /// The bytes of one value.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::F8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// The f32 bits of the least magnitude that rounds to infinity in this type.
    pub(crate) const fn overflow_bits(self) -> u32 {
        match self {
            Self::F16 => 0x477F_F000,
            Self::Bf16 => 0x7F7F_8000,
            _ => 0x7F80_0000,
        }
    }

    /// Whether the values are summed in f32, and so can be compressed.
    pub(crate) fn sums_in_f32(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold. Every bit pattern of it is a value.
pub trait Element: Copy + Default + Send + Sync + sealed::Sealed + 'static {
    /// The type's name at run time.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    f32 => F32, f16 => F16, bf16 => Bf16, f64 => F64, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64
);
