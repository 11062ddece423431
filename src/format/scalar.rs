//! The reference definition of each format, one value at a time.

use half::{bf16, f16};

use super::random::hash_index;
use super::{Compression, MAX_FP16_CODE, MIN_ABSMAX, MIN_EXPONENT, NAN_BITS, NON_FINITE_ABSMAX};
use crate::tensor::DType;

/// The codes and scales of a tensor, as they are transferred.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoded {
    pub data: Vec<u8>,
    pub scales: Vec<u8>,
}

pub fn canonicalize_nan(value: f32) -> f32 {
    if value.is_nan() {
        f32::from_bits(NAN_BITS)
    } else {
        value
    }
}

fn power_of_two(exponent: i32) -> f32 {
    2f64.powi(exponent) as f32
}

/// A number in [0, 1).
fn get_uniform_random(index: u32) -> f32 {
    (hash_index(index) >> 8) as f32 * power_of_two(-24)
}

fn decode_e4m3(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 15);
    let mantissa = f32::from(code & 7);
    let magnitude = match exponent {
        0 => mantissa * power_of_two(-9),
        _ => (8.0 + mantissa) * power_of_two(exponent - 10),
    };
    if code & 0x80 == 0 {
        magnitude
    } else {
        -magnitude
    }
}

/// The nearest code, and of two the even one.
fn encode_e4m3(value: f32) -> u8 {
    let distance = |code: u8| (f64::from(decode_e4m3(code)) - f64::from(value.abs())).abs();
    let compare_codes =
        |a: &u8, b: &u8| (distance(*a).total_cmp(&distance(*b))).then((a & 1).cmp(&(b & 1)));
    (0..0x7F).min_by(compare_codes).unwrap() | u8::from(value.is_sign_negative()) << 7
}

/// Limits a finite `value` to a magnitude of `limit`.
fn saturate(value: f32, limit: f32) -> f32 {
    if value.is_finite() {
        value.clamp(-limit, limit)
    } else {
        value
    }
}

/// Encodes `values`, of which the first has the random index `index`. A value that is finite in
/// `dtype` decodes to one that is.
pub fn encode(format: Compression, dtype: DType, values: &[f32], index: u32) -> Encoded {
    let Encoded {
        mut data,
        mut scales,
    } = Encoded::default();
    let mut indices = (0u32..).map(|position| index.wrapping_add(position));
    for block in values.chunks(format.properties().block_len) {
        let values = block.iter().copied().map(canonicalize_nan);
        match format {
            Compression::None => data.extend(values.flat_map(f32::to_le_bytes)),
            Compression::Bf16 => {
                let codes = values.map(|v| bf16::from_f32(saturate(v, bf16::MAX.to_f32())));
                data.extend(codes.flat_map(bf16::to_le_bytes));
            }
            Compression::Fp16 => {
                let finite = block.iter().filter(|v| v.is_finite());
                let exponent =
                    (finite.map(|v| v.abs().to_bits() >> 23)).fold(MIN_EXPONENT, u32::max);
                // The largest finite value lands in [2^14, 2^15).
                let multiplier = power_of_two(141 - exponent as i32);
                scales.push(exponent as u8);
                let limit = if exponent == 254 {
                    MAX_FP16_CODE
                } else {
                    f32::MAX
                };
                let codes = values
                    .map(|v| f16::from_f32(canonicalize_nan(saturate(v * multiplier, limit))));
                data.extend(codes.flat_map(f16::to_le_bytes));
            }
            Compression::Int8 | Compression::Fp8 | Compression::Int4 => {
                // The absmax is rounded up to a bf16 unless that overflows `dtype`.
                let max_bits = values.clone().map(|v| v.abs().to_bits()).max().unwrap();
                let overflow_bits = dtype.overflow_bits();
                let absmax_limit = if max_bits < overflow_bits {
                    (overflow_bits - 1) >> 16
                } else {
                    NON_FINITE_ABSMAX
                };
                let absmax = max_bits.div_ceil(1 << 16).clamp(MIN_ABSMAX, absmax_limit);
                scales.extend((absmax as u16).to_le_bytes());
                let multiplier = format.properties().qmax as f32 / f32::from_bits(absmax << 16);
                let scaled = values.map(|v| {
                    if absmax == NON_FINITE_ABSMAX {
                        0.0
                    } else {
                        v * multiplier
                    }
                });
                match format {
                    Compression::Int8 => {
                        data.extend(scaled.map(|v| v.round_ties_even() as i8 as u8))
                    }
                    Compression::Fp8 => data.extend(scaled.map(encode_e4m3)),
                    Compression::None | Compression::Fp16 | Compression::Bf16 => unreachable!(),
                    Compression::Int4 => {
                        let codes: Vec<u8> = (scaled.zip(indices.by_ref()))
                            .map(|(v, index)| {
                                (v + get_uniform_random(index)).floor().clamp(-7.0, 7.0) as i8 as u8
                                    & 15
                            })
                            .collect();
                        data.extend(codes.chunks(2).map(|c| c[0] | c.get(1).unwrap_or(&0) << 4));
                    }
                }
            }
        }
    }
    Encoded { data, scales }
}

pub fn decode(format: Compression, Encoded { data, scales }: &Encoded, len: usize) -> Vec<f32> {
    let read_u16 = |bytes: &[u8], position: usize| {
        u16::from_le_bytes([bytes[2 * position], bytes[2 * position + 1]])
    };
    let value = |position: usize| {
        let block = position / format.properties().block_len;
        let step = || {
            bf16::from_bits(read_u16(scales, block)).to_f32()
                * (1.0 / format.properties().qmax as f32)
        };
        let scaled = |code: f32| match u32::from(read_u16(scales, block)) {
            NON_FINITE_ABSMAX => f32::NAN,
            _ => code * step(),
        };
        match format {
            Compression::None => f32::from_le_bytes(data[4 * position..][..4].try_into().unwrap()),
            Compression::Bf16 => bf16::from_bits(read_u16(data, position)).to_f32(),
            Compression::Fp16 => {
                f16::from_bits(read_u16(data, position)).to_f32()
                    * power_of_two(i32::from(scales[block]) - 141)
            }
            Compression::Int8 => scaled(f32::from(data[position] as i8)),
            Compression::Fp8 => scaled(decode_e4m3(data[position])),
            Compression::Int4 => scaled(f32::from(
                (data[position / 2] << (4 - position % 2 * 4)) as i8 >> 4,
            )),
        }
    };
    (0..len).map(value).map(canonicalize_nan).collect()
}

/// The format's rounding, Q.
pub fn round(format: Compression, dtype: DType, values: &[f32], index: u32) -> Vec<f32> {
    decode(format, &encode(format, dtype, values, index), values.len())
}

/// Adds `sources` in order, then divides and scales. A result that is not finite in `dtype` is
/// computed again in f64, and a mean of finite values is then limited to that type's range.
pub fn sum(
    sources: &[Vec<f32>],
    dtype: DType,
    divisor: usize,
    scale: f64,
    is_mean: bool,
) -> Vec<f32> {
    let compute_result = |index: usize| {
        let terms = sources.iter().map(|source| source[index]);
        let result =
            terms.clone().fold(-0.0, |total, term| total + term) / divisor as f32 * scale as f32;
        if result.abs().to_bits() < dtype.overflow_bits() {
            return result;
        }
        let total = terms.fold(-0.0, |total, term| total + f64::from(term));
        let result = (total / divisor as f64 * scale) as f32;
        let limit = f32::from_bits(dtype.overflow_bits() - 1);
        if is_mean && total.is_finite() {
            result.clamp(-limit, limit)
        } else {
            result
        }
    };
    (0..sources[0].len())
        .map(compute_result)
        .map(canonicalize_nan)
        .collect()
}
