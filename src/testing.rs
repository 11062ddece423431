//! What the unit tests share.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

pub fn seeded_config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x68616c66),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Values of one general size, among them the ones that rounding gets wrong most easily.
pub fn edge_case_values(len: usize) -> impl Strategy<Value = Vec<f32>> {
    let special = [
        0.0,
        -0.0,
        f32::MIN_POSITIVE,
        1e-45,
        f32::MAX,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
        -f32::NAN,
    ];
    let exponent = prop_oneof![0..30u32, 100..140u32, 235..255u32];
    let parts = (any::<u32>(), 0..24u32, 0..4000usize);
    (exponent, any::<bool>(), prop::collection::vec(parts, len)).prop_map(
        move |(exponent, wide, parts)| {
            let value = |(random, cleared, pick): (u32, u32, usize)| {
                let drop = (random >> 23 & 0xFF) % if wide { 45 } else { 3 };
                // Clearing low bits makes ties.
                let mantissa = (random & 0x7F_FFFF) >> cleared << cleared;
                let ordinary = f32::from_bits(
                    random & 1 << 31 | exponent.saturating_sub(drop) << 23 | mantissa,
                );
                special.get(pick).copied().unwrap_or(ordinary)
            };
            parts.into_iter().map(value).collect()
        },
    )
}
