//! Cuts a reduction into chunks, and each chunk into one shard for each rank.

use super::context::CallContext;
use crate::format::Compression;
use crate::plan::reduce::Reduce;
use crate::plan::topology::{Topology, split_rows};
use crate::plan::{Plan, PlanEntry, Slice};
use crate::tensor::DType;
use crate::tensor::view::View;

pub(super) struct ReducePlan<'a> {
    pub reduce: &'a Reduce,
    pub chunk_count: usize,
    rank_count: usize,
    pub tensors: ReducedTensors,
}

pub(super) enum ReducedTensors {
    /// Reduced in place. Shards are cut by bytes.
    AllReduce(Plan),
    /// Each rank's rows of the inputs, and where this rank's result is written.
    ReduceScatter { inputs: Vec<Plan>, output: Plan },
}

impl<'a> ReducePlan<'a> {
    pub fn for_all_reduce(
        topology: &Topology,
        reduce: &'a Reduce,
        entries: impl Iterator<Item = PlanEntry>,
        max_slice_bytes: usize,
    ) -> Self {
        let plan = Plan::new(entries.map(|entry| adjust_for_partial_sums(entry, topology)));
        Self {
            reduce,
            chunk_count: plan.count_slices(max_slice_bytes).div_ceil(topology.size),
            rank_count: topology.size,
            tensors: ReducedTensors::AllReduce(plan),
        }
    }

    pub fn for_reduce_scatter(
        context: CallContext<'_>,
        reduce: &'a Reduce,
        outputs: &[View],
        max_slice_bytes: usize,
    ) -> Self {
        let CallContext { call, topology, .. } = context;
        let entries: Vec<_> = call
            .list_plan_entries()
            .map(|entry| adjust_for_partial_sums(entry, topology))
            .collect();
        let plan_rows_of = |rank| {
            Plan::new(
                entries
                    .iter()
                    .zip(&call.arguments)
                    .map(|(entry, argument)| {
                        let rows = split_rows(argument.shape.row_count(), rank, topology.size);
                        entry.select_rows(rows, argument.shape.row_len(), rank)
                    }),
            )
        };
        let inputs: Vec<_> = (0..topology.size).map(plan_rows_of).collect();
        let output = Plan::new(
            entries
                .iter()
                .zip(outputs)
                .map(|(entry, output)| entry.with_view(output.clone())),
        );
        Self {
            reduce,
            // Rank 0 has the most rows.
            chunk_count: inputs[0].count_slices(max_slice_bytes),
            rank_count: topology.size,
            tensors: ReducedTensors::ReduceScatter { inputs, output },
        }
    }

    /// The inputs of the shard of `chunk` that `owner` reduces.
    pub fn get_shard(&self, chunk: usize, owner: usize) -> Slice<'_> {
        match &self.tensors {
            ReducedTensors::AllReduce(plan) => plan.slice(
                chunk * self.rank_count + owner,
                self.chunk_count * self.rank_count,
            ),
            ReducedTensors::ReduceScatter { inputs, .. } => {
                inputs[owner].slice(chunk, self.chunk_count)
            }
        }
    }

    /// Where the result of the shard of `chunk` that `rank`, which is this rank, reduces is written.
    pub fn get_result(&self, chunk: usize, rank: usize) -> Slice<'_> {
        match &self.tensors {
            ReducedTensors::AllReduce(_) => self.get_shard(chunk, rank),
            ReducedTensors::ReduceScatter { output, .. } => output.slice(chunk, self.chunk_count),
        }
    }

    pub fn is_all_reduce(&self) -> bool {
        matches!(self.tensors, ReducedTensors::AllReduce(_))
    }
}

/// A host's partial sum of fp16 values is divided, and would underflow without block scales.
fn adjust_for_partial_sums(mut entry: PlanEntry, topology: &Topology) -> PlanEntry {
    if topology.is_hierarchical()
        && entry.view.dtype == DType::F16
        && entry.format == Compression::None
    {
        entry.format = Compression::Fp16;
    }
    entry
}
