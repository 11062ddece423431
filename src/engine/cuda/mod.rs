//! The GPU engine: enqueues kernels on one stream for each pipeline slot. The GPU's context must be
//! current.

mod args;
mod kernels;
pub(crate) mod source;

use self::args::{PassArgs, RoundingKeys};
use self::kernels::PassKernel;
pub(crate) use self::kernels::{Gpu, Kernels};
use super::guard::{DigestArgs, WriteGuardArgs};
use super::{Copies, Engine, Reduction, WireEngine, WireScaling};
use crate::error::Result;
use crate::format::Compression;
use crate::format::random::Key;
use crate::plan::Segment;
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::sys::cuda::Stream;

/// Set in every fp16 scale of a sum on the wire. Scales then differ between ranks only where a
/// block's absmax crosses a power of 256, so that few blocks have to be rescaled.
const COARSE_SCALE_BITS: u32 = 7;

pub(crate) struct CudaEngine {
    kernels: &'static Kernels,
    streams: [Stream; PIPELINE_DEPTH],
}

impl CudaEngine {
    /// # Safety
    ///
    /// The caller must uphold the [engine contract](super), and `streams` must outlive the engine.
    pub unsafe fn new(kernels: &'static Kernels, streams: [Stream; PIPELINE_DEPTH]) -> Self {
        Self { kernels, streams }
    }

    fn launch<'a>(
        &self,
        kernel: &PassKernel,
        slot: usize,
        pass: PassArgs,
        keys: RoundingKeys,
        segments: impl IntoIterator<Item = &'a Segment>,
    ) -> Result<()> {
        // SAFETY: the engine contract holds for everything that this engine is given.
        unsafe { kernel.launch(self.streams[slot], pass, keys, segments) }
    }
}

impl PassArgs {
    fn for_copies(copies: Copies) -> Self {
        Self {
            copy_offset: copies.offset,
            copy_stride: copies.stride,
            copy_count: copies.count as u32,
            ..Self::default()
        }
    }

    fn for_wire(scaling: &WireScaling) -> Self {
        Self {
            coarse_scale_bits: COARSE_SCALE_BITS,
            headroom: scaling.headroom,
            shift: scaling.shift,
            divisor: scaling.divisor,
            scale: scaling.scale,
            is_mean: scaling.is_mean.into(),
            ..Self::default()
        }
    }
}

impl Engine for CudaEngine {
    fn encode(
        &mut self,
        slot: usize,
        segments: &[Segment],
        key: Key,
        digest: Option<DigestArgs>,
    ) -> Result<()> {
        let pass = PassArgs {
            digest: digest.unwrap_or_default(),
            ..PassArgs::default()
        };
        let keys = RoundingKeys {
            output: key,
            ..RoundingKeys::default()
        };
        self.launch(&self.kernels.encode, slot, pass, keys, segments)
    }

    fn reduce(
        &mut self,
        slot: usize,
        segments: &[Segment],
        reduction: &Reduction,
        guard: Option<WriteGuardArgs>,
    ) -> Result<()> {
        let pass = PassArgs {
            guard: guard.unwrap_or_default(),
            local_index: reduction.local_index as u32,
            rounds_local_values: reduction.local_key.is_some().into(),
            divisor: reduction.divisor as u32,
            scale: reduction.scale,
            is_mean: reduction.is_mean.into(),
            output: reduction.output as u32,
            ..PassArgs::for_copies(reduction.sources)
        };
        let keys = RoundingKeys {
            output: reduction.result_key,
            local_source: reduction.local_key.unwrap_or_default(),
        };
        self.launch(&self.kernels.reduce, slot, pass, keys, segments)
    }

    fn decode(
        &mut self,
        slot: usize,
        segments: &[Segment],
        guard: Option<WriteGuardArgs>,
    ) -> Result<()> {
        let pass = PassArgs {
            guard: guard.unwrap_or_default(),
            ..PassArgs::default()
        };
        self.launch(
            &self.kernels.decode,
            slot,
            pass,
            RoundingKeys::default(),
            segments,
        )
    }

    fn add_checksums(&mut self, segments: &[Segment]) -> Result<()> {
        self.launch(
            &self.kernels.checksum,
            0,
            PassArgs::default(),
            RoundingKeys::default(),
            segments,
        )
    }

    fn measure(&mut self, segments: &[Segment], key: Key) -> Result<()> {
        let keys = RoundingKeys {
            output: key,
            ..RoundingKeys::default()
        };
        self.launch(
            &self.kernels.measure,
            0,
            PassArgs::default(),
            keys,
            segments,
        )
    }
}

impl WireEngine for CudaEngine {
    fn encode_for_wire(
        &mut self,
        slot: usize,
        segments: &[Segment],
        scaling: &WireScaling,
        digest: Option<DigestArgs>,
    ) -> Result<()> {
        let pass = PassArgs {
            digest: digest.unwrap_or_default(),
            ..PassArgs::for_wire(scaling)
        };
        self.launch(
            &self.kernels.encode,
            slot,
            pass,
            RoundingKeys::default(),
            segments,
        )
    }

    fn rescale(
        &mut self,
        slot: usize,
        segments: &[Segment],
        peer_scales: Copies,
        comparison: Option<DigestArgs>,
    ) -> Result<()> {
        let pass = PassArgs {
            digest: comparison.unwrap_or_default(),
            ..PassArgs::for_copies(peer_scales)
        };
        let fp16_segments = segments
            .iter()
            .filter(|segment| segment.entry.format == Compression::Fp16);
        self.launch(
            &self.kernels.rescale,
            slot,
            pass,
            RoundingKeys::default(),
            fp16_segments,
        )
    }

    fn decode_sum(
        &mut self,
        slot: usize,
        segments: &[Segment],
        scaling: &WireScaling,
        guard: Option<WriteGuardArgs>,
    ) -> Result<()> {
        let pass = PassArgs {
            guard: guard.unwrap_or_default(),
            ..PassArgs::for_wire(scaling)
        };
        self.launch(
            &self.kernels.decode_sum,
            slot,
            pass,
            RoundingKeys::default(),
            segments,
        )
    }
}
