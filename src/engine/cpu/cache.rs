//! Prefetches and non-temporal stores. They have an effect only on x86-64.

use fearless_simd::Simd;

/// Prefetches a later tile of an array of tiles of `bytes`, whose current tile is at `address`. A
/// tile's arithmetic stalls the hardware prefetcher, which also never requests ownership of a line
/// that another core has read, as `WRITE` does.
#[inline(always)]
pub fn prefetch<const WRITE: bool>(address: usize, bytes: usize) {
    const PREFETCH_DISTANCE: usize = 6;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch may name any address, and a processor that lacks one ignores it.
    (0..bytes.div_ceil(64)).for_each(|line| unsafe {
        use std::arch::{asm, x86_64};
        let line_address = address + PREFETCH_DISTANCE * bytes.max(32) + 64 * line;
        if WRITE {
            asm!("prefetchw [{}]", in(reg) line_address, options(nostack, nomem, preserves_flags));
        } else {
            x86_64::_mm_prefetch::<{ x86_64::_MM_HINT_T0 }>(line_address as _);
        }
    });
}

/// Copies `bytes` past the caches, so that another core need not fetch them from this one's.
///
/// # Safety
///
/// Both ranges must be allocated. `source` and `bytes` must be multiples of 64, and `target` one of 16. [`fence_stores`]
/// must come before any other use of the target.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
#[inline(always)]
pub unsafe fn store_non_temporal<S: Simd>(
    simd: S,
    source: *const u8,
    target: *mut u8,
    bytes: usize,
) {
    // SAFETY: each access is aligned and inside the ranges, and `as_avx512` has checked the processor.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx512().is_some() && target.addr().is_multiple_of(64) {
            for offset in (0..bytes).step_by(64) {
                std::arch::x86_64::_mm512_stream_si512(
                    target.add(offset).cast(),
                    *source.add(offset).cast(),
                );
            }
        } else {
            for offset in (0..bytes).step_by(16) {
                std::arch::x86_64::_mm_stream_si128(
                    target.add(offset).cast(),
                    *source.add(offset).cast(),
                );
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        target.copy_from_nonoverlapping(source, bytes);
    }
}

/// Orders the writes of [`store_non_temporal`] before all later ones.
pub fn fence_stores() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
