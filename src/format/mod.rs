//! The wire formats. `table` lists them, `scalar` defines their bits, and tests compare every engine
//! with that definition.

pub(crate) mod checksum;
pub(crate) mod random;
#[cfg(test)]
pub(crate) mod scalar;
mod table;

use std::fmt;
use std::str::FromStr;

pub use self::table::Compression;
pub(crate) use self::table::{TILE, WireSum};
use crate::error::{Error, Result, parse_choice};
use crate::tensor::DType;

/// The least f32 exponent field that an fp16 scale holds; below it the multiplier would overflow.
pub(crate) const MIN_EXPONENT: u32 = 15;

/// The largest code of an fp16 block with the largest exponent. The next would decode to infinity.
pub(crate) const MAX_FP16_CODE: f32 = 32_752.0;

/// The least absmax, as bf16 bits (2^-117), at which a block's step is still a normal f32.
pub(crate) const MIN_ABSMAX: u32 = 10 << 7;

/// The absmax, as bf16 bits, of a block with a NaN or an infinity. The whole block decodes to NaN.
pub(crate) const NON_FINITE_ABSMAX: u32 = 0x7F80;

/// Scales the terms of an f64 sum that has overflowed. It is below 1 / the largest rank count.
pub(crate) const F64_SUM_SCALE: f64 = 1.0 / 65_536.0;

/// The only NaN that engines write, so that all of them give the same bits.
pub(crate) const NAN_BITS: u32 = 0x7FFF_FFFF;

impl Compression {
    /// The format's name, such as `fp16`.
    pub fn name(self) -> &'static str {
        self.properties().name
    }

    /// Bounds on an allreduce's error, for benchmarks that check their results: that of one value
    /// relative to the largest input, and the relative L2 error on Gaussian data.
    #[doc(hidden)]
    pub fn error_bounds(self) -> (f64, f64) {
        (
            self.properties().max_value_error,
            self.properties().max_l2_error,
        )
    }

    pub(crate) const fn is_stochastic(self) -> bool {
        self.properties().is_stochastic
    }

    /// The format in which a tensor of `dtype` is really transferred: uncompressed, unless it holds
    /// floats of at most 32 bits and the codes are narrower than those.
    pub(crate) fn for_dtype(self, dtype: DType) -> Self {
        if dtype.sums_in_f32() && self.properties().code_bits < 8 * dtype.size() {
            self
        } else {
            Self::None
        }
    }

    /// The bytes of the codes of `len` values.
    pub(crate) const fn code_bytes(self, dtype: DType, len: usize) -> usize {
        match self {
            Self::None => len * dtype.size(),
            _ => (len * self.properties().code_bits).div_ceil(8),
        }
    }

    /// The bytes of the scales of `len` values.
    pub(crate) const fn scale_bytes(self, len: usize) -> usize {
        len.div_ceil(self.properties().block_len) * self.properties().scale_bytes
    }

    /// The bytes of the codes and scales of `len` values.
    pub(crate) const fn total_bytes(self, dtype: DType, len: usize) -> usize {
        self.code_bytes(dtype, len) + self.scale_bytes(len)
    }
}

impl FromStr for Compression {
    type Err = Error;

    /// Parses the name of a format, or of the matching dtype, such as `bfloat16` or `torch.half`.
    fn from_str(text: &str) -> Result<Self> {
        let lowercase = text.trim().to_ascii_lowercase();
        let name = ["torch.", "numpy.", "np."]
            .into_iter()
            .find_map(|module| lowercase.strip_prefix(module))
            .unwrap_or(&lowercase);
        let is_named =
            |format: &Self| format.name() == name || format.properties().aliases.contains(&name);
        match Self::ALL.into_iter().find(is_named) {
            Some(format) => Ok(format),
            None => parse_choice(
                "format",
                text,
                &Self::ALL.map(|format| (format.name(), format)),
            ),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
