//! The counter-based generator behind stochastic rounding.
//!
//! A value's random number is a hash of one 32-bit index. That index is the value's position in its tensor
//! plus an offset hashed from the rounding counter, the stage, the source and the tensor.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The multipliers of the index's hash: shift by 16, multiply, shift by 15, multiply.
pub(crate) const MULTIPLIERS: [u32; 2] = [0x7FEB_352D, 0x846C_A68B];

pub(crate) const fn hash_index(index: u32) -> u32 {
    let hash = (index ^ (index >> 16)).wrapping_mul(MULTIPLIERS[0]);
    (hash ^ (hash >> 15)).wrapping_mul(MULTIPLIERS[1])
}

/// One rounding of one call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    /// A rank rounds its own values.
    Source { rank: usize },
    /// A host's partial sum is rounded.
    Host { host: usize },
    /// The finished sum is rounded.
    Result,
    /// A rank rounds a group of sends. `group_index` counts those since the counter last changed.
    Send { rank: usize, group_index: u64 },
}

/// Identifies the random numbers of one [`Stage`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Key(u64);

impl Key {
    pub fn new(counter: u64, stage: Stage) -> Self {
        let words = match stage {
            Stage::Source { rank } => [0, rank as u64, 0],
            Stage::Host { host } => [1, host as u64, 0],
            Stage::Result => [2, 0, 0],
            Stage::Send { rank, group_index } => [3, rank as u64, group_index],
        };
        let bytes = words.map(u64::to_le_bytes);
        Self(xxh3_64_with_seed(bytes.as_flattened(), counter))
    }

    /// The index of the value at `position` in the tensor with identity `tensor`.
    pub fn get_index(self, tensor: u64, position: usize) -> u32 {
        let offset = xxh3_64_with_seed(&tensor.to_le_bytes(), self.0);
        // The four values of a GPU thread then differ only in their last two bits.
        (offset as u32 & !3).wrapping_add(position as u32)
    }
}
