//! The contract between a communicator and its backends.

use std::sync::Arc;

use super::work::{Work, WorkQueue};
use crate::error::{Error, Result};
use crate::plan::call::Call;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallMode {
    /// On return the call is complete, or is enqueued on its tensors' stream.
    Blocking,
    /// The call runs concurrently with the caller, who waits for its [`Work`].
    Async,
}

pub(crate) trait Backend: Send + Sync {
    /// Starts `call` after all earlier calls in `queue`. An error leaves the ranks in different
    /// calls, so the caller must fail the communicator.
    ///
    /// # Safety
    ///
    /// The tensors of `call` must stay allocated, and otherwise unused, for as long as `mode` says.
    unsafe fn submit(
        self: Arc<Self>,
        call: Arc<Call>,
        mode: CallMode,
        queue: &mut WorkQueue,
    ) -> Result<Work>;

    /// Stops all transfers after the communicator has failed with `error`, in a way that the other
    /// ranks detect. Any thread may call it, any number of times.
    fn abort(&self, error: &Error);

    /// Releases the backend's resources. No call is in flight.
    fn close(&self, has_failed: bool);
}
