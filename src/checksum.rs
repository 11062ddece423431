//! Tensor checksums, with which the training wrappers detect ranks that differ.

use crate::buffer::BufferRange;
use crate::engine::local::with_engine;
use crate::error::{Result, invalid};
use crate::format::Compression;
use crate::format::checksum::SEGMENT_LEN;
use crate::plan::{PlanEntry, Segment};
use crate::tensor::{self, DType, Tensor};

/// Adds a checksum of each of `tensors` to its element of `checksums`, which is on the same device.
/// It is 0 for zeros, and depends on every bit and on its position. On a GPU the work is enqueued on
/// the tensors' stream.
pub fn add_checksums<'a>(mut tensors: Vec<Tensor<'a>>, checksums: Tensor<'a>) -> Result<()> {
    let tensor_count = tensors.len();
    let output = checksums.view.clone();
    let is_aligned_slice =
        output.strided.is_none() && output.address.is_multiple_of(size_of::<i64>());
    if output.dtype != DType::I64 || output.len != tensor_count || !is_aligned_slice {
        invalid!("checksums must be {tensor_count} contiguous int64 values, one for each tensor");
    }
    tensors.push(checksums);
    let device = tensor::validate(&tensors, |index| index == tensor_count)?;
    // SAFETY: the range is that of `checksums`, which is contiguous.
    let mut unused =
        unsafe { BufferRange::from_raw_parts(output.address, tensor_count * size_of::<i64>()) };
    let mut segments = Vec::with_capacity(tensor_count);
    for Tensor { view, .. } in &tensors[..tensor_count] {
        let checksum = unused.take(size_of::<i64>());
        segments.extend((0..view.len).step_by(SEGMENT_LEN).map(|position| Segment {
            entry: PlanEntry {
                view: view.slice(position..view.len.min(position + SEGMENT_LEN)),
                format: Compression::None,
                id: 0,
            },
            position,
            codes: checksum,
            scales: BufferRange::EMPTY,
        }));
    }
    // SAFETY: `segments` point only to the borrowed `tensors`, of which `validate` has checked that the
    // last is writable and overlaps no other.
    unsafe { with_engine(device, |engine| engine.add_checksums(&segments)) }
}
