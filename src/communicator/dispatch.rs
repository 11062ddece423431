//! Numbers each call, and submits it to its backend. One thread at a time does this.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::operation::Operation;
use super::validation::check_rank_arguments;
use crate::backend::CallMode;
use crate::backend::router::Router;
use crate::backend::state::CommunicatorState;
use crate::backend::work::{Work, WorkQueue};
use crate::error::Result;
use crate::format::Compression;
use crate::plan::call::Call;

pub(super) struct Dispatcher {
    state: Arc<CommunicatorState>,
    pub router: Router,
    pub queue: WorkQueue,
    /// The communicator reads it without locking the dispatcher.
    rounding_counter: Arc<AtomicU64>,
    collective_count: u64,
    /// The number of groups since the rounding counter last changed.
    group_count: u64,
}

impl Dispatcher {
    pub fn new(
        state: Arc<CommunicatorState>,
        router: Router,
        rounding_counter: Arc<AtomicU64>,
    ) -> Self {
        Self {
            queue: WorkQueue::new(state.clone()),
            state,
            router,
            rounding_counter,
            collective_count: 0,
            group_count: 0,
        }
    }

    pub fn set_rounding_counter(&mut self, counter: u64) {
        self.rounding_counter.store(counter, Relaxed);
        self.group_count = 0;
    }

    /// Returns the rounding counter, and increments it.
    pub fn take_seed(&mut self) -> u64 {
        let seed = self.rounding_counter.load(Relaxed);
        self.set_rounding_counter(seed.wrapping_add(1));
        seed
    }

    /// # Safety
    ///
    /// The tensors of `operation` must stay allocated, and otherwise unused, for as long as `mode` says.
    pub unsafe fn submit(&mut self, operation: Operation<'_>, mode: CallMode) -> Result<Work> {
        // The borrows end after the call is enqueued: cudarc records their use when they are dropped.
        let Operation {
            op_type,
            arguments,
            device,
            seed,
            borrows: _borrows,
        } = operation;
        self.state.error_state.check()?;
        let mut call = Call {
            op_type,
            arguments,
            device,
            collective_index: self.collective_count,
            group_index: self.group_count,
            seed: seed.unwrap_or_else(|| self.rounding_counter.load(Relaxed)),
            sums_on_wire: false,
        };
        check_rank_arguments(&call, self.state.topology.rank, self.state.topology.size)?;
        let backend = self.router.select_backend(&mut call, &mut self.queue)?;

        // No later error leaves the communicator usable, so the counters advance here.
        if call.is_collective() {
            self.collective_count += 1;
            if seed.is_none()
                && call
                    .arguments
                    .iter()
                    .any(|argument| argument.format != Compression::None)
            {
                self.take_seed();
            }
        } else {
            self.group_count += 1;
        }
        let Some(backend) = backend else {
            return Ok(Work::COMPLETED);
        };
        if self.state.topology.size == 1 {
            call.arguments
                .iter_mut()
                .for_each(|argument| argument.format = Compression::None);
        }
        // SAFETY: `call` has the tensors of `operation`, and `mode` is unchanged.
        let result = self
            .state
            .run_or_fail(|| unsafe { backend.submit(Arc::new(call), mode, &mut self.queue) });
        result.inspect_err(|_| self.finish_failure())
    }

    /// After a failure, waits until the worker has released all tensors, and aborts the backends.
    pub fn finish_failure(&mut self) {
        let _ = self.queue.drain();
        self.state.abort_backends();
    }

    /// Waits for all calls, and frees the transports and the scratch.
    pub fn close(self) {
        let has_failed = self.queue.shut_down().is_err();
        self.state.abort_backends();
        self.router.close(has_failed);
    }
}
