//! The abort flags, which stop enqueued kernels from writing to tensors after a failure.
//!
//! NCCL calls return before they complete. Each kernel that writes a user tensor reads the flags at
//! entry, and skips its stores if one is set. The host sets one when the communicator fails, and a
//! kernel when digests differ or a commit token is invalid. `kernels/abort.cuh` is the GPU's side.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use crate::buffer::BufferRange;
use crate::engine::guard::{
    AbortFlags, COMMIT_TOKEN_COUNT, ExpectedTokenSum, FLAG_CACHE_WORDS, WriteGuardArgs,
};
use crate::error::Result;
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::sys::cuda::memory::{DeviceMemory, PinnedMemory};
use crate::sys::cuda::pointer::DevicePointer;
use crate::sys::cuda::{Context, Stream};

const FLAG_CACHE_BYTES: usize = FLAG_CACHE_WORDS * size_of::<u64>();

pub(super) struct AbortState {
    /// One `AbortFlags`.
    flag_memory: PinnedMemory,
    /// One cache of the flags for each pipeline slot.
    flag_caches: DeviceMemory,
    next_pass_number: AtomicU64,
}

impl AbortState {
    /// The caches are zeroed on `stream`.
    pub fn new(context: Context, stream: Stream) -> Result<Self> {
        Ok(Self {
            flag_memory: PinnedMemory::new(context, size_of::<AbortFlags>())?,
            flag_caches: DeviceMemory::new(context, PIPELINE_DEPTH * FLAG_CACHE_BYTES, stream)?,
            next_pass_number: AtomicU64::new(1),
        })
    }

    fn get_flags(&self) -> &AbortFlags {
        // SAFETY: `flag_memory` is page-aligned and has the size of `AbortFlags`. That has only
        // atomics, which kernels also access as whole words.
        unsafe { &*(self.flag_memory.range.address() as *const AbortFlags) }
    }

    pub fn get_flags_pointer(&self) -> DevicePointer<AbortFlags> {
        DevicePointer::new(self.flag_memory.range, 1)
    }

    /// Stores this rank's commit tokens, and returns the memory from which NCCL reads them.
    pub fn store_commit_tokens(&self, compute_token: impl Fn(usize) -> u64) -> BufferRange {
        for (index, token) in self.get_flags().commit_tokens.iter().enumerate() {
            token.store(compute_token(index), SeqCst);
        }
        self.flag_memory.range.slice(
            offset_of!(AbortFlags, commit_tokens),
            COMMIT_TOKEN_COUNT * size_of::<u64>(),
        )
    }

    /// Sets the host's abort flag, and clears the commit tokens, so that no peer commits either.
    pub fn request_abort(&self) {
        self.get_flags().is_abort_requested.store(1, SeqCst);
        self.store_commit_tokens(|_| 0);
    }

    pub fn is_abort_requested(&self) -> bool {
        self.get_flags().is_abort_requested.load(SeqCst) != 0
    }

    /// Whether the digests have differed in the call with `sequence_number`, or in an earlier one.
    pub fn has_mismatch(&self, sequence_number: u64) -> bool {
        (1..=sequence_number).contains(&self.get_flags().first_mismatch.load(SeqCst))
    }

    /// Whether a peer had failed before it committed the call with `sequence_number`, or an earlier one.
    pub fn has_invalid_commit(&self, sequence_number: u64) -> bool {
        (1..=sequence_number).contains(&self.get_flags().first_invalid_commit.load(SeqCst))
    }

    /// The guard of the next pass in `slot`. A slot's passes must run in the order of these calls.
    pub fn build_write_guard(
        &self,
        slot: usize,
        sequence_number: u64,
        expected_tokens: ExpectedTokenSum,
    ) -> WriteGuardArgs {
        WriteGuardArgs {
            flags: self.get_flags_pointer(),
            flag_cache: DevicePointer::new(
                self.flag_caches.range.element(slot, FLAG_CACHE_BYTES),
                FLAG_CACHE_WORDS,
            ),
            pass_number: self.next_pass_number.fetch_add(1, Relaxed),
            sequence_number,
            expected_tokens,
        }
    }
}
