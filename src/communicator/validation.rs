//! Checks of an operation's arguments. A failure leaves the data and the communicator unchanged.

use crate::control::signature::{Signature, describe_difference};
use crate::error::{Error, Result, invalid};
use crate::plan::call::{Argument, Call, Direction, OpType};
use crate::plan::reduce::Reduce;
use crate::plan::topology::split_rows;
use crate::tensor::{DType, Tensor, describe_tensor};

/// No address space holds more values.
const MAX_GATHERED_LEN: usize = 1 << 48;

/// The number of values in all ranks' rows. `row_counts` may come from other ranks.
pub(super) fn count_gathered_values(row_counts: &[usize], row_len: usize) -> Result<usize> {
    let row_count = row_counts
        .iter()
        .try_fold(0usize, |total, &count| total.checked_add(count));
    match row_count.and_then(|count| count.checked_mul(row_len)) {
        Some(len) if len < MAX_GATHERED_LEN => Ok(len),
        _ => invalid!("{row_counts:?} rows of {row_len} values are too many to gather"),
    }
}

/// Checks that `output` can hold rows of `input`. The caller checks the number of rows.
pub(super) fn check_output(input: &Tensor<'_>, output: &Tensor<'_>) -> Result<()> {
    if input.view.dtype != output.view.dtype {
        return Err(Error::WrongType(format!(
            "the input is {}, but the output is {}",
            input.view.dtype, output.view.dtype
        )));
    }
    let row_len = input.shape.row_len();
    if output.view.len > 0 && output.view.len.is_multiple_of(row_len) {
        let expected = input.shape.with_row_count(output.view.len / row_len);
        if !expected.fits(&output.shape) {
            invalid!(
                "the output has shape {}, expected {expected} or one dimension",
                output.shape
            );
        }
    }
    Ok(())
}

pub(super) fn check_summable(tensors: &[Tensor<'_>], reduce: &Reduce) -> Result<()> {
    if !(reduce.scale as f32).is_finite() {
        invalid!("scale must be a finite float32, not {}", reduce.scale);
    }
    for (index, Tensor { view, name, .. }) in tensors.iter().enumerate() {
        let dtype = view.dtype;
        match dtype {
            DType::F32 | DType::F16 | DType::Bf16 | DType::F64 => {}
            DType::Bool | DType::F8 => {
                return Err(Error::WrongType(format!(
                    "{} is {dtype}, which cannot be summed: use float32, float16, bfloat16, \
                     float64 or an integer type",
                    describe_tensor(name.as_deref(), index)
                )));
            }
            _ if reduce.divides_by_rank_count || reduce.scale != 1.0 => invalid!(
                "{} is {dtype}, so a mean or a scale would not be exact: use op=\"sum\" with no \
                 scale, or a float type",
                describe_tensor(name.as_deref(), index)
            ),
            _ => {}
        }
    }
    Ok(())
}

/// The checks that depend on this `rank` and on the communicator's `size`.
pub(super) fn check_rank_arguments(call: &Call, rank: usize, size: usize) -> Result<()> {
    let check_rank_in_range = |role: &str, rank: usize| {
        if rank >= size {
            invalid!(
                "the {role} is rank {rank}, but the ranks are 0 to {}",
                size - 1
            );
        }
        Ok(())
    };
    match &call.op_type {
        OpType::Broadcast { root } => check_rank_in_range("root", *root)?,
        OpType::Group(directions) => {
            directions
                .iter()
                .try_for_each(|direction| check_rank_in_range("peer", direction.peer()))?;
            check_sends_to_self(call, rank)?;
        }
        OpType::ReduceScatter { outputs, .. } => {
            for (Argument { shape, .. }, output) in call.arguments.iter().zip(outputs) {
                let row_count = split_rows(shape.row_count(), rank, size).len();
                let row_len = shape.row_len();
                if output.len != row_count * row_len {
                    invalid!(
                        "the output has {} values, but rank {rank} gets {row_count} rows of {row_len}",
                        output.len
                    );
                }
            }
        }
        OpType::AllGather { input, row_counts } => {
            let row_len = call.arguments[0].shape.row_len();
            if row_counts.len() != size {
                invalid!(
                    "all_gather: len(rows) is {}, expected {size} (the number of ranks)",
                    row_counts.len()
                );
            }
            if row_counts[rank] * row_len != input.len {
                invalid!(
                    "all_gather: rows[{rank}] is {}, but this rank's input has {} values in rows of {row_len}",
                    row_counts[rank],
                    input.len
                );
            }
        }
        _ => {}
    }
    Ok(())
}

fn check_sends_to_self(call: &Call, rank: usize) -> Result<()> {
    let sent = Signature::of_tensors(call.select_arguments(Direction::To(rank)));
    let received = Signature::of_tensors(call.select_arguments(Direction::From(rank)));
    if sent.digest() != received.digest() {
        let difference = describe_difference(
            ("the sends have", &sent.describe()),
            ("the receives have", &received.describe()),
        );
        invalid!(
            "a rank's sends to itself must match its receives from itself, in one group; {}",
            difference.unwrap_or_default()
        );
    }
    Ok(())
}
