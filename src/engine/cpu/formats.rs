//! Each format's encoding and decoding of one tile, in SIMD.

// The loops index several arrays at once, and must unroll without closures in the way.
#![allow(clippy::needless_range_loop)]

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x64, i32x16, u8x32, u8x64, u16x32, u32x16};

use super::vector::*;
use crate::format::random::MULTIPLIERS;
use crate::format::{
    Compression, MAX_FP16_CODE, MIN_ABSMAX, MIN_EXPONENT, NON_FINITE_ABSMAX, TILE,
};
use crate::tensor::DType;

/// What an encoder needs to know about a tile besides its values.
#[derive(Clone, Copy)]
pub struct Rounding {
    /// The random index of the first value.
    pub random_index: u32,
    /// [`DType::overflow_bits`] of the tensor. Smaller magnitudes must not round up to it.
    pub overflow_bits: u32,
    /// The result of [`find_absmax_bits`], if the caller already has it.
    pub absmax_bits: Option<u32>,
}

impl Rounding {
    #[inline(always)]
    pub const fn new(dtype: DType, random_index: u32) -> Self {
        Self {
            random_index,
            overflow_bits: dtype.overflow_bits(),
            absmax_bits: None,
        }
    }

    #[inline(always)]
    fn get_absmax_bits<S: Simd>(self, simd: S, tile: &Tile<S>) -> u32 {
        match self.absmax_bits {
            Some(bits) => bits,
            None => find_absmax_bits(simd, tile),
        }
    }

    /// The rounding of the tile that starts `offset` values later.
    #[inline(always)]
    pub fn advance(self, offset: usize) -> Self {
        Self {
            random_index: self.random_index.wrapping_add(offset as u32),
            ..self
        }
    }
}

/// The bits of the largest magnitude in `tile`, or of a NaN.
#[inline(always)]
pub fn find_absmax_bits<S: Simd>(simd: S, tile: &Tile<S>) -> u32 {
    let mut maxima = [u32x16::splat(simd, 0); 4];
    for i in 0..TILE_VECTORS {
        maxima[i % 4] = maxima[i % 4].max(to_bits(tile[i].abs()));
    }
    maxima[0]
        .max(maxima[1])
        .max(maxima[2].max(maxima[3]))
        .reduce_max()
}

/// Limits the values whose magnitude is below `overflow_bits` to a magnitude of `limit`.
#[inline(always)]
fn saturate<S: Simd>(values: f32x16<S>, limit: f32, overflow_bits: u32) -> f32x16<S> {
    let is_in_range = to_bits(values.abs()).simd_lt(overflow_bits);
    is_in_range.select(values.min(limit).max(-limit), values)
}

/// Calls `encode` out of line, which keeps a rare path from affecting the hot loop's registers.
#[cold]
#[inline(never)]
fn run_cold<S: Simd>(simd: S, tile: Tile<S>, encode: impl FnOnce(Tile<S>)) {
    simd.vectorize(
        #[inline(always)]
        || encode(tile),
    );
}

pub trait Codec {
    /// The format and type that have this codec's sizes.
    const LAYOUT: (Compression, DType);
    const CODE_BYTES: usize = Self::LAYOUT.0.code_bytes(Self::LAYOUT.1, TILE);
    const SCALE_BYTES: usize = Self::LAYOUT.0.scale_bytes(TILE);
    const BLOCK_COUNT: usize = TILE / Self::LAYOUT.0.properties().block_len;
    const QMAX: f32 = Self::LAYOUT.0.properties().qmax as f32;

    fn encode<S: Simd>(
        simd: S,
        tile: &Tile<S>,
        rounding: Rounding,
        code_bytes: &mut [u8],
        scales: &mut [u8],
    );

    fn decode<S: Simd>(simd: S, code_bytes: &[u8], scales: &[u8]) -> Tile<S>;
}

pub struct F32;

impl Codec for F32 {
    const LAYOUT: (Compression, DType) = (Compression::None, DType::F32);

    #[inline(always)]
    fn encode<S: Simd>(simd: S, tile: &Tile<S>, _: Rounding, code_bytes: &mut [u8], _: &mut [u8]) {
        for i in 0..TILE_VECTORS {
            store(canonicalize_nan(simd, tile[i]).bitcast(), code_bytes, i);
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], _: &[u8]) -> Tile<S> {
        let mut tile = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS {
            tile[i] = load(simd, code_bytes, i).bitcast();
        }
        tile
    }
}

/// Halves with no scale, as an fp16 tensor holds them.
pub struct F16;

impl Codec for F16 {
    const LAYOUT: (Compression, DType) = (Compression::None, DType::F16);

    #[inline(always)]
    fn encode<S: Simd>(simd: S, tile: &Tile<S>, _: Rounding, code_bytes: &mut [u8], _: &mut [u8]) {
        for i in 0..TILE_VECTORS {
            store_f16(simd, canonicalize_nan(simd, tile[i]), code_bytes, i);
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], _: &[u8]) -> Tile<S> {
        let mut tile = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS {
            tile[i] = load_f16(simd, code_bytes, i);
        }
        tile
    }
}

pub struct Bf16;

impl Bf16 {
    /// Rounds values that are not NaN.
    #[inline(always)]
    fn round<S: Simd>(values: f32x16<S>) -> u32x16<S> {
        (to_bits(values) + 0x7FFF + ((to_bits(values) >> 16) & 1)) >> 16
    }

    #[inline(always)]
    fn round_any<S: Simd>(simd: S, values: f32x16<S>, rounding: Rounding) -> u32x16<S> {
        let saturated = saturate(
            values,
            half::bf16::MAX.to_f32_const(),
            rounding.overflow_bits,
        );
        values
            .is_nan()
            .select(u32x16::splat(simd, 0x7FFF), Self::round(saturated))
    }
}

impl Codec for Bf16 {
    const LAYOUT: (Compression, DType) = (Compression::Bf16, DType::F32);

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        tile: &Tile<S>,
        rounding: Rounding,
        code_bytes: &mut [u8],
        _: &mut [u8],
    ) {
        if rounding.get_absmax_bits(simd, tile) >= DType::Bf16.overflow_bits() {
            return run_cold(
                simd,
                *tile,
                #[inline(always)]
                |tile| {
                    for i in 0..TILE_VECTORS / 2 {
                        let low = Self::round_any(simd, tile[2 * i], rounding);
                        let high = Self::round_any(simd, tile[2 * i + 1], rounding);
                        store(low.relaxed_narrow(high).bitcast(), code_bytes, i);
                    }
                },
            );
        }
        for i in 0..TILE_VECTORS / 2 {
            let low = Self::round(tile[2 * i]);
            let high = Self::round(tile[2 * i + 1]);
            store(low.relaxed_narrow(high).bitcast(), code_bytes, i);
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], _: &[u8]) -> Tile<S> {
        let mut tile = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS / 2 {
            let (low, high) = load(simd, code_bytes, i).bitcast::<u16x32<S>>().widen();
            (tile[2 * i], tile[2 * i + 1]) = ((low << 16).bitcast(), (high << 16).bitcast());
        }
        tile
    }
}

pub struct Fp16;

impl Fp16 {
    #[inline(always)]
    fn get_multiplier(exponent: u32) -> f32 {
        f32::from_bits((268 - exponent) << 23)
    }

    /// Encodes a tile with values of the largest exponent or non-finite ones. The scale comes from
    /// the finite values alone.
    #[inline(always)]
    fn encode_extreme<S: Simd>(simd: S, tile: Tile<S>, code_bytes: &mut [u8], scales: &mut [u8]) {
        let mut max_bits = u32x16::splat(simd, MIN_EXPONENT << 23);
        for values in tile {
            max_bits = values
                .is_finite()
                .select(max_bits.max(to_bits(values.abs())), max_bits);
        }
        let exponent = max_bits.reduce_max() >> 23;
        scales[0] = exponent as u8;
        let limit = if exponent == 254 {
            MAX_FP16_CODE
        } else {
            f32::MAX
        };
        for i in 0..TILE_VECTORS {
            let scaled = tile[i] * Self::get_multiplier(exponent);
            let codes = saturate(scaled, limit, DType::F32.overflow_bits());
            store_f16(simd, canonicalize_nan(simd, codes), code_bytes, i);
        }
    }
}

impl Codec for Fp16 {
    const LAYOUT: (Compression, DType) = (Compression::Fp16, DType::F32);

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        tile: &Tile<S>,
        rounding: Rounding,
        code_bytes: &mut [u8],
        scales: &mut [u8],
    ) {
        let exponent = MIN_EXPONENT.max(rounding.get_absmax_bits(simd, tile) >> 23);
        if exponent >= 254 {
            return run_cold(
                simd,
                *tile,
                #[inline(always)]
                |tile| Self::encode_extreme(simd, tile, code_bytes, scales),
            );
        }
        scales[0] = exponent as u8;
        for i in 0..TILE_VECTORS {
            store_f16(
                simd,
                tile[i] * Self::get_multiplier(exponent),
                code_bytes,
                i,
            );
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], scales: &[u8]) -> Tile<S> {
        let step = f32::from_bits(u32::from(scales[0]).wrapping_sub(14) << 23);
        let mut tile = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS {
            tile[i] = load_f16(simd, code_bytes, i) * step;
        }
        tile
    }
}

/// Halves the lanes of two vectors into one, keeping the larger of each two neighbours.
#[inline(always)]
fn max_of_pairs<S: Simd>(low: u32x16<S>, high: u32x16<S>) -> u32x16<S> {
    low.unzip_low(high).max(low.unzip_high(high))
}

/// Writes the absmax of each of the tile's `BLOCKS`, and scales their values to within `qmax`.
#[inline(always)]
fn scale_to_qmax<S: Simd, const BLOCKS: usize>(
    simd: S,
    tile: &Tile<S>,
    qmax: f32,
    rounding: Rounding,
    scales: &mut [u8],
) -> Tile<S> {
    let mut magnitudes = [u32x16::splat(simd, 0); 8];
    for i in 0..8 {
        magnitudes[i] = to_bits(tile[2 * i].abs()).max(to_bits(tile[2 * i + 1].abs()));
    }
    let low = max_of_pairs(
        max_of_pairs(magnitudes[0], magnitudes[1]),
        max_of_pairs(magnitudes[2], magnitudes[3]),
    );
    let high = max_of_pairs(
        max_of_pairs(magnitudes[4], magnitudes[5]),
        max_of_pairs(magnitudes[6], magnitudes[7]),
    );
    let mut max_bits = max_of_pairs(low, high);
    for _ in 0..(16 / BLOCKS).ilog2() {
        max_bits = max_of_pairs(max_bits, max_bits);
    }
    let absmax_limits = max_bits.simd_lt(rounding.overflow_bits).select(
        u32x16::splat(simd, (rounding.overflow_bits - 1) >> 16),
        u32x16::splat(simd, NON_FINITE_ABSMAX),
    );
    let absmaxes = ((max_bits + 0xFFFF) >> 16)
        .max(MIN_ABSMAX)
        .min(absmax_limits);
    let narrow: u8x64<S> = absmaxes.relaxed_narrow(absmaxes).bitcast();
    scales.copy_from_slice(&narrow.to_array()[..2 * BLOCKS]);

    let multipliers =
        (f32x16::splat(simd, qmax) / (absmaxes << 16).bitcast::<f32x16<S>>()).to_array();
    let mut scaled = *tile;
    for i in 0..TILE_VECTORS {
        scaled[i] *= multipliers[i * BLOCKS / TILE_VECTORS];
    }
    if absmaxes.simd_eq(NON_FINITE_ABSMAX).any_true() {
        for i in 0..TILE_VECTORS {
            if multipliers[i * BLOCKS / TILE_VECTORS] == 0.0 {
                scaled[i] = f32x16::splat(simd, 0.0);
            }
        }
    }
    scaled
}

/// Multiplies each block's codes by its step and by `unit`, a power of two. A non-finite block has
/// zero codes and an infinite step, and so comes out as NaN.
#[inline(always)]
fn apply_scales<S: Simd, const BLOCKS: usize>(
    mut codes: Tile<S>,
    qmax: f32,
    unit: f32,
    scales: &[u8],
) -> Tile<S> {
    let mut steps = [0.0; BLOCKS];
    for block in 0..BLOCKS {
        let absmax = u16::from_le_bytes([scales[2 * block], scales[2 * block + 1]]);
        steps[block] = f32::from_bits(u32::from(absmax) << 16) * (1.0 / qmax) * unit;
    }
    for i in 0..TILE_VECTORS {
        codes[i] *= steps[i * BLOCKS / TILE_VECTORS];
    }
    codes
}

/// The low bytes of the `index`th four vectors.
#[inline(always)]
fn pack_low_bytes<S: Simd>(tile: &Tile<S>, index: usize) -> u8x64<S> {
    let four = &tile[4 * index..];
    let low = (to_bits(four[0]) & 0xFF).relaxed_narrow(to_bits(four[1]) & 0xFF);
    low.relaxed_narrow((to_bits(four[2]) & 0xFF).relaxed_narrow(to_bits(four[3]) & 0xFF))
}

/// Writes 64 signed bytes as the `index`th four vectors.
#[inline(always)]
fn unpack_signed_bytes<S: Simd>(bytes: i8x64<S>, tile: &mut Tile<S>, index: usize) {
    let (low, high) = bytes.widen();
    let ((a, b), (c, d)): ((i32x16<S>, _), _) = (low.widen(), high.widen());
    tile[4 * index..][..4].copy_from_slice(&[
        a.to_float(),
        b.to_float(),
        c.to_float(),
        d.to_float(),
    ]);
}

/// Adding this rounds a small f32 to the nearest integer and leaves it in the low bits.
const TO_INTEGER: f32 = 12_582_912.0;

pub struct Int8;

impl Codec for Int8 {
    const LAYOUT: (Compression, DType) = (Compression::Int8, DType::F32);

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        tile: &Tile<S>,
        rounding: Rounding,
        code_bytes: &mut [u8],
        scales: &mut [u8],
    ) {
        let mut codes =
            scale_to_qmax::<S, { Self::BLOCK_COUNT }>(simd, tile, Self::QMAX, rounding, scales);
        for i in 0..TILE_VECTORS {
            codes[i] += TO_INTEGER;
        }
        for i in 0..TILE_VECTORS / 4 {
            store(pack_low_bytes(&codes, i), code_bytes, i);
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], scales: &[u8]) -> Tile<S> {
        let mut codes = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS / 4 {
            unpack_signed_bytes(load(simd, code_bytes, i).bitcast(), &mut codes, i);
        }
        apply_scales::<S, { Self::BLOCK_COUNT }>(codes, Self::QMAX, 1.0, scales)
    }
}

pub struct Fp8;

impl Codec for Fp8 {
    const LAYOUT: (Compression, DType) = (Compression::Fp8, DType::F32);

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        tile: &Tile<S>,
        rounding: Rounding,
        code_bytes: &mut [u8],
        scales: &mut [u8],
    ) {
        let mut codes =
            scale_to_qmax::<S, { Self::BLOCK_COUNT }>(simd, tile, Self::QMAX, rounding, scales);
        for i in 0..TILE_VECTORS {
            let magnitude = codes[i].abs();
            // Below 2^-6 the codes count steps of 2^-9, which is the spacing of f32 at 2^14.
            let subnormal = to_bits(magnitude + 16_384.0);
            let normal = ((to_bits(magnitude) + 0x7FFFF + ((to_bits(magnitude) >> 20) & 1)) >> 20)
                - (120 << 3);
            let code = magnitude.simd_lt(1.0 / 64.0).select(subnormal, normal);
            codes[i] = (code | ((to_bits(codes[i]) >> 24) & 0x80)).bitcast();
        }
        for i in 0..TILE_VECTORS / 4 {
            store(pack_low_bytes(&codes, i), code_bytes, i);
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], scales: &[u8]) -> Tile<S> {
        let mut codes = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS / 2 {
            let bytes: fearless_simd::i8x32<S> =
                u8x32::from_slice(simd, &code_bytes[32 * i..][..32]).bitcast();
            // With its fields moved into a half's, a code equals 1/256 of its value.
            let (low, high) = bytes.widen();
            codes[2 * i] = from_f16(simd, ((low << 7) & !0x4000).bitcast());
            codes[2 * i + 1] = from_f16(simd, ((high << 7) & !0x4000).bitcast());
        }
        apply_scales::<S, { Self::BLOCK_COUNT }>(codes, Self::QMAX, 256.0, scales)
    }
}

pub struct Int4;

impl Codec for Int4 {
    const LAYOUT: (Compression, DType) = (Compression::Int4, DType::F32);

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        tile: &Tile<S>,
        rounding: Rounding,
        code_bytes: &mut [u8],
        scales: &mut [u8],
    ) {
        let mut codes =
            scale_to_qmax::<S, { Self::BLOCK_COUNT }>(simd, tile, Self::QMAX, rounding, scales);
        let lanes = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        let mut indices = u32x16::load_array(simd, lanes) + rounding.random_index;
        for i in 0..TILE_VECTORS {
            let hash = (indices ^ (indices >> 16)) * MULTIPLIERS[0];
            let hash = (hash ^ (hash >> 15)) * MULTIPLIERS[1];
            let random: f32x16<S> = (hash >> 8).bitcast::<i32x16<S>>().to_float();
            let rounded = (codes[i] + random * (1.0 / 16_777_216.0)).floor();
            codes[i] = rounded.min(Self::QMAX).max(-Self::QMAX) + TO_INTEGER;
            indices += 16;
        }
        for i in 0..TILE_VECTORS / 8 {
            let low: u16x32<S> = pack_low_bytes(&codes, 2 * i).bitcast();
            let high: u16x32<S> = pack_low_bytes(&codes, 2 * i + 1).bitcast();
            let low = (low & 0x0F) | ((low >> 4) & 0xF0);
            store(
                low.relaxed_narrow((high & 0x0F) | ((high >> 4) & 0xF0)),
                code_bytes,
                i,
            );
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, code_bytes: &[u8], scales: &[u8]) -> Tile<S> {
        let mut codes = splat_tile(simd, 0.0);
        for i in 0..TILE_VECTORS / 8 {
            // At the top of a byte of its own, a code is signed and equals 16 times its value.
            let (low, high) = load(simd, code_bytes, i).widen();
            unpack_signed_bytes(
                (((low << 4) | (low << 8)) & 0xF0F0).bitcast(),
                &mut codes,
                2 * i,
            );
            unpack_signed_bytes(
                (((high << 4) | (high << 8)) & 0xF0F0).bitcast(),
                &mut codes,
                2 * i + 1,
            );
        }
        apply_scales::<S, { Self::BLOCK_COUNT }>(codes, Self::QMAX, 1.0 / 16.0, scales)
    }
}
