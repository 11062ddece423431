//! Builds operations from the arguments of the public calls.

use super::validation::{check_output, check_summable, count_gathered_values};
use crate::error::{Result, invalid};
use crate::format::Compression;
use crate::plan::call::{Argument, Direction, OpType};
use crate::plan::reduce::Reduce;
use crate::policy::Formats;
use crate::tensor::{self, Borrow, Device, Tensor, collect};

/// An operation that has not started, for [`Communicator::run`](super::Communicator::run) or
/// [`Scope::start`](super::Scope::start). The communicator's methods of the same names describe
/// each kind.
#[must_use]
pub struct Operation<'a> {
    pub(crate) op_type: OpType,
    pub(crate) arguments: Vec<Argument>,
    pub(crate) device: Device,
    /// Replaces the communicator's rounding counter in this operation.
    pub(crate) seed: Option<u64>,
    pub(crate) borrows: Vec<Borrow<'a>>,
}

impl<'a> Operation<'a> {
    /// Only the first tensors, those with `formats`, become arguments.
    fn new(
        op_type: OpType,
        tensors: Vec<Tensor<'a>>,
        formats: Vec<Compression>,
        is_written: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let device = tensor::validate(&tensors, is_written)?;
        let mut arguments = Vec::with_capacity(formats.len());
        let mut borrows = Vec::new();
        let mut formats = formats.into_iter();
        for Tensor {
            view,
            shape,
            name,
            borrow,
            ..
        } in tensors
        {
            arguments.extend(formats.next().map(|format| Argument {
                view,
                shape,
                name,
                format,
            }));
            if borrow.has_guard() {
                borrows.push(borrow);
            }
        }
        Ok(Self {
            op_type,
            arguments,
            device,
            seed: None,
            borrows,
        })
    }

    /// Rounds with `seed` in place of the communicator's rounding counter, which does not advance.
    #[doc(hidden)]
    pub fn with_seed(self, seed: Option<u64>) -> Self {
        Self { seed, ..self }
    }

    /// Waits for every rank.
    pub fn barrier() -> Self {
        Self {
            op_type: OpType::Barrier,
            arguments: Vec::new(),
            device: Device::Cpu,
            seed: None,
            borrows: Vec::new(),
        }
    }

    /// Replaces each tensor with its sum or mean over the ranks.
    pub fn all_reduce<'f>(
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        formats: impl Into<Formats<'f>>,
        reduce: Reduce,
    ) -> Result<Self> {
        let tensors = collect(tensors);
        let formats = formats.into().of_tensors(&tensors)?;
        check_summable(&tensors, &reduce)?;
        Self::new(OpType::AllReduce(reduce), tensors, formats, |_| true)
    }

    /// Writes this rank's rows of the sum or mean of `input` to `output`.
    pub fn reduce_scatter<'f>(
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        format: impl Into<Formats<'f>>,
        reduce: Reduce,
    ) -> Result<Self> {
        Self::reduce_scatter_all(vec![input.into()], vec![output.into()], format, reduce)
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) of each input to its output, as one operation.
    #[doc(hidden)]
    pub fn reduce_scatter_all<'f>(
        inputs: Vec<Tensor<'a>>,
        outputs: Vec<Tensor<'a>>,
        formats: impl Into<Formats<'f>>,
        reduce: Reduce,
    ) -> Result<Self> {
        let input_count = inputs.len();
        if outputs.len() != input_count {
            invalid!(
                "reduce_scatter: got {} outputs, expected {input_count} (one per input)",
                outputs.len()
            );
        }
        let formats = formats.into().of_tensors(&inputs)?;
        check_summable(&inputs, &reduce)?;
        for (input, output) in inputs.iter().zip(&outputs) {
            check_output(input, output)?;
        }
        let op_type = OpType::ReduceScatter {
            reduce,
            outputs: outputs.iter().map(|output| output.view.clone()).collect(),
        };
        let mut tensors = inputs;
        tensors.extend(outputs);
        Self::new(op_type, tensors, formats, |index| index >= input_count)
    }

    /// Writes all ranks' rows to `output`. `rows` has each rank's count, as
    /// [`row_counts`](super::Communicator::row_counts) gives them.
    pub fn all_gather<'f>(
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        rows: &[usize],
        format: impl Into<Formats<'f>>,
    ) -> Result<Self> {
        let input = input.into();
        let mut output = output.into();
        let formats = format.into().of_tensors(std::slice::from_ref(&input))?;
        check_output(&input, &output)?;
        let row_len = input.shape.row_len();
        if count_gathered_values(rows, row_len)? != output.view.len {
            invalid!(
                "the output has {} values, which is not {rows:?} rows of {row_len}",
                output.view.len
            );
        }
        output.name.clone_from(&input.name);
        output.shape = input.shape.with_row_count(rows.iter().sum());
        let op_type = OpType::AllGather {
            input: input.view.clone(),
            row_counts: rows.to_vec(),
        };
        Self::new(op_type, vec![output, input], formats, |index| index == 0)
    }

    /// Replaces each tensor with the one of rank `root`.
    pub fn broadcast<'f>(
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        root: usize,
        formats: impl Into<Formats<'f>>,
    ) -> Result<Self> {
        let tensors = collect(tensors);
        let formats = formats.into().of_tensors(&tensors)?;
        Self::new(OpType::Broadcast { root }, tensors, formats, |_| true)
    }

    /// Posts all of a group's sends and receives together.
    pub fn group(mut group: Group<'a>) -> Result<Self> {
        // The sort is stable, so each peer's tensors stay in order.
        group.transfers.sort_by_key(|(direction, ..)| *direction);
        let (directions, tensors, formats): (Vec<_>, Vec<_>, Vec<_>) =
            group.transfers.into_iter().collect();
        Self::new(
            OpType::Group(directions.clone()),
            tensors,
            formats,
            |index| matches!(directions[index], Direction::From(_)),
        )
    }
}

/// Sends and receives that are posted together, so that their order cannot deadlock.
///
/// Tensors between two ranks match in the order in which they were added.
#[derive(Default)]
pub struct Group<'a> {
    transfers: Vec<(Direction, Tensor<'a>, Compression)>,
}

impl<'a> Group<'a> {
    /// Adds tensors for rank `to`, which may be this one.
    pub fn send<'f>(
        &mut self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        to: usize,
        formats: impl Into<Formats<'f>>,
    ) -> Result<()> {
        self.add(Direction::To(to), collect(tensors), formats.into())
    }

    /// Adds tensors to fill from rank `source`, in the formats that it sends them in.
    pub fn recv<'f>(
        &mut self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        source: usize,
        formats: impl Into<Formats<'f>>,
    ) -> Result<()> {
        self.add(Direction::From(source), collect(tensors), formats.into())
    }

    /// Adds all of another group's transfers.
    #[doc(hidden)]
    pub fn append(&mut self, other: Self) {
        self.transfers.extend(other.transfers);
    }

    fn add(
        &mut self,
        direction: Direction,
        tensors: Vec<Tensor<'a>>,
        formats: Formats<'_>,
    ) -> Result<()> {
        let formats = formats.of_tensors(&tensors)?;
        let transfers = tensors.into_iter().zip(formats);
        self.transfers
            .extend(transfers.map(|(tensor, format)| (direction, tensor, format)));
        Ok(())
    }
}
