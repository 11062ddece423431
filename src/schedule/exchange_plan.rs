//! Describes all-gather, broadcast and groups of sends and receives in one way: as lists of tensors
//! that one rank encodes and others decode.
//!
//! A rank that is among the readers of its own tensors decodes them too, so all hold the same bits.

use super::context::CallContext;
use crate::format::Compression;
use crate::format::random::{Key, Stage};
use crate::plan::call::{Direction, to_plan_entries};
use crate::plan::{Plan, Segment, Slice};
use crate::tensor::view::View;

/// Tensors that move from one rank to others, one slice in each chunk.
pub(super) struct TensorTransfer {
    /// This rank's end of the transfer.
    plan: Plan,
    slice_count: usize,
    pub source: usize,
    /// The only rank that reads the tensors, or `None` if all do.
    pub destination: Option<usize>,
}

impl TensorTransfer {
    fn new(plan: Plan, source: usize, destination: Option<usize>, max_slice_bytes: usize) -> Self {
        Self {
            slice_count: plan.count_slices(max_slice_bytes),
            plan,
            source,
            destination,
        }
    }

    /// It is empty once the transfer has ended.
    pub fn get_slice(&self, chunk: usize) -> Slice<'_> {
        self.plan.slice(chunk, self.slice_count)
    }

    pub fn is_active_in(&self, chunk: usize) -> bool {
        chunk < self.slice_count
    }

    /// The ranks that read the tensors, except for the source, in order.
    pub fn list_readers(&self, rank_count: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        let source = self.source;
        let readers = self
            .destination
            .map_or(0..rank_count, |rank| rank..rank + 1);
        readers.filter(move |&rank| rank != source)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pattern {
    AllGather,
    Broadcast,
    PointToPoint,
}

pub(super) struct ExchangePlan {
    pub pattern: Pattern,
    /// In the order of their destinations.
    pub outgoing: Vec<TensorTransfer>,
    /// In the order of their sources.
    pub incoming: Vec<TensorTransfer>,
    pub key: Key,
}

impl ExchangePlan {
    pub fn for_all_gather(
        context: CallContext<'_>,
        input: &View,
        row_counts: &[usize],
        max_slice_bytes: usize,
    ) -> Self {
        let output = context
            .call
            .list_plan_entries()
            .next()
            .expect("the argument is the output");
        let row_len = context.call.arguments[0].shape.row_len();
        let to_transfer =
            |entry, source| TensorTransfer::new(Plan::new([entry]), source, None, max_slice_bytes);
        let mut end_row = 0;
        let incoming = row_counts.iter().enumerate().map(|(source, &row_count)| {
            end_row += row_count;
            to_transfer(
                output.select_rows(end_row - row_count..end_row, row_len, source),
                source,
            )
        });
        Self {
            pattern: Pattern::AllGather,
            incoming: incoming.collect(),
            outgoing: vec![to_transfer(
                output.with_view(input.clone()),
                context.topology.rank,
            )],
            key: context.get_source_key(),
        }
    }

    pub fn for_broadcast(context: CallContext<'_>, root: usize, max_slice_bytes: usize) -> Self {
        let plan = Plan::new(context.call.list_plan_entries());
        let to_transfer = |plan| TensorTransfer::new(plan, root, None, max_slice_bytes);
        Self {
            pattern: Pattern::Broadcast,
            outgoing: Vec::from_iter(
                (context.topology.rank == root).then(|| to_transfer(plan.clone())),
            ),
            incoming: vec![to_transfer(plan)],
            key: context.get_source_key(),
        }
    }

    /// All tensors with the same direction form one transfer.
    pub fn for_group(
        context: CallContext<'_>,
        directions: &[Direction],
        max_slice_bytes: usize,
    ) -> Self {
        let rank = context.topology.rank;
        let mut outgoing = Vec::new();
        let mut incoming = Vec::new();
        for direction in directions.chunk_by(PartialEq::eq).map(|equal| equal[0]) {
            let plan = Plan::new(to_plan_entries(context.call.select_arguments(direction)));
            match direction {
                Direction::To(peer) => {
                    outgoing.push(TensorTransfer::new(plan, rank, Some(peer), max_slice_bytes))
                }
                Direction::From(peer) => {
                    incoming.push(TensorTransfer::new(plan, peer, Some(rank), max_slice_bytes))
                }
            }
        }
        let key = context.get_key(Stage::Send {
            rank,
            group_index: context.call.group_index,
        });
        Self {
            pattern: Pattern::PointToPoint,
            outgoing,
            incoming,
            key,
        }
    }

    pub fn count_chunks(&self) -> usize {
        let transfers = self.outgoing.iter().chain(&self.incoming);
        transfers
            .map(|transfer| transfer.slice_count)
            .fold(0, usize::max)
    }

    /// Removes the segments whose decoding would change nothing: a broadcast's uncompressed tensors
    /// on its root.
    pub fn remove_unchanged_segments(&self, segments: &mut Vec<Segment>) {
        if self.pattern == Pattern::Broadcast && !self.outgoing.is_empty() {
            segments.retain(|segment| segment.entry.format != Compression::None);
        }
    }
}
