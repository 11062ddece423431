//! What each format would do to each tensor, and the policy that follows from it.

use std::fmt;

use crate::engine::ErrorSums;
use crate::error::{Result, invalid};
use crate::format::{Compression, TILE};
use crate::policy::{Formats, Policy};
use crate::tensor::DType;

/// The largest share of a tensor's non-zero values that a suggested format may round to zero. The
/// L2 error does not show this loss, because a block's largest values dominate it.
const MAX_FLUSHED_SHARE: f64 = 0.05;

/// The same limit for stochastic rounding, which preserves small values on average. `int4`
/// flushes 13% of Gaussian values. Far above that, the small values' noise exceeds their magnitude.
const MAX_STOCHASTIC_FLUSHED_SHARE: f64 = 0.25;

/// Formats whose sizes differ by at most this factor are chosen between by their errors.
const SIMILAR_SIZE_RATIO: f64 = 1.1;

/// One tensor's measurements, pooled over all ranks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its name, or else its position.
    pub name: String,
    /// The number of its values.
    pub len: usize,
    /// The format that is chosen for it.
    pub compression: Compression,
    pub(crate) dtype: DType,
    pub(crate) measured: ErrorSums,
}

impl TensorReport {
    fn compute_ratio(&self, sums: &[f64], format: Compression) -> f64 {
        match format.for_dtype(self.dtype) {
            Compression::None => 0.0,
            _ if sums[0] == 0.0 => 0.0,
            format => sums[format as usize] / sums[0],
        }
    }

    /// The relative L2 error of an allreduce in `format`: that of the measured rounding of the
    /// ranks' values, and of one more like it for their sum.
    pub fn error(&self, format: Compression) -> f64 {
        (2.0 * self.compute_ratio(&self.measured.squares, format)).sqrt()
    }

    /// The share of the values that are not zero which `format` rounds to zero.
    pub fn flushed(&self, format: Compression) -> f64 {
        self.compute_ratio(&self.measured.flushed, format)
    }

    /// The bytes of the tensor in its chosen format.
    pub fn wire_bytes(&self) -> usize {
        self.compression
            .for_dtype(self.dtype)
            .total_bytes(self.dtype, self.len)
    }

    fn is_acceptable(&self, format: Compression, tolerance: f64) -> bool {
        let max_flushed_share = if format.is_stochastic() {
            MAX_STOCHASTIC_FLUSHED_SHARE
        } else {
            MAX_FLUSHED_SHARE
        };
        self.error(format) <= tolerance && self.flushed(format) <= max_flushed_share
    }

    /// Returns the most accurate of the acceptable formats that are about as small as the smallest.
    fn suggest_format(&self, tolerance: f64) -> Compression {
        let tile_bytes = |format: Compression| format.total_bytes(self.dtype, TILE) as f64;
        let acceptable_formats = Compression::ALL
            .into_iter()
            .map(|format| format.for_dtype(self.dtype))
            .filter(|&format| self.is_acceptable(format, tolerance));
        let min_bytes = acceptable_formats
            .clone()
            .map(tile_bytes)
            .fold(f64::INFINITY, f64::min);
        // Errors below f32's precision tie, and the earlier format wins. So values that were cast
        // from bf16 get fp16, which also rounds their sum more accurately.
        let error = |format| self.error(format).max(f32::EPSILON.into());
        acceptable_formats
            .filter(|&format| tile_bytes(format) <= min_bytes * SIMILAR_SIZE_RATIO)
            .min_by(|&a, &b| error(a).total_cmp(&error(b)))
            .unwrap_or(Compression::None)
    }
}

/// Measured errors by tensor and format, the same on all ranks. It displays as a table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub(crate) tensors: Vec<TensorReport>,
}

impl Report {
    /// Each tensor's measurements, in the order of the call.
    pub fn tensors(&self) -> &[TensorReport] {
        &self.tensors
    }

    /// Each tensor's share of the wire bytes.
    #[doc(hidden)]
    pub fn shares(&self) -> impl Iterator<Item = f64> {
        let total = self
            .tensors
            .iter()
            .map(TensorReport::wire_bytes)
            .sum::<usize>()
            .max(1);
        self.tensors
            .iter()
            .map(move |tensor| tensor.wire_bytes() as f64 / total as f64)
    }

    /// Adds the tensors of a report on other ones.
    #[doc(hidden)]
    pub fn extend(&mut self, other: Self) {
        self.tensors.extend(other.tensors);
    }

    /// Shows the same measurements for another choice of formats.
    #[doc(hidden)]
    pub fn set_formats<'f>(&mut self, formats: impl Into<Formats<'f>>) -> Result<()> {
        let names: Vec<_> = self
            .tensors
            .iter()
            .map(|tensor| Some(&*tensor.name))
            .collect();
        let formats = formats.into().of_names(&names)?;
        for (tensor, format) in self.tensors.iter_mut().zip(formats) {
            tensor.compression = format;
        }
        Ok(())
    }

    /// A policy that gives each tensor the narrowest format whose error is within `tolerance`, and
    /// which rounds at most 5% of the non-zero values to zero (25% for the unbiased `int4`). Of
    /// formats within 10% of that size, it takes the most accurate.
    ///
    /// Tensors that were all zeros, and any others, get the default format.
    pub fn suggest(&self, tolerance: f64) -> Result<Policy> {
        if tolerance.is_nan() || tolerance < 0.0 {
            invalid!("the tolerance is a relative error, such as 1e-2, and cannot be {tolerance}");
        }
        let mut policy = Policy::default();
        for tensor in self
            .tensors
            .iter()
            .filter(|tensor| tensor.measured.squares[0] > 0.0)
        {
            policy.set_exact(&tensor.name, tensor.suggest_format(tolerance))?;
        }
        Ok(policy)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .tensors
            .iter()
            .map(|t| t.name.escape_debug().to_string())
            .collect();
        let width = names
            .iter()
            .map(|name| name.chars().count())
            .fold(6, usize::max);
        let lossy_formats = &Compression::ALL[1..];
        write!(
            f,
            "{:width$} {:>11} format   wire    error flushed |",
            "tensor", "values"
        )?;
        lossy_formats
            .iter()
            .try_for_each(|format| write!(f, " {format:>8}"))?;
        for ((tensor, name), share) in self.tensors.iter().zip(&names).zip(self.shares()) {
            let TensorReport {
                len, compression, ..
            } = *tensor;
            let error = tensor.error(compression);
            let flushed = 100.0 * tensor.flushed(compression);
            let share = 100.0 * share;
            write!(
                f,
                "\n{name:width$} {len:>11} {compression:6} {share:5.1}% {error:8.1e} {flushed:6.2}% |"
            )?;
            lossy_formats
                .iter()
                .try_for_each(|&format| write!(f, " {:8.1e}", tensor.error(format)))?;
        }
        Ok(())
    }
}
