//! The state of one call over peer memory.

use super::store_tuner::StoreTuner;
use crate::buffer::BufferRange;
use crate::plan::Segment;
use crate::plan::scratch::SharedScratch;
use crate::schedule::context::CallContext;

pub(crate) struct PeerMemoryExecutor<'a, E, L> {
    pub(super) engine: E,
    pub(super) link: &'a mut L,
    pub(super) context: CallContext<'a>,
    pub(super) scratch: SharedScratch,
    pub(super) store_tuner: &'a mut StoreTuner,
    /// Those of the current step.
    pub(super) segments: Vec<Segment>,
}

impl<'a, E, L> PeerMemoryExecutor<'a, E, L> {
    /// The engine is given only the call's tensors and `scratch`.
    pub fn new(
        engine: E,
        link: &'a mut L,
        context: CallContext<'a>,
        scratch: SharedScratch,
        store_tuner: &'a mut StoreTuner,
    ) -> Self {
        Self {
            engine,
            link,
            context,
            scratch,
            store_tuner,
            segments: Vec::new(),
        }
    }

    /// The part of the send buffer of `writer` that is reserved for `reader`.
    pub(super) fn locate_codes(&self, slot: usize, writer: usize, reader: usize) -> BufferRange {
        self.scratch
            .of_rank(writer)
            .send_buffer(slot)
            .element(reader, self.scratch.layout.max_slice_bytes)
    }
}
