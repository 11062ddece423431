//! One call's use of NCCL. Everything is enqueued on streams, and nothing waits on the host.

use super::commit::CommitTokens;
use super::header_buffer::HeaderBuffer;
use super::resources::{CommRole, NcclResources};
use super::signature_check::{Digests, GpuSignatureCheck};
use super::streams::CallStreams;
use crate::buffer::{BufferRange, Message};
use crate::engine::Copies;
use crate::engine::guard::{DigestArgs, ExpectedTokenSum, WriteGuardArgs};
use crate::error::Result;
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::schedule::link::{CollectiveLink, DeferredChecks, MessageLink, WireLink};
use crate::sys::nccl::{DataType, NcclGroup, ReduceOp};
use crate::tensor::DType;

pub(super) struct NcclLink<'a> {
    pub streams: CallStreams<'a>,
    resources: &'a NcclResources,
    check: GpuSignatureCheck<'a>,
    commit_tokens: &'a mut CommitTokens,
    /// By slot, what the next pass that writes values must verify.
    expected_tokens: [ExpectedTokenSum; PIPELINE_DEPTH],
    is_collective: bool,
    sequence_number: u64,
}

impl<'a> NcclLink<'a> {
    /// # Safety
    ///
    /// `headers` and `commit_tokens` must lie in the memory of `resources`, and `streams` must be
    /// ordered after the earlier calls as [`CallStreams::new`] requires.
    pub unsafe fn new(
        resources: &'a NcclResources,
        headers: &'a mut HeaderBuffer,
        commit_tokens: &'a mut CommitTokens,
        streams: CallStreams<'a>,
        sequence_number: u64,
        digests: Digests,
    ) -> Self {
        Self {
            is_collective: matches!(digests, Digests::Collective(_)),
            // SAFETY: the stream of slot 0 has waited for all earlier uses of its scratch slot.
            check: unsafe {
                GpuSignatureCheck::new(
                    resources,
                    headers,
                    streams.streams[0],
                    streams.first_scratch_slot,
                    sequence_number,
                    digests,
                )
            },
            streams,
            resources,
            commit_tokens,
            expected_tokens: Default::default(),
            sequence_number,
        }
    }

    /// Finishes the signature check, and enqueues a group that uses only `buffers` in `slot`.
    fn enqueue_transfers(
        &mut self,
        slot: usize,
        buffers: impl IntoIterator<Item = BufferRange>,
        add_operations: impl FnOnce(&NcclGroup) -> Result<()>,
    ) -> Result<()> {
        self.check.finish()?;
        assert!(
            buffers
                .into_iter()
                .all(|buffer| self.resources.memory().contains(buffer))
        );
        // SAFETY: the buffers lie in the backend's memory, and a schedule uses those of a slot only on
        // that slot's stream.
        unsafe {
            self.resources
                .enqueue_group(CommRole::Data, self.streams.streams[slot], add_operations)
        }
    }
}

impl DeferredChecks for NcclLink<'_> {
    const REQUIRES_COMMIT: bool = true;

    fn take_digest(&mut self) -> Option<DigestArgs> {
        self.check.take_write()
    }

    fn commit(&mut self, slot: usize, sends: &[Message], receives: &[Message]) -> Result<()> {
        let has_transferred = self.resources.has_comms()
            && (self.is_collective || !sends.is_empty() || !receives.is_empty());
        self.streams.end_transfers(slot, has_transferred)?;
        if !has_transferred {
            return Ok(());
        }
        let headers = &*self.check.headers;
        let get_peer = |message: &Message| message.peer;
        let add_tokens = |group: &NcclGroup| {
            self.expected_tokens[slot] = if !self.is_collective {
                self.commit_tokens.add_exchange(
                    group,
                    slot,
                    sends.iter().map(get_peer),
                    receives.iter().map(get_peer),
                )
            } else if headers.is_direct {
                self.commit_tokens.add_exchange(
                    group,
                    slot,
                    headers.list_peers(),
                    headers.list_peers(),
                )
            } else {
                self.commit_tokens.add_sum(group, slot)
            }?;
            Ok(())
        };
        // SAFETY: the buffers are those of `self.commit_tokens`. The slot's stream has waited for the
        // previous call, and orders them after this call's previous pass.
        unsafe {
            self.resources
                .enqueue_group(CommRole::Control, self.streams.streams[slot], add_tokens)
        }
    }

    fn take_write_guard(&mut self, slot: usize) -> Option<WriteGuardArgs> {
        let expected_tokens = std::mem::take(&mut self.expected_tokens[slot]);
        Some(self.resources.abort_state().build_write_guard(
            slot,
            self.sequence_number,
            expected_tokens,
        ))
    }
}

impl MessageLink for NcclLink<'_> {
    fn begin(&mut self, chunk_count: usize) -> Result<()> {
        if chunk_count > 1 {
            self.check.finish()?;
            self.streams.fork()?;
        }
        Ok(())
    }

    fn post(&mut self, slot: usize, sends: &[Message], receives: &[Message]) -> Result<()> {
        if sends.is_empty() && receives.is_empty() {
            return self.check.finish();
        }
        let buffers = sends.iter().chain(receives).map(|message| message.buffer);
        self.enqueue_transfers(slot, buffers, |group| {
            group.send_and_receive(sends, receives)
        })
    }

    /// The slot's stream orders its passes after its messages.
    fn wait(&mut self, _slot: usize) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.check.finish()
    }

    fn as_collective_link(&mut self) -> Option<&mut dyn CollectiveLink> {
        self.resources.has_comms().then_some(self)
    }
}

impl CollectiveLink for NcclLink<'_> {
    fn all_gather(&mut self, slot: usize, buffer: BufferRange, parts: &[Message]) -> Result<()> {
        let has_equal_parts = parts
            .iter()
            .all(|part| part.buffer.len() == parts[0].buffer.len());
        if has_equal_parts && !buffer.is_empty() {
            return self.enqueue_transfers(slot, [buffer], |group| group.all_gather(buffer));
        }
        let mut parts = parts.iter().filter(|part| !part.buffer.is_empty());
        let buffers = parts.clone().map(|part| part.buffer);
        self.enqueue_transfers(slot, buffers, |group| {
            parts.try_for_each(|part| group.broadcast(part.buffer, part.peer))
        })
    }

    fn broadcast(&mut self, slot: usize, buffer: BufferRange, root: usize) -> Result<()> {
        self.enqueue_transfers(slot, [buffer], |group| group.broadcast(buffer, root))
    }
}

impl WireLink for NcclLink<'_> {
    fn scale_buffer(&self, slot: usize) -> BufferRange {
        self.check
            .headers
            .locate_local_header(self.streams.to_scratch_slot(slot))
            .scales
    }

    fn share_scales(&mut self, slot: usize, byte_count: usize) -> Result<()> {
        if self.check.exchange_with_scales(byte_count)? {
            return Ok(());
        }
        self.check.finish()?;
        if byte_count == 0 {
            return Ok(());
        }
        let scales = self.scale_buffer(slot).prefix(byte_count);
        let add_exchange = |group: &NcclGroup| self.check.headers.add_exchange(group, scales);
        // SAFETY: all buffers lie in this slot's headers, which only its stream uses.
        unsafe {
            self.resources
                .enqueue_group(CommRole::Data, self.streams.streams[slot], add_exchange)
        }
    }

    fn peer_scales(&self, slot: usize) -> Copies {
        let scales = self.scale_buffer(slot);
        Copies::new(scales, self.check.headers.locate_received(scales))
    }

    fn take_digest_comparison(&mut self) -> Option<DigestArgs> {
        self.check.take_comparison()
    }

    fn all_reduce(&mut self, slot: usize, buffers: &[(BufferRange, DType)]) -> Result<()> {
        self.enqueue_transfers(slot, buffers.iter().map(|&(buffer, _)| buffer), |group| {
            buffers.iter().try_for_each(|&(buffer, dtype)| {
                group.all_reduce(buffer, buffer, to_data_type(dtype), ReduceOp::Sum)
            })
        })
    }
}

fn to_data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F16 => DataType::F16,
        DType::Bf16 => DataType::Bf16,
        DType::F32 => DataType::F32,
        _ => unreachable!("no format is summed on the wire as {dtype}"),
    }
}
