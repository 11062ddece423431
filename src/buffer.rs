//! Bounds-checked ranges of host or GPU memory.
//!
//! Kernels, NCCL and MPI take raw addresses and use them after the call has returned, which a Rust
//! slice cannot express. A [`BufferRange`] keeps the bounds without the lifetime: every range is cut
//! from one allocation, with a check. Whoever passes a range on must keep that allocation alive.

/// A range of bytes inside one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferRange {
    address: usize,
    len: usize,
}

impl BufferRange {
    pub const EMPTY: Self = Self { address: 0, len: 0 };

    /// # Safety
    ///
    /// The `len` bytes from `address` must lie inside one allocation.
    pub const unsafe fn from_raw_parts(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    pub fn address(self) -> usize {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn contains(self, other: Self) -> bool {
        other.address >= self.address && other.address + other.len <= self.address + self.len
    }

    /// The `len` bytes from `offset`. Like the other ways to cut a range, it panics if they are out
    /// of bounds.
    #[track_caller]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at offset {offset} are outside a buffer of {} bytes",
            self.len
        );
        Self {
            address: self.address + offset,
            len,
        }
    }

    /// The `len` bytes from the absolute `address`.
    #[track_caller]
    pub fn slice_at_address(self, address: usize, len: usize) -> Self {
        self.slice(address.wrapping_sub(self.address), len)
    }

    /// The first `len` bytes.
    #[track_caller]
    pub fn prefix(self, len: usize) -> Self {
        self.slice(0, len)
    }

    /// All but the first `offset` bytes.
    #[track_caller]
    pub fn skip(self, offset: usize) -> Self {
        self.slice(offset, self.len.saturating_sub(offset))
    }

    /// Element `index` of an array with elements of `len` bytes.
    #[track_caller]
    pub fn element(self, index: usize, len: usize) -> Self {
        self.slice(index * len, len)
    }

    /// Removes the first `len` bytes, and returns them.
    #[track_caller]
    pub fn take(&mut self, len: usize) -> Self {
        let prefix = self.prefix(len);
        *self = self.skip(len);
        prefix
    }

    /// `count` ranges of `len` bytes, which start `stride` bytes apart.
    #[track_caller]
    pub fn strided(self, len: usize, stride: usize, count: usize) -> StridedRanges {
        let extent = self.prefix(count.saturating_sub(1) * stride + len);
        StridedRanges {
            first: extent.prefix(len),
            stride,
            count,
        }
    }
}

/// Equally spaced ranges inside one allocation, such as one copy of a shard from each rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StridedRanges {
    first: BufferRange,
    stride: usize,
    count: usize,
}

impl StridedRanges {
    pub fn stride(self) -> usize {
        self.stride
    }

    pub fn count(self) -> usize {
        self.count
    }

    #[track_caller]
    pub fn get(self, index: usize) -> BufferRange {
        assert!(index < self.count, "range {index} of {}", self.count);
        BufferRange {
            address: self.first.address + index * self.stride,
            ..self.first
        }
    }
}

/// A buffer that is sent to, or received from, another rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub peer: usize,
    pub buffer: BufferRange,
}

impl Message {
    pub fn new(peer: usize, buffer: BufferRange) -> Self {
        Self { peer, buffer }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn ranges_are_cut_within_bounds_and_panic_outside() {
        let bytes = [0u8; 100];
        let start = bytes.as_ptr() as usize;
        // SAFETY: the range is that of `bytes`.
        let buffer = unsafe { BufferRange::from_raw_parts(start, bytes.len()) };
        assert_eq!(buffer.skip(60), buffer.slice_at_address(start + 60, 40));
        assert_eq!(buffer.strided(10, 30, 4).get(3), buffer.element(9, 10));
        assert!(buffer.slice(100, 0).is_empty());
        assert!(buffer.contains(buffer.skip(1)) && !buffer.skip(1).contains(buffer));
        assert!(!buffer.prefix(99).contains(buffer.skip(1)));

        assert!(catch_unwind(|| buffer.slice(60, 41)).is_err());
        assert!(catch_unwind(|| buffer.slice(1, usize::MAX)).is_err());
        assert!(catch_unwind(|| buffer.slice_at_address(start - 1, 2)).is_err());
        assert!(catch_unwind(|| buffer.skip(101)).is_err());
        assert!(catch_unwind(|| buffer.strided(11, 30, 4)).is_err());
        assert!(catch_unwind(|| buffer.strided(10, 30, 3).get(3)).is_err());
    }
}
