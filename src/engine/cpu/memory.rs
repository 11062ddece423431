//! Reads and writes one tile of a segment. Whole contiguous f32 tiles are used where they lie;
//! tails, strides and 16-bit values pass through a buffer.

use std::{ptr, slice};

use fearless_simd::Simd;

use super::cache::{prefetch, store_non_temporal};
use super::formats::{Bf16, Codec, F16, F32, Rounding};
use super::vector::Tile;
use crate::format::TILE;
use crate::plan::Segment;
use crate::tensor::DType;
use crate::tensor::view::View;

/// The rounding of the f32 codec, which uses none of it.
const EXACT: Rounding = Rounding::new(DType::F32, 0);

#[repr(align(64))]
pub struct TileBuffer {
    codes: [u8; TILE * 4],
    scales: [u8; 64],
}

impl TileBuffer {
    pub fn new() -> Self {
        Self {
            codes: [0; TILE * 4],
            scales: [0; 64],
        }
    }

    #[inline(always)]
    pub fn encode<S: Simd, C: Codec>(&mut self, simd: S, tile: &Tile<S>, rounding: Rounding) {
        C::encode(
            simd,
            tile,
            rounding,
            &mut self.codes[..C::CODE_BYTES],
            &mut self.scales[..C::SCALE_BYTES],
        );
    }

    #[inline(always)]
    pub fn codes<C: Codec>(&self) -> Codes<'_> {
        Codes(&self.codes[..C::CODE_BYTES], &self.scales[..C::SCALE_BYTES])
    }
}

/// The codes and scales of one whole tile.
pub struct Codes<'a>(&'a [u8], &'a [u8]);

impl Codes<'_> {
    #[inline(always)]
    pub fn decode<S: Simd, C: Codec>(&self, simd: S) -> Tile<S> {
        C::decode(simd, self.0, self.1)
    }
}

/// Copies `count` of the view's values, from `start` on, to consecutive addresses from `packed`, or
/// back if `to_view`.
///
/// # Safety
///
/// The view and the values at `packed` must be live, and not overlap.
pub unsafe fn copy(view: &View, start: usize, count: usize, mut packed: usize, to_view: bool) {
    let size = view.dtype.size();
    view.for_each_run(start..start + count, |address, count, stride| {
        let (mut source, mut target) = ((address, stride), (packed, size as isize));
        if to_view {
            (source, target) = (target, source);
        }
        // SAFETY: each run lies within the view, and `packed` advances by what was copied.
        unsafe {
            match size {
                _ if stride == size as isize => {
                    ptr::copy_nonoverlapping(
                        source.0 as *const u8,
                        target.0 as *mut u8,
                        count * size,
                    );
                }
                1 => copy_strided::<u8>(source, target, count),
                2 => copy_strided::<u16>(source, target, count),
                4 => copy_strided::<u32>(source, target, count),
                _ => copy_strided::<u64>(source, target, count),
            }
        }
        packed += count * size;
    });
}

/// # Safety
///
/// `source` and `target` are each an address and a stride, and must hold `count` values.
unsafe fn copy_strided<T>(source: (usize, isize), target: (usize, isize), count: usize) {
    for index in 0..count as isize {
        let source = source.0.wrapping_add_signed(index * source.1) as *const T;
        let target = target.0.wrapping_add_signed(index * target.1) as *mut T;
        // SAFETY: `index` is below `count`.
        unsafe { target.write_unaligned(source.read_unaligned()) };
    }
}

#[inline(always)]
fn is_contiguous_f32_tile(view: &View, start: usize) -> bool {
    view.dtype == DType::F32 && view.strided.is_none() && start + TILE <= view.len
}

/// The tile of values from `start` on, with zeros after the view's end.
///
/// # Safety
///
/// The view must be live.
#[inline(always)]
pub unsafe fn read_values<S: Simd>(
    simd: S,
    view: &View,
    start: usize,
    buffer: &mut TileBuffer,
) -> Tile<S> {
    // SAFETY: a direct tile lies within the view.
    let bytes = unsafe {
        if is_contiguous_f32_tile(view, start) {
            prefetch::<false>(view.address + 4 * start, F32::CODE_BYTES);
            slice::from_raw_parts((view.address + 4 * start) as *const u8, F32::CODE_BYTES)
        } else {
            gather(simd, view, start, buffer);
            &buffer.codes
        }
    };
    F32::decode(simd, bytes, &[])
}

/// # Safety
///
/// The view must be live and writable.
#[inline(always)]
pub unsafe fn write_values<S: Simd>(
    simd: S,
    tile: &Tile<S>,
    view: &View,
    start: usize,
    buffer: &mut TileBuffer,
) {
    let is_direct = is_contiguous_f32_tile(view, start);
    // SAFETY: a direct tile lies within the view.
    unsafe {
        let bytes = if is_direct {
            prefetch::<true>(view.address + 4 * start, F32::CODE_BYTES);
            slice::from_raw_parts_mut((view.address + 4 * start) as *mut u8, F32::CODE_BYTES)
        } else {
            &mut buffer.codes
        };
        F32::encode(simd, tile, EXACT, bytes, &mut []);
        if !is_direct {
            scatter(simd, view, start, buffer);
        }
    }
}

/// Copies the tile at `start` to `buffer`, as f32.
///
/// # Safety
///
/// The view must be readable.
#[inline(never)]
unsafe fn gather<S: Simd>(simd: S, view: &View, start: usize, buffer: &mut TileBuffer) {
    let bytes = &mut buffer.codes;
    let count = TILE.min(view.len - start);
    bytes[count * view.dtype.size()..TILE * view.dtype.size()].fill(0);
    // SAFETY: the buffer holds a tile of any type that is summed in f32.
    unsafe { copy(view, start, count, bytes.as_mut_ptr() as usize, false) };
    simd.vectorize(
        #[inline(always)]
        || match view.dtype {
            DType::F16 => F32::encode(simd, &F16::decode(simd, bytes, &[]), EXACT, bytes, &mut []),
            DType::Bf16 => {
                F32::encode(simd, &Bf16::decode(simd, bytes, &[]), EXACT, bytes, &mut [])
            }
            _ => {}
        },
    );
}

/// The inverse of [`gather`].
///
/// # Safety
///
/// The view must be writable.
#[inline(never)]
unsafe fn scatter<S: Simd>(simd: S, view: &View, start: usize, buffer: &mut TileBuffer) {
    let bytes = &mut buffer.codes;
    let rounding = Rounding::new(view.dtype, 0);
    simd.vectorize(
        #[inline(always)]
        || match view.dtype {
            DType::F16 => F16::encode(
                simd,
                &F32::decode(simd, bytes, &[]),
                rounding,
                bytes,
                &mut [],
            ),
            DType::Bf16 => Bf16::encode(
                simd,
                &F32::decode(simd, bytes, &[]),
                rounding,
                bytes,
                &mut [],
            ),
            _ => {}
        },
    );
    // SAFETY: the buffer holds a tile, of which only the part inside the view is copied.
    unsafe {
        copy(
            view,
            start,
            TILE.min(view.len - start),
            bytes.as_ptr() as usize,
            true,
        )
    };
}

/// The addresses and lengths of a tile's codes and scales.
#[inline(always)]
fn locate_tile_codes<C: Codec>(
    segment: &Segment,
    start: usize,
    offset: isize,
) -> [(*mut u8, usize); 2] {
    let tile = start / TILE;
    let count = TILE.min(segment.entry.view.len - start);
    let to_pointer = |address: usize| address.wrapping_add_signed(offset) as *mut u8;
    [
        (
            to_pointer(segment.codes.address() + tile * C::CODE_BYTES),
            C::LAYOUT.0.code_bytes(C::LAYOUT.1, count),
        ),
        (
            to_pointer(segment.scales.address() + tile * C::SCALE_BYTES),
            C::LAYOUT.0.scale_bytes(count),
        ),
    ]
}

/// The tile from `start` on, of the copy that lies `offset` bytes after the segment's own.
///
/// # Safety
///
/// That copy must be live.
#[inline(always)]
pub unsafe fn read_codes<'a, C: Codec>(
    segment: &Segment,
    start: usize,
    offset: isize,
    buffer: &'a mut TileBuffer,
) -> Codes<'a> {
    let [(codes, code_bytes), (scales, scale_bytes)] =
        locate_tile_codes::<C>(segment, start, offset);
    // SAFETY: a whole tile lies within the copy, and a tail is copied only as far as it goes.
    unsafe {
        if start + TILE <= segment.entry.view.len {
            prefetch::<false>(codes as usize, C::CODE_BYTES);
            prefetch::<false>(scales as usize, C::SCALE_BYTES);
            return Codes(
                slice::from_raw_parts(codes, C::CODE_BYTES),
                slice::from_raw_parts(scales, C::SCALE_BYTES),
            );
        }
        *buffer = TileBuffer::new();
        ptr::copy_nonoverlapping(codes, buffer.codes.as_mut_ptr(), code_bytes);
        ptr::copy_nonoverlapping(scales, buffer.scales.as_mut_ptr(), scale_bytes);
    }
    buffer.codes::<C>()
}

/// Encodes the tile from `start` on, and returns its codes. `rounding` is that of the
/// segment's first tile. `is_non_temporal` says that they are to bypass the caches.
///
/// # Safety
///
/// The segment's codes and scales must be live and writable.
#[inline(always)]
pub unsafe fn write_codes<'a, S: Simd, C: Codec>(
    simd: S,
    tile: &Tile<S>,
    rounding: Rounding,
    (segment, start): (&Segment, usize),
    is_non_temporal: bool,
    buffer: &'a mut TileBuffer,
) -> Codes<'a> {
    let [(codes, code_bytes), (scales, scale_bytes)] = locate_tile_codes::<C>(segment, start, 0);
    let is_whole_tile = start + TILE <= segment.entry.view.len;
    prefetch::<true>(scales as usize, C::SCALE_BYTES);
    // SAFETY: a whole tile lies within the segment, and a tail is copied only as far as it goes. A
    // segment's codes start at a multiple of 16.
    unsafe {
        let code_target = if is_whole_tile && !is_non_temporal {
            codes
        } else {
            buffer.codes.as_mut_ptr()
        };
        let scale_target = if is_whole_tile {
            scales
        } else {
            buffer.scales.as_mut_ptr()
        };
        let tile_codes = slice::from_raw_parts_mut(code_target, C::CODE_BYTES);
        let tile_scales = slice::from_raw_parts_mut(scale_target, C::SCALE_BYTES);
        C::encode(simd, tile, rounding.advance(start), tile_codes, tile_scales);
        if !is_whole_tile {
            ptr::copy_nonoverlapping(tile_codes.as_ptr(), codes, code_bytes);
            ptr::copy_nonoverlapping(tile_scales.as_ptr(), scales, scale_bytes);
        } else if is_non_temporal {
            store_non_temporal(simd, tile_codes.as_ptr(), codes, C::CODE_BYTES);
        } else {
            prefetch::<true>(codes as usize, C::CODE_BYTES);
        }
        Codes(tile_codes, tile_scales)
    }
}
