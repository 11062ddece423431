//! Where a tensor's values lie in memory.

use std::ops::Range;
use std::sync::Arc;

use super::DType;
use crate::error::{Result, invalid};
use crate::sys::cuda::layout::cuda_struct;

/// The most dimensions that a strided tensor may have once adjacent ones are merged.
pub(crate) const MAX_DIMS: usize = 8;

cuda_struct! {
    /// One dimension of a strided tensor, with its stride in bytes.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Dim {
        pub len: usize,
        pub stride: isize,
    }
}

/// A run of a tensor's values, in the row-major order of its shape.
#[derive(Clone, Debug)]
pub(crate) struct View {
    /// Of the view's first value if it is contiguous, and otherwise of the tensor's.
    pub address: usize,
    pub dtype: DType,
    pub len: usize,
    pub strided: Option<Strided>,
}

#[derive(Clone, Debug)]
pub(crate) struct Strided {
    /// Innermost first.
    pub dims: Arc<[Dim]>,
    /// The position in the tensor of the view's first value.
    pub first: usize,
}

impl View {
    pub fn contiguous(address: usize, dtype: DType, len: usize) -> Self {
        Self {
            address,
            dtype,
            len,
            strided: None,
        }
    }

    /// A view of a whole tensor whose `strides` count values.
    pub fn new(address: usize, dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let size = dtype.size() as isize;
        let mut view = Self::contiguous(address, dtype, shape.iter().product());
        if view.len == 0 {
            return Ok(view);
        }
        let mut dims = [Dim::default(); MAX_DIMS];
        let mut count = 0;
        for (&len, stride) in shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            let stride = stride * size;
            match dims[..count].last_mut() {
                Some(inner) if inner.stride * inner.len as isize == stride => inner.len *= len,
                _ if count == MAX_DIMS => invalid!(
                    "a strided tensor may have at most {MAX_DIMS} dimensions: make it contiguous"
                ),
                _ => {
                    dims[count] = Dim { len, stride };
                    count += 1;
                }
            }
        }
        if count > 1 || count == 1 && dims[0].stride != size {
            let dims = dims[..count].into();
            view.strided = Some(Strided { dims, first: 0 });
        }
        Ok(view)
    }

    /// The view of a range of `values`. It is contiguous if they are, so that it takes the fast paths.
    pub fn slice(&self, values: Range<usize>) -> Self {
        assert!(values.start <= values.end && values.end <= self.len);
        let size = self.dtype.size();
        let len = values.len();
        let Some(Strided { dims, first }) = &self.strided else {
            return Self::contiguous(self.address + values.start * size, self.dtype, len);
        };
        let first = first + values.start;
        let is_in_one_row = first % dims[0].len + len <= dims[0].len;
        if len <= 1 || is_in_one_row && dims[0].stride == size as isize {
            return Self::contiguous(locate(self.address, dims, first), self.dtype, len);
        }
        let dims = dims.clone();
        Self {
            len,
            strided: Some(Strided { dims, first }),
            ..*self
        }
    }

    /// Calls `visit` with the address, count and stride of each evenly spaced run of `values`.
    pub fn for_each_run(&self, values: Range<usize>, mut visit: impl FnMut(usize, usize, isize)) {
        let Some(Strided { dims, first }) = &self.strided else {
            let size = self.dtype.size();
            return visit(
                self.address + values.start * size,
                values.len(),
                size as isize,
            );
        };
        let mut position = first + values.start;
        let end = first + values.end;
        while position < end {
            let count = (dims[0].len - position % dims[0].len).min(end - position);
            visit(locate(self.address, dims, position), count, dims[0].stride);
            position += count;
        }
    }
}

/// The address of the value at `position` of a tensor that starts at `address`.
pub(super) fn locate(mut address: usize, dims: &[Dim], mut position: usize) -> usize {
    for dim in dims {
        address = address.wrapping_add_signed((position % dim.len) as isize * dim.stride);
        position /= dim.len;
    }
    address
}
