//! Allreduce and reduce-scatter in two levels, with sums in f32.
//!
//! 1. Each rank encodes a chunk, and sends each shard to its local reducer on the same host.
//! 2. The local reducer adds the host's copies, and sends the encoded partial sum to the shard's owner.
//! 3. The owner adds the hosts' partial sums, divides and scales. A reduce-scatter ends here.
//! 4. The encoded result returns to the local reducers, and from those to the other ranks.
//! 5. Each rank decodes it.
//!
//! Over h hosts, an allreduce sends 2(h-1)/h of the encoded bytes from each host.

use std::ops::Range;

use super::executor::Executor;
use super::link::MessageLink;
use super::packed::PackedSlices;
use super::pipeline::Step;
use super::reduce_plan::ReducePlan;
use crate::engine::{Engine, Output, Reduction};
use crate::error::Result;
use crate::format::random::Stage;
use crate::plan::topology::{GroupMember, Topology};

fn list_other_members(topology: &Topology) -> impl Iterator<Item = &GroupMember> {
    topology
        .members
        .iter()
        .filter(|member| member.rank != topology.rank)
}

/// The shards that this rank reduces for its host, and that a rank on another host owns.
fn list_remote_shards(topology: &Topology) -> Range<usize> {
    let local_shards = topology.local_shards();
    local_shards.start + 1..local_shards.end
}

impl<'plan, E: Engine, L: MessageLink> Executor<'_, E, L> {
    pub(super) fn run_hierarchical_all_reduce(&mut self, plan: &ReducePlan<'_>) -> Result<()> {
        let phases = [
            Self::scatter_within_host,
            Self::reduce_within_host,
            Self::reduce_and_return_to_hosts,
            Self::gather_within_host,
            Self::decode_results,
        ];
        self.run_phases(plan, plan.chunk_count, &phases)
    }

    pub(super) fn run_hierarchical_reduce_scatter(&mut self, plan: &ReducePlan<'_>) -> Result<()> {
        let phases = [
            Self::scatter_within_host,
            Self::reduce_within_host,
            Self::reduce_hosts_to_output,
        ];
        self.run_phases(plan, plan.chunk_count, &phases)
    }

    fn scatter_within_host(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let local_shards = topology.local_shards();
        let (shards, _) = self.pack_shards(plan, step);
        // The next phase rounds the local shards as it reads their values.
        shards.push_segments(
            (0..topology.size).filter(|index| !local_shards.contains(index)),
            &mut self.segments,
        );
        self.encode(step.slot, self.context.get_source_key())?;
        for member in list_other_members(topology) {
            self.add_send(member.rank, shards.join_payloads(member.shards.clone()));
        }
        let local = shards.join_payloads(local_shards.clone()).buffer;
        let sources = topology.members.iter().map(|member| member.rank);
        self.add_copy_receives(step.slot, local, local_shards.len(), sources);
        self.post(step.slot)
    }

    fn reduce_within_host(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let local_shards = topology.local_shards();
        let (shards, _) = self.pack_shards(plan, step);
        shards.push_segments(local_shards.clone(), &mut self.segments);
        let local = shards.join_payloads(local_shards.clone()).buffer;
        let reduction = Reduction {
            sources: self.locate_copies(
                step.slot,
                local,
                local_shards.len(),
                topology.members.len(),
            ),
            local_index: topology.member_index,
            local_key: Some(self.context.get_source_key()),
            divisor: topology.partial_sum_divisor,
            scale: 1.0,
            is_mean: true,
            output: Output::Codes,
            result_key: self.context.get_key(Stage::Host {
                host: topology.group_index,
            }),
        };
        self.reduce(step.slot, &reduction)?;
        for index in list_remote_shards(topology) {
            self.add_send(topology.shard_owners[index], shards.get_payload(index));
        }
        let owned = shards.get_payload(local_shards.start).buffer;
        self.add_copy_receives(step.slot, owned, 1, topology.local_reducers.iter().copied());
        self.post(step.slot)
    }

    /// Adds the hosts' partial sums of the shard that this rank owns.
    fn reduce_across_hosts(
        &mut self,
        plan: &ReducePlan<'_>,
        step: Step,
        shards: &PackedSlices<'_>,
        output: Output,
    ) -> Result<()> {
        let topology = self.context.topology;
        let owned = shards.get_payload(topology.local_shards().start).buffer;
        plan.get_result(step.chunk, topology.rank)
            .push_segments(owned, &mut self.segments);
        let sources = self.locate_copies(step.slot, owned, 1, topology.local_reducers.len());
        let reduction =
            self.context
                .build_final_reduction(plan.reduce, sources, topology.group_index, output);
        self.reduce(step.slot, &reduction)
    }

    fn reduce_hosts_to_output(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let (shards, _) = self.pack_shards(plan, step);
        self.reduce_across_hosts(plan, step, &shards, Output::Values)
    }

    fn reduce_and_return_to_hosts(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let (shards, _) = self.pack_shards(plan, step);
        self.reduce_across_hosts(plan, step, &shards, Self::FINAL_OUTPUT)?;
        for &reducer in topology
            .local_reducers
            .iter()
            .filter(|&&reducer| reducer != topology.rank)
        {
            self.add_send(reducer, shards.get_payload(topology.local_shards().start));
        }
        for index in list_remote_shards(topology) {
            self.add_receive(
                topology.shard_owners[index],
                shards.get_payload(index).buffer,
            );
        }
        self.post(step.slot)
    }

    fn gather_within_host(&mut self, plan: &ReducePlan<'plan>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let (shards, _) = self.pack_shards(plan, step);
        for member in list_other_members(topology) {
            self.add_send(member.rank, shards.join_payloads(topology.local_shards()));
            self.add_receive(
                member.rank,
                shards.join_payloads(member.shards.clone()).buffer,
            );
        }
        self.post(step.slot)
    }
}
