//! The state that a communicator's callers, backends and worker thread share, and its failure path.
//!
//! A failure takes three steps. [`run_or_fail`] records the first error, which ends every wait.
//! [`abort_backends`] stops the transfers and notifies the other ranks. [`report_result`] hands the error to
//! the program.
//!
//! [`run_or_fail`]: CommunicatorState::run_or_fail
//! [`abort_backends`]: CommunicatorState::abort_backends
//! [`report_result`]: CommunicatorState::report_result

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::control::ControlChannel;
use crate::control::signature::Signature;
use crate::error::{Error, Result};
use crate::plan::call::Call;
use crate::plan::topology::Topology;
use crate::schedule::CallContext;
use crate::stats::Counters;
use crate::sync::lock;
use crate::timeout::deadline::Deadline;
use crate::timeout::error_state::ErrorState;
use crate::transport::TransportKind;

type AbortHandler = Arc<dyn Fn(&Error) + Send + Sync>;

/// A mismatch that the GPU has found, and whose details only the caller's thread may fetch.
struct DeferredMismatch {
    call: Arc<Call>,
    peers: Vec<usize>,
}

pub(crate) struct CommunicatorState {
    pub topology: Topology,
    pub transport_kind: TransportKind,
    /// Whether the worker thread may use the host transport while the caller's thread continues.
    pub supports_background_use: bool,
    /// The size of message that the host transport prefers.
    pub message_bytes: usize,
    pub error_state: Arc<ErrorState>,
    pub counters: Counters,
    /// A call on the host transport holds this lock from start to end.
    pub control_channel: Mutex<ControlChannel>,
    abort_handlers: Mutex<Vec<AbortHandler>>,
    deferred_mismatch: Mutex<Option<DeferredMismatch>>,
    is_failure_reported: AtomicBool,
    /// The process that created the communicator.
    process_id: u32,
}

impl CommunicatorState {
    pub fn new(
        topology: Topology,
        transport_kind: TransportKind,
        error_state: Arc<ErrorState>,
        control_channel: ControlChannel,
    ) -> Self {
        Self {
            topology,
            transport_kind,
            supports_background_use: control_channel.endpoint.supports_background_use(),
            message_bytes: control_channel.endpoint.traits.message_bytes,
            error_state,
            counters: Counters::default(),
            control_channel: Mutex::new(control_channel),
            abort_handlers: Mutex::default(),
            deferred_mismatch: Mutex::default(),
            is_failure_reported: AtomicBool::new(false),
            process_id: std::process::id(),
        }
    }

    pub fn lock_control_channel(&self) -> MutexGuard<'_, ControlChannel> {
        lock(&self.control_channel)
    }

    pub fn build_call_context<'a>(&'a self, call: &'a Call) -> CallContext<'a> {
        CallContext {
            call,
            topology: &self.topology,
            counters: &self.counters,
        }
    }

    /// The other ranks that take part in `call`, in order.
    pub fn list_call_peers(&self, call: &Call) -> Vec<usize> {
        call.list_peers(self.topology.rank, self.topology.size)
    }

    /// What this rank and `peer` must agree on in `call`.
    pub fn get_signature<'a>(&self, call: &'a Call, peer: usize) -> Signature<'a> {
        Signature::of_call(call, self.topology.rank, peer)
    }

    pub fn start_deadline<'a>(&'a self, operation_name: &'a str) -> Deadline<'a> {
        Deadline::start(&self.error_state, operation_name)
    }

    /// Fails in a forked child, which has none of the communicator's threads.
    pub fn check_process(&self) -> Result<()> {
        if self.process_id != std::process::id() {
            return Err(Error::Unavailable(
                "a communicator cannot be used in a forked process".into(),
            ));
        }
        Ok(())
    }

    /// Runs `step`, and fails the communicator if it returns an error or panics. Returns the
    /// communicator's first error then.
    pub fn run_or_fail<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let panic_error = |_| {
            Err(Error::Backend(
                "halfwire panicked: please report the message above".into(),
            ))
        };
        let result = catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(panic_error);
        result.map_err(|error| self.error_state.record(error))
    }

    /// Adds a handler to [`abort_backends`](Self::abort_backends). It runs before the earlier ones,
    /// so NCCL can still use the host transport to notify the other ranks.
    pub fn add_abort_handler(&self, handler: impl Fn(&Error) + Send + Sync + 'static) {
        lock(&self.abort_handlers).insert(0, Arc::new(handler));
    }

    /// Aborts all backends if the communicator has failed.
    pub fn abort_backends(&self) {
        if let Err(error) = self.error_state.check() {
            // A handler can block on the control channel, and must not delay another thread's.
            let handlers = lock(&self.abort_handlers).clone();
            handlers.iter().for_each(|handler| handler(&error));
        }
    }

    /// The error for a mismatch that the GPU has found in `call`, with details from `peers`. If this
    /// thread may not use the host transport, [`report_result`](Self::report_result) fetches them later.
    pub fn explain_mismatch(&self, call: &Arc<Call>, peers: Vec<usize>) -> Error {
        let mut channel = self.lock_control_channel();
        if !channel.endpoint.is_usable_on_this_thread() {
            *lock(&self.deferred_mismatch) = Some(DeferredMismatch {
                call: call.clone(),
                peers: peers.clone(),
            });
        }
        channel.explain_mismatch(peers, call.name(), &|peer| self.get_signature(call, peer))
    }

    /// Every result that is returned to the program passes through here.
    pub fn report_result<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            if !self.error_state.has_failed_with(&error) {
                return error;
            }
            self.is_failure_reported.store(true, Relaxed);
            self.transport_kind.notify_failure_reported();
            self.fetch_deferred_details();
            self.error_state.record(error)
        })
    }

    fn fetch_deferred_details(&self) {
        let Some(DeferredMismatch { call, peers }) = lock(&self.deferred_mismatch).take() else {
            return;
        };
        let error = self.explain_mismatch(&call, peers);
        let is_deferred_again = lock(&self.deferred_mismatch).is_some();
        if !is_deferred_again {
            self.error_state.add_details(error);
        }
    }

    /// Returns the communicator's failure, unless the program has already been given it.
    pub fn check_unreported_failure(&self) -> Result<()> {
        if self.is_failure_reported.load(Relaxed) {
            Ok(())
        } else {
            self.error_state.check()
        }
    }
}
