//! One validated call, without borrows: what backends execute and ranks compare.

use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::xxh3_64;

use super::layout::PlanEntry;
use super::reduce::Reduce;
use super::topology::list_peers;
use crate::config::route::GpuOperation;
use crate::format::Compression;
use crate::tensor::view::View;
use crate::tensor::{Device, Shape, Tensor, overlap};

/// One tensor of a call.
#[derive(Clone, Debug)]
pub(crate) struct Argument {
    pub view: View,
    pub shape: Shape,
    pub name: Option<String>,
    /// As the caller chose it, before [`Compression::for_dtype`].
    pub format: Compression,
}

impl Argument {
    pub fn new(tensor: &Tensor<'_>, format: Compression) -> Self {
        Self {
            view: tensor.view.clone(),
            shape: tensor.shape.clone(),
            name: tensor.name.clone(),
            format,
        }
    }
}

/// The plan entries of a list of arguments.
pub(crate) fn to_plan_entries(arguments: &[Argument]) -> impl Iterator<Item = PlanEntry> {
    arguments.iter().zip(0..).map(|(argument, index)| {
        let format = argument.format.for_dtype(argument.view.dtype);
        // A name keeps a tensor's random numbers the same however calls are bucketed.
        let name = argument.name.as_ref().filter(|_| format.is_stochastic());
        PlanEntry {
            view: argument.view.clone(),
            format,
            id: name.map_or(index, |name| xxh3_64(name.as_bytes())),
        }
    })
}

/// Where one tensor of a group is sent to, or received from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    To(usize),
    From(usize),
}

impl Direction {
    pub fn peer(self) -> usize {
        let (Self::To(peer) | Self::From(peer)) = self;
        peer
    }
}

#[derive(Clone, Debug)]
pub(crate) enum OpType {
    Barrier,
    /// Sets the GPUs up, and transfers nothing.
    ConnectGpu,
    /// Compares the arguments of `measure` between the ranks, and transfers nothing.
    Measure,
    /// Sets `row_counts` to every rank's `row_count`. The argument describes one row.
    CountRows {
        row_count: usize,
        row_counts: Arc<OnceLock<Vec<usize>>>,
    },
    AllReduce(Reduce),
    /// The arguments are the inputs, each of which has one of `outputs`.
    ReduceScatter {
        reduce: Reduce,
        outputs: Vec<View>,
    },
    /// The argument is the output.
    AllGather {
        input: View,
        row_counts: Vec<usize>,
    },
    Broadcast {
        root: usize,
    },
    /// Sends and receives, with the direction of each argument. Both are sorted by direction.
    Group(Vec<Direction>),
}

#[derive(Debug)]
pub(crate) struct Call {
    pub op_type: OpType,
    pub arguments: Vec<Argument>,
    pub device: Device,
    /// The number of earlier collectives.
    pub collective_index: u64,
    /// The number of earlier groups since the rounding counter last changed.
    pub group_index: u64,
    /// The seed of stochastic rounding.
    pub seed: u64,
    /// Whether `ncclAllReduce` adds the codes of the f32 tensors.
    pub sums_on_wire: bool,
}

impl Call {
    /// The operation's name in messages and profiles.
    pub fn name(&self) -> &'static str {
        match &self.op_type {
            OpType::Barrier => "barrier",
            OpType::ConnectGpu => "GPU set-up",
            OpType::Measure => "measure",
            OpType::CountRows { .. } => "all_gather (counting rows)",
            OpType::AllReduce(_) => "all_reduce",
            OpType::ReduceScatter { .. } => "reduce_scatter",
            OpType::AllGather { .. } => "all_gather",
            OpType::Broadcast { .. } => "broadcast",
            OpType::Group(directions) => match directions[..] {
                [] | [.., Direction::To(_)] => "send",
                [Direction::From(_), ..] => "recv",
                _ => "a group of send and recv",
            },
        }
    }

    /// The operation whose route applies, if the call transfers GPU tensors.
    pub fn gpu_operation(&self) -> Option<GpuOperation> {
        match self.op_type {
            _ if self.device == Device::Cpu => None,
            OpType::Barrier | OpType::ConnectGpu | OpType::Measure | OpType::CountRows { .. } => {
                None
            }
            OpType::AllReduce(_) => Some(GpuOperation::AllReduce),
            OpType::ReduceScatter { .. } => Some(GpuOperation::ReduceScatter),
            OpType::AllGather { .. } => Some(GpuOperation::AllGather),
            OpType::Broadcast { .. } => Some(GpuOperation::Broadcast),
            OpType::Group(_) => Some(GpuOperation::SendRecv),
        }
    }

    /// Whether every rank takes part.
    pub fn is_collective(&self) -> bool {
        !matches!(self.op_type, OpType::Group(_))
    }

    /// The other ranks that take part, in order.
    pub fn list_peers(&self, rank: usize, size: usize) -> Vec<usize> {
        let OpType::Group(directions) = &self.op_type else {
            return list_peers(rank, size).collect();
        };
        let mut peers: Vec<_> = directions
            .iter()
            .map(|direction| direction.peer())
            .collect();
        peers.sort_unstable();
        peers.dedup();
        peers.retain(|&peer| peer != rank);
        peers
    }

    /// All tensors that the call reads or writes.
    fn list_views(&self) -> impl Iterator<Item = &View> {
        let other_views = match &self.op_type {
            OpType::ReduceScatter { outputs, .. } => outputs,
            OpType::AllGather { input, .. } => std::slice::from_ref(input),
            _ => &[],
        };
        self.arguments
            .iter()
            .map(|argument| &argument.view)
            .chain(other_views)
    }

    /// Whether the call shares memory with `earlier`, and so must not overlap it in time.
    pub fn may_depend_on(&self, earlier: &Self) -> bool {
        let written = earlier.list_views().map(|view| (view, true));
        overlap::find(written.chain(self.list_views().map(|view| (view, false)))).is_some()
    }

    pub fn list_plan_entries(&self) -> impl Iterator<Item = PlanEntry> {
        to_plan_entries(&self.arguments)
    }

    /// The arguments of a group that have this `direction`.
    pub fn select_arguments(&self, direction: Direction) -> &[Argument] {
        let OpType::Group(directions) = &self.op_type else {
            return &[];
        };
        let start = directions.partition_point(|other| *other < direction);
        let end = directions.partition_point(|other| *other <= direction);
        &self.arguments[start..end]
    }
}
