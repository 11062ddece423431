//! A tile in SIMD vectors, and the conversions that the SIMD library lacks.
//!
//! Everything is inlined into a function that is compiled once for each SIMD level.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x32, u8x64, u16x16, u32x16};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::format::{NAN_BITS, TILE};

pub const TILE_VECTORS: usize = TILE / 16;

pub type Tile<S> = [f32x16<S>; TILE_VECTORS];

#[inline(always)]
pub fn splat_tile<S: Simd>(simd: S, value: f32) -> Tile<S> {
    [f32x16::splat(simd, value); TILE_VECTORS]
}

#[inline(always)]
pub fn to_bits<S: Simd>(values: f32x16<S>) -> u32x16<S> {
    values.bitcast()
}

#[inline(always)]
pub fn canonicalize_nan<S: Simd>(simd: S, values: f32x16<S>) -> f32x16<S> {
    let nan = f32x16::splat(simd, f32::from_bits(NAN_BITS));
    values.is_nan().select(nan, values)
}

/// The `index`th 64 bytes.
#[inline(always)]
pub fn load<S: Simd>(simd: S, bytes: &[u8], index: usize) -> u8x64<S> {
    u8x64::from_slice(simd, &bytes[64 * index..][..64])
}

#[inline(always)]
pub fn store<S: Simd>(vector: u8x64<S>, bytes: &mut [u8], index: usize) {
    vector.store_slice(&mut bytes[64 * index..][..64]);
}

/// The `index`th 16 halves, as f32.
#[inline(always)]
pub fn load_f16<S: Simd>(simd: S, bytes: &[u8], index: usize) -> f32x16<S> {
    from_f16(
        simd,
        u8x32::from_slice(simd, &bytes[32 * index..][..32]).bitcast(),
    )
}

#[inline(always)]
pub fn store_f16<S: Simd>(simd: S, values: f32x16<S>, bytes: &mut [u8], index: usize) {
    let halves: u8x32<S> = to_f16(simd, values).bitcast();
    halves.store_slice(&mut bytes[32 * index..][..32]);
}

#[inline(always)]
pub fn from_f16<S: Simd>(simd: S, halves: u16x16<S>) -> f32x16<S> {
    let halves = halves.to_array();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return f32x16::load_array(simd, x86::from_f16_avx512(avx512, halves));
    } else if let Some(avx2) = simd.level().as_avx2() {
        return f32x16::load_array(simd, x86::from_f16_avx2(avx2, halves));
    }
    let mut values = [0.0; 16];
    halves
        .reinterpret_cast::<f16>()
        .convert_to_f32_slice(&mut values);
    f32x16::load_array(simd, values)
}

#[inline(always)]
fn to_f16<S: Simd>(simd: S, values: f32x16<S>) -> u16x16<S> {
    let values = values.to_array();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return u16x16::load_array(simd, x86::to_f16_avx512(avx512, values));
    } else if let Some(avx2) = simd.level().as_avx2() {
        return u16x16::load_array(simd, x86::to_f16_avx2(avx2, values));
    }
    let mut halves = [0; 16];
    halves
        .reinterpret_cast_mut::<f16>()
        .convert_from_f32_slice(&values);
    u16x16::load_array(simd, halves)
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{f32x8, f32x16, kernel, u16x8, u16x16};

    kernel!(
        #[inline(always)]
        pub fn from_f16_avx512(simd: Avx512, halves: [u16; 16]) -> [f32; 16] {
            let values = _mm512_cvtph_ps(u16x16::load_array(simd, halves).into());
            f32x16::simd_from(simd, values).to_array()
        }
    );

    kernel!(
        #[inline(always)]
        pub fn to_f16_avx512(simd: Avx512, values: [f32; 16]) -> [u16; 16] {
            let values = f32x16::load_array(simd, values).into();
            u16x16::simd_from(simd, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)).to_array()
        }
    );

    kernel!(
        #[inline(always)]
        pub fn from_f16_avx2(simd: Avx2, halves: [u16; 16]) -> [f32; 16] {
            let (low, high) = u16x16::load_array(simd, halves).split();
            let (low, high) = (_mm256_cvtph_ps(low.into()), _mm256_cvtph_ps(high.into()));
            let (low, high) = (f32x8::simd_from(simd, low), f32x8::simd_from(simd, high));
            low.combine(high).to_array()
        }
    );

    kernel!(
        #[inline(always)]
        pub fn to_f16_avx2(simd: Avx2, values: [f32; 16]) -> [u16; 16] {
            let (low, high) = f32x16::load_array(simd, values).split();
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low.into());
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high.into());
            let (low, high) = (u16x8::simd_from(simd, low), u16x8::simd_from(simd, high));
            low.combine(high).to_array()
        }
    );
}
