//! The kernel arguments through which a pass takes part in NCCL's protocol.
//!
//! A call on NCCL returns before it is known to be valid, so its kernels do the checks. The backend
//! builds these arguments, a schedule hands them to the engine, and `kernels/abort.cuh` and
//! `kernels/digest.cuh` read them. Host links finish their checks before any pass, and give none.

use std::sync::atomic::AtomicU64;

use crate::buffer::{BufferRange, StridedRanges};
use crate::sys::cuda::layout::cuda_struct;
use crate::sys::cuda::pointer::DevicePointer;

/// The bytes of a signature digest on the GPU.
pub(crate) const DIGEST_BYTES: usize = size_of::<[u64; 4]>();

/// The number of distinct commit tokens. They are used in turn, so that a stale one is not valid.
pub(crate) const COMMIT_TOKEN_COUNT: usize = 4093;

/// Each pipeline slot caches the abort flags in this many copies, this many words apart.
pub(crate) const FLAG_CACHE_COUNT: usize = 32;
pub(crate) const FLAG_CACHE_STRIDE: usize = 16;
pub(crate) const FLAG_CACHE_WORDS: usize = FLAG_CACHE_COUNT * FLAG_CACHE_STRIDE;

cuda_struct! {
    /// Pinned host memory that the host and the kernels share. Zero means that a flag is not set.
    pub(crate) struct AbortFlags {
        /// Set by the host.
        pub is_abort_requested: AtomicU64,
        /// Set by a kernel to the sequence number of the first call whose digests differ.
        pub first_mismatch: AtomicU64,
        /// Set by a kernel to the sequence number of the first call with an invalid commit token.
        pub first_invalid_commit: AtomicU64,
        /// This rank's commit tokens, which NCCL reads from here. Setting a flag clears them.
        pub commit_tokens: [AtomicU64; COMMIT_TOKEN_COUNT],
    }
}

cuda_struct! {
    /// A signature digest to write, or to compare with other ranks'. The default does nothing.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct DigestArgs {
        /// The digest and then its complement. The bytewise maximum of several such arrays equals
        /// one of them only if all are equal.
        words: [u64; 4],
        /// The first of `count` digests, which are `stride_bytes` apart.
        address: DevicePointer<u64>,
        count: u32,
        stride_bytes: u32,
        /// Where a comparison records `sequence_number` if a digest differs.
        flags: DevicePointer<AbortFlags>,
        sequence_number: u64,
    }
}

impl DigestArgs {
    pub fn for_write(digest: u128, target: BufferRange) -> Self {
        let low = digest as u64;
        let high = (digest >> 64) as u64;
        Self {
            words: [low, high, !low, !high],
            address: DevicePointer::new(target, DIGEST_BYTES / size_of::<u64>()),
            ..Self::default()
        }
    }

    /// Each of `received` starts with a digest. `sequence_number` is not zero.
    pub fn for_comparison(
        digest: u128,
        received: StridedRanges,
        flags: DevicePointer<AbortFlags>,
        sequence_number: u64,
    ) -> Self {
        Self {
            count: received.count() as u32,
            stride_bytes: received.stride() as u32,
            flags,
            sequence_number,
            ..Self::for_write(digest, received.get(0))
        }
    }
}

cuda_struct! {
    /// What the commit tokens that have arrived must add up to. The default always holds.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct ExpectedTokenSum {
        tokens: DevicePointer<u64>,
        count: usize,
        sum: u64,
    }
}

impl ExpectedTokenSum {
    pub fn new(tokens: BufferRange, sum: u64) -> Self {
        let count = tokens.len() / size_of::<u64>();
        Self {
            tokens: DevicePointer::new(tokens, count),
            count,
            sum,
        }
    }
}

cuda_struct! {
    /// The write guard: makes a pass skip its stores to tensors if an abort flag is set or a commit
    /// token is invalid. The default never does.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct WriteGuardArgs {
        pub flags: DevicePointer<AbortFlags>,
        /// `FLAG_CACHE_WORDS` in GPU memory. Each copy is twice a pass number, plus 1 for "aborted".
        pub flag_cache: DevicePointer<u64>,
        /// Increases with each pass that uses `flag_cache`.
        pub pass_number: u64,
        /// The call's sequence number.
        pub sequence_number: u64,
        pub expected_tokens: ExpectedTokenSum,
    }
}
