//! The operations of one NCCL group. Element counts follow from the buffers' lengths.

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t};

use super::library::NcclLibrary;
use crate::buffer::{BufferRange, Message};
use crate::error::Result;
use crate::sys::cuda::Stream;

const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;

#[derive(Clone, Copy)]
pub(crate) enum DataType {
    U8,
    U64,
    F16,
    Bf16,
    F32,
}

impl DataType {
    /// NCCL's name for the type, and the bytes of one element.
    fn describe(self) -> (ncclDataType_t, usize) {
        match self {
            Self::U8 => (BYTE, 1),
            Self::U64 => (ncclDataType_t::ncclUint64, 8),
            Self::F16 => (ncclDataType_t::ncclFloat16, 2),
            Self::Bf16 => (ncclDataType_t::ncclBfloat16, 2),
            Self::F32 => (ncclDataType_t::ncclFloat32, 4),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum ReduceOp {
    Sum,
    Max,
}

/// Adds operations between `ncclGroupStart` and `ncclGroupEnd`.
///
/// It exists only inside `NcclComm::enqueue_group`, which guarantees that `comm` is live, and whose
/// caller guarantees that every buffer stays allocated until its operation has run.
pub(crate) struct NcclGroup {
    pub(super) library: &'static NcclLibrary,
    pub(super) comm: ncclComm_t,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) stream: Stream,
}

impl NcclGroup {
    pub fn send_and_receive(&self, sends: &[Message], receives: &[Message]) -> Result<()> {
        let functions = &self.library.functions;
        for (function, messages) in [(functions.send, sends), (functions.recv, receives)] {
            for &Message { peer, buffer } in messages {
                let stream = self.stream.raw().cast();
                // SAFETY: NCCL accesses exactly the bytes of `buffer`.
                self.library.check_status(unsafe {
                    function(
                        buffer.address() as _,
                        buffer.len(),
                        BYTE,
                        peer as _,
                        self.comm,
                        stream,
                    )
                })?;
            }
        }
        Ok(())
    }

    /// `input` and `output` have the same length, and may be the same range.
    pub fn all_reduce(
        &self,
        input: BufferRange,
        output: BufferRange,
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<()> {
        let (data_type, element_bytes) = data_type.describe();
        assert!(input.len() == output.len() && input.len().is_multiple_of(element_bytes));
        let op = match op {
            ReduceOp::Sum => ncclRedOp_t::ncclSum,
            ReduceOp::Max => ncclRedOp_t::ncclMax,
        };
        // SAFETY: NCCL accesses exactly the bytes of `input` and `output`.
        self.library.check_status(unsafe {
            (self.library.functions.all_reduce)(
                input.address() as _,
                output.address() as _,
                input.len() / element_bytes,
                data_type,
                op,
                self.comm,
                self.stream.raw().cast(),
            )
        })
    }

    /// In place: `buffer` has one equal part for each rank.
    pub fn all_gather(&self, buffer: BufferRange) -> Result<()> {
        assert!(buffer.len().is_multiple_of(self.size));
        let local_part = buffer.element(self.rank, buffer.len() / self.size);
        // SAFETY: NCCL accesses `self.size` times the bytes of `local_part`, which is `buffer`.
        self.library.check_status(unsafe {
            (self.library.functions.all_gather)(
                local_part.address() as _,
                buffer.address() as _,
                local_part.len(),
                BYTE,
                self.comm,
                self.stream.raw().cast(),
            )
        })
    }

    /// In place.
    pub fn broadcast(&self, buffer: BufferRange, root: usize) -> Result<()> {
        // SAFETY: NCCL accesses exactly the bytes of `buffer`.
        self.library.check_status(unsafe {
            (self.library.functions.broadcast)(
                buffer.address() as _,
                buffer.address() as _,
                buffer.len(),
                BYTE,
                root as _,
                self.comm,
                self.stream.raw().cast(),
            )
        })
    }

    /// Exchanges one byte with each of `peers`, which makes NCCL connect them. `ncclGroupEnd` then
    /// blocks until they do the same. `scratch` needs two bytes for each peer.
    pub fn connect_peers(&self, peers: &[usize], mut scratch: BufferRange) -> Result<()> {
        let mut allocate_messages = || -> Vec<_> {
            peers
                .iter()
                .map(|&peer| Message::new(peer, scratch.take(1)))
                .collect()
        };
        self.send_and_receive(&allocate_messages(), &allocate_messages())
    }
}
