//! Divides a communicator's scratch memory into buffers.

use super::topology::Topology;
use crate::buffer::{BufferRange, StridedRanges};

/// The number of chunks in flight. Each has a pipeline slot: its own buffers and, on a GPU, stream.
pub(crate) const PIPELINE_DEPTH: usize = 2;

/// Each pipeline slot has a send buffer and a receive buffer, which hold equally many slices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScratchLayout {
    pub max_slice_bytes: usize,
    slices_per_buffer: usize,
}

impl ScratchLayout {
    /// The layout that takes about `budget_bytes`, with slices of at most `max_slice_bytes`.
    pub fn with_budget(topology: &Topology, budget_bytes: usize, max_slice_bytes: usize) -> Self {
        const PAGE_BYTES: usize = 4096;
        let slices_per_buffer = topology.max_shards_per_buffer;
        let slice_bytes =
            max_slice_bytes.min(budget_bytes / (2 * PIPELINE_DEPTH * slices_per_buffer));
        Self {
            max_slice_bytes: (slice_bytes / PAGE_BYTES).max(1) * PAGE_BYTES,
            slices_per_buffer,
        }
    }

    /// The bytes of one send or receive buffer.
    pub fn buffer_bytes(self) -> usize {
        self.max_slice_bytes * self.slices_per_buffer
    }

    pub fn total_bytes(self) -> usize {
        2 * PIPELINE_DEPTH * self.buffer_bytes()
    }
}

/// One rank's scratch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    pub layout: ScratchLayout,
    pub memory: BufferRange,
    /// The slot of `memory` that a call uses as its slot 0.
    first_slot: usize,
}

impl Scratch {
    pub fn new(layout: ScratchLayout, memory: BufferRange) -> Self {
        Self {
            layout,
            memory: memory.prefix(layout.total_bytes()),
            first_slot: 0,
        }
    }

    pub fn with_first_slot(self, first_slot: usize) -> Self {
        Self { first_slot, ..self }
    }

    /// Both buffers of a pipeline slot.
    pub fn slot_memory(&self, slot: usize) -> BufferRange {
        let index = (self.first_slot + slot) % PIPELINE_DEPTH;
        self.memory.element(index, 2 * self.layout.buffer_bytes())
    }

    pub fn send_buffer(&self, slot: usize) -> BufferRange {
        self.slot_memory(slot)
            .element(0, self.layout.buffer_bytes())
    }

    pub fn recv_buffer(&self, slot: usize) -> BufferRange {
        self.slot_memory(slot)
            .element(1, self.layout.buffer_bytes())
    }
}

/// The scratch of all ranks, back to back in memory that all of them can access.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedScratch {
    pub layout: ScratchLayout,
    pub memory: BufferRange,
}

impl SharedScratch {
    pub fn of_rank(&self, rank: usize) -> Scratch {
        Scratch::new(
            self.layout,
            self.memory.element(rank, self.layout.total_bytes()),
        )
    }

    /// The range in every rank's scratch that `range` is in that of rank 0.
    pub fn repeat_for_all_ranks(&self, range: BufferRange) -> StridedRanges {
        let stride = self.layout.total_bytes();
        let memory = self.memory.skip(range.address() - self.memory.address());
        memory.strided(range.len(), stride, self.memory.len() / stride)
    }
}
