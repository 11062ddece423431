//! Counts of the bytes that a rank has sent.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The tensor bytes that one rank has sent so far.
///
/// Scales and padding count; the small signature of each call does not. NCCL's own allreduce,
/// all-gather and broadcast count as a ring would send them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes handed to the transport.
    pub wire_bytes: u64,
    /// Bytes that the same messages would have taken uncompressed.
    pub raw_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    wire: AtomicU64,
    raw: AtomicU64,
}

impl Counters {
    pub fn add(&self, wire: usize, raw: usize) {
        self.wire.fetch_add(wire as u64, Relaxed);
        self.raw.fetch_add(raw as u64, Relaxed);
    }

    pub fn read(&self) -> Stats {
        Stats {
            wire_bytes: self.wire.load(Relaxed),
            raw_bytes: self.raw.load(Relaxed),
        }
    }
}
