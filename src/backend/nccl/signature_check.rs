//! The signature check on NCCL: write the call's digest, exchange it, and compare.
//!
//! The exchange is a call's first NCCL operation. Its size does not depend on the call, so it completes
//! whatever collectives the peers are in. The comparison sets the mismatch flag, and runs before any
//! later operation, which a mismatch may hang. To save launches, a schedule's own kernels can take
//! over the write and the comparison. `kernels/digest.cuh` is the GPU's side.

use std::mem;

use super::header_buffer::HeaderBuffer;
use super::resources::{CommRole, NcclResources};
use crate::buffer::{Message, StridedRanges};
use crate::engine::guard::{DIGEST_BYTES, DigestArgs};
use crate::error::Result;
use crate::sys::cuda::Stream;

/// What a call's ranks compare.
pub(super) enum Digests {
    /// The same among all ranks.
    Collective(u128),
    /// Each peer of a group, with the digest of the messages between it and this rank.
    Pairwise(Vec<(usize, u128)>),
}

/// How much of the check is enqueued.
enum Progress {
    NotStarted(Digests),
    Written(u128),
    Exchanged { comparison: DigestArgs },
    Complete,
}

pub(super) struct GpuSignatureCheck<'a> {
    pub headers: &'a mut HeaderBuffer,
    resources: &'a NcclResources,
    stream: Stream,
    /// The slot of `headers`.
    scratch_slot: usize,
    sequence_number: u64,
    progress: Progress,
}

impl<'a> GpuSignatureCheck<'a> {
    /// # Safety
    ///
    /// `headers` must lie in the memory of `resources`, and `stream` must be ordered against all other
    /// uses of their `scratch_slot`.
    pub unsafe fn new(
        resources: &'a NcclResources,
        headers: &'a mut HeaderBuffer,
        stream: Stream,
        scratch_slot: usize,
        sequence_number: u64,
        digests: Digests,
    ) -> Self {
        let progress = if resources.has_comms() {
            Progress::NotStarted(digests)
        } else {
            Progress::Complete
        };
        Self {
            headers,
            resources,
            stream,
            scratch_slot,
            sequence_number,
            progress,
        }
    }

    /// Delegates the writing of a collective's digest to the next kernel on the check's stream.
    pub fn take_write(&mut self) -> Option<DigestArgs> {
        let Progress::NotStarted(Digests::Collective(digest)) = self.progress else {
            return None;
        };
        self.progress = Progress::Written(digest);
        Some(DigestArgs::for_write(
            digest,
            self.headers.locate_local_header(self.scratch_slot).digest,
        ))
    }

    /// Enqueues the exchange of a collective's digest, unless that has been done. Returns whether the
    /// first `scale_bytes` of the header's scales were sent with it.
    pub fn exchange_with_scales(&mut self, scale_bytes: usize) -> Result<bool> {
        if let Some(write) = self.take_write() {
            self.enqueue_write(&write)?;
        }
        let Progress::Written(digest) = self.progress else {
            return Ok(false);
        };
        let message = self.headers.locate_next_message(self.scratch_slot);
        self.headers.record_collective(scale_bytes);
        // SAFETY: all buffers lie in this check's slot of `self.headers`.
        unsafe {
            self.resources
                .enqueue_group(CommRole::Data, self.stream, |group| {
                    self.headers.add_exchange(group, message)
                })?
        };
        let comparison = self.build_comparison(digest, self.headers.locate_received(message));
        self.progress = Progress::Exchanged { comparison };
        Ok((1..=message.len() - DIGEST_BYTES).contains(&scale_bytes))
    }

    /// Delegates the comparison, if it is the next step, to the next kernel on the check's stream.
    pub fn take_comparison(&mut self) -> Option<DigestArgs> {
        let Progress::Exchanged { comparison } = self.progress else {
            return None;
        };
        self.progress = Progress::Complete;
        Some(comparison)
    }

    /// Enqueues whatever remains of the check.
    pub fn finish(&mut self) -> Result<()> {
        self.exchange_with_scales(0)?;
        match mem::replace(&mut self.progress, Progress::Complete) {
            Progress::Exchanged { comparison } => self.enqueue_comparison(&comparison),
            Progress::NotStarted(Digests::Pairwise(digests)) if !digests.is_empty() => {
                self.check_pairwise(&digests)
            }
            _ => Ok(()),
        }
    }

    fn check_pairwise(&self, digests: &[(usize, u128)]) -> Result<()> {
        let mut sends = Vec::with_capacity(digests.len());
        let mut receives = Vec::with_capacity(digests.len());
        for (index, &(peer, digest)) in digests.iter().enumerate() {
            let (send_buffer, recv_buffer) = self
                .headers
                .locate_pairwise_messages(self.scratch_slot, index);
            self.enqueue_write(&DigestArgs::for_write(digest, send_buffer))?;
            sends.push(Message::new(peer, send_buffer));
            receives.push(Message::new(peer, recv_buffer));
        }
        // SAFETY: all messages lie in this check's slot of `self.headers`.
        unsafe {
            self.resources
                .enqueue_group(CommRole::Data, self.stream, |group| {
                    group.send_and_receive(&sends, &receives)
                })?
        };
        for (receive, &(_, digest)) in receives.iter().zip(digests) {
            self.enqueue_comparison(
                &self.build_comparison(digest, receive.buffer.strided(DIGEST_BYTES, 0, 1)),
            )?;
        }
        Ok(())
    }

    fn build_comparison(&self, digest: u128, received: StridedRanges) -> DigestArgs {
        DigestArgs::for_comparison(
            digest,
            received,
            self.resources.abort_state().get_flags_pointer(),
            self.sequence_number,
        )
    }

    fn enqueue_write(&self, write: &DigestArgs) -> Result<()> {
        // SAFETY: `write` points into `self.headers`, which `self.resources` keeps allocated.
        unsafe { self.resources.gpu.kernels.write_digest(self.stream, write) }
    }

    fn enqueue_comparison(&self, comparison: &DigestArgs) -> Result<()> {
        // SAFETY: `comparison` points into `self.headers` and to the abort flags, which
        // `self.resources` keeps allocated.
        unsafe {
            self.resources
                .gpu
                .kernels
                .compare_digests(self.stream, comparison)
        }
    }
}
