//! Assembles the kernels' source: `kernels/*.cuh`, and what is generated from the Rust definitions.

use std::fmt::Write;

use super::args::{
    CODE_ROWS, LaunchArgs, MAX_SEGMENTS, PassArgs, REDUCE_ROWS, RESCALE_TILES, SegmentArgs, THREADS,
};
use crate::engine::guard::{
    AbortFlags, COMMIT_TOKEN_COUNT, DigestArgs, ExpectedTokenSum, FLAG_CACHE_COUNT,
    FLAG_CACHE_STRIDE, WriteGuardArgs,
};
use crate::engine::{ErrorSums, Output};
use crate::format::{self, Compression};
use crate::sys::cuda::layout::CudaStruct;
use crate::tensor::DType;
use crate::tensor::view::{Dim, MAX_DIMS};

const KERNELS: &str = concat!(
    include_str!("../../../kernels/args.cuh"),
    include_str!("../../../kernels/numeric.cuh"),
    include_str!("../../../kernels/formats.cuh"),
    include_str!("../../../kernels/memory.cuh"),
    include_str!("../../../kernels/abort.cuh"),
    include_str!("../../../kernels/digest.cuh"),
    include_str!("../../../kernels/codec.cuh"),
    include_str!("../../../kernels/reduce.cuh"),
    include_str!("../../../kernels/measure.cuh"),
    include_str!("../../../kernels/checksum.cuh"),
    include_str!("../../../kernels/wire.cuh"),
);

pub(crate) fn generate_source() -> String {
    [
        &generate_constants(),
        &generate_format_table(),
        KERNELS,
        &AbortFlags::generate_layout_assertions(),
        &DigestArgs::generate_layout_assertions(),
        &Dim::generate_layout_assertions(),
        &ErrorSums::generate_layout_assertions(),
        &ExpectedTokenSum::generate_layout_assertions(),
        &LaunchArgs::generate_layout_assertions(),
        &PassArgs::generate_layout_assertions(),
        &SegmentArgs::generate_layout_assertions(),
        &WriteGuardArgs::generate_layout_assertions(),
    ]
    .concat()
}

pub(crate) fn list_compiler_options(architecture: i32) -> Vec<String> {
    vec![
        "--std=c++17".into(),
        // A fused multiply-add would round differently from the CPU.
        "--fmad=false".into(),
        format!("-arch=sm_{architecture}"),
    ]
}

fn generate_constants() -> String {
    let constants = [
        ("TILE", format::TILE),
        ("THREADS", THREADS),
        ("CODE_ROWS", CODE_ROWS),
        ("REDUCE_ROWS", REDUCE_ROWS),
        ("RESCALE_TILES", RESCALE_TILES),
        ("MAX_SEGMENTS", MAX_SEGMENTS),
        ("MAX_DIMS", MAX_DIMS),
        ("FLAG_CACHE_COUNT", FLAG_CACHE_COUNT),
        ("FLAG_CACHE_STRIDE", FLAG_CACHE_STRIDE),
        ("COMMIT_TOKEN_COUNT", COMMIT_TOKEN_COUNT),
        ("FORMAT_COUNT", Compression::ALL.len()),
        ("MIN_EXPONENT", format::MIN_EXPONENT as usize),
        (
            "MAX_FP16_CODE_BITS",
            format::MAX_FP16_CODE.to_bits() as usize,
        ),
        ("MIN_ABSMAX", format::MIN_ABSMAX as usize),
        ("NON_FINITE_ABSMAX", format::NON_FINITE_ABSMAX as usize),
        ("F64_SUM_DIVISOR", format::F64_SUM_SCALE.recip() as usize),
        ("NAN_BITS", format::NAN_BITS as usize),
        (
            "RANDOM_MULTIPLIER_0",
            format::random::MULTIPLIERS[0] as usize,
        ),
        (
            "RANDOM_MULTIPLIER_1",
            format::random::MULTIPLIERS[1] as usize,
        ),
        ("DTYPE_F32", DType::F32 as usize),
        ("DTYPE_F16", DType::F16 as usize),
        ("DTYPE_BF16", DType::Bf16 as usize),
        ("DTYPE_F64", DType::F64 as usize),
        ("F32_OVERFLOW_BITS", DType::F32.overflow_bits() as usize),
        ("F16_OVERFLOW_BITS", DType::F16.overflow_bits() as usize),
        ("BF16_OVERFLOW_BITS", DType::Bf16.overflow_bits() as usize),
        ("OUTPUT_CODES", Output::Codes as usize),
        ("OUTPUT_VALUES", Output::Values as usize),
    ];
    let declare = |(name, value)| format!("constexpr unsigned {name} = {value}u;\n");
    constants.into_iter().map(declare).collect()
}

/// The `Format` enum, each format's `FormatProperties`, and `FOR_EACH_FORMAT`, through which the
/// kernels dispatch. A format without its struct therefore fails to compile.
fn generate_format_table() -> String {
    let mut enumerators = String::new();
    let mut specializations = String::new();
    let mut macro_body = String::new();
    for format in Compression::ALL {
        let properties = format.properties();
        let enumerator = format!("FORMAT_{}", properties.name.to_uppercase());
        let _ = write!(enumerators, " {enumerator} = {},", format as u8);
        let _ = writeln!(
            specializations,
            "template <> struct FormatProperties<{enumerator}> {{ static constexpr unsigned \
             CODE_BITS = {}, BLOCK_LEN = {}, SCALE_BYTES = {}, QMAX = {}; }};",
            properties.code_bits, properties.block_len, properties.scale_bytes, properties.qmax
        );
        let _ = write!(macro_body, " X({enumerator}, {})", properties.cuda_struct);
    }
    format!(
        "enum Format : unsigned char {{{enumerators} }};\n\
         template <Format> struct FormatProperties;\n\
         {specializations}\
         #define FOR_EACH_FORMAT(X){macro_body}\n"
    )
}
