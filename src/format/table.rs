//! The table of formats. Sizes, names, the choice of algorithm and the kernels' enum follow from it.

use crate::tensor::DType;

/// The values that engines encode at a time, and the granularity at which tensors are cut into
/// messages. Every format's block length divides it.
pub(crate) const TILE: usize = 256;

/// One row of the table.
pub(crate) struct FormatProperties {
    pub name: &'static str,
    /// Other accepted spellings, in lower case, such as the matching dtype's names.
    pub aliases: &'static [&'static str],
    /// The bits of one code. For `none` they are those of f32; other dtypes keep their own.
    pub code_bits: usize,
    /// The number of values that share a scale.
    pub block_len: usize,
    /// The bytes of a block's scale, or 0 if there is none.
    pub scale_bytes: usize,
    /// If the scale is the block's absmax, the code magnitude that stands for it. Otherwise 0.
    pub qmax: u32,
    /// Whether rounding draws random numbers.
    pub is_stochastic: bool,
    pub wire_sum: WireSum,
    /// The bound on one value's error in an allreduce, relative to the largest input. It allows for
    /// sums on the wire and in two levels.
    pub max_value_error: f64,
    /// The same for the relative L2 error on Gaussian data.
    pub max_l2_error: f64,
    /// The struct of `kernels/formats.cuh` that implements the format.
    pub cuda_struct: &'static str,
}

/// Whether `ncclAllReduce` can add a format's codes, and as which type.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WireSum {
    Unsupported,
    /// Only with `Accumulate::Wire`.
    OnRequest(DType),
    /// With `Accumulate::Auto` too.
    ByDefault(DType),
}

/// Declares [`Compression`] with one variant for each row.
macro_rules! define_formats {
    ($($(#[$attribute:meta])* $variant:ident { $($field:tt)* })*) => {
        /// The format in which a tensor's values are transferred.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Compression {
            $($(#[$attribute])* $variant,)*
        }

        impl Compression {
            /// Every format. Later versions may add to it.
            pub const ALL: [Self; [$(stringify!($variant)),*].len()] = [$(Self::$variant),*];

            pub(crate) const fn properties(self) -> &'static FormatProperties {
                const TABLE: &[FormatProperties] = &[$(FormatProperties { $($field)* }),*];
                &TABLE[self as usize]
            }
        }
    };
}

define_formats! {
    /// Uncompressed.
    None {
        name: "none",
        aliases: &["float32", "fp32", "f32", "float", "single"],
        code_bits: 32,
        block_len: TILE,
        scale_bytes: 0,
        qmax: 0,
        is_stochastic: false,
        wire_sum: WireSum::ByDefault(DType::F32),
        max_value_error: 1e-5,
        max_l2_error: 1e-5,
        cuda_struct: "F32",
    }
    /// IEEE half precision, with a power-of-two scale for each 256 values: 16.03 bits a value.
    #[default]
    Fp16 {
        name: "fp16",
        aliases: &["float16", "f16", "half"],
        code_bits: 16,
        block_len: 256,
        scale_bytes: 1,
        qmax: 0,
        is_stochastic: false,
        wire_sum: WireSum::ByDefault(DType::F16),
        max_value_error: 4e-3,
        max_l2_error: 2e-3,
        cuda_struct: "Fp16",
    }
    /// bfloat16: 16 bits a value.
    Bf16 {
        name: "bf16",
        aliases: &["bfloat16"],
        code_bits: 16,
        block_len: TILE,
        scale_bytes: 0,
        qmax: 0,
        is_stochastic: false,
        wire_sum: WireSum::OnRequest(DType::Bf16),
        max_value_error: 3e-2,
        max_l2_error: 1.5e-2,
        cuda_struct: "Bf16",
    }
    /// 8-bit integers, with a scale for each 32 values: 8.5 bits a value.
    Int8 {
        name: "int8",
        aliases: &["i8"],
        code_bits: 8,
        block_len: 32,
        scale_bytes: 2,
        qmax: 127,
        is_stochastic: false,
        wire_sum: WireSum::Unsupported,
        max_value_error: 2e-2,
        max_l2_error: 1.4e-2,
        cuda_struct: "Int8",
    }
    /// 8-bit e4m3 floats, with a scale for each 128 values: 8.13 bits a value.
    Fp8 {
        name: "fp8",
        aliases: &["float8", "float8_e4m3fn", "fp8_e4m3", "e4m3"],
        code_bits: 8,
        block_len: 128,
        scale_bytes: 2,
        qmax: 448,
        is_stochastic: false,
        wire_sum: WireSum::Unsupported,
        max_value_error: 0.2,
        max_l2_error: 6e-2,
        cuda_struct: "Fp8",
    }
    /// 4-bit integers with stochastic rounding, and a scale for each 32 values: 4.5 bits a value.
    Int4 {
        name: "int4",
        aliases: &["i4"],
        code_bits: 4,
        block_len: 32,
        scale_bytes: 2,
        qmax: 7,
        is_stochastic: true,
        wire_sum: WireSum::Unsupported,
        max_value_error: 0.45,
        max_l2_error: 0.35,
        cuda_struct: "Int4",
    }
}

const _: () = {
    let mut index = 0;
    while index < Compression::ALL.len() {
        let properties = Compression::ALL[index].properties();
        assert!(TILE.is_multiple_of(properties.block_len));
        // Plans keep scales aligned by sorting tensors by `scale_bytes`.
        assert!(properties.scale_bytes <= 2);
        assert!(
            matches!(properties.wire_sum, WireSum::Unsupported)
                || matches!(
                    Compression::ALL[index],
                    Compression::None | Compression::Fp16 | Compression::Bf16
                ),
            "kernels/wire.cuh cannot decode the sums of this format"
        );
        index += 1;
    }
};
