//! The fused passes over one segment, for any codec and SIMD level.
//!
//! Each is unsafe because it dereferences the segment's addresses.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8};

use super::formats::{Codec, Rounding, find_absmax_bits};
use super::memory::{TileBuffer, copy, read_codes, read_values, write_codes, write_values};
use super::vector::{TILE_VECTORS, Tile, splat_tile};
use crate::engine::{ErrorSums, Output, Reduction};
use crate::format::random::Key;
use crate::format::{Compression, F64_SUM_SCALE, TILE};
use crate::plan::Segment;

/// A loop over a segment that is compiled for each codec and SIMD level.
pub trait Pass {
    /// # Safety
    ///
    /// `segment`, and the copies that a reduction reads, must satisfy the [engine contract](crate::engine).
    unsafe fn run<S: Simd, C: Codec>(&self, simd: S, segment: &Segment, buffer: &mut TileBuffer);
}

#[inline(always)]
fn list_tile_starts(segment: &Segment) -> impl Iterator<Item = usize> {
    (0..segment.entry.view.len.div_ceil(TILE)).map(|tile| tile * TILE)
}

#[inline(always)]
fn get_rounding(segment: &Segment, key: Key) -> Rounding {
    Rounding::new(segment.entry.view.dtype, segment.random_index(key))
}

pub struct Encode {
    pub key: Key,
    /// Whether the codes bypass the caches.
    pub is_non_temporal: bool,
}

impl Pass for Encode {
    #[inline(always)]
    unsafe fn run<S: Simd, C: Codec>(&self, simd: S, segment: &Segment, buffer: &mut TileBuffer) {
        let rounding = get_rounding(segment, self.key);
        for start in list_tile_starts(segment) {
            // SAFETY: `start` is a tile of `segment`, whose values are readable and codes writable.
            unsafe {
                let tile = read_values(simd, &segment.entry.view, start, buffer);
                write_codes::<S, C>(
                    simd,
                    &tile,
                    rounding,
                    (segment, start),
                    self.is_non_temporal,
                    buffer,
                );
            }
        }
    }
}

pub struct Decode;

impl Pass for Decode {
    #[inline(always)]
    unsafe fn run<S: Simd, C: Codec>(&self, simd: S, segment: &Segment, buffer: &mut TileBuffer) {
        for start in list_tile_starts(segment) {
            // SAFETY: `start` is a tile of `segment`, whose codes are readable and values writable.
            unsafe {
                let tile = read_codes::<C>(segment, start, 0, buffer).decode::<S, C>(simd);
                write_values(simd, &tile, &segment.entry.view, start, buffer);
            }
        }
    }
}

impl Reduction {
    #[inline(always)]
    fn get_source_offset(&self, source: usize) -> isize {
        if source == self.local_index {
            0
        } else {
            self.sources.offset + (source * self.sources.stride) as isize
        }
    }

    /// Decodes the tile at `start` of one source. `local_codes` has this rank's, if they are not in
    /// the segment.
    ///
    /// # Safety
    ///
    /// The source's copy of the segment must be readable.
    #[inline(always)]
    unsafe fn decode_source<S: Simd, C: Codec>(
        &self,
        simd: S,
        source: usize,
        segment: &Segment,
        start: usize,
        local_codes: Option<&TileBuffer>,
        buffer: &mut TileBuffer,
    ) -> Tile<S> {
        let codes = match local_codes {
            Some(local_codes) if source == self.local_index => local_codes.codes::<C>(),
            // SAFETY: the copy at this offset is the source's.
            _ => unsafe { read_codes::<C>(segment, start, self.get_source_offset(source), buffer) },
        };
        codes.decode::<S, C>(simd)
    }

    /// Replaces those of `results` that are not finite in the segment's dtype with sums in f64.
    ///
    /// # Safety
    ///
    /// Every source's copy of the segment must be readable.
    #[cold]
    #[inline(never)]
    unsafe fn recompute_in_f64<S: Simd, C: Codec>(
        &self,
        simd: S,
        results: Tile<S>,
        segment: &Segment,
        start: usize,
        local_codes: Option<&TileBuffer>,
        buffer: &mut TileBuffer,
    ) -> Tile<S> {
        let mut totals = [-0.0f64; TILE];
        for source in 0..self.sources.count {
            let terms = simd.vectorize(
                #[inline(always)]
                // SAFETY: `source` is below `self.sources.count`, so its copy is readable.
                || unsafe {
                    self.decode_source::<S, C>(simd, source, segment, start, local_codes, buffer)
                },
            );
            let terms = terms.map(|vector| vector.to_array());
            for (total, &term) in totals.iter_mut().zip(terms.as_flattened()) {
                *total += f64::from(term);
            }
        }
        let overflow_bits = segment.entry.view.dtype.overflow_bits();
        let limit = f32::from_bits(overflow_bits - 1);
        let mut results = results.map(|vector| vector.to_array());
        for (result, total) in results.as_flattened_mut().iter_mut().zip(totals) {
            if result.abs().to_bits() >= overflow_bits {
                *result = (total / self.divisor as f64 * self.scale) as f32;
                if self.is_mean && total.is_finite() {
                    *result = result.clamp(-limit, limit);
                }
            }
        }
        results.map(|values| f32x16::load_array(simd, values))
    }

    /// The result of an f64 sum, given its `total` and the `terms` from which to compute it again
    /// if it is not finite.
    pub(super) fn finish_f64(&self, total: f64, terms: &mut dyn Iterator<Item = f64>) -> f64 {
        let result = total / self.divisor as f64 * self.scale;
        if result.is_finite() {
            return result;
        }
        let total = terms.fold(-0.0, |total, term| total + term * F64_SUM_SCALE);
        let result = total / self.divisor as f64 * self.scale / F64_SUM_SCALE;
        if result.is_nan() {
            f64::from_bits(u64::MAX >> 1)
        } else if self.is_mean && total.is_finite() {
            result.clamp(f64::MIN, f64::MAX)
        } else {
            result
        }
    }
}

pub struct Reduce<'a> {
    pub reduction: &'a Reduction,
    /// Whether the codes bypass the caches.
    pub is_non_temporal: bool,
}

impl Pass for Reduce<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd, C: Codec>(&self, simd: S, segment: &Segment, buffer: &mut TileBuffer) {
        let Self {
            reduction,
            is_non_temporal,
        } = *self;
        let view = &segment.entry.view;
        let local_rounding = reduction.local_key.map(|key| get_rounding(segment, key));
        let rounding = get_rounding(segment, reduction.result_key);
        let divisor = reduction.divisor as f32;
        let scale = reduction.scale as f32;
        // This rank's values are rounded a tile ahead, while the last ones are being added.
        let mut local = [TileBuffer::new(), TileBuffer::new()];
        for next_start in (0..view.len + TILE).step_by(TILE) {
            // SAFETY: both starts are tiles of `segment`, which is writable, and all copies are readable.
            unsafe {
                if let Some(local_rounding) = local_rounding.filter(|_| next_start < view.len) {
                    let values = read_values(simd, view, next_start, buffer);
                    local[next_start / TILE % 2].encode::<S, C>(
                        simd,
                        &values,
                        local_rounding.advance(next_start),
                    );
                }
                let Some(start) = next_start.checked_sub(TILE) else {
                    continue;
                };
                let local_codes = local_rounding.map(|_| &local[start / TILE % 2]);
                let mut total = splat_tile(simd, -0.0);
                for source in 0..reduction.sources.count {
                    let tile = reduction.decode_source::<S, C>(
                        simd,
                        source,
                        segment,
                        start,
                        local_codes,
                        buffer,
                    );
                    for i in 0..TILE_VECTORS {
                        total[i] += tile[i];
                    }
                }
                if reduction.divisor.is_power_of_two() {
                    for vector in &mut total {
                        *vector = *vector * (1.0 / divisor) * scale;
                    }
                } else {
                    for vector in &mut total {
                        *vector = *vector / divisor * scale;
                    }
                }
                let mut absmax_bits = find_absmax_bits(simd, &total);
                if absmax_bits >= rounding.overflow_bits {
                    total = reduction.recompute_in_f64::<S, C>(
                        simd,
                        total,
                        segment,
                        start,
                        local_codes,
                        buffer,
                    );
                    absmax_bits = find_absmax_bits(simd, &total);
                }
                if reduction.output != Output::Values {
                    let codes = write_codes::<S, C>(
                        simd,
                        &total,
                        Rounding {
                            absmax_bits: Some(absmax_bits),
                            ..rounding
                        },
                        (segment, start),
                        is_non_temporal,
                        buffer,
                    );
                    if reduction.output == Output::Both {
                        total = codes.decode::<S, C>(simd);
                    }
                }
                if reduction.output != Output::Codes {
                    write_values(simd, &total, view, start, buffer);
                }
            }
        }
    }
}

/// The sum of a type that is never compressed. `finish` maps a total and its terms to the result.
///
/// # Safety
///
/// `segment` and its copies must satisfy the [engine contract](crate::engine), and hold values of type `T`.
pub unsafe fn sum_exactly<T: Copy + Default>(
    segment: &Segment,
    reduction: &Reduction,
    add: impl Fn(T, T) -> T,
    finish: impl Fn(T, &mut dyn Iterator<Item = T>) -> T,
) {
    let view = &segment.entry.view;
    let mut totals = [T::default(); TILE];
    let mut local = totals;
    for start in list_tile_starts(segment) {
        let count = TILE.min(view.len - start);
        let totals = &mut totals[..count];
        let codes = segment
            .codes
            .slice(start * size_of::<T>(), count * size_of::<T>())
            .address();
        // SAFETY: `count` values from `start` lie in the view, and in the aligned codes of each copy.
        unsafe {
            if reduction.local_key.is_some() {
                copy(view, start, count, local.as_mut_ptr() as usize, false);
            }
            let get_terms = |source: usize| {
                if source == reduction.local_index && reduction.local_key.is_some() {
                    return &local[..count];
                }
                let address = codes.wrapping_add_signed(reduction.get_source_offset(source));
                std::slice::from_raw_parts(address as *const T, count)
            };
            for source in 0..reduction.sources.count {
                let values = get_terms(source);
                for (total, &value) in totals.iter_mut().zip(values) {
                    *total = if source == 0 {
                        value
                    } else {
                        add(*total, value)
                    };
                }
            }
            for (index, total) in totals.iter_mut().enumerate() {
                *total = finish(
                    *total,
                    &mut (0..reduction.sources.count).map(|source| get_terms(source)[index]),
                );
            }
            if reduction.output != Output::Values {
                (codes as *mut T).copy_from_nonoverlapping(totals.as_ptr(), count);
            }
            if reduction.output != Output::Codes {
                copy(view, start, count, totals.as_ptr() as usize, true);
            }
        }
    }
}

/// Measures the segment's own format. For `none` that is the error of sending nothing at all.
pub struct Measure(pub Key);

impl Pass for Measure {
    #[inline(always)]
    unsafe fn run<S: Simd, C: Codec>(&self, simd: S, segment: &Segment, buffer: &mut TileBuffer) {
        let format = segment.entry.format;
        let rounding = get_rounding(segment, self.0);
        let zero = f32x16::splat(simd, 0.0);
        let one = f32x16::splat(simd, 1.0);
        let mut squares = f64x8::splat(simd, 0.0);
        let mut flushed = 0.0;
        for start in list_tile_starts(segment) {
            // SAFETY: `start` is a tile of `segment`, whose values are readable.
            let tile = unsafe { read_values(simd, &segment.entry.view, start, buffer) };
            let rounded = match format {
                Compression::None => splat_tile(simd, 0.0),
                _ => {
                    buffer.encode::<S, C>(simd, &tile, rounding.advance(start));
                    buffer.codes::<C>().decode::<S, C>(simd)
                }
            };
            let mut flushed_lanes = zero;
            for i in 0..TILE_VECTORS {
                let error = rounded[i] - tile[i];
                let finite = error.is_finite();
                let (low, high) = finite.select(error, zero).widen();
                squares += low * low + high * high;
                flushed_lanes +=
                    (finite & rounded[i].simd_eq(0.0) & tile[i].simd_ne(0.0)).select(one, zero);
            }
            flushed += f64::from(flushed_lanes.reduce_sum());
        }
        let sums_range = segment.codes.prefix(size_of::<ErrorSums>());
        // SAFETY: in this pass, `segment.codes` is an aligned `ErrorSums` that nothing else accesses.
        let measured = unsafe { &mut *(sums_range.address() as *mut ErrorSums) };
        measured.squares[format as usize] += squares.reduce_sum();
        measured.flushed[format as usize] += flushed;
    }
}
