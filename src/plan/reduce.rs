//! The arguments of a reduction.

use std::str::FromStr;

use strum::{IntoStaticStr, VariantArray};

use crate::error::{Error, Result, parse_choice, parse_variant};

/// In which type an allreduce adds its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Accumulate {
    /// `Wire` on NCCL with at most 64 ranks, when fp16 is the only compressed format. Otherwise
    /// `F32`.
    #[default]
    Auto,
    /// In the 16-bit format itself, by `ncclAllReduce`. It needs NCCL.
    Wire,
    /// In f32 and in rank order. The bits are the same on every device and transport.
    F32,
}

impl FromStr for Accumulate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_variant("accumulate", text)
    }
}

/// How a reduction combines the ranks' values.
///
/// ```
/// # use halfwire::{Accumulate, Reduce};
/// let unscaled = Reduce::MEAN.scale(1.0 / 1024.0).accumulate(Accumulate::F32);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Reduce {
    pub(crate) divides_by_rank_count: bool,
    pub(crate) scale: f64,
    pub(crate) accumulate: Accumulate,
    pub(crate) tag: String,
}

impl Reduce {
    /// The sum, divided by the number of ranks.
    pub const MEAN: Self = Self::new(true);
    /// The sum.
    pub const SUM: Self = Self::new(false);

    const fn new(divides_by_rank_count: bool) -> Self {
        Self {
            divides_by_rank_count,
            scale: 1.0,
            accumulate: Accumulate::Auto,
            tag: String::new(),
        }
    }

    /// Multiplies the result by `scale`, at no further cost.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Chooses in which type an allreduce adds.
    pub fn accumulate(self, accumulate: Accumulate) -> Self {
        Self { accumulate, ..self }
    }

    /// A text that must be the same on all ranks, such as the number of the step.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.tag = tag.into();
        self
    }

    pub(crate) fn op_name(&self) -> &'static str {
        if self.divides_by_rank_count {
            "mean"
        } else {
            "sum"
        }
    }

    /// What the sum over `rank_count` ranks is divided by.
    pub(crate) fn divisor(&self, rank_count: usize) -> usize {
        if self.divides_by_rank_count {
            rank_count
        } else {
            1
        }
    }

    /// What the sum over `rank_count` ranks is multiplied by in all, without its sign.
    pub(crate) fn factor(&self, rank_count: usize) -> f64 {
        self.scale.abs() / self.divisor(rank_count) as f64
    }

    /// Whether the result is at most the mean. That includes a sum with a rounded 1/n as its scale.
    pub(crate) fn is_mean(&self, rank_count: usize) -> bool {
        self.factor(rank_count) * rank_count as f64 <= 1.0 + f64::from(f32::EPSILON)
    }
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice("op", text, &[("mean", true), ("sum", false)]).map(Self::new)
    }
}
