//! What the NCCL backend owns on the GPU, and shares with its watchdog.

use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

use super::abort::AbortState;
use crate::buffer::BufferRange;
use crate::engine::cuda::Gpu;
use crate::error::{Error, Result};
use crate::plan::scratch::PIPELINE_DEPTH;
use crate::sys::cuda::memory::DeviceMemory;
use crate::sys::cuda::{Event, OwnedStream, Stream};
use crate::sys::nccl::{NcclComm, NcclGroup};
use crate::timeout::ABORT_DELAY;

/// One of the two NCCL communicators.
#[derive(Clone, Copy)]
pub(super) enum CommRole {
    /// Transfers headers and codes.
    Data,
    /// Transfers commit tokens, concurrently with the next chunk's data. It has one channel, which
    /// makes its connections cheap.
    Control,
}

pub(super) struct NcclResources {
    pub gpu: Gpu,
    /// By [`CommRole`]. They stay empty in a communicator of one rank.
    comms: [OnceLock<NcclComm>; 2],
    device_resources: ManuallyDrop<DeviceResources>,
}

/// What enqueued kernels use. It is freed only after both NCCL communicators have shut down.
struct DeviceResources {
    abort_state: AbortState,
    streams: [OwnedStream; PIPELINE_DEPTH],
    memory: DeviceMemory,
}

impl Drop for NcclResources {
    fn drop(&mut self) {
        // SAFETY: `self.device_resources` is not used after this statement.
        let device_resources = Arc::new(unsafe { ManuallyDrop::take(&mut self.device_resources) });
        for comm in self.list_comms() {
            comm.drop_after_shutdown(device_resources.clone());
        }
    }
}

impl NcclResources {
    /// Allocates the streams, the abort flags and `memory_bytes` of zeroed GPU memory.
    pub fn new(gpu: Gpu, memory_bytes: usize) -> Result<Self> {
        let context = gpu.context;
        let _context_guard = context.enter()?;
        let streams = [OwnedStream::new(context)?, OwnedStream::new(context)?];
        let stream = streams[0].stream;
        let memory = DeviceMemory::new(context, memory_bytes, stream)?;
        let abort_state = AbortState::new(context, stream)?;
        stream.synchronize()?;
        Ok(Self {
            gpu,
            comms: Default::default(),
            device_resources: ManuallyDrop::new(DeviceResources {
                abort_state,
                streams,
                memory,
            }),
        })
    }

    pub fn memory(&self) -> BufferRange {
        self.device_resources.memory.range
    }

    pub fn abort_state(&self) -> &AbortState {
        &self.device_resources.abort_state
    }

    /// The stream of a slot of the scratch. Slot numbers wrap around.
    pub fn get_stream(&self, slot: usize) -> Stream {
        self.device_resources.streams[slot % PIPELINE_DEPTH].stream
    }

    /// Stores a new NCCL communicator. Fails if the backend has been aborted meanwhile.
    pub fn set_comm(&self, role: CommRole, comm: NcclComm) -> Result<()> {
        self.comms[role as usize].get_or_init(|| comm);
        if self.abort_state().is_abort_requested() {
            Err(Error::Closed)
        } else {
            Ok(())
        }
    }

    pub fn list_comms(&self) -> impl Iterator<Item = &NcclComm> {
        self.comms.iter().filter_map(OnceLock::get)
    }

    /// Whether there are other ranks.
    pub fn has_comms(&self) -> bool {
        self.list_comms().next().is_some()
    }

    /// Enqueues on `stream`, as one group, the operations that `add_operations` adds.
    ///
    /// # Safety
    ///
    /// Every buffer of those operations must lie in [`memory`](Self::memory) or be a commit token.
    /// `stream` must be ordered against all other work that uses those buffers.
    pub unsafe fn enqueue_group(
        &self,
        role: CommRole,
        stream: Stream,
        add_operations: impl FnOnce(&NcclGroup) -> Result<()>,
    ) -> Result<()> {
        let comm = self.comms[role as usize].get().ok_or(Error::Closed)?;
        // SAFETY: the buffers lie in `self.device_resources`, which outlives the shutdown of `comm`.
        unsafe { comm.enqueue_group(stream, add_operations) }
    }

    /// Makes NCCL connect this rank with `peers` for sends and receives, and blocks until they do the
    /// same.
    ///
    /// # Safety
    ///
    /// `stream` must be ordered after all earlier calls, and before the later ones.
    pub unsafe fn connect_peers(&self, peers: &[usize], stream: Stream) -> Result<()> {
        for role in [CommRole::Data, CommRole::Control] {
            // SAFETY: the messages lie at the start of `memory`, which no call is using.
            unsafe {
                self.enqueue_group(role, stream, |group| {
                    group.connect_peers(peers, self.memory())
                })?
            };
        }
        Ok(())
    }

    /// Makes `stream` wait for everything that is enqueued on the backend's own streams.
    pub fn order_after_own_streams(&self, stream: Stream) -> Result<()> {
        let context = self.gpu.context;
        let _context_guard = context.enter()?;
        (0..PIPELINE_DEPTH)
            .try_for_each(|slot| stream.wait(&Event::record(context, self.get_stream(slot))?))
    }

    /// Stops enqueued kernels from writing to tensors, here and on the peers. After `ABORT_DELAY` it
    /// also aborts NCCL, which unblocks the streams.
    pub fn abort(&self) {
        self.abort_state().request_abort();
        self.list_comms().for_each(|comm| comm.abort(ABORT_DELAY));
    }
}
