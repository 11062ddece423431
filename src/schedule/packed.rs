//! Slices that lie back to back in one buffer.

use std::ops::Range;

use crate::buffer::{BufferRange, Message};
use crate::plan::{Segment, Slice};

/// The bytes of one message, with what they would take uncompressed.
#[derive(Clone, Copy)]
pub(super) struct Payload {
    pub buffer: BufferRange,
    pub raw_bytes: usize,
}

impl Payload {
    /// `slice` at the start of `buffer`.
    pub fn new(slice: &Slice<'_>, buffer: BufferRange) -> Self {
        Self {
            buffer: buffer.prefix(slice.total_bytes()),
            raw_bytes: slice.raw_bytes(),
        }
    }
}

pub(super) struct PackedSlices<'p> {
    buffer: BufferRange,
    slices: Vec<(Slice<'p>, BufferRange)>,
}

impl<'p> PackedSlices<'p> {
    pub fn new(buffer: BufferRange, slices: impl Iterator<Item = Slice<'p>>) -> Self {
        let mut unused = buffer;
        Self {
            buffer,
            slices: slices
                .map(|slice| (slice, unused.take(slice.total_bytes())))
                .collect(),
        }
    }

    pub fn max_slice_bytes(&self) -> usize {
        self.slices
            .iter()
            .map(|(_, range)| range.len())
            .fold(0, usize::max)
    }

    /// Gives every slice as many bytes as the longest.
    pub fn pad_to_equal_size(&mut self) {
        let slice_bytes = self.max_slice_bytes();
        for (index, (_, range)) in self.slices.iter_mut().enumerate() {
            *range = self.buffer.element(index, slice_bytes);
        }
    }

    pub fn get_payload(&self, index: usize) -> Payload {
        self.join_payloads(index..index + 1)
    }

    /// One or more consecutive slices as one message.
    pub fn join_payloads(&self, indices: Range<usize>) -> Payload {
        let slices = &self.slices[indices];
        let byte_count = slices.iter().map(|(_, range)| range.len()).sum();
        Payload {
            buffer: self
                .buffer
                .slice_at_address(slices[0].1.address(), byte_count),
            raw_bytes: slices.iter().map(|(slice, _)| slice.raw_bytes()).sum(),
        }
    }

    /// Each slice as a message of the rank that equals its index.
    pub fn list_parts(&self) -> Vec<Message> {
        let ranges = self.slices.iter().map(|&(_, range)| range);
        ranges
            .enumerate()
            .map(|(rank, range)| Message::new(rank, range))
            .collect()
    }

    pub fn push_segments(
        &self,
        indices: impl IntoIterator<Item = usize>,
        segments: &mut Vec<Segment>,
    ) {
        for index in indices {
            let (slice, range) = &self.slices[index];
            slice.push_segments(*range, segments);
        }
    }
}
