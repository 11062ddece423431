//! How ranks learn that a peer has failed or exited, where their own messages would not show it: MPI
//! never reports that, and NCCL only for peers that it reaches over sockets.
//!
//! A shutdown notice is one byte, 1 for a failure. It has a tag of its own, so it overtakes messages
//! that are stuck.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::timeout::POLL_INTERVAL;
use crate::transport::endpoint::{ByteExchange, Endpoint};
use crate::transport::request::{Disconnect, RequestBatch, SHUTDOWN_TAG};

struct MonitoredPeer {
    notice: ByteExchange,
    /// When this rank first saw that the peer had exited.
    exit_time: Option<Instant>,
}

/// It does nothing on a transport whose messages are not independent.
#[derive(Default)]
pub(super) struct PeerMonitor {
    monitored_peers: BTreeMap<usize, MonitoredPeer>,
    last_check_time: Option<Instant>,
    has_sent_notice: bool,
}

impl PeerMonitor {
    /// Notifies all other ranks, unless that has been done.
    pub fn send_shutdown_notice(
        &mut self,
        endpoint: &mut Endpoint,
        has_failed: bool,
    ) -> Option<Arc<RequestBatch>> {
        if self.has_sent_notice
            || !endpoint.traits.independent
            || !endpoint.is_usable_on_this_thread()
        {
            return None;
        }
        self.has_sent_notice = true;
        endpoint.send_to_all(SHUTDOWN_TAG, has_failed.into()).ok()
    }

    /// Posts the receives of the notices of `peers`.
    pub fn monitor(&mut self, endpoint: &mut Endpoint, peers: impl IntoIterator<Item = usize>) {
        for peer in peers {
            if endpoint.traits.independent
                && !self.monitored_peers.contains_key(&peer)
                && let Ok(notice) = endpoint.receive_bytes(SHUTDOWN_TAG, &[peer], 1)
            {
                self.monitored_peers.insert(
                    peer,
                    MonitoredPeer {
                        notice,
                        exit_time: None,
                    },
                );
            }
        }
    }

    /// One of the sorted `peers` that is monitored and has failed, or exited at least `grace_period` ago.
    pub fn find_disconnected_peer(
        &mut self,
        endpoint: &mut Endpoint,
        peers: &[usize],
        grace_period: Duration,
    ) -> Option<Disconnect> {
        endpoint.poll().ok()?;
        let monitored_peers = self.monitored_peers.iter_mut();
        monitored_peers
            .filter(|(peer, _)| peers.binary_search(peer).is_ok())
            .find_map(|(&peer, monitored)| {
                let notice = monitored
                    .notice
                    .get_received(0)
                    .and_then(|mut bytes| bytes.next());
                let has_exited = notice.is_some() || monitored.notice.batch.failure.get().is_some();
                let reason = if notice.is_some_and(|has_failed| has_failed != 0) {
                    "it has failed"
                } else if has_exited
                    && monitored
                        .exit_time
                        .get_or_insert_with(Instant::now)
                        .elapsed()
                        >= grace_period
                {
                    "it has exited or closed its communicator"
                } else {
                    return None;
                };
                Some(Disconnect {
                    peer,
                    reason: reason.into(),
                })
            })
    }

    /// A disconnected peer among those that a wait is missing. It checks at most once in
    /// `POLL_INTERVAL`, and not before `wait_duration` reaches that, so short waits have no overhead.
    pub fn check_missing_peers(
        &mut self,
        endpoint: &mut Endpoint,
        wait_duration: Duration,
        grace_period: Duration,
        list_missing_peers: impl Fn() -> Vec<usize>,
    ) -> Option<Disconnect> {
        if wait_duration < POLL_INTERVAL
            || self
                .last_check_time
                .is_some_and(|time| time.elapsed() < POLL_INTERVAL)
        {
            return None;
        }
        self.last_check_time = Some(Instant::now());
        self.monitor(endpoint, list_missing_peers());
        // Polling for the notices can complete the awaited messages too.
        self.find_disconnected_peer(endpoint, &list_missing_peers(), grace_period)
            .filter(|disconnect| list_missing_peers().contains(&disconnect.peer))
    }
}
