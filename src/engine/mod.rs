//! Engines do the arithmetic: they encode, reduce and decode segments. They know no ranks.
//!
//! # Safety
//!
//! Segments and the other arguments hold plain addresses, so creating an engine is unsafe. Its
//! creator guarantees the *engine contract*: every view and buffer that the engine is given is
//! allocated on the engine's device until the pass has run, and nothing else writes to it meanwhile,
//! nor reads what the pass writes.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod guard;
pub(crate) mod local;
#[cfg(test)]
mod tests;

use self::guard::{DigestArgs, WriteGuardArgs};
use crate::buffer::{BufferRange, StridedRanges};
use crate::error::Result;
use crate::format::Compression;
use crate::format::random::Key;
use crate::plan::Segment;
use crate::plan::reduce::Reduce;

/// The passes of every schedule. `slot` is the pipeline slot, which on a GPU selects the stream.
pub(crate) trait Engine {
    /// Writes the segments' codes and scales. To save a launch, it also writes `digest`.
    fn encode(
        &mut self,
        slot: usize,
        segments: &[Segment],
        key: Key,
        digest: Option<DigestArgs>,
    ) -> Result<()>;

    /// Writes no value if `guard` says that the call has failed.
    fn reduce(
        &mut self,
        slot: usize,
        segments: &[Segment],
        reduction: &Reduction,
        guard: Option<WriteGuardArgs>,
    ) -> Result<()>;

    /// Writes the segments' values, unless `guard` says that the call has failed.
    fn decode(
        &mut self,
        slot: usize,
        segments: &[Segment],
        guard: Option<WriteGuardArgs>,
    ) -> Result<()>;

    /// Adds each segment's errors in its own format to the [`ErrorSums`] in its `codes` buffer.
    fn measure(&mut self, segments: &[Segment], key: Key) -> Result<()>;

    /// Adds each segment's [checksum](crate::format::checksum) to the aligned `u64` in its `codes` buffer.
    fn add_checksums(&mut self, segments: &[Segment]) -> Result<()>;

    /// A hint for later passes: whether to write codes without keeping them in the CPU's caches.
    fn set_non_temporal_stores(&mut self, _is_non_temporal: bool) {}
}

/// The passes around an allreduce in which the link adds the codes.
pub(crate) trait WireEngine: Engine {
    /// As [`encode`](Engine::encode), with headroom for the sum and with coarse fp16 scales.
    fn encode_for_wire(
        &mut self,
        slot: usize,
        segments: &[Segment],
        scaling: &WireScaling,
        digest: Option<DigestArgs>,
    ) -> Result<()>;

    /// Converts fp16 codes to the largest of their own scale and `peer_scales`. To save a launch, it
    /// also makes the digest `comparison`.
    fn rescale(
        &mut self,
        slot: usize,
        segments: &[Segment],
        peer_scales: Copies,
        comparison: Option<DigestArgs>,
    ) -> Result<()>;

    /// As [`decode`](Engine::decode), for summed codes, which it also divides and scales.
    fn decode_sum(
        &mut self,
        slot: usize,
        segments: &[Segment],
        scaling: &WireScaling,
        guard: Option<WriteGuardArgs>,
    ) -> Result<()>;
}

/// Other ranks' copies of the buffer that holds a pass's segments. Copy `i` of any code or scale is
/// `offset + i * stride` bytes after the local one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Copies {
    count: usize,
    offset: isize,
    stride: usize,
}

impl Copies {
    /// `local` must contain the codes and scales of the segments. Panics if the copies are shorter.
    pub fn new(local: BufferRange, copies: StridedRanges) -> Self {
        let first = copies.get(0).prefix(local.len());
        Self {
            count: copies.count(),
            offset: first.address().wrapping_sub(local.address()) as isize,
            stride: copies.stride(),
        }
    }
}

/// Adds several encoded copies of each segment in order, then divides, then scales.
///
/// A result that is not finite in the segment's dtype is computed again in a wider range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    pub sources: Copies,
    /// The source that is read from the segment itself instead of from its copy.
    pub local_index: usize,
    /// If set, the local source is not yet encoded: it is rounded from the values, with this key.
    pub local_key: Option<Key>,
    pub divisor: usize,
    pub scale: f64,
    /// Whether the exact result is no larger than the largest input. Rounding errors must then not
    /// make it overflow.
    pub is_mean: bool,
    pub output: Output,
    /// The key of the result's rounding.
    pub result_key: Key,
}

impl Reduction {
    /// Multiplies uncompressed values by `scale`. The segments need no codes.
    pub fn scale_only(scale: f64) -> Self {
        Self {
            sources: Copies {
                count: 1,
                offset: 0,
                stride: 0,
            },
            local_index: 0,
            local_key: Some(Key::default()),
            divisor: 1,
            scale,
            is_mean: false,
            output: Output::Values,
            result_key: Key::default(),
        }
    }
}

/// Where the result of a reduction is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Output {
    /// Rounded, to the segment's codes.
    Codes,
    /// Rounded, to the codes and to the values.
    Both,
    /// Not rounded, to the values.
    Values,
}

/// The scaling around a sum on the wire, which keeps the link's additions from overflowing.
pub(crate) struct WireScaling {
    /// The binades that fp16 codes leave unused.
    headroom: u32,
    /// The binades by which f32 and bf16 values are scaled down, if the result is below the sum.
    shift: u32,
    divisor: u32,
    scale: f64,
    is_mean: bool,
}

impl WireScaling {
    pub fn new(reduce: &Reduce, rank_count: usize) -> Self {
        let headroom = rank_count.next_power_of_two().ilog2();
        Self {
            headroom,
            // The extra binade is for values that round up.
            shift: if reduce.factor(rank_count) < 1.0 {
                headroom + 1
            } else {
                0
            },
            divisor: reduce.divisor(rank_count) as u32,
            scale: reduce.scale,
            is_mean: reduce.is_mean(rank_count),
        }
    }
}

crate::sys::cuda::layout::cuda_struct! {
    /// What one rounding in each format does to the finite values of a tensor.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub(crate) struct ErrorSums {
        /// By format, the sum of the squared errors. For `none`, that of the squared values.
        pub squares: [f64; Compression::ALL.len()],
        /// By format, the number of values that become zero. For `none`, that of non-zero values.
        pub flushed: [f64; Compression::ALL.len()],
    }
}
