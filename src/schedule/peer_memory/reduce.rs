//! Allreduce and reduce-scatter over peer memory.
//!
//! 1. Encode the other ranks' shards into this rank's send buffer, and signal `Filled`.
//! 2. Add this rank's shard directly from all send buffers, write the result, and signal `Drained`.
//! 3. In an allreduce, decode the other ranks' results from their receive buffers.
//!
//! Nothing is copied. A rank signals `Drained` only once its result is written, and `Filled` only once
//! it has decoded the slot's previous results.

use std::time::Instant;

use super::executor::PeerMemoryExecutor;
use crate::engine::{Copies, Engine, Output};
use crate::error::Result;
use crate::schedule::executor::Phase;
use crate::schedule::link::PeerMemoryLink;
use crate::schedule::link::Signal::{self, Drained, Filled};
use crate::schedule::pipeline::{Step, for_each_step};
use crate::schedule::reduce_plan::ReducePlan;

impl<E: Engine, L: PeerMemoryLink> PeerMemoryExecutor<'_, E, L> {
    pub(super) fn run_reduction(&mut self, plan: &ReducePlan<'_>) -> Result<()> {
        // Each phase has the signal that it waits for, and the one that it sends afterwards.
        let phases: [(Signal, Phase<Self, ReducePlan<'_>>, Option<Signal>); 3] = [
            (Drained, Self::encode_shards, Some(Filled)),
            (Filled, Self::reduce_shard, Some(Drained)),
            (Drained, Self::decode_results, None),
        ];
        let topology = self.context.topology;
        let mut trial = self.store_tuner.start_reduction(plan.chunk_count);
        for_each_step(plan.chunk_count, phases.len(), |step| {
            let (awaited_signal, run_phase, sent_signal) = phases[step.phase];
            self.link
                .wait_for_signal(step.slot, awaited_signal, topology.peers())?;
            let duration = trial
                .as_mut()
                .and_then(|trial| trial.select_mode(self.store_tuner, step.chunk));
            let timer = duration.map(|duration| (duration, Instant::now()));
            let shard_bytes = plan.get_shard(step.chunk, topology.rank).total_bytes();
            self.engine
                .set_non_temporal_stores(self.store_tuner.is_non_temporal(shard_bytes));
            self.segments.clear();
            run_phase(self, plan, step)?;
            if let Some(signal) = sent_signal {
                self.link.signal(step.slot, signal, topology.peers());
                if let Some((duration, start_time)) = timer {
                    *duration += start_time.elapsed();
                }
            }
            Ok(())
        })
    }

    fn encode_shards(&mut self, plan: &ReducePlan<'_>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        // A reduction in place rounds this rank's own shard as it reads the values.
        let own_shard = (!plan.is_all_reduce()).then_some(topology.rank);
        for owner in topology.peers().chain(own_shard) {
            let shard = plan.get_shard(step.chunk, owner);
            shard.push_segments(
                self.locate_codes(step.slot, topology.rank, owner),
                &mut self.segments,
            );
            self.context
                .count_sent(&shard, usize::from(owner != topology.rank));
        }
        self.engine.encode(
            step.slot,
            &self.segments,
            self.context.get_source_key(),
            None,
        )
    }

    fn reduce_shard(&mut self, plan: &ReducePlan<'_>, step: Step) -> Result<()> {
        let topology = self.context.topology;
        let result = plan.get_result(step.chunk, topology.rank);
        let (local, output) = if plan.is_all_reduce() {
            self.context.count_sent(&result, topology.size - 1);
            (
                self.scratch.of_rank(topology.rank).recv_buffer(step.slot),
                Output::Both,
            )
        } else {
            (
                self.locate_codes(step.slot, topology.rank, topology.rank),
                Output::Values,
            )
        };
        let local = local.prefix(result.total_bytes());
        result.push_segments(local, &mut self.segments);
        let copies =
            self.scratch
                .repeat_for_all_ranks(self.locate_codes(step.slot, 0, topology.rank));
        let mut reduction = self.context.build_final_reduction(
            plan.reduce,
            Copies::new(local, copies),
            topology.rank,
            output,
        );
        reduction.local_key = plan.is_all_reduce().then(|| self.context.get_source_key());
        self.engine
            .reduce(step.slot, &self.segments, &reduction, None)
    }

    fn decode_results(&mut self, plan: &ReducePlan<'_>, step: Step) -> Result<()> {
        for peer in self
            .context
            .topology
            .peers()
            .filter(|_| plan.is_all_reduce())
        {
            let result = self.scratch.of_rank(peer).recv_buffer(step.slot);
            plan.get_shard(step.chunk, peer)
                .push_segments(result, &mut self.segments);
        }
        self.engine.decode(step.slot, &self.segments, None)
    }
}
