//! The watchdog: polls one call on NCCL until it completes, and aborts the communicator on a failure,
//! a lost peer or the timeout.
//!
//! The signature check on NCCL cannot see a peer whose call is on the host transport, nor, outside direct
//! mode, a send that meets a collective. So the watchdog of a group also checks its signature on the host transport, and
//! that of a stalled collective probes for such a check.

use std::cell::LazyCell;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::enqueued_call::EnqueuedCall;
use super::resources::NcclResources;
use crate::backend::state::CommunicatorState;
use crate::control::SignatureCheck;
use crate::control::signature::build_mismatch_error;
use crate::error::{Error, Result};
use crate::plan::call::Call;
use crate::sync::spawn_thread;
use crate::sys::cuda;
use crate::sys::nccl::NcclComm;
use crate::timeout::deadline::{Deadline, Wakeup, back_off};
use crate::timeout::error_state::ignore_interrupts;
use crate::timeout::{
    HEADER_PROBE_INTERVAL, MISMATCH_REPORT_TIMEOUT, NCCL_EXIT_GRACE_PERIOD, STALL_THRESHOLD,
    WATCHDOG_POLL_INTERVAL,
};

pub(super) struct Watchdog {
    resources: Arc<NcclResources>,
    has_async_control_channel: bool,
    call: Arc<Call>,
    enqueued_call: Arc<EnqueuedCall>,
    /// The call's check on the host transport, once it has started.
    host_check: OnceLock<SignatureCheck>,
    /// Set when the control thread has ended without an error.
    is_control_thread_done: AtomicBool,
}

impl Watchdog {
    pub fn new(
        resources: Arc<NcclResources>,
        has_async_control_channel: bool,
        call: Arc<Call>,
        enqueued_call: Arc<EnqueuedCall>,
    ) -> Self {
        Self {
            resources,
            has_async_control_channel,
            call,
            enqueued_call,
            host_check: OnceLock::new(),
            is_control_thread_done: AtomicBool::new(false),
        }
    }

    /// Runs on the worker thread.
    pub fn run(&self, state: &CommunicatorState) -> Result<()> {
        thread::scope(|scope| {
            state
                .run_or_fail(|| self.poll_until_complete(state, scope))
                .inspect_err(|_| {
                    // This precedes the join of the control thread, which may be blocked until the abort.
                    state.abort_backends();
                    // If CUDA itself has failed, no kernel runs any more.
                    let _ = self.enqueued_call.order_tensor_stream();
                })
        })
    }

    fn has_mismatch(&self) -> bool {
        self.resources
            .abort_state()
            .has_mismatch(self.enqueued_call.sequence_number)
    }

    fn poll_until_complete<'s>(
        &'s self,
        state: &'s CommunicatorState,
        scope: &'s Scope<'s, '_>,
    ) -> Result<()> {
        cuda::allow_calls_during_capture()?;
        let peers = LazyCell::new(|| state.list_call_peers(&self.call));
        let mut deadline = state.start_deadline(self.call.name());
        let mut control_thread = None;
        let mut mismatch_time = None;
        loop {
            // A mismatch can make NCCL fail too, so the mismatch flag is read after NCCL's status.
            let nccl_status = self
                .resources
                .list_comms()
                .try_for_each(NcclComm::check_async_error);
            let has_succeeded = self.enqueued_call.query_success(&self.resources)?;
            let has_mismatch = self.has_mismatch();
            let is_stalled = !has_succeeded && deadline.elapsed() >= STALL_THRESHOLD;
            let needs_host_check =
                self.has_async_control_channel && (is_stalled || !self.call.is_collective());
            if control_thread.is_none() && (has_mismatch || needs_host_check) {
                control_thread = Some(self.spawn_control_thread(state, scope)?);
            }
            if has_succeeded {
                match &control_thread {
                    Some(handle) if !self.is_control_thread_done.load(Acquire) => {
                        handle.thread().unpark()
                    }
                    _ => return Ok(()),
                }
            }
            state.error_state.check()?;
            if !has_mismatch {
                self.check_peers(
                    state,
                    &peers,
                    &deadline,
                    nccl_status.err().filter(|_| !has_succeeded),
                )?;
            } else if mismatch_time.get_or_insert_with(Instant::now).elapsed()
                >= MISMATCH_REPORT_TIMEOUT
            {
                let description = state.get_signature(&self.call, peers[0]).describe();
                return Err(build_mismatch_error(
                    self.call.name(),
                    (state.topology.rank, &description),
                    None,
                ));
            }
            deadline.check(|| self.list_missing_peers(&peers))?;
            thread::park_timeout(WATCHDOG_POLL_INTERVAL);
        }
    }

    /// NCCL does not report which ranks are late, so this may be empty.
    fn list_missing_peers(&self, peers: &[usize]) -> Vec<usize> {
        match self.host_check.get() {
            Some(check) => check.list_missing_peers(),
            None if peers.len() == 1 => peers.to_vec(),
            None => Vec::new(),
        }
    }

    /// Fails if a shutdown notice, a commit token or `nccl_error` shows that one of `peers` is lost.
    fn check_peers(
        &self,
        state: &CommunicatorState,
        peers: &[usize],
        deadline: &Deadline<'_>,
        nccl_error: Option<Error>,
    ) -> Result<()> {
        let fail = |peer, reason: &str| {
            Err(deadline.build_peer_error(peer, reason, &self.list_missing_peers(peers)))
        };
        // One peer of a group may finish and exit long before another arrives.
        let grace_period = if self.call.is_collective() || peers.len() == 1 {
            NCCL_EXIT_GRACE_PERIOD
        } else {
            Duration::MAX
        };
        // The control thread may hold the channel, and the watchdog must not block.
        let channel = state.control_channel.try_lock().ok();
        if let Some(disconnect) =
            channel.and_then(|mut channel| channel.find_disconnected_peer(peers, grace_period))
        {
            return fail(Some(disconnect.peer), &disconnect.reason);
        }
        if self
            .resources
            .abort_state()
            .has_invalid_commit(self.enqueued_call.sequence_number)
        {
            return fail((peers.len() == 1).then(|| peers[0]), "it has failed");
        }
        nccl_error.map_or(Ok(()), |error| fail(None, &error.to_string()))
    }

    /// The control thread posts the watchdog's messages on the host transport. Posting may need Python's
    /// GIL, which a thread that is stuck on the GPU can hold, and only the watchdog unblocks that thread.
    fn spawn_control_thread<'s>(
        &'s self,
        state: &'s CommunicatorState,
        scope: &'s Scope<'s, '_>,
    ) -> Result<ScopedJoinHandle<'s, ()>> {
        let watchdog_thread = thread::current();
        let run = move || {
            ignore_interrupts();
            let result = state.run_or_fail(|| {
                let needs_host_check = (!self.call.is_collective()
                    && self.has_async_control_channel)
                    || self.probe_peer_headers(state)?;
                if needs_host_check {
                    self.check_on_host(state)
                } else {
                    Ok(())
                }
            });
            self.is_control_thread_done.store(result.is_ok(), Release);
            watchdog_thread.unpark();
        };
        spawn_thread(|builder| builder.spawn_scoped(scope, run))
    }

    /// Returns true once a peer has started a check on the host transport, or false once the call has
    /// succeeded. After a mismatch on the GPU, it returns that error with the peers' details.
    fn probe_peer_headers(&self, state: &CommunicatorState) -> Result<bool> {
        cuda::allow_calls_during_capture()?;
        let peers: Vec<_> = state.topology.peers().collect();
        loop {
            state.error_state.check()?;
            if self.enqueued_call.query_success(&self.resources)? {
                return Ok(false);
            }
            if self.has_mismatch() {
                return Err(state.explain_mismatch(&self.call, state.list_call_peers(&self.call)));
            }
            if state
                .lock_control_channel()
                .probe_peer_headers(&peers, self.call.collective_index)?
            {
                return Ok(true);
            }
            thread::park_timeout(HEADER_PROBE_INTERVAL);
        }
    }

    fn check_on_host(&self, state: &CommunicatorState) -> Result<()> {
        state.error_state.check()?;
        let get_signature = |peer| state.get_signature(&self.call, peer);
        let check = state.lock_control_channel().start_check(
            state.list_call_peers(&self.call),
            &get_signature,
            0,
        )?;
        let check = self.host_check.get_or_init(|| check);
        let start_time = Instant::now();
        // The watchdog has the deadline, and needs the channel between these polls.
        while !check.is_complete() {
            state.error_state.check()?;
            state.lock_control_channel().endpoint.poll()?;
            back_off(start_time.elapsed(), Wakeup::Polling);
        }
        // A mismatch is recorded before the channel is unlocked. Otherwise the watchdog could report a
        // peer that exits because of it.
        let mut channel = state.lock_control_channel();
        state.run_or_fail(|| channel.finish_check(check, self.call.name(), &get_signature))
    }
}
