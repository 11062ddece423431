//! Runs the phases of an algorithm over an engine and a message link.

use super::context::CallContext;
use super::link::MessageLink;
use super::packed::{PackedSlices, Payload};
use super::pipeline::{Step, for_each_step};
use crate::buffer::{BufferRange, Message};
use crate::engine::guard::DigestArgs;
use crate::engine::{Engine, Output, Reduction};
use crate::error::Result;
use crate::format::random::Key;
use crate::plan::Segment;
use crate::plan::scratch::Scratch;

/// One phase of an algorithm that the executor `X` runs with the plan `P`.
pub(super) type Phase<X, P> = fn(&mut X, &P, Step) -> Result<()>;

/// One call in progress.
pub(crate) struct Executor<'a, E, L> {
    pub(super) engine: E,
    pub(super) link: &'a mut L,
    pub(super) context: CallContext<'a>,
    pub(super) scratch: Scratch,
    // What the current step has collected for its pass and its post.
    pub(super) segments: Vec<Segment>,
    sends: Vec<Message>,
    receives: Vec<Message>,
}

impl<'a, E: Engine, L: MessageLink> Executor<'a, E, L> {
    /// The engine and the link are given only the call's tensors, `scratch` and the link's own buffers.
    pub fn new(engine: E, link: &'a mut L, context: CallContext<'a>, scratch: Scratch) -> Self {
        Self {
            engine,
            link,
            context,
            scratch,
            segments: Vec::new(),
            sends: Vec::new(),
            receives: Vec::new(),
        }
    }

    /// Takes `chunk_count` chunks through `phases`. All but the last end in a post, and the last
    /// writes the values.
    pub(super) fn run_phases<P>(
        &mut self,
        plan: &P,
        chunk_count: usize,
        phases: &[Phase<Self, P>],
    ) -> Result<()> {
        self.link.begin(chunk_count)?;
        for_each_step(chunk_count, phases.len(), |step| {
            self.link.wait(step.slot)?;
            self.segments.clear();
            self.sends.clear();
            self.receives.clear();
            phases[step.phase](self, plan, step)?;
            if step.phase + 2 == phases.len() {
                self.link.commit(step.slot, &self.sends, &self.receives)?;
            }
            Ok(())
        })?;
        self.link.finish()
    }

    /// A digest for an encoding pass to write. A pass without segments launches no kernel.
    pub(super) fn take_digest(&mut self) -> Option<DigestArgs> {
        if self.segments.is_empty() {
            None
        } else {
            self.link.take_digest()
        }
    }

    pub(super) fn encode(&mut self, slot: usize, key: Key) -> Result<()> {
        let digest = self.take_digest();
        self.engine.encode(slot, &self.segments, key, digest)
    }

    pub(super) fn reduce(&mut self, slot: usize, reduction: &Reduction) -> Result<()> {
        let guard = if reduction.output == Output::Codes {
            None
        } else {
            self.link.take_write_guard(slot)
        };
        self.engine.reduce(slot, &self.segments, reduction, guard)
    }

    pub(super) fn decode(&mut self, slot: usize) -> Result<()> {
        let guard = self.link.take_write_guard(slot);
        self.engine.decode(slot, &self.segments, guard)
    }

    pub(super) fn add_send(&mut self, peer: usize, payload: Payload) {
        if !payload.buffer.is_empty() {
            self.context
                .counters
                .add(payload.buffer.len(), payload.raw_bytes);
            self.sends.push(Message::new(peer, payload.buffer));
        }
    }

    pub(super) fn add_receive(&mut self, peer: usize, buffer: BufferRange) {
        if !buffer.is_empty() {
            self.receives.push(Message::new(peer, buffer));
        }
    }

    pub(super) fn post(&mut self, slot: usize) -> Result<()> {
        self.link.post(slot, &self.sends, &self.receives)
    }

    /// For messages of one slice each, whose receives are a whole slice's space apart.
    pub(super) fn post_speculatively(&mut self, slot: usize) -> Result<()> {
        let capacity_bytes = self.scratch.layout.max_slice_bytes;
        self.link
            .post_speculatively(slot, &self.sends, &self.receives, capacity_bytes)
    }

    /// Sends this rank's slice of `slices` to every other rank, and receives theirs. It uses the
    /// link's own all-gather if there is one and `prefers_native` is set.
    pub(super) fn post_all_gather(
        &mut self,
        slot: usize,
        slices: &PackedSlices<'_>,
        prefers_native: bool,
    ) -> Result<()> {
        let topology = self.context.topology;
        for peer in topology.peers() {
            self.add_send(peer, slices.get_payload(topology.rank));
            self.add_receive(peer, slices.get_payload(peer).buffer);
        }
        match self.link.as_collective_link().filter(|_| prefers_native) {
            Some(link) => link.all_gather(
                slot,
                slices.join_payloads(0..topology.size).buffer,
                &slices.list_parts(),
            ),
            None => self.post(slot),
        }
    }
}
