//! One call's messages on the host transport.

use std::sync::Arc;

use super::call_check::CallCheck;
use crate::backend::state::CommunicatorState;
use crate::buffer::{BufferRange, Message};
use crate::error::Result;
use crate::plan::scratch::{PIPELINE_DEPTH, ScratchLayout};
use crate::schedule::link::{DeferredChecks, MessageLink};
use crate::transport::request::{DATA_TAG, MemoryOwner, RequestBatch};

/// The budget of the scratch for CPU tensors. Staging takes as much again, in pinned memory.
const SCRATCH_BUDGET_BYTES: usize = 24 << 20;

/// The scratch layout of calls over messages, with slices of the transport's preferred size.
pub(super) fn get_scratch_layout(state: &CommunicatorState) -> ScratchLayout {
    ScratchLayout::with_budget(&state.topology, SCRATCH_BUDGET_BYTES, state.message_bytes)
}

pub(super) struct HostMessageLink<'a> {
    pub check: CallCheck<'a>,
    scratch: BufferRange,
    scratch_owner: MemoryOwner,
    /// By pipeline slot, the messages in flight.
    batches: [Option<Arc<RequestBatch>>; PIPELINE_DEPTH],
}

impl<'a> HostMessageLink<'a> {
    /// # Safety
    ///
    /// `scratch` must be host memory that `scratch_owner` keeps allocated, and that only the schedule
    /// which is given this link uses.
    pub unsafe fn new(
        check: CallCheck<'a>,
        scratch: BufferRange,
        scratch_owner: MemoryOwner,
    ) -> Self {
        Self {
            check,
            scratch,
            scratch_owner,
            batches: Default::default(),
        }
    }

    fn post_batch(&mut self, slot: usize, sends: &[Message], receives: &[Message]) -> Result<()> {
        assert!(
            sends
                .iter()
                .chain(receives)
                .all(|message| self.scratch.contains(message.buffer))
        );
        let endpoint = &mut self.check.channel.endpoint;
        // SAFETY: the messages lie in `self.scratch`, which the batch keeps allocated. A schedule
        // does not access them before its `wait` for this slot.
        self.batches[slot] =
            Some(unsafe { endpoint.post(DATA_TAG, self.scratch_owner.clone(), sends, receives)? });
        Ok(())
    }
}

impl DeferredChecks for HostMessageLink<'_> {}

impl MessageLink for HostMessageLink<'_> {
    fn post(&mut self, slot: usize, sends: &[Message], receives: &[Message]) -> Result<()> {
        self.check.finish()?;
        self.post_batch(slot, sends, receives)
    }

    fn post_speculatively(
        &mut self,
        slot: usize,
        sends: &[Message],
        receives: &[Message],
        capacity_bytes: usize,
    ) -> Result<()> {
        if slot > 0
            || !self.check.is_pending()
            || !self.check.channel.endpoint.traits.short_messages
        {
            return self.post(slot, sends, receives);
        }
        let extend_to_capacity = |message: &Message| {
            Message::new(
                message.peer,
                self.scratch
                    .slice_at_address(message.buffer.address(), capacity_bytes),
            )
        };
        let receives: Vec<_> = receives.iter().map(extend_to_capacity).collect();
        self.post_batch(slot, sends, &receives)
    }

    fn wait(&mut self, slot: usize) -> Result<()> {
        let Some(batch) = self.batches[slot].take() else {
            return Ok(());
        };
        self.check.finish()?;
        let deadline = self.check.start_deadline();
        self.check
            .channel
            .wait_for_batches([&*batch].into_iter(), deadline)
    }

    fn finish(&mut self) -> Result<()> {
        self.check.finish()
    }
}
