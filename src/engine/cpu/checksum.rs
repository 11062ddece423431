//! The checksum of one segment, in loops that the compiler vectorizes for each SIMD level.

use std::slice;

use super::memory::copy;
use crate::format::TILE;
use crate::format::checksum::{fold_bits, get_position_weight, get_tile_weight};
use crate::tensor::view::View;

const POSITION_WEIGHTS: [u32; TILE] = {
    let mut weights = [0; TILE];
    let mut position = 0;
    while position < TILE {
        weights[position] = get_position_weight(position);
        position += 1;
    }
    weights
};

/// # Safety
///
/// `view` must be readable.
#[inline(always)]
pub unsafe fn compute_checksum(view: &View) -> u64 {
    // SAFETY: each type has the size of the view's values.
    unsafe {
        match view.dtype.size() {
            1 => compute_checksum_as::<u8>(view),
            2 => compute_checksum_as::<u16>(view),
            4 => compute_checksum_as::<u32>(view),
            _ => compute_checksum_as::<u64>(view),
        }
    }
}

/// # Safety
///
/// `view` must be readable, and have values of the size of `T`.
#[inline(always)]
unsafe fn compute_checksum_as<T: Copy + Default + Into<u64>>(view: &View) -> u64 {
    let is_slice = view.strided.is_none() && view.address.is_multiple_of(align_of::<T>());
    let mut buffer = [T::default(); TILE];
    let mut checksum = 0u64;
    for start in (0..view.len).step_by(TILE) {
        let count = TILE.min(view.len - start);
        // SAFETY: `count` values from `start` lie in the view, and fit into `buffer`.
        let values = unsafe {
            if is_slice {
                slice::from_raw_parts((view.address as *const T).add(start), count)
            } else {
                copy(view, start, count, buffer.as_mut_ptr() as usize, false);
                &buffer[..count]
            }
        };
        let mut tile_sum = 0u64;
        for (&value, &weight) in values.iter().zip(&POSITION_WEIGHTS) {
            tile_sum = tile_sum.wrapping_add(fold_bits(value.into()).wrapping_mul(weight.into()));
        }
        checksum =
            checksum.wrapping_add(tile_sum.wrapping_mul(get_tile_weight(start / TILE).into()));
    }
    checksum
}
