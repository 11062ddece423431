//! The record of one call on the GPU's streams.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{OnceLock, Weak};

use super::resources::NcclResources;
use crate::backend::work::EnqueuedOperation;
use crate::error::Result;
use crate::sys::cuda::{Event, Stream};

pub(super) struct EnqueuedCall {
    /// The first call has 1.
    pub sequence_number: u64,
    /// Set once all of the call is enqueued.
    pub end_event: OnceLock<Event>,
    /// The stream of an asynchronous call's tensors, which does not wait for `end_event` by itself.
    pub tensor_stream: Option<Stream>,
    /// Weak, so that a `Work` does not keep the memory of a closed communicator allocated.
    pub resources: Weak<NcclResources>,
}

impl EnqueuedCall {
    /// Whether the call is complete, with no abort flag set for it.
    pub fn query_success(&self, resources: &NcclResources) -> Result<bool> {
        let is_complete = self.end_event.get().map_or(Ok(false), Event::is_complete)?;
        let abort_state = resources.abort_state();
        Ok(is_complete
            && !abort_state.has_mismatch(self.sequence_number)
            && !abort_state.has_invalid_commit(self.sequence_number)
            && !abort_state.is_abort_requested())
    }

    /// After a failure, makes the tensors' stream wait for the call's kernels, so that the caller may
    /// free the tensors on it. If `end_event` is not set yet, the enqueuing thread does that.
    pub fn order_tensor_stream(&self) -> Result<()> {
        // Pairs with the fence in `NcclBackend::submit`: one of the two threads sees the other's store.
        fence(SeqCst);
        // A call that is complete may have been reported as such, and its stream destroyed.
        if let Some((stream, end_event)) = self.tensor_stream.zip(self.end_event.get())
            && !end_event.is_complete()?
        {
            let _context_guard = end_event.context.enter()?;
            stream.wait(end_event)?;
        }
        Ok(())
    }
}

impl EnqueuedOperation for EnqueuedCall {
    fn has_succeeded(&self) -> bool {
        self.resources
            .upgrade()
            .is_some_and(|resources| self.query_success(&resources) == Ok(true))
    }

    fn get_end_event(&self) -> Option<&Event> {
        self.end_event.get()
    }
}
