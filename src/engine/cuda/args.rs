//! The kernels' arguments and launch geometry. `kernels/args.cuh` declares the same structs.
//!
//! The segments are passed by value with the launch, so there is no table to upload or keep alive.

use crate::engine::guard::{DigestArgs, WriteGuardArgs};
use crate::format::random::Key;
use crate::plan::Segment;
use crate::sys::cuda::layout::cuda_struct;
use crate::sys::cuda::pointer::DevicePointer;
use crate::tensor::view::{Dim, MAX_DIMS};

/// The threads of a thread block.
pub(super) const THREADS: usize = 128;

/// The rows of 128 values that a warp encodes or decodes, and that it reduces.
pub(super) const CODE_ROWS: usize = 4;
pub(super) const REDUCE_ROWS: usize = 2;

/// The tiles whose scales a warp compares.
pub(super) const RESCALE_TILES: usize = 16;

/// As many as fit in the 4 KiB of arguments that every driver allows.
pub(super) const MAX_SEGMENTS: usize = 94;

const _: () = assert!(size_of::<LaunchArgs>() <= 4096);

cuda_struct! {
    #[derive(Clone, Copy, Default)]
    pub(super) struct SegmentArgs {
        values: DevicePointer<u8>,
        codes: DevicePointer<u8>,
        scales_offset: i32,
        len: u32,
        first_block: u32,
        random_index: u32,
        local_random_index: u32,
        format: u8,
        dtype: u8,
        value_bytes: u8,
        is_strided: bool,
    }
}

cuda_struct! {
    /// What all segments of a pass share. `kernels/args.cuh` describes the fields.
    #[derive(Clone, Copy, Default)]
    pub(super) struct PassArgs {
        pub digest: DigestArgs,
        pub guard: WriteGuardArgs,
        pub copy_offset: isize,
        pub copy_stride: usize,
        pub scale: f64,
        pub copy_count: u32,
        pub local_index: u32,
        pub rounds_local_values: u32,
        pub divisor: u32,
        pub output: u32,
        pub coarse_scale_bits: u32,
        pub headroom: u32,
        pub shift: u32,
        pub is_mean: u32,
    }
}

cuda_struct! {
    pub(super) struct LaunchArgs {
        pass: PassArgs,
        segment_count: u32,
        dim_count: u32,
        first_position: usize,
        dims: [Dim; MAX_DIMS],
        segments: [SegmentArgs; MAX_SEGMENTS],
    }
}

/// The keys of a pass's stochastic rounding.
#[derive(Clone, Copy, Default)]
pub(super) struct RoundingKeys {
    /// For the codes that the pass writes.
    pub output: Key,
    /// For a reduction's local source.
    pub local_source: Key,
}

impl LaunchArgs {
    pub fn new(pass: PassArgs) -> Self {
        Self {
            pass,
            segment_count: 0,
            dim_count: 0,
            first_position: 0,
            dims: Default::default(),
            segments: [SegmentArgs::default(); MAX_SEGMENTS],
        }
    }

    /// Adds `segment`, which starts at thread block `first_block`. The launch must not be full.
    pub fn push(&mut self, segment: &Segment, keys: RoundingKeys, first_block: usize) {
        const SIZE_LIMIT: &str = "a slice has at most 512 MiB";
        let view = &segment.entry.view;
        let scales_offset = if segment.scales.is_empty() {
            0
        } else {
            segment
                .scales
                .address()
                .wrapping_sub(segment.codes.address()) as isize
        };
        self.segments[self.segment_count as usize] = SegmentArgs {
            values: DevicePointer::from_tensor_address(view.address),
            codes: DevicePointer::new(segment.codes, segment.codes.len()),
            scales_offset: scales_offset.try_into().expect(SIZE_LIMIT),
            len: i32::try_from(view.len).expect(SIZE_LIMIT) as u32,
            first_block: first_block as u32,
            random_index: segment.random_index(keys.output),
            local_random_index: segment.random_index(keys.local_source),
            format: segment.entry.format as u8,
            dtype: view.dtype as u8,
            value_bytes: view.dtype.size() as u8,
            is_strided: view.strided.is_some(),
        };
        self.segment_count += 1;
        if let Some(strided) = &view.strided {
            self.first_position = strided.first;
            self.dim_count = strided.dims.len() as u32;
            self.dims[..strided.dims.len()].copy_from_slice(&strided.dims);
        }
    }

    /// A launch holds `MAX_SEGMENTS` segments, and the layout of one strided segment.
    pub fn is_full(&self) -> bool {
        self.segment_count as usize == MAX_SEGMENTS || self.dim_count > 0
    }

    pub fn clear(&mut self) {
        self.segment_count = 0;
        self.dim_count = 0;
    }
}
