//! The schedule of all-gather, broadcast, send and receive over messages.
//!
//! 1. Encode the next slice of each outgoing transfer, and send it.
//! 2. Decode the next slice of each incoming transfer.
//!
//! Without a native broadcast, slices move down a binary tree, which takes one more phase. A rank then
//! sends the encoded bytes at most twice.

use super::exchange_plan::{ExchangePlan, Pattern};
use super::executor::{Executor, Phase};
use super::link::MessageLink;
use super::packed::{PackedSlices, Payload};
use super::pipeline::Step;
use crate::engine::Engine;
use crate::error::Result;

/// A binary tree over all ranks. The root is node 0, and the children of node i are 2i+1 and 2i+2.
struct Tree {
    root: usize,
    size: usize,
    /// This rank's node.
    node: usize,
}

impl Tree {
    fn parent(&self) -> Option<usize> {
        self.node
            .checked_sub(1)
            .map(|node| (node / 2 + self.root) % self.size)
    }

    fn children(&self) -> impl Iterator<Item = usize> {
        (2 * self.node + 1..self.size)
            .take(2)
            .map(|node| (node + self.root) % self.size)
    }
}

impl<E: Engine, L: MessageLink> Executor<'_, E, L> {
    /// The most bytes of one slice of a broadcast. A native one takes the whole buffer.
    pub(super) fn max_broadcast_slice_bytes(&mut self) -> usize {
        let layout = self.scratch.layout;
        if self.link.as_collective_link().is_some() {
            layout.buffer_bytes()
        } else {
            layout.max_slice_bytes
        }
    }

    pub(super) fn run_exchange(&mut self, plan: &ExchangePlan) -> Result<()> {
        let has_collectives = self.link.as_collective_link().is_some();
        let phases: &[Phase<Self, ExchangePlan>] = match plan.pattern {
            Pattern::PointToPoint => &[Self::send_and_receive, Self::decode_incoming],
            Pattern::AllGather => &[Self::gather_from_all, Self::decode_incoming],
            Pattern::Broadcast if has_collectives => {
                &[Self::broadcast_natively, Self::decode_incoming]
            }
            Pattern::Broadcast => &[
                Self::receive_from_parent,
                Self::send_to_children,
                Self::decode_incoming,
            ],
        };
        self.run_phases(plan, plan.count_chunks(), phases)
    }

    fn pack_incoming<'p>(&self, plan: &'p ExchangePlan, step: Step) -> PackedSlices<'p> {
        let slices = plan
            .incoming
            .iter()
            .map(|transfer| transfer.get_slice(step.chunk));
        PackedSlices::new(self.scratch.recv_buffer(step.slot), slices)
    }

    /// Encodes the outgoing slices, and adds the sends of those that have one other destination. A
    /// slice that this rank reads too is encoded where it will be decoded. Returns the incoming slices.
    fn encode_outgoing<'p>(
        &mut self,
        plan: &'p ExchangePlan,
        step: Step,
    ) -> Result<PackedSlices<'p>> {
        let rank = self.context.topology.rank;
        let incoming = self.pack_incoming(plan, step);
        let mut send_buffer = self.scratch.send_buffer(step.slot);
        for transfer in &plan.outgoing {
            let slice = transfer.get_slice(step.chunk);
            let buffer = match transfer
                .destination
                .filter(|&destination| destination != rank)
            {
                Some(peer) => {
                    let payload = Payload::new(&slice, send_buffer.take(slice.total_bytes()));
                    self.add_send(peer, payload);
                    payload.buffer
                }
                None => {
                    incoming
                        .get_payload(plan.incoming.partition_point(|other| other.source < rank))
                        .buffer
                }
            };
            slice.push_segments(buffer, &mut self.segments);
        }
        self.encode(step.slot, plan.key)?;
        Ok(incoming)
    }

    fn send_and_receive(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let incoming = self.encode_outgoing(plan, step)?;
        for (index, transfer) in plan.incoming.iter().enumerate() {
            if transfer.source != self.context.topology.rank {
                self.add_receive(transfer.source, incoming.get_payload(index).buffer);
            }
        }
        self.post(step.slot)
    }

    fn gather_from_all(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let incoming = self.encode_outgoing(plan, step)?;
        self.post_all_gather(step.slot, &incoming, true)
    }

    fn build_tree(&self, plan: &ExchangePlan) -> Tree {
        let topology = self.context.topology;
        let root = plan.incoming[0].source;
        Tree {
            root,
            size: topology.size,
            node: (topology.rank + topology.size - root) % topology.size,
        }
    }

    fn broadcast_natively(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let buffer = self.encode_outgoing(plan, step)?.get_payload(0).buffer;
        let tree = self.build_tree(plan);
        // In NCCL's ring, every rank but the last sends the bytes once.
        self.context.count_sent(
            &plan.incoming[0].get_slice(step.chunk),
            usize::from(tree.node + 1 < tree.size),
        );
        let link = self
            .link
            .as_collective_link()
            .expect("`run_exchange` has checked the link");
        link.broadcast(step.slot, buffer, tree.root)
    }

    fn receive_from_parent(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let incoming = self.encode_outgoing(plan, step)?;
        if let Some(parent) = self.build_tree(plan).parent() {
            self.add_receive(parent, incoming.get_payload(0).buffer);
        }
        self.post(step.slot)
    }

    fn send_to_children(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        let payload = self.pack_incoming(plan, step).get_payload(0);
        for child in self.build_tree(plan).children() {
            self.add_send(child, payload);
        }
        self.post(step.slot)
    }

    fn decode_incoming(&mut self, plan: &ExchangePlan, step: Step) -> Result<()> {
        self.pack_incoming(plan, step)
            .push_segments(0..plan.incoming.len(), &mut self.segments);
        plan.remove_unchanged_segments(&mut self.segments);
        self.decode(step.slot)
    }
}
