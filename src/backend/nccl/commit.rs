//! Commit tokens, which show that the bytes that NCCL has delivered are the peers' own.
//!
//! An aborted NCCL kernel runs through the rest of its protocol without moving data. A neighbour's
//! operation then completes on stale bytes, and forwards them. So a chunk's data is followed by a
//! token from each rank that has handled it, and no tensor is written unless all tokens are valid.
//!
//! Tokens are in host memory, from which NCCL reads each one when its operation runs. A rank clears
//! them before it aborts NCCL, so a valid token shows that the operations before it were not aborted.

use xxhash_rust::xxh3::xxh3_64;

use super::abort::AbortState;
use crate::buffer::{BufferRange, Message};
use crate::engine::guard::{COMMIT_TOKEN_COUNT, ExpectedTokenSum};
use crate::error::Result;
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::sys::nccl::{DataType, NcclGroup, ReduceOp};

const TOKEN_BYTES: usize = size_of::<u64>();

/// Tokens are odd, so that no sum of too few equals the sum of all.
fn compute_token(sequence_number: usize) -> u64 {
    xxh3_64(&(sequence_number % COMMIT_TOKEN_COUNT).to_le_bytes()) | 1
}

fn post_increment(counter: &mut usize) -> usize {
    std::mem::replace(counter, *counter + 1)
}

/// The bytes in which the tokens of one pipeline slot arrive.
fn count_slot_bytes(rank_count: usize) -> usize {
    (rank_count * TOKEN_BYTES).next_multiple_of(16)
}

pub(super) struct CommitTokens {
    /// This rank's tokens, in pinned memory.
    local_tokens: BufferRange,
    /// GPU memory with space for one token from each rank in each pipeline slot.
    recv_buffer: BufferRange,
    rank_count: usize,
    /// The sequence number of the next sum over all ranks.
    sum_count: usize,
    /// By peer, the sequence number of the next token to it.
    sent_counts: Vec<usize>,
    /// By peer, the sequence number of the next token from it.
    received_counts: Vec<usize>,
}

impl CommitTokens {
    pub fn count_recv_buffer_bytes(rank_count: usize) -> usize {
        PIPELINE_DEPTH * count_slot_bytes(rank_count)
    }

    pub fn new(abort_state: &AbortState, recv_buffer: BufferRange, rank_count: usize) -> Self {
        Self {
            local_tokens: abort_state.store_commit_tokens(compute_token),
            recv_buffer,
            rank_count,
            sum_count: 0,
            sent_counts: vec![0; rank_count],
            received_counts: vec![0; rank_count],
        }
    }

    fn locate_local_token(&self, sequence_number: usize) -> BufferRange {
        self.local_tokens
            .element(sequence_number % COMMIT_TOKEN_COUNT, TOKEN_BYTES)
    }

    fn locate_received_tokens(&self, slot: usize, token_count: usize) -> BufferRange {
        self.recv_buffer
            .element(slot, count_slot_bytes(self.rank_count))
            .prefix(token_count * TOKEN_BYTES)
    }

    /// Adds the sum of all ranks' tokens to `group`.
    pub fn add_sum(&mut self, group: &NcclGroup, slot: usize) -> Result<ExpectedTokenSum> {
        let sequence_number = post_increment(&mut self.sum_count);
        let received = self.locate_received_tokens(slot, 1);
        group.all_reduce(
            self.locate_local_token(sequence_number),
            received,
            DataType::U64,
            ReduceOp::Sum,
        )?;
        Ok(ExpectedTokenSum::new(
            received,
            compute_token(sequence_number).wrapping_mul(self.rank_count as u64),
        ))
    }

    /// Adds a token to each of `destinations` and from each of `sources` to `group`.
    pub fn add_exchange(
        &mut self,
        group: &NcclGroup,
        slot: usize,
        destinations: impl Iterator<Item = usize>,
        sources: impl Iterator<Item = usize>,
    ) -> Result<ExpectedTokenSum> {
        let mut sends = Vec::new();
        for peer in destinations {
            let sequence_number = post_increment(&mut self.sent_counts[peer]);
            sends.push(Message::new(peer, self.locate_local_token(sequence_number)));
        }
        let mut receives = Vec::new();
        let mut unused = self.locate_received_tokens(slot, self.rank_count);
        let mut expected_sum = 0u64;
        for peer in sources {
            expected_sum = expected_sum.wrapping_add(compute_token(post_increment(
                &mut self.received_counts[peer],
            )));
            receives.push(Message::new(peer, unused.take(TOKEN_BYTES)));
        }
        group.send_and_receive(&sends, &receives)?;
        Ok(ExpectedTokenSum::new(
            self.locate_received_tokens(slot, receives.len()),
            expected_sum,
        ))
    }
}
