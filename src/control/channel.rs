//! A communicator's use of its host transport: waits that end on a deadline or a disconnected peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::header::{HeaderChannel, HeaderMailbox};
use super::monitor::PeerMonitor;
use crate::error::Result;
use crate::timeout::deadline::{Deadline, Wakeup, back_off};
use crate::timeout::error_state::ErrorState;
use crate::timeout::{ABORT_DELAY, HOST_EXIT_GRACE_PERIOD};
use crate::transport::Transport;
use crate::transport::endpoint::Endpoint;
use crate::transport::request::{CONTROL_TAG, Disconnect, RequestBatch};

pub(crate) struct ControlChannel {
    pub endpoint: Endpoint,
    pub(super) error_state: Arc<ErrorState>,
    pub(super) headers: HeaderChannel,
    monitor: PeerMonitor,
}

impl ControlChannel {
    pub fn new(transport: Box<dyn Transport>, error_state: Arc<ErrorState>) -> Self {
        Self {
            endpoint: Endpoint::new(transport),
            error_state,
            headers: HeaderChannel::default(),
            monitor: PeerMonitor::default(),
        }
    }

    /// Passes headers through `mailbox` from now on, on all ranks or on none. A wait on memory learns
    /// of exits only from shutdown notices, so a transport that cannot send those keeps its messages.
    pub fn use_header_mailbox(&mut self, mailbox: Arc<dyn HeaderMailbox>) {
        self.headers.mailbox = self.endpoint.traits.independent.then_some(mailbox);
    }

    /// Waits until all of `batches` are complete.
    pub fn wait_for_batches<'a>(
        &mut self,
        batches: impl Iterator<Item = &'a RequestBatch> + Clone,
        mut deadline: Deadline<'_>,
    ) -> Result<()> {
        let is_complete = || batches.clone().all(RequestBatch::is_complete);
        let list_missing_peers = || RequestBatch::list_missing_peers(batches.clone());
        // A batch unparks the thread that posted it, which for all but the first may be another.
        let is_unparked = !self.endpoint.traits.polled && batches.clone().count() == 1;
        loop {
            if !is_complete() {
                self.endpoint.poll()?;
            }
            if is_complete() {
                return deadline.check_interrupt();
            }
            let mut disconnect = batches
                .clone()
                .find_map(|batch| batch.failure.get())
                .cloned();
            if disconnect.is_none() && !self.endpoint.traits.notices_exits {
                disconnect = self.monitor.check_missing_peers(
                    &mut self.endpoint,
                    deadline.elapsed(),
                    HOST_EXIT_GRACE_PERIOD,
                    list_missing_peers,
                );
            }
            self.check_wait(&mut deadline, disconnect, list_missing_peers)?;
            back_off(
                deadline.elapsed(),
                if is_unparked {
                    Wakeup::Unpark
                } else {
                    Wakeup::Polling
                },
            );
        }
    }

    /// Waits until `is_ready`, which reads shared memory, holds for each of the sorted `peers`.
    pub fn wait_for_peers(
        &mut self,
        peers: impl Iterator<Item = usize> + Clone,
        is_ready: impl Fn(usize) -> bool,
        mut deadline: Deadline<'_>,
    ) -> Result<()> {
        let list_missing_peers = || peers.clone().filter(|&peer| !is_ready(peer)).collect();
        while !peers.clone().all(&is_ready) {
            // A peer may be waiting for one of the program's own MPI messages to progress.
            self.endpoint.poll()?;
            // What a rank writes to shared memory is visible before its shutdown notice.
            let disconnect = self.monitor.check_missing_peers(
                &mut self.endpoint,
                deadline.elapsed(),
                Duration::ZERO,
                list_missing_peers,
            );
            self.check_wait(&mut deadline, disconnect, list_missing_peers)?;
            back_off(deadline.elapsed(), Wakeup::Polling);
        }
        deadline.check_interrupt()
    }

    fn check_wait(
        &self,
        deadline: &mut Deadline<'_>,
        disconnect: Option<Disconnect>,
        list_missing_peers: impl Fn() -> Vec<usize>,
    ) -> Result<()> {
        let Some(Disconnect { peer, reason }) = disconnect else {
            return deadline.check(list_missing_peers);
        };
        self.error_state.check()?;
        Err(deadline.build_peer_error(Some(peer), &reason, &list_missing_peers()))
    }

    /// Returns every rank's `bytes`, which must be of one length. `max_timeout` can shorten the wait.
    pub fn all_gather_bytes(
        &mut self,
        operation_name: &str,
        bytes: &[u8],
        max_timeout: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        let peers = self.endpoint.list_peers();
        let exchange = self.endpoint.sendrecv_bytes(
            CONTROL_TAG,
            &peers,
            &bytes.repeat(peers.len()),
            &peers,
            bytes.len(),
        )?;
        let error_state = self.error_state.clone();
        let deadline = Deadline::start(&error_state, operation_name).at_most(max_timeout);
        self.wait_for_batches([&*exchange.batch].into_iter(), deadline)?;
        let received = (0..peers.len()).filter_map(|index| exchange.get_received(index));
        let mut bytes_by_rank: Vec<_> = received.map(Iterator::collect).collect();
        bytes_by_rank.insert(self.endpoint.rank, bytes.to_vec());
        Ok(bytes_by_rank)
    }

    /// Makes [`find_disconnected_peer`](Self::find_disconnected_peer) cover `peers`.
    pub fn monitor_peers(&mut self, peers: impl IntoIterator<Item = usize>) {
        self.monitor.monitor(&mut self.endpoint, peers);
    }

    /// One of the sorted `peers` that is monitored and has failed, or exited at least `grace_period` ago.
    pub fn find_disconnected_peer(
        &mut self,
        peers: &[usize],
        grace_period: Duration,
    ) -> Option<Disconnect> {
        self.monitor
            .find_disconnected_peer(&mut self.endpoint, peers, grace_period)
    }

    /// Notifies all other ranks that this one has failed, and waits briefly for that to be sent.
    pub fn send_failure_notice(&mut self) {
        let Some(notice) = self.monitor.send_shutdown_notice(&mut self.endpoint, true) else {
            return;
        };
        let start_time = Instant::now();
        while !notice.is_complete() && start_time.elapsed() < ABORT_DELAY {
            let _ = self.endpoint.poll();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Closes the transport in a way that the other ranks notice, without waiting for them.
    pub fn close(&mut self, has_failed: bool) {
        if !self.endpoint.is_usable_on_this_thread() {
            return;
        }
        if !self.endpoint.traits.notices_exits {
            self.monitor
                .send_shutdown_notice(&mut self.endpoint, has_failed);
            // A notice that nothing receives could reach a later communicator.
            self.monitor_peers(self.endpoint.list_peers());
        }
        self.headers.mailbox = None;
        self.endpoint.close(has_failed);
    }
}
