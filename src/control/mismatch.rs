//! Finishes a signature check. If digests differ, the ranks exchange descriptions of their calls, so
//! that the error on every rank concerned shows both values.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::channel::ControlChannel;
use super::check::{SignatureCheck, SignatureFn};
use super::header::Header;
use super::signature::build_mismatch_error;
use crate::error::{Error, Result};
use crate::timeout::deadline::Deadline;
use crate::timeout::{MISMATCH_QUEUE_TIMEOUT, MISMATCH_REPLY_TIMEOUT};
use crate::transport::request::CONTROL_TAG;

/// Descriptions are compared in pages, so that only one page of a long one has to be sent.
const LINES_PER_PAGE: usize = 256;

/// The most bytes of a description that are sent, or accepted, at once.
const MAX_DESCRIPTION_BYTES: usize = 4 << 20;

impl ControlChannel {
    /// Compares signatures with all other ranks. Returns every rank's `payload`.
    pub fn check_all_ranks(
        &mut self,
        operation_name: &str,
        get_signature: SignatureFn<'_>,
        payload: u64,
    ) -> Result<Vec<u64>> {
        let check = self.start_check(self.endpoint.list_peers(), get_signature, payload)?;
        self.finish_check(&check, operation_name, get_signature)?;
        let mut payloads: Vec<_> = check.list_payloads().collect();
        payloads.insert(self.endpoint.rank, payload);
        Ok(payloads)
    }

    /// Waits for the peers' replies, and fails unless all of them match.
    pub fn finish_check(
        &mut self,
        check: &SignatureCheck,
        operation_name: &str,
        get_signature: SignatureFn<'_>,
    ) -> Result<()> {
        if !check.has_mismatched_pair() {
            let error_state = self.error_state.clone();
            self.wait_for_replies(check, Deadline::start(&error_state, operation_name))?;
        }
        let mut mismatched_peers = Vec::new();
        if check.has_peer_in_collective() && self.endpoint.traits.independent {
            mismatched_peers = self.check_remaining_ranks(check, operation_name, get_signature)?;
        }
        mismatched_peers.extend(check.list_mismatched_peers());
        mismatched_peers.sort_unstable();
        let Some(error) =
            self.exchange_descriptions(&mismatched_peers, operation_name, get_signature)
        else {
            return Ok(());
        };
        if check.is_pairwise() {
            self.fail_and_close(&error);
        }
        Err(error)
    }

    /// When a group meets a collective, all ranks of the collective wait for this rank's header.
    /// Sends it to those outside the group, and returns the ones that differ.
    fn check_remaining_ranks(
        &mut self,
        check: &SignatureCheck,
        operation_name: &str,
        get_signature: SignatureFn<'_>,
    ) -> Result<Vec<usize>> {
        let mut remaining_ranks = self.endpoint.list_peers();
        remaining_ranks.retain(|peer| check.peers.binary_search(peer).is_err());
        let remaining_check = self.start_check(remaining_ranks, get_signature, 0)?;
        // Ranks that wait on their GPUs reply only if their watchdogs can use the transport.
        let timeout = if self.endpoint.supports_background_use() {
            Duration::MAX
        } else {
            MISMATCH_REPLY_TIMEOUT
        };
        let error_state = self.error_state.clone();
        // The mismatch is reported even if some ranks do not reply.
        let _ = [&remaining_check, check].into_iter().try_for_each(|check| {
            self.wait_for_replies(
                check,
                Deadline::start(&error_state, operation_name).at_most(timeout),
            )
        });
        Ok(remaining_check.list_mismatched_peers().collect())
    }

    /// The error for a mismatch that the GPU has found, with as many details as `peers` provide.
    pub fn explain_mismatch(
        &mut self,
        peers: Vec<usize>,
        operation_name: &str,
        get_signature: SignatureFn<'_>,
    ) -> Error {
        let description = get_signature(peers[0]).describe();
        let error_without_details =
            build_mismatch_error(operation_name, (self.endpoint.rank, &description), None);
        // The communicator may have failed already, which would end these waits at once.
        let temporary_state = Arc::new(self.error_state.without_error());
        let error_state = mem::replace(&mut self.error_state, temporary_state.clone());
        let check = self.start_check(peers, get_signature, 0).ok();
        let detailed_error = check
            .as_ref()
            .and_then(|check| self.fetch_details(check, operation_name, get_signature));
        self.error_state = error_state;
        let error = detailed_error.unwrap_or(error_without_details);
        if let Some(check) = check {
            // On a transport with one queue, an unanswered header would stay there until it closes.
            let is_stuck =
                !self.endpoint.traits.independent && !check.list_missing_peers().is_empty();
            if is_stuck || check.has_mismatched_pair() {
                self.fail_and_close(&error);
            }
        }
        error
    }

    /// The error that the replies to `check` show, if they show one.
    fn fetch_details(
        &mut self,
        check: &SignatureCheck,
        operation_name: &str,
        get_signature: SignatureFn<'_>,
    ) -> Option<Error> {
        let error_state = self.error_state.clone();
        let start_deadline = || Deadline::start(&error_state, operation_name);
        // In a group, the peers that agree with this rank do not reply.
        let wait_result =
            self.wait_for_replies(check, start_deadline().at_most(MISMATCH_REPLY_TIMEOUT));
        let mismatched_peers: Vec<_> = check.list_mismatched_peers().collect();
        if let Some(error) =
            self.exchange_descriptions(&mismatched_peers, operation_name, get_signature)
        {
            return Some(error);
        }
        // A peer that could have replied, and has failed instead, has left a stale digest.
        self.endpoint.supports_background_use().then_some(())?;
        match self.find_disconnected_peer(&check.peers, Duration::MAX) {
            Some(disconnect) => Some(start_deadline().build_peer_error(
                Some(disconnect.peer),
                &disconnect.reason,
                &[],
            )),
            None => wait_result
                .err()
                .filter(|error| matches!(error, Error::Peer(_))),
        }
    }

    /// Records `error`, notifies the other ranks and closes the transport. After a mismatch in a group,
    /// the peers that agree with this rank would otherwise wait for its data.
    fn fail_and_close(&mut self, error: &Error) {
        // Closing an NCCL transport waits for the GPU, which is unblocked only once the failure is
        // recorded.
        self.error_state.record(error.clone());
        self.send_failure_notice();
        self.close(true);
    }

    /// Exchanges descriptions with each of the sorted `mismatched_peers`, and returns the error for
    /// the first. Each of them sees the mismatch too and takes its peers in order, so this cannot
    /// deadlock.
    fn exchange_descriptions(
        &mut self,
        mismatched_peers: &[usize],
        operation_name: &str,
        get_signature: SignatureFn<'_>,
    ) -> Option<Error> {
        let rank = self.endpoint.rank;
        let mut first_error = None;
        for &peer in mismatched_peers {
            let description = get_signature(peer).describe();
            let pages = self.find_differing_pages(peer, &description, operation_name);
            first_error.get_or_insert_with(|| match &pages {
                Some((local_page, peer_page)) => build_mismatch_error(
                    operation_name,
                    (rank, local_page),
                    Some((peer, peer_page)),
                ),
                None => build_mismatch_error(operation_name, (rank, &description), None),
            });
        }
        first_error
    }

    /// The first page of `description` that differs from that of `peer`, and the peer's page.
    fn find_differing_pages(
        &mut self,
        peer: usize,
        description: &str,
        operation_name: &str,
    ) -> Option<(String, String)> {
        let lines: Vec<_> = description.split_inclusive('\n').collect();
        let mut pages: Vec<_> = lines.chunks(LINES_PER_PAGE).map(<[_]>::concat).collect();
        let hashes: Vec<_> = pages
            .iter()
            .flat_map(|page| xxh3_64(page.as_bytes()).to_le_bytes())
            .collect();
        let peer_hashes = self.sendrecv_any_length(peer, &hashes, operation_name)?;
        let page_index = hashes
            .chunks(8)
            .zip(peer_hashes.chunks(8))
            .position(|(a, b)| a != b);
        let page = pages.swap_remove(page_index.unwrap_or(0));
        let peer_page = self.sendrecv_any_length(peer, page.as_bytes(), operation_name)?;
        Some((page, String::from_utf8_lossy(&peer_page).into_owned()))
    }

    /// Exchanges `bytes` for those of `peer`, which may be of another length.
    fn sendrecv_any_length(
        &mut self,
        peer: usize,
        bytes: &[u8],
        operation_name: &str,
    ) -> Option<Vec<u8>> {
        let error_state = self.error_state.clone();
        let mut sendrecv = |bytes: &[u8], receive_len: usize, timeout| -> Option<Vec<u8>> {
            let exchange = self
                .endpoint
                .sendrecv_bytes(CONTROL_TAG, &[peer], bytes, &[peer], receive_len)
                .ok()?;
            let deadline = Deadline::start(&error_state, operation_name).at_most(timeout);
            self.wait_for_batches([&*exchange.batch].into_iter(), deadline)
                .ok()?;
            Some(exchange.get_received(0)?.collect())
        };
        let bytes = &bytes[..bytes.len().min(MAX_DESCRIPTION_BYTES)];
        // The length is padded to a header's, in case it meets a receive that expects one.
        let mut length_message = [0; Header::BYTES];
        length_message[Header::BYTES - 8..].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
        let reply = sendrecv(&length_message, Header::BYTES, MISMATCH_QUEUE_TIMEOUT)?;
        let peer_len = u64::from_le_bytes(*reply.last_chunk()?) as usize;
        (1..=MAX_DESCRIPTION_BYTES)
            .contains(&peer_len)
            .then_some(())?;
        sendrecv(bytes, peer_len, MISMATCH_REPLY_TIMEOUT)
    }
}
