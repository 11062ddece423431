//! The streams of one call on NCCL, and their order against each other and the previous call.
//!
//! An asynchronous call can start in the pipeline slot that the previous call has released first. It
//! is then encoded and sent while that call waits for its commit tokens and is decoded.

use crate::error::Result;
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::sys::cuda::{Context, Event, Stream};

/// Slots are numbered from the call's first, except where a name says `scratch_slot`.
pub(super) struct CallStreams<'a> {
    /// By slot.
    pub streams: [Stream; PIPELINE_DEPTH],
    /// The slot of the scratch that is this call's slot 0.
    pub first_scratch_slot: usize,
    /// The end of the previous call, until the stream of slot 0 has waited for it.
    previous_end: Option<&'a Event>,
    context: Context,
    has_forked: bool,
    /// The slot of the last chunk that has transferred data.
    last_transfer_slot: Option<usize>,
}

impl<'a> CallStreams<'a> {
    /// The stream of slot 0 must have waited for all earlier calls. If `previous_end` is given, the
    /// call that ends there is exempt, except for its use of `first_scratch_slot`.
    pub fn new(
        context: Context,
        streams: [Stream; PIPELINE_DEPTH],
        first_scratch_slot: usize,
        previous_end: Option<&'a Event>,
    ) -> Self {
        Self {
            streams,
            first_scratch_slot,
            previous_end,
            context,
            has_forked: false,
            last_transfer_slot: None,
        }
    }

    pub fn to_scratch_slot(&self, slot: usize) -> usize {
        (self.first_scratch_slot + slot) % PIPELINE_DEPTH
    }

    fn order_slots(&self, earlier_slot: usize, later_slot: usize) -> Result<()> {
        self.streams[later_slot].wait(&Event::record(self.context, self.streams[earlier_slot])?)
    }

    fn wait_for_previous_call(&mut self, slot: usize) -> Result<()> {
        // Slot 1 has waited in `fork`.
        let previous_end = self.previous_end.take_if(|_| slot == 0);
        previous_end.map_or(Ok(()), |event| self.streams[0].wait(event))
    }

    /// Starts slot 1, after what is enqueued in slot 0.
    pub fn fork(&mut self) -> Result<()> {
        self.has_forked = true;
        self.previous_end
            .map_or(Ok(()), |event| self.streams[1].wait(event))?;
        self.order_slots(0, 1)
    }

    /// Follows a chunk's transfers. Calls commit, and write to tensors, one after another.
    pub fn end_transfers(&mut self, slot: usize, has_transferred: bool) -> Result<()> {
        if has_transferred {
            self.last_transfer_slot = Some(slot);
        }
        self.wait_for_previous_call(slot)
    }

    /// Records the call's end on the stream of slot 0.
    pub fn join(self) -> Result<Event> {
        self.join_in_slot(0)
    }

    /// Records the call's end, and returns the scratch slot in which the next call may start before it.
    pub fn join_with_free_slot(self) -> Result<(Event, Option<usize>)> {
        // A call that has transferred no data has no operation that orders the next call's digest
        // comparison after its own.
        let free_scratch_slot = self
            .last_transfer_slot
            .map(|slot| self.to_scratch_slot(slot + 1));
        let last_slot = self.last_transfer_slot.unwrap_or(0);
        Ok((self.join_in_slot(last_slot)?, free_scratch_slot))
    }

    fn join_in_slot(mut self, slot: usize) -> Result<Event> {
        self.wait_for_previous_call(slot)?;
        if self.has_forked {
            self.order_slots(1 - slot, slot)?;
        }
        Event::record(self.context, self.streams[slot])
    }
}
