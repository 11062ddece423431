//! What schedules need from a backend. A link is one call's use of a transport or of NCCL.
//!
//! Every link checks the ranks' signatures by itself, and lets no tensor be written unless they
//! match. All buffers that it is given lie in the scratch for which it was created.

use crate::buffer::{BufferRange, Message};
use crate::engine::Copies;
use crate::engine::guard::{DigestArgs, WriteGuardArgs};
use crate::error::Result;
use crate::tensor::DType;

/// Sends and receives. A schedule leaves the buffers of a pipeline slot's messages alone from its
/// `post` to its `wait`.
pub(crate) trait MessageLink: DeferredChecks {
    /// Precedes the first post of `chunk_count` chunks.
    fn begin(&mut self, _chunk_count: usize) -> Result<()> {
        Ok(())
    }

    /// Starts messages, none of which is empty, after the engine's work in `slot`.
    fn post(&mut self, slot: usize, sends: &[Message], receives: &[Message]) -> Result<()>;

    /// As `post`, where no rank's message in any call exceeds `capacity_bytes`, and each receive has
    /// that much space. Nothing can overflow then, so it need not wait for the signature check.
    fn post_speculatively(
        &mut self,
        slot: usize,
        sends: &[Message],
        receives: &[Message],
        _capacity_bytes: usize,
    ) -> Result<()> {
        self.post(slot, sends, receives)
    }

    /// Orders the engine's next work in `slot` after that slot's messages.
    fn wait(&mut self, slot: usize) -> Result<()>;

    /// Follows the last pass, and completes the signature check if nothing else has.
    fn finish(&mut self) -> Result<()>;

    fn as_collective_link(&mut self) -> Option<&mut dyn CollectiveLink> {
        None
    }
}

/// The hooks of a link that only enqueues its work, and so leaves its checks to the engine's passes.
/// The defaults suit a link that checks on the host.
pub(crate) trait DeferredChecks {
    /// Whether values may be written only after [`commit`](Self::commit).
    const REQUIRES_COMMIT: bool = false;

    /// A digest for the next encoding pass to write.
    fn take_digest(&mut self) -> Option<DigestArgs> {
        None
    }

    /// Follows a chunk's last post, whose messages are `sends` and `receives`.
    fn commit(&mut self, _slot: usize, _sends: &[Message], _receives: &[Message]) -> Result<()> {
        Ok(())
    }

    /// The guard for the next pass that writes values in `slot`.
    fn take_write_guard(&mut self, _slot: usize) -> Option<WriteGuardArgs> {
        None
    }
}

/// Collectives that a link has natively. Each call is a post.
pub(crate) trait CollectiveLink {
    /// Fills `parts`, each from its peer. They lie back to back in `buffer`, in rank order.
    fn all_gather(&mut self, slot: usize, buffer: BufferRange, parts: &[Message]) -> Result<()>;

    fn broadcast(&mut self, slot: usize, buffer: BufferRange, root: usize) -> Result<()>;
}

/// A link that can add codes itself.
pub(crate) trait WireLink: MessageLink {
    /// Where this rank's fp16 scales are written in `slot`.
    fn scale_buffer(&self, slot: usize) -> BufferRange;

    /// Starts to exchange the first `byte_count` of that buffer with all ranks.
    fn share_scales(&mut self, slot: usize, byte_count: usize) -> Result<()>;

    /// Where the other ranks' scales arrive, or their maximum.
    fn peer_scales(&self, slot: usize) -> Copies;

    /// A digest comparison that `share_scales` has left for the pass that reads the scales.
    fn take_digest_comparison(&mut self) -> Option<DigestArgs>;

    /// Sums each of `buffers` in place, as values of its dtype. This is a post.
    fn all_reduce(&mut self, slot: usize, buffers: &[(BufferRange, DType)]) -> Result<()>;
}

/// What one rank tells another about a pipeline slot. Each `Filled` is answered by a `Drained`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Signal {
    /// This rank's send buffer has codes for the peer.
    Filled,
    /// This rank has read its codes from the peer's send buffer.
    Drained,
}

/// Synchronization among ranks that read each other's scratch directly.
pub(crate) trait PeerMemoryLink {
    fn signal(&mut self, slot: usize, signal: Signal, peers: impl Iterator<Item = usize>);

    /// Waits for `signal` from each of the sorted `peers`.
    fn wait_for_signal(
        &mut self,
        slot: usize,
        signal: Signal,
        peers: impl Iterator<Item = usize> + Clone,
    ) -> Result<()>;

    /// Follows the last pass, and completes the signature check if nothing else has.
    fn finish(&mut self) -> Result<()>;
}
