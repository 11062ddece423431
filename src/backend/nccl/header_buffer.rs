//! The GPU memory in which ranks exchange headers: a call's digest, followed by its fp16 scales.
//!
//! Each pipeline slot has this rank's header, and then the headers that arrive. In *direct* mode every
//! rank sends its header to every other. Otherwise one allreduce gives their bytewise maximum.

use crate::buffer::{BufferRange, Message, StridedRanges};
use crate::engine::guard::DIGEST_BYTES;
use crate::error::Result;
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::plan::topology::list_peers;
use crate::sys::nccl::{DataType, NcclGroup, ReduceOp};

/// The most ranks in direct mode, which takes one step where an allreduce takes 2(n-1).
pub(super) const MAX_DIRECT_RANKS: usize = 4;

/// The most scales of one chunk.
const MAX_SCALE_BYTES: usize = 128 << 10;

const MAX_HEADER_BYTES: usize = DIGEST_BYTES + MAX_SCALE_BYTES;

const SLOT_BYTES: usize = MAX_DIRECT_RANKS * MAX_HEADER_BYTES;

/// The bytes of scales that are sent with a digest. It adapts to the earlier collectives, which are
/// the same on all ranks, so after one step a training loop's scales need no operation of their own.
#[derive(Debug)]
struct ScaleCapacity {
    capacity_bytes: usize,
    /// The number of consecutive collectives that have used at most half of it.
    underused_count: usize,
}

impl ScaleCapacity {
    const MIN_BYTES: usize = 1024;
    /// The `underused_count` at which the capacity is halved.
    const SHRINK_THRESHOLD: usize = 32;

    fn new() -> Self {
        Self {
            capacity_bytes: Self::MIN_BYTES,
            underused_count: 0,
        }
    }

    fn record_use(&mut self, scale_bytes: usize) {
        self.underused_count = if 2 * scale_bytes > self.capacity_bytes {
            0
        } else {
            self.underused_count + 1
        };
        if self.underused_count == Self::SHRINK_THRESHOLD {
            self.capacity_bytes /= 2;
            self.underused_count = 0;
        }
        self.capacity_bytes = self
            .capacity_bytes
            .max(scale_bytes)
            .next_multiple_of(Self::MIN_BYTES);
    }
}

/// The header of one pipeline slot.
#[derive(Clone, Copy)]
pub(super) struct LocalHeader {
    pub digest: BufferRange,
    pub scales: BufferRange,
}

pub(super) struct HeaderBuffer {
    memory: BufferRange,
    rank: usize,
    size: usize,
    pub is_direct: bool,
    scale_capacity: ScaleCapacity,
}

impl HeaderBuffer {
    pub const BYTES: usize = PIPELINE_DEPTH * SLOT_BYTES;

    pub fn new(memory: BufferRange, rank: usize, size: usize, is_direct: bool) -> Self {
        assert!(
            size * DIGEST_BYTES <= MAX_HEADER_BYTES && (size <= MAX_DIRECT_RANKS || !is_direct)
        );
        Self {
            memory,
            rank,
            size,
            is_direct,
            scale_capacity: ScaleCapacity::new(),
        }
    }

    /// The other ranks, in the order of their headers.
    pub fn list_peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        list_peers(self.rank, self.size)
    }

    pub fn locate_local_header(&self, slot: usize) -> LocalHeader {
        let header = self
            .memory
            .element(slot, SLOT_BYTES)
            .prefix(MAX_HEADER_BYTES);
        LocalHeader {
            digest: header.prefix(DIGEST_BYTES),
            scales: header.skip(DIGEST_BYTES),
        }
    }

    /// Where the other ranks' bytes arrive for `local`, which is a part of a local header.
    pub fn locate_received(&self, local: BufferRange) -> StridedRanges {
        let count = if self.is_direct { self.size - 1 } else { 1 };
        let offset = local.address() - self.memory.address();
        self.memory
            .skip(offset + MAX_HEADER_BYTES)
            .strided(local.len(), MAX_HEADER_BYTES, count)
    }

    /// Adds the exchange of `local`, which is a part of a local header, to `group`.
    pub fn add_exchange(&self, group: &NcclGroup, local: BufferRange) -> Result<()> {
        let received = self.locate_received(local);
        if !self.is_direct {
            return group.all_reduce(local, received.get(0), DataType::U8, ReduceOp::Max);
        }
        let to_messages = |(index, peer)| {
            (
                Message::new(peer, local),
                Message::new(peer, received.get(index)),
            )
        };
        let (sends, receives): (Vec<_>, Vec<_>) =
            self.list_peers().enumerate().map(to_messages).unzip();
        group.send_and_receive(&sends, &receives)
    }

    /// The bytes that the next collective sends first. Their length does not depend on that call.
    pub fn locate_next_message(&self, slot: usize) -> BufferRange {
        self.memory
            .element(slot, SLOT_BYTES)
            .prefix(DIGEST_BYTES + self.scale_capacity.capacity_bytes)
    }

    /// Adapts the length of later messages to a collective that has `scale_bytes` in its first chunk.
    pub fn record_collective(&mut self, scale_bytes: usize) {
        self.scale_capacity.record_use(scale_bytes);
    }

    /// The send and the receive buffer of a group's digests for its peer number `peer_index`. In direct
    /// mode they are as long as a collective's, so that the two complete if they meet.
    pub fn locate_pairwise_messages(
        &self,
        slot: usize,
        peer_index: usize,
    ) -> (BufferRange, BufferRange) {
        let memory = self.memory.element(slot, SLOT_BYTES);
        let len = if self.is_direct {
            self.locate_next_message(slot).len()
        } else {
            DIGEST_BYTES
        };
        let stride = if self.is_direct {
            MAX_HEADER_BYTES
        } else {
            DIGEST_BYTES
        };
        (
            memory.slice(peer_index * DIGEST_BYTES, len),
            memory.slice(MAX_HEADER_BYTES + peer_index * stride, len),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scale_capacity_fits_a_loop_after_one_step_and_shrinks_after_the_loop() {
        let mut capacity = ScaleCapacity::new();
        let step = [4000, 28_000, 28_000, 0, MAX_SCALE_BYTES - 1, 1];
        for (index, scale_bytes) in step.into_iter().cycle().take(600).enumerate() {
            let is_sufficient = (scale_bytes..=MAX_SCALE_BYTES).contains(&capacity.capacity_bytes);
            assert!(index < step.len() || is_sufficient, "{capacity:?}");
            capacity.record_use(scale_bytes);
        }
        (0..7 * ScaleCapacity::SHRINK_THRESHOLD).for_each(|_| capacity.record_use(100));
        assert_eq!(capacity.capacity_bytes, ScaleCapacity::MIN_BYTES);
        (0..ScaleCapacity::SHRINK_THRESHOLD).for_each(|_| capacity.record_use(0));
        assert_eq!(capacity.capacity_bytes, ScaleCapacity::MIN_BYTES);
    }

    #[test]
    fn largest_headers_stay_inside_their_slot() {
        let bytes = vec![0u8; HeaderBuffer::BYTES];
        // SAFETY: the range is that of `bytes`.
        let memory = unsafe { BufferRange::from_raw_parts(bytes.as_ptr() as usize, bytes.len()) };
        for (size, is_direct) in [
            (2, true),
            (MAX_DIRECT_RANKS, true),
            (2, false),
            (4096, false),
        ] {
            let mut headers = HeaderBuffer::new(memory, 0, size, is_direct);
            headers.record_collective(MAX_SCALE_BYTES);
            for slot in 0..PIPELINE_DEPTH {
                let local = headers.locate_next_message(slot);
                let received = headers.locate_received(local);
                let (send, receive) = headers.locate_pairwise_messages(slot, size - 2);
                let ranges = [local, received.get(received.count() - 1), send, receive];
                assert!(
                    ranges
                        .iter()
                        .all(|&range| memory.element(slot, SLOT_BYTES).contains(range))
                );
            }
        }
    }
}
