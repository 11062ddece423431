//! A tensor's shape, as its caller sees it.

use std::fmt;

use smallvec::SmallVec;

/// The length of each dimension, outermost first. A Rust slice has one dimension.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape(SmallVec<usize, 4>);

impl Shape {
    pub fn new(dims: &[usize]) -> Self {
        Self(dims.into())
    }

    pub fn dims(&self) -> &[usize] {
        &self.0
    }

    /// The length of the first dimension. A scalar is one row.
    pub fn row_count(&self) -> usize {
        self.0.first().copied().unwrap_or(1)
    }

    /// The dimensions after the first.
    pub fn row_shape(&self) -> Self {
        Self::new(self.0.get(1..).unwrap_or_default())
    }

    /// The number of values in one row.
    pub fn row_len(&self) -> usize {
        self.0.iter().skip(1).product()
    }

    /// This shape with `row_count` rows.
    pub fn with_row_count(&self, row_count: usize) -> Self {
        let row_dims = self.0.iter().skip(1).copied();
        Self([row_count].into_iter().chain(row_dims).collect())
    }

    /// Whether a result of this shape may be written to an `output` with as many values. A flat
    /// shape fits any other, and dimensions of length 1 are ignored.
    pub fn fits(&self, output: &Self) -> bool {
        let is_flat = self.0.len() <= 1 || output.0.len() <= 1;
        let [dims, output_dims] = [self, output].map(|s| s.0.iter().filter(|&&len| len != 1));
        is_flat || dims.eq(output_dims)
    }
}

impl fmt::Display for Shape {
    /// As a Python tuple.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.0.iter().map(usize::to_string).collect();
        let comma = if dims.len() == 1 { "," } else { "" };
        write!(f, "({}{comma})", dims.join(", "))
    }
}
