//! Runs an engine on a caller's tensors and a buffer of its own, with no other rank involved.

use std::mem::MaybeUninit;

use cudarc::driver::result;
use fearless_simd::Level;

use super::cpu::CpuEngine;
use super::cuda::{CudaEngine, Kernels};
use super::{Engine, ErrorSums};
use crate::buffer::BufferRange;
use crate::error::{Result, try_allocate};
use crate::format::random::Key;
use crate::format::{Compression, TILE};
use crate::plan::{PlanEntry, Segment};
use crate::sys::cuda::memory::{CachedDeviceBuffer, PooledMemory};
use crate::sys::cuda::{Context, DriverResult, Stream};
use crate::tensor::Device;

/// The values that are measured in all formats before the next ones, so that they stay in the CPU's
/// cache.
const CPU_MEASURE_LEN: usize = 256 * TILE;

/// The values of one segment, which kernels count in 31 bits.
const GPU_MEASURE_LEN: usize = 1 << 28;

/// Uninitialized memory on the device of some tensors.
pub(crate) enum Allocation {
    Host {
        range: BufferRange,
        _memory: Vec<MaybeUninit<u128>>,
    },
    Gpu(PooledMemory),
}

impl Allocation {
    pub fn new(device: Device, byte_count: usize) -> Result<Self> {
        let Device::Cuda { ordinal, stream } = device else {
            let mut memory = try_allocate(byte_count.div_ceil(size_of::<u128>()))?;
            // SAFETY: the capacity of `memory` is at least `byte_count`.
            let range =
                unsafe { BufferRange::from_raw_parts(memory.as_mut_ptr() as usize, byte_count) };
            return Ok(Self::Host {
                range,
                _memory: memory,
            });
        };
        let context = Context::get(ordinal)?;
        let _context_guard = context.enter()?;
        Stream(stream).check_not_capturing()?;
        PooledMemory::new(context, byte_count, Stream(stream)).map(Self::Gpu)
    }

    pub fn range(&self) -> BufferRange {
        match self {
            Self::Host { range, .. } | Self::Gpu(PooledMemory { range, .. }) => *range,
        }
    }

    /// Calls `run_pass` with an engine on `device`, which is the allocation's apart from its stream.
    ///
    /// # Safety
    ///
    /// The segments of `run_pass` must have their codes and scales in this allocation, and their
    /// values must satisfy the [engine contract](super).
    pub unsafe fn with_engine(
        &self,
        device: Device,
        run_pass: impl FnOnce(&mut dyn Engine) -> Result<()>,
    ) -> Result<()> {
        let run_in_stream_order = |engine: &mut dyn Engine| match self {
            Self::Host { .. } => run_pass(engine),
            Self::Gpu(memory) => memory.use_on(device.stream(), || run_pass(engine)),
        };
        // SAFETY: `self` is borrowed during a pass on the CPU, and on a GPU `use_on` orders its freeing
        // after the pass.
        unsafe { with_engine(device, run_in_stream_order) }
    }
}

/// Calls `run_pass` with an engine on `device`, and on a GPU with its context current.
///
/// # Safety
///
/// The segments of `run_pass` must satisfy the [engine contract](super).
pub(crate) unsafe fn with_engine(
    device: Device,
    run_pass: impl FnOnce(&mut dyn Engine) -> Result<()>,
) -> Result<()> {
    let Device::Cuda { ordinal, .. } = device else {
        // SAFETY: only `run_pass` uses the engine.
        return run_pass(&mut unsafe { CpuEngine::new(Level::new()) });
    };
    let context = Context::get(ordinal)?;
    let _context_guard = context.enter()?;
    device.stream().check_not_capturing()?;
    // SAFETY: only `run_pass` uses the engine, and the tensors' stream is live during the call.
    run_pass(&mut unsafe { CudaEngine::new(Kernels::get(context)?, [device.stream(); 2]) })
}

/// Measures every format on each of `entries`, and waits for the results.
///
/// # Safety
///
/// The views of `entries` must be readable on `device` until the call returns.
pub(crate) unsafe fn measure(
    device: Device,
    entries: &[PlanEntry],
    key: Key,
) -> Result<Vec<ErrorSums>> {
    let mut all_sums = vec![ErrorSums::default(); entries.len()];
    let Device::Cuda { ordinal, stream } = device else {
        // SAFETY: the range is that of `all_sums`, which nothing else uses during the passes.
        let (mut engine, sums_buffer) = unsafe {
            let range = BufferRange::from_raw_parts(
                all_sums.as_mut_ptr() as usize,
                size_of_val(&all_sums[..]),
            );
            (CpuEngine::new(Level::new()), range)
        };
        accumulate_errors(&mut engine, entries, key, sums_buffer, CPU_MEASURE_LEN)?;
        return Ok(all_sums);
    };
    let context = Context::get(ordinal)?;
    let stream = Stream(stream);
    let _context_guard = context.enter()?;
    stream.check_not_capturing()?;
    let device_buffer = CachedDeviceBuffer::new(context, stream)?;
    // SAFETY: `device_buffer` is dropped only after the stream has been synchronized.
    let mut engine = unsafe { CudaEngine::new(Kernels::get(context)?, [stream; 2]) };
    let batch_len = CachedDeviceBuffer::BYTES / size_of::<ErrorSums>();
    for (entries, sums) in entries
        .chunks(batch_len)
        .zip(all_sums.chunks_mut(batch_len))
    {
        let sums_buffer = device_buffer.range().prefix(size_of_val(sums));
        let address = sums_buffer.address() as _;
        // SAFETY: this writes exactly `sums_buffer`.
        unsafe { result::memset_d8_async(address, 0, sums_buffer.len(), stream.raw()) }
            .with_function_name("cuMemsetD8Async")?;
        accumulate_errors(&mut engine, entries, key, sums_buffer, GPU_MEASURE_LEN)?;
        // SAFETY: `sums_buffer` is as long as `sums`, which is not read before the synchronization.
        unsafe { result::memcpy_dtoh_async(sums, address, stream.raw()) }
            .with_function_name("cuMemcpyDtoHAsync")?;
        stream.synchronize()?;
    }
    Ok(all_sums)
}

/// Adds each entry's errors to its `ErrorSums` in `sums_buffer`, `max_len` values at a time.
fn accumulate_errors(
    engine: &mut impl Engine,
    entries: &[PlanEntry],
    key: Key,
    mut sums_buffer: BufferRange,
    max_len: usize,
) -> Result<()> {
    for entry in entries {
        let sums = sums_buffer.take(size_of::<ErrorSums>());
        let dtype = entry.view.dtype;
        let len = entry.view.len;
        let formats = Compression::ALL
            .into_iter()
            .filter(|&format| dtype.sums_in_f32() && format.for_dtype(dtype) == format);
        for position in (0..len).step_by(max_len) {
            let view = entry.view.slice(position..len.min(position + max_len));
            let to_segment = |format| Segment {
                entry: PlanEntry {
                    format,
                    ..entry.with_view(view.clone())
                },
                position,
                codes: sums,
                scales: BufferRange::EMPTY,
            };
            engine.measure(&formats.clone().map(to_segment).collect::<Vec<_>>(), key)?;
        }
    }
    Ok(())
}
