//! The signature check on the host: each rank sends its peers a digest of its call, and compares
//! their replies with it. `mismatch.rs` turns the result into an error.

use super::channel::ControlChannel;
use super::header::{Header, HeaderExchange};
use super::signature::{Signature, has_collective_index, is_pairwise};
use crate::error::Result;
use crate::timeout::deadline::Deadline;

/// Returns the signature that this rank must share with a peer.
pub(crate) type SignatureFn<'a> = &'a dyn Fn(usize) -> Signature<'a>;

/// A check whose headers have been sent.
pub(crate) struct SignatureCheck {
    /// In order.
    pub(super) peers: Vec<usize>,
    /// The digest that was sent to each peer.
    digests: Vec<u128>,
    exchange: HeaderExchange,
}

impl SignatureCheck {
    /// Each peer with this rank's digest, and its reply if that has arrived.
    fn list_replies(&self) -> impl Iterator<Item = (usize, u128, Option<Header>)> {
        let sent = self.peers.iter().zip(&self.digests).enumerate();
        sent.map(|(index, (&peer, &digest))| (peer, digest, self.exchange.get_reply(index, peer)))
    }

    /// The payloads of the replies that have arrived.
    pub(super) fn list_payloads(&self) -> impl Iterator<Item = u64> {
        self.list_replies()
            .filter_map(|(.., reply)| Some(reply?.payload))
    }

    pub fn list_missing_peers(&self) -> Vec<usize> {
        self.list_replies()
            .filter_map(|(peer, _, reply)| reply.is_none().then_some(peer))
            .collect()
    }

    pub(super) fn list_mismatched_peers(&self) -> impl Iterator<Item = usize> {
        self.list_replies()
            .filter_map(|(peer, digest, reply)| (reply?.digest != digest).then_some(peer))
    }

    /// Whether this rank is in a group of sends and receives.
    pub(super) fn is_pairwise(&self) -> bool {
        self.digests
            .first()
            .is_some_and(|&digest| is_pairwise(digest))
    }

    /// Whether this rank is in a group, and one of its peers in a collective.
    pub(super) fn has_peer_in_collective(&self) -> bool {
        let mut replies = self.list_replies().filter_map(|(.., reply)| reply);
        self.is_pairwise() && replies.any(|reply| !is_pairwise(reply.digest))
    }

    /// Two ranks that disagree on their messages need not wait for a third.
    pub(super) fn has_mismatched_pair(&self) -> bool {
        self.is_pairwise() && self.list_mismatched_peers().next().is_some()
    }

    /// Whether all replies have arrived, or the check has failed without them.
    pub fn is_complete(&self) -> bool {
        let mut batches = self.exchange.list_batches().into_iter().flatten();
        batches.any(|batch| batch.failure.get().is_some())
            || self.has_mismatched_pair()
            || self.list_missing_peers().is_empty()
    }
}

impl ControlChannel {
    /// Sends this rank's digest and `payload` to the sorted `peers`.
    pub fn start_check(
        &mut self,
        peers: Vec<usize>,
        get_signature: SignatureFn<'_>,
        payload: u64,
    ) -> Result<SignatureCheck> {
        let mut digests: Vec<u128> = Vec::with_capacity(peers.len());
        for &peer in &peers {
            // A collective has the same digest for all peers.
            let common_digest = digests
                .first()
                .copied()
                .filter(|&digest| !is_pairwise(digest));
            digests.push(common_digest.unwrap_or_else(|| get_signature(peer).digest()));
        }
        let headers = digests.iter().map(|&digest| Header { digest, payload });
        let exchange = self.headers.post(&mut self.endpoint, &peers, headers)?;
        Ok(SignatureCheck {
            peers,
            digests,
            exchange,
        })
    }

    pub(super) fn wait_for_replies(
        &mut self,
        check: &SignatureCheck,
        deadline: Deadline<'_>,
    ) -> Result<()> {
        match (check.exchange.list_batches(), &check.exchange) {
            (Some(batches), _) => self.wait_for_batches(batches, deadline),
            (None, exchange) => {
                let has_replied = |peer| exchange.get_reply(0, peer).is_some();
                self.wait_for_peers(check.peers.iter().copied(), has_replied, deadline)
            }
        }
    }

    /// Whether one of `peers` has started a check that this rank has not, for a call that follows
    /// `collective_index` collectives.
    pub fn probe_peer_headers(&mut self, peers: &[usize], collective_index: u64) -> Result<bool> {
        let headers = self.headers.peek_next(&mut self.endpoint, peers)?;
        Ok(headers
            .iter()
            .any(|header| has_collective_index(header.digest, collective_index)))
    }
}
