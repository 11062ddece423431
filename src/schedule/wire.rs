//! Allreduce in which the link adds the codes, as `ncclAllReduce` does. This is the default on NCCL.
//!
//! 1. Encode with coarse scales, and exchange the scales.
//! 2. Convert the few blocks for which another rank has a larger scale, and sum the codes.
//! 3. Decode, divide and scale.
//!
//! Each value is read once and written once. A ring sends 2(n-1)/n of the encoded bytes from a rank.

use super::executor::Executor;
use super::link::WireLink;
use super::pipeline::Step;
use crate::engine::{WireEngine, WireScaling};
use crate::error::Result;
use crate::format::WireSum;
use crate::plan::reduce::Reduce;
use crate::plan::{Plan, Slice};

struct WirePlan<'p> {
    chunks: Vec<Slice<'p>>,
    scaling: WireScaling,
}

impl<'plan, E: WireEngine, L: WireLink> Executor<'_, E, L> {
    /// `plan` has only f32 tensors, in formats that support a sum on the wire.
    pub(super) fn run_wire_all_reduce(&mut self, plan: &Plan, reduce: &Reduce) -> Result<()> {
        // NCCL works in rounds of a power of two bytes, so full chunks waste none of them.
        let chunks = plan.split_greedily(
            self.scratch.slot_memory(0).len(),
            self.link.scale_buffer(0).len(),
        );
        let plan = WirePlan {
            chunks,
            scaling: WireScaling::new(reduce, self.context.topology.size),
        };
        // The first chunk's scales are sent with the digest, before the second slot starts.
        if !plan.chunks.is_empty() {
            let first_step = Step {
                chunk: 0,
                phase: 0,
                slot: 0,
            };
            self.collect_wire_segments(&plan, first_step);
            self.encode_and_share_scales(&plan, first_step)?;
        }
        self.run_phases(
            &plan,
            plan.chunks.len(),
            &[Self::encode_and_sum, Self::decode_sum],
        )
    }

    fn collect_wire_segments(&mut self, plan: &WirePlan<'_>, step: Step) {
        let codes = self.scratch.slot_memory(step.slot);
        let scales = self.link.scale_buffer(step.slot);
        plan.chunks[step.chunk].push_split_segments(codes, scales, &mut self.segments);
    }

    fn encode_and_share_scales(&mut self, plan: &WirePlan<'plan>, step: Step) -> Result<()> {
        let digest = self.take_digest();
        self.engine
            .encode_for_wire(step.slot, &self.segments, &plan.scaling, digest)?;
        self.link
            .share_scales(step.slot, plan.chunks[step.chunk].scale_bytes())
    }

    /// NCCL runs operations in the order of their posts. With both in one phase, a chunk's sum follows
    /// its scales directly, and does not wait for the other slot's encoding.
    fn encode_and_sum(&mut self, plan: &WirePlan<'plan>, step: Step) -> Result<()> {
        self.collect_wire_segments(plan, step);
        if step.chunk > 0 {
            self.encode_and_share_scales(plan, step)?;
        }
        let comparison = self.link.take_digest_comparison();
        self.engine.rescale(
            step.slot,
            &self.segments,
            self.link.peer_scales(step.slot),
            comparison,
        )?;

        let chunk = &plan.chunks[step.chunk];
        let rank_count = self.context.topology.size;
        let count_ring_bytes = |byte_count: usize| byte_count * 2 * (rank_count - 1) / rank_count;
        self.context.counters.add(
            count_ring_bytes(chunk.total_bytes()),
            count_ring_bytes(chunk.raw_bytes()),
        );

        let mut codes = self.scratch.slot_memory(step.slot);
        let segments_by_format = self
            .segments
            .chunk_by(|a, b| a.entry.format == b.entry.format);
        let buffers: Vec<_> = segments_by_format
            .map(|segments| {
                let (WireSum::ByDefault(dtype) | WireSum::OnRequest(dtype)) =
                    segments[0].entry.format.properties().wire_sum
                else {
                    unreachable!("`select_wire_sum` has checked the formats");
                };
                (
                    codes.take(segments.iter().map(|segment| segment.codes.len()).sum()),
                    dtype,
                )
            })
            .collect();
        self.link.all_reduce(step.slot, &buffers)
    }

    fn decode_sum(&mut self, plan: &WirePlan<'plan>, step: Step) -> Result<()> {
        self.collect_wire_segments(plan, step);
        let guard = self.link.take_write_guard(step.slot);
        self.engine
            .decode_sum(step.slot, &self.segments, &plan.scaling, guard)
    }
}
