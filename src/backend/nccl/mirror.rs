//! Repeats the signature check of calls on the host transport on NCCL.
//!
//! If the watchdog cannot use the host transport, a rank that is wrongly in a call on NCCL would never
//! see the header of a peer that is in a call on the host.

use std::sync::Arc;

use super::enqueue::NcclBackend;
use crate::backend::interface::{Backend, CallMode};
use crate::backend::work::{Work, WorkQueue};
use crate::error::{Error, Result};
use crate::plan::call::Call;

/// Returns `host_backend`, wrapped to check its calls on `nccl_backend` too if that is necessary.
pub(crate) fn mirror_signatures(
    nccl_backend: &Arc<NcclBackend>,
    host_backend: Arc<dyn Backend>,
) -> Arc<dyn Backend> {
    if nccl_backend.settings.has_async_control_channel || !nccl_backend.has_peers() {
        return host_backend;
    }
    Arc::new(MirroredBackend {
        nccl_backend: nccl_backend.clone(),
        host_backend,
    })
}

struct MirroredBackend {
    nccl_backend: Arc<NcclBackend>,
    host_backend: Arc<dyn Backend>,
}

impl Backend for MirroredBackend {
    unsafe fn submit(
        self: Arc<Self>,
        call: Arc<Call>,
        mode: CallMode,
        queue: &mut WorkQueue,
    ) -> Result<Work> {
        let enqueued_check = self.nccl_backend.enqueue_check(&call)?;
        // SAFETY: `call` and `mode` are passed on unchanged, and the check accesses no tensor.
        let work = unsafe {
            self.host_backend
                .clone()
                .submit(call.clone(), mode, queue)?
        };
        self.nccl_backend
            .start_watchdog(&call, &enqueued_check, queue)?;
        Ok(work)
    }

    fn abort(&self, error: &Error) {
        self.host_backend.abort(error);
    }

    fn close(&self, has_failed: bool) {
        self.host_backend.close(has_failed);
    }
}
