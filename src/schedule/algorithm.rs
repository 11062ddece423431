//! Selects the algorithm of a call that runs over messages.

use super::exchange_plan::ExchangePlan;
use super::executor::Executor;
use super::link::{MessageLink, WireLink};
use super::reduce::PairPlan;
use super::reduce_plan::{ReducePlan, ReducedTensors};
use crate::engine::{Engine, WireEngine};
use crate::error::{Result, invalid};
use crate::format::WireSum;
use crate::plan::call::{Call, OpType};
use crate::plan::reduce::{Accumulate, Reduce};
use crate::plan::{Plan, PlanEntry};
use crate::tensor::{DType, describe_tensor};

/// The most ranks at which fp16's error on the wire stays below that of one rounding to bf16.
const MAX_AUTO_WIRE_RANKS: usize = 64;

/// The most encoded bytes that two ranks exchange whole.
const MAX_PAIR_EXCHANGE_BYTES: usize = 640 << 10;

/// Whether `call` is to sum on the wire among `rank_count` ranks. Fails if `Accumulate::Wire` cannot
/// be honored.
pub(crate) fn select_wire_sum(call: &Call, rank_count: usize, has_wire_link: bool) -> Result<bool> {
    let (OpType::AllReduce(reduce) | OpType::ReduceScatter { reduce, .. }) = &call.op_type else {
        return Ok(false);
    };
    let is_possible = has_wire_link && matches!(call.op_type, OpType::AllReduce(_));
    let mut formats = call
        .arguments
        .iter()
        .map(|argument| argument.format.for_dtype(argument.view.dtype));
    match reduce.accumulate {
        Accumulate::F32 => Ok(false),
        Accumulate::Auto => Ok(is_possible
            && (2..=MAX_AUTO_WIRE_RANKS).contains(&rank_count)
            && formats.all(|format| matches!(format.properties().wire_sum, WireSum::ByDefault(_)))),
        Accumulate::Wire if !is_possible => {
            invalid!(
                "accumulate=\"wire\" needs an all_reduce of GPU tensors on NCCL: choose auto or f32"
            )
        }
        Accumulate::Wire => match formats
            .enumerate()
            .find(|(_, format)| format.properties().wire_sum == WireSum::Unsupported)
        {
            None => Ok(rank_count > 1),
            Some((index, format)) => invalid!(
                "accumulate=\"wire\" needs fp16 or bf16, but {} is {format}: choose auto or f32",
                describe_tensor(call.arguments[index].name.as_deref(), index)
            ),
        },
    }
}

impl<E: Engine, L: MessageLink> Executor<'_, E, L> {
    /// Runs the call, with any sums in f32.
    pub fn run(&mut self) -> Result<()> {
        let context = self.context;
        let max_slice_bytes = self.scratch.layout.max_slice_bytes;
        match &context.call.op_type {
            OpType::Barrier | OpType::ConnectGpu | OpType::Measure | OpType::CountRows { .. } => {
                self.link.finish()
            }
            OpType::AllReduce(reduce) => {
                self.run_all_reduce_in_f32(reduce, context.call.list_plan_entries())
            }
            OpType::ReduceScatter { reduce, outputs } => self.run_reduction(
                &ReducePlan::for_reduce_scatter(context, reduce, outputs, max_slice_bytes),
            ),
            OpType::AllGather { input, row_counts } => self.run_exchange(
                &ExchangePlan::for_all_gather(context, input, row_counts, max_slice_bytes),
            ),
            OpType::Broadcast { root } => {
                let plan =
                    ExchangePlan::for_broadcast(context, *root, self.max_broadcast_slice_bytes());
                self.run_exchange(&plan)
            }
            OpType::Group(directions) => self.run_exchange(&ExchangePlan::for_group(
                context,
                directions,
                max_slice_bytes,
            )),
        }
    }

    fn run_all_reduce_in_f32(
        &mut self,
        reduce: &Reduce,
        entries: impl Iterator<Item = PlanEntry>,
    ) -> Result<()> {
        let max_slice_bytes = self.scratch.layout.max_slice_bytes;
        self.run_reduction(&ReducePlan::for_all_reduce(
            self.context.topology,
            reduce,
            entries,
            max_slice_bytes,
        ))
    }

    fn run_reduction(&mut self, plan: &ReducePlan<'_>) -> Result<()> {
        let topology = self.context.topology;
        let max_slice_bytes = self.scratch.layout.max_slice_bytes;
        let is_small = |plan: &Plan| {
            plan.total_bytes() <= MAX_PAIR_EXCHANGE_BYTES && plan.count_slices(max_slice_bytes) == 1
        };
        match &plan.tensors {
            ReducedTensors::AllReduce(tensors) if topology.size == 1 => {
                self.run_local_scale(tensors, plan.reduce.scale)
            }
            ReducedTensors::AllReduce(tensors) if topology.size == 2 && is_small(tensors) => self
                .run_pair_all_reduce(&PairPlan {
                    plan: tensors,
                    reduce: plan.reduce,
                }),
            ReducedTensors::AllReduce(_) if topology.is_hierarchical() => {
                self.run_hierarchical_all_reduce(plan)
            }
            ReducedTensors::AllReduce(_) => self.run_flat_all_reduce(plan),
            ReducedTensors::ReduceScatter { .. } if topology.is_hierarchical() => {
                self.run_hierarchical_reduce_scatter(plan)
            }
            ReducedTensors::ReduceScatter { .. } => self.run_flat_reduce_scatter(plan),
        }
    }
}

impl<E: WireEngine, L: WireLink> Executor<'_, E, L> {
    /// As [`run`](Self::run), except that f32 tensors are summed on the wire if the call says so.
    pub fn run_with_wire_sums(&mut self) -> Result<()> {
        let call = self.context.call;
        let reduce = match &call.op_type {
            OpType::AllReduce(reduce) if call.sums_on_wire => reduce,
            _ => return self.run(),
        };
        let (f32_entries, other_entries): (Vec<_>, Vec<_>) = call
            .list_plan_entries()
            .partition(|entry| entry.view.dtype == DType::F32);
        self.run_wire_all_reduce(&Plan::new(f32_entries), reduce)?;
        if other_entries.is_empty() {
            return Ok(());
        }
        self.run_all_reduce_in_f32(reduce, other_entries.into_iter())
    }
}
