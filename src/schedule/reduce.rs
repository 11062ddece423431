//! Allreduce and reduce-scatter in one level, with sums in f32.
//!
//! 1. Each rank encodes a chunk, and sends each shard to its owner.
//! 2. The owner adds the copies in rank order, divides and scales. A reduce-scatter ends here.
//! 3. The ranks all-gather the encoded results, and decode them.
//!
//! An allreduce sends 2(n-1)/n of the encoded bytes from each rank, as a ring does.

use super::executor::Executor;
use super::link::MessageLink;
use super::packed::{PackedSlices, Payload};
use super::pipeline::Step;
use super::reduce_plan::ReducePlan;
use crate::buffer::BufferRange;
use crate::engine::{Copies, Engine, Output, Reduction};
use crate::error::Result;
use crate::plan::Plan;
use crate::plan::reduce::Reduce;

/// From this size of a shard, a link's own all-gather is faster than messages to all ranks, though
/// it takes more steps.
const MIN_NATIVE_GATHER_BYTES: usize = 1 << 20;

/// The plan of a pair exchange: everything in one slice.
pub(super) struct PairPlan<'a> {
    pub plan: &'a Plan,
    pub reduce: &'a Reduce,
}

impl<'plan, E: Engine, L: MessageLink> Executor<'_, E, L> {
    /// Where an allreduce's last reduction writes. If the link must commit first, its own shard is
    /// decoded with the others.
    pub(super) const FINAL_OUTPUT: Output = if L::REQUIRES_COMMIT {
        Output::Codes
    } else {
        Output::Both
    };

    pub(super) fn run_flat_all_reduce(&mut self, plan: &ReducePlan<'_>) -> Result<()> {
        self.run_phases(
            plan,
            plan.chunk_count,
            &[
                Self::scatter_shards,
                Self::reduce_and_gather,
                Self::decode_results,
            ],
        )
    }

    pub(super) fn run_flat_reduce_scatter(&mut self, plan: &ReducePlan<'_>) -> Result<()> {
        self.run_phases(
            plan,
            plan.chunk_count,
            &[Self::scatter_shards, Self::reduce_to_output],
        )
    }

    /// The chunk's shards in the send buffer, in the order of `shard_owners`, and whether they are
    /// padded for the link's own all-gather.
    pub(super) fn pack_shards<'p>(
        &mut self,
        plan: &'p ReducePlan<'_>,
        step: Step,
    ) -> (PackedSlices<'p>, bool) {
        let topology = self.context.topology;
        let shards = topology
            .shard_owners
            .iter()
            .map(|&owner| plan.get_shard(step.chunk, owner));
        let mut shards = PackedSlices::new(self.scratch.send_buffer(step.slot), shards);
        let uses_native_gather = plan.is_all_reduce()
            && !topology.is_hierarchical()
            && shards.max_slice_bytes() >= MIN_NATIVE_GATHER_BYTES
            && self.link.as_collective_link().is_some();
        if uses_native_gather {
            shards.pad_to_equal_size();
        }
        (shards, uses_native_gather)
    }

    /// Adds a receive from each of `sources`, except for this rank, of a copy of `local`. In the
    /// receive buffer each has the space of `slices_per_copy` slices.
    pub(super) fn add_copy_receives(
        &mut self,
        slot: usize,
        local: BufferRange,
        slices_per_copy: usize,
        sources: impl Iterator<Item = usize>,
    ) {
        let stride = slices_per_copy * self.scratch.layout.max_slice_bytes;
        for (index, source) in sources.enumerate() {
            if source != self.context.topology.rank {
                self.add_receive(
                    source,
                    self.scratch
                        .recv_buffer(slot)
                        .element(index, stride)
                        .prefix(local.len()),
                );
            }
        }
    }

    /// The copies that [`add_copy_receives`](Self::add_copy_receives) has received.
    pub(super) fn locate_copies(
        &self,
        slot: usize,
        local: BufferRange,
        slices_per_copy: usize,
        source_count: usize,
    ) -> Copies {
        let stride = slices_per_copy * self.scratch.layout.max_slice_bytes;
        Copies::new(
            local,
            self.scratch
                .recv_buffer(slot)
                .strided(local.len(), stride, source_count),
        )
    }

    fn scatter_shards(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let (shards, _) = self.pack_shards(plan, step);
        // A reduction in place rounds this rank's own shard as it reads the values.
        let is_encoded = |&owner: &usize| owner != topology.rank || !plan.is_all_reduce();
        shards.push_segments((0..topology.size).filter(is_encoded), &mut self.segments);
        self.encode(step.slot, self.context.get_source_key())?;
        for peer in topology.peers() {
            self.add_send(peer, shards.get_payload(peer));
        }
        self.add_copy_receives(
            step.slot,
            shards.get_payload(topology.rank).buffer,
            1,
            0..topology.size,
        );
        self.post_speculatively(step.slot)
    }

    /// Collects the segments of this rank's result, and returns the reduction over all ranks' copies.
    fn prepare_flat_reduction(
        &mut self,
        plan: &ReducePlan<'_>,
        step: Step,
        shards: &PackedSlices<'_>,
        output: Output,
    ) -> Reduction {
        let topology = self.context.topology;
        let local = shards.get_payload(topology.rank).buffer;
        plan.get_result(step.chunk, topology.rank)
            .push_segments(local, &mut self.segments);
        let sources = self.locate_copies(step.slot, local, 1, topology.size);
        self.context
            .build_final_reduction(plan.reduce, sources, topology.rank, output)
    }

    fn reduce_to_output(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let (shards, _) = self.pack_shards(plan, step);
        let reduction = self.prepare_flat_reduction(plan, step, &shards, Output::Values);
        self.reduce(step.slot, &reduction)
    }

    fn reduce_and_gather(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let (shards, uses_native_gather) = self.pack_shards(plan, step);
        let reduction = Reduction {
            local_key: Some(self.context.get_source_key()),
            ..self.prepare_flat_reduction(plan, step, &shards, Self::FINAL_OUTPUT)
        };
        self.reduce(step.slot, &reduction)?;
        self.post_all_gather(step.slot, &shards, uses_native_gather)
    }

    /// The last phase of an allreduce, in one level or two.
    pub(super) fn decode_results(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let (shards, _) = self.pack_shards(plan, step);
        let is_pending = |&index: &usize| {
            Self::FINAL_OUTPUT == Output::Codes || index != topology.local_shards().start
        };
        shards.push_segments((0..topology.size).filter(is_pending), &mut self.segments);
        self.decode(step.slot)
    }

    /// Two ranks exchange all their codes and both add them: the same bytes in one round, not two.
    pub(super) fn run_pair_all_reduce(&mut self, plan: &PairPlan<'_>) -> Result<()> {
        self.run_phases(plan, 1, &[Self::exchange_with_peer, Self::reduce_pair])
    }

    fn collect_pair_segments(&mut self, plan: &PairPlan<'_>, slot: usize) -> Payload {
        let slice = plan.plan.slice(0, 1);
        let payload = Payload::new(&slice, self.scratch.send_buffer(slot));
        slice.push_segments(payload.buffer, &mut self.segments);
        payload
    }

    fn exchange_with_peer(&mut self, plan: &PairPlan<'plan>, step: Step) -> Result<()> {
        let payload = self.collect_pair_segments(plan, step.slot);
        self.encode(step.slot, self.context.get_source_key())?;
        self.add_send(1 - self.context.topology.rank, payload);
        self.add_copy_receives(step.slot, payload.buffer, 1, 0..2);
        self.post_speculatively(step.slot)
    }

    fn reduce_pair(&mut self, plan: &PairPlan<'plan>, step: Step) -> Result<()> {
        let local = self.collect_pair_segments(plan, step.slot).buffer;
        let sources = self.locate_copies(step.slot, local, 1, 2);
        let rank = self.context.topology.rank;
        self.reduce(
            step.slot,
            &self
                .context
                .build_final_reduction(plan.reduce, sources, rank, Output::Both),
        )
    }

    /// The allreduce of a single rank.
    pub(super) fn run_local_scale(&mut self, plan: &Plan, scale: f64) -> Result<()> {
        for slice in plan.split_for_kernels() {
            slice.push_value_segments(&mut self.segments);
        }
        self.reduce(0, &Reduction::scale_only(scale))?;
        self.link.finish()
    }
}
