//! Compression alone, with no communicator.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::control::signature::{Signature, describe_difference};
use crate::engine::local::Allocation;
use crate::error::{Result, invalid};
use crate::format::Compression;
use crate::format::random::{Key, Stage};
use crate::plan::call::{Argument, to_plan_entries};
use crate::plan::{Plan, Segment};
use crate::policy::Formats;
use crate::tensor::{self, Device, Tensor, collect};

/// Compressed tensors, on the device that they came from.
pub struct Packed {
    /// What was packed. Only their shapes, types, names and formats still hold.
    arguments: Vec<Argument>,
    device: Device,
    allocation: Allocation,
}

impl Packed {
    /// The bytes of the codes and scales.
    pub fn nbytes(&self) -> usize {
        self.allocation.range().len()
    }
}

impl std::fmt::Debug for Packed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Packed({} tensors in {} bytes on {})",
            self.arguments.len(),
            self.nbytes(),
            self.device
        )
    }
}

fn to_arguments(
    tensors: &[Tensor<'_>],
    formats: impl IntoIterator<Item = Compression>,
) -> Vec<Argument> {
    tensors
        .iter()
        .zip(formats)
        .map(|(tensor, format)| Argument::new(tensor, format))
        .collect()
}

fn count_packed_bytes(plan: &Plan) -> usize {
    plan.split_for_kernels()
        .map(|slice| slice.total_bytes())
        .sum()
}

/// The segments of `plan`, with their codes and scales in `allocation`.
fn list_segments(plan: &Plan, allocation: &Allocation) -> Vec<Segment> {
    let mut unused = allocation.range();
    let mut segments = Vec::new();
    for slice in plan.split_for_kernels() {
        slice.push_segments(unused.take(slice.total_bytes()), &mut segments);
    }
    segments
}

/// Compresses tensors. On a GPU the work is enqueued on their stream.
///
/// ```
/// use halfwire::{Compression, compress, decompress};
///
/// let (values, mut back) = (vec![0.25f32; 1024], vec![0.0f32; 1024]);
/// let packed = compress([&values], Compression::Bf16)?;
/// assert_eq!(packed.nbytes(), 2048);
/// decompress(&packed, [&mut back])?;
/// assert_eq!(back, values);
/// # Ok::<(), halfwire::Error>(())
/// ```
pub fn compress<'a, 'f>(
    tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
    formats: impl Into<Formats<'f>>,
) -> Result<Packed> {
    static CALL_COUNT: AtomicU64 = AtomicU64::new(0);
    compress_seeded(tensors, formats, CALL_COUNT.fetch_add(1, Relaxed))
}

/// As [`compress`], where `seed` fixes int4's stochastic rounding.
pub fn compress_seeded<'a, 'f>(
    tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
    formats: impl Into<Formats<'f>>,
    seed: u64,
) -> Result<Packed> {
    let tensors = collect(tensors);
    let arguments = to_arguments(&tensors, formats.into().of_tensors(&tensors)?);
    let device = tensor::validate(&tensors, |_| false)?;
    let plan = Plan::new(to_plan_entries(&arguments));
    let allocation = Allocation::new(device, count_packed_bytes(&plan))?;
    let segments = list_segments(&plan, &allocation);
    let key = Key::new(seed, Stage::Source { rank: 0 });
    // SAFETY: the codes of `segments` lie in `allocation`, and their values in the borrowed `tensors`.
    unsafe { allocation.with_engine(device, |engine| engine.encode(0, &segments, key, None))? };
    Ok(Packed {
        arguments,
        device,
        allocation,
    })
}

/// Writes packed values to tensors of the shapes, types and device of those that were packed.
pub fn decompress<'a>(
    packed: &Packed,
    tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
) -> Result<()> {
    let tensors = collect(tensors);
    let device = tensor::validate(&tensors, |_| true)?;
    let formats = packed.arguments.iter().map(|argument| argument.format);
    let mut outputs = to_arguments(
        &tensors,
        formats.chain(std::iter::repeat(Compression::None)),
    );
    // Names must agree only where both sides have them.
    for (output, input) in outputs.iter_mut().zip(&packed.arguments) {
        if output.name.is_none() || input.name.is_none() {
            output.name.clone_from(&input.name);
        }
    }
    let expected = Signature::of_tensors(&packed.arguments);
    let actual = Signature::of_tensors(&outputs);
    if expected.digest() != actual.digest() {
        let difference = describe_difference(
            ("it was packed with", &expected.describe()),
            ("this call has", &actual.describe()),
        );
        invalid!(
            "the tensors do not fit the packed buffer; {}",
            difference.unwrap_or_default()
        );
    }
    match (packed.device, device) {
        (Device::Cpu, Device::Cpu) => {}
        (
            Device::Cuda {
                ordinal: expected, ..
            },
            Device::Cuda {
                ordinal: actual, ..
            },
        ) if expected == actual => {}
        (expected, actual) => {
            invalid!("the packed buffer is on {expected}, but the tensors are on {actual}")
        }
    }
    let segments = list_segments(&Plan::new(to_plan_entries(&outputs)), &packed.allocation);
    // SAFETY: the codes of `segments` lie in the allocation, and their values in the mutably borrowed
    // `tensors`.
    unsafe {
        packed
            .allocation
            .with_engine(device, |engine| engine.decode(0, &segments, None))
    }
}
