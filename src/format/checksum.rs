//! The definition of a tensor's checksum, by which ranks detect tensors that differ.
//!
//! It is the wrapping sum of each value's bits times the weights of its tile's index and of its
//! position in that tile. So it is 0 for zeros, changes with any one value, and with high probability
//! changes with any permutation. Threads can add their parts in any order.

use super::TILE;
use super::random::hash_index;

/// A longer tensor's checksum is the sum over segments of this length, which kernels count in 31 bits.
pub(crate) const SEGMENT_LEN: usize = 1 << 28;

/// Weights are odd, so that multiplying by one loses no bit.
pub(crate) const fn get_position_weight(position: usize) -> u32 {
    hash_index(position as u32) | 1
}

/// Tiles hash other indices than positions do, or a transposition would keep the checksum.
pub(crate) const fn get_tile_weight(tile_index: usize) -> u32 {
    get_position_weight(TILE + tile_index)
}

/// Moves a 64-bit value's high bits down. Otherwise two changes of sign would cancel.
#[inline(always)]
pub(crate) fn fold_bits(bits: u64) -> u64 {
    bits ^ bits >> 32
}

/// The reference for a segment whose values have these zero-extended bits.
#[cfg(test)]
pub(crate) fn compute_checksum(values: impl IntoIterator<Item = u64>) -> u64 {
    values
        .into_iter()
        .enumerate()
        .fold(0, |checksum, (index, bits)| {
            let weight = u64::from(get_tile_weight(index / TILE))
                * u64::from(get_position_weight(index % TILE));
            checksum.wrapping_add(fold_bits(bits).wrapping_mul(weight))
        })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_one_hot_position_and_pair_of_sign_changes_has_its_own_checksum() {
        const LEN: usize = 600;
        for (one, sign) in [(1f32.to_bits().into(), 1 << 31), (1f64.to_bits(), 1 << 63)] {
            let mut checksums = HashSet::from([0, compute_checksum([one; LEN])]);
            for changed in 0..LEN {
                let one_hot = (0..LEN).map(|index| if index == changed { one } else { 0 });
                let is_negated = |index| index == changed || index == (changed + 1) % LEN;
                let two_signs =
                    (0..LEN).map(|index| if is_negated(index) { one | sign } else { one });
                assert!(
                    checksums.insert(compute_checksum(one_hot)),
                    "one-hot at {changed}"
                );
                assert!(
                    checksums.insert(compute_checksum(two_signs)),
                    "signs at {changed}"
                );
            }
        }
    }
}
