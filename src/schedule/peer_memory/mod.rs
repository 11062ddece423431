//! The algorithms for ranks on one host, which read each other's codes where they were written.
//!
//! A collective ends once its send buffers have been drained. A send need not wait for that, because
//! its part of the buffer is reserved for its peer. The bits are those of the same call over messages.

mod exchange;
mod executor;
mod reduce;
mod store_tuner;

pub(crate) use self::executor::PeerMemoryExecutor;
pub(crate) use self::store_tuner::StoreTuner;
use super::exchange_plan::ExchangePlan;
use super::link::PeerMemoryLink;
use super::reduce_plan::ReducePlan;
use crate::engine::Engine;
use crate::error::Result;
use crate::plan::call::OpType;

impl<E: Engine, L: PeerMemoryLink> PeerMemoryExecutor<'_, E, L> {
    pub fn run(&mut self) -> Result<()> {
        let context = self.context;
        let max_slice_bytes = self.scratch.layout.max_slice_bytes;
        match &context.call.op_type {
            OpType::Barrier | OpType::ConnectGpu | OpType::Measure | OpType::CountRows { .. } => {
                Ok(())
            }
            OpType::AllReduce(reduce) => {
                let entries = context.call.list_plan_entries();
                self.run_reduction(&ReducePlan::for_all_reduce(
                    context.topology,
                    reduce,
                    entries,
                    max_slice_bytes,
                ))
            }
            OpType::ReduceScatter { reduce, outputs } => self.run_reduction(
                &ReducePlan::for_reduce_scatter(context, reduce, outputs, max_slice_bytes),
            ),
            OpType::AllGather { input, row_counts } => self.run_exchange(
                &ExchangePlan::for_all_gather(context, input, row_counts, max_slice_bytes),
            ),
            OpType::Broadcast { root } => self.run_exchange(&ExchangePlan::for_broadcast(
                context,
                *root,
                max_slice_bytes,
            )),
            OpType::Group(directions) => self.run_exchange(&ExchangePlan::for_group(
                context,
                directions,
                max_slice_bytes,
            )),
        }?;
        self.link.finish()
    }
}
