//! All-gather, broadcast, send and receive over peer memory.
//!
//! 1. Encode the next slice of each outgoing transfer into this rank's send buffer, and signal `Filled`.
//! 2. Decode the next slice of each incoming one from its source's send buffer, and signal `Drained`.
//! 3. In a collective, wait until the readers have done the same.
//!
//! Each step waits only for the ranks that it has a slice for, or from.

use super::executor::PeerMemoryExecutor;
use crate::buffer::BufferRange;
use crate::engine::Engine;
use crate::error::Result;
use crate::schedule::exchange_plan::{ExchangePlan, Pattern, TensorTransfer};
use crate::schedule::link::PeerMemoryLink;
use crate::schedule::link::Signal::{Drained, Filled};
use crate::schedule::pipeline::{Step, for_each_step};

fn select_active(
    transfers: &[TensorTransfer],
    chunk: usize,
) -> impl Iterator<Item = &TensorTransfer> + Clone {
    transfers
        .iter()
        .filter(move |transfer| transfer.is_active_in(chunk))
}

/// The other ranks that read this rank's slices of `chunk`.
fn list_readers(
    plan: &ExchangePlan,
    chunk: usize,
    rank_count: usize,
) -> impl Iterator<Item = usize> + Clone {
    select_active(&plan.outgoing, chunk).flat_map(move |transfer| transfer.list_readers(rank_count))
}

impl<E: Engine, L: PeerMemoryLink> PeerMemoryExecutor<'_, E, L> {
    pub(super) fn run_exchange(&mut self, plan: &ExchangePlan) -> Result<()> {
        let phases = [
            Self::encode_outgoing,
            Self::decode_incoming,
            Self::wait_for_readers,
        ];
        for_each_step(plan.count_chunks(), phases.len(), |step| {
            self.segments.clear();
            phases[step.phase](self, plan, step)
        })
    }

    /// A transfer that all ranks read uses the part of the buffer that is reserved for rank 0.
    fn locate_transfer(&self, slot: usize, transfer: &TensorTransfer) -> BufferRange {
        self.locate_codes(slot, transfer.source, transfer.destination.unwrap_or(0))
    }

    fn encode_outgoing(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let rank_count = self.context.topology.size;
        let mut byte_count = 0;
        for transfer in select_active(&plan.outgoing, step.chunk) {
            let slice = transfer.get_slice(step.chunk);
            slice.push_segments(
                self.locate_transfer(step.slot, transfer),
                &mut self.segments,
            );
            self.context
                .count_sent(&slice, transfer.list_readers(rank_count).count());
            byte_count += slice.total_bytes();
        }
        let readers = list_readers(plan, step.chunk, rank_count);
        self.link
            .wait_for_signal(step.slot, Drained, readers.clone())?;
        self.engine
            .set_non_temporal_stores(self.store_tuner.is_non_temporal(byte_count));
        self.engine
            .encode(step.slot, &self.segments, plan.key, None)?;
        self.link.signal(step.slot, Filled, readers);
        Ok(())
    }

    fn decode_incoming(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let rank = self.context.topology.rank;
        let transfers = select_active(&plan.incoming, step.chunk);
        for transfer in transfers.clone() {
            let codes = self.locate_transfer(step.slot, transfer);
            transfer
                .get_slice(step.chunk)
                .push_segments(codes, &mut self.segments);
        }
        plan.remove_unchanged_segments(&mut self.segments);
        let sources = transfers
            .map(|transfer| transfer.source)
            .filter(|&source| source != rank);
        self.link
            .wait_for_signal(step.slot, Filled, sources.clone())?;
        self.engine.decode(step.slot, &self.segments, None)?;
        self.link.signal(step.slot, Drained, sources);
        Ok(())
    }

    fn wait_for_readers(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        if plan.pattern == Pattern::PointToPoint {
            return Ok(());
        }
        let readers = list_readers(plan, step.chunk, self.context.topology.size);
        self.link.wait_for_signal(step.slot, Drained, readers)
    }
}
