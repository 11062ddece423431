//! The CPU engine: selects the codec for each segment and the SIMD level for this processor.

mod cache;
mod checksum;
mod formats;
mod memory;
mod passes;
mod vector;

use fearless_simd::{Level, Simd, dispatch};

use self::formats::{Bf16, Codec, F16, F32, Fp8, Fp16, Int4, Int8};
use self::memory::TileBuffer;
use self::passes::{Decode, Encode, Measure, Pass, Reduce, sum_exactly};
use super::guard::{DigestArgs, WriteGuardArgs};
use super::{Engine, Reduction};
use crate::error::Result;
use crate::format::Compression;
use crate::format::random::Key;
use crate::plan::Segment;
use crate::tensor::DType;

const NO_GUARD: &str = "the CPU engine runs only on links that finish their checks first";

pub(crate) struct CpuEngine {
    level: Level,
    buffer: TileBuffer,
    /// Whether codes bypass the caches.
    is_non_temporal: bool,
}

/// The name of the widest SIMD level that this processor has.
pub(crate) fn get_simd_name() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    return match Level::new() {
        level if level.as_avx512().is_some() => "AVX-512",
        level if level.as_avx2().is_some() => "AVX2",
        _ => "SSE",
    };
    #[cfg(not(target_arch = "x86_64"))]
    return if cfg!(target_arch = "aarch64") {
        "NEON"
    } else {
        "portable"
    };
}

impl CpuEngine {
    /// # Safety
    ///
    /// Everything that the engine is given must satisfy the [engine contract](super).
    pub unsafe fn new(level: Level) -> Self {
        let buffer = TileBuffer::new();
        Self {
            level,
            buffer,
            is_non_temporal: false,
        }
    }

    fn run_pass(&mut self, pass: &impl Pass, segment: &Segment) {
        match (segment.entry.format, segment.entry.view.dtype) {
            (Compression::None, DType::F16) => self.run_with_codec::<F16>(pass, segment),
            (Compression::None, DType::Bf16) => self.run_with_codec::<Bf16>(pass, segment),
            (Compression::None, _) => self.run_with_codec::<F32>(pass, segment),
            (Compression::Fp16, _) => self.run_with_codec::<Fp16>(pass, segment),
            (Compression::Bf16, _) => self.run_with_codec::<Bf16>(pass, segment),
            (Compression::Int8, _) => self.run_with_codec::<Int8>(pass, segment),
            (Compression::Fp8, _) => self.run_with_codec::<Fp8>(pass, segment),
            (Compression::Int4, _) => self.run_with_codec::<Int4>(pass, segment),
        }
    }

    fn run_with_codec<C: Codec>(&mut self, pass: &impl Pass, segment: &Segment) {
        #[inline(always)]
        fn run_at_level<S: Simd, C: Codec>(
            simd: S,
            pass: &impl Pass,
            segment: &Segment,
            buffer: &mut TileBuffer,
        ) {
            // SAFETY: `segment` satisfies the engine contract, as `CpuEngine::new` requires.
            unsafe { pass.run::<S, C>(simd, segment, buffer) }
        }
        dispatch!(self.level, simd => run_at_level::<_, C>(simd, pass, segment, &mut self.buffer));
    }

    fn fence_stores(&self) {
        if self.is_non_temporal {
            cache::fence_stores();
        }
    }

    fn run_codec_pass(&mut self, pass: &impl Pass, segments: &[Segment], is_decoding: bool) {
        for segment in segments {
            let view = &segment.entry.view;
            match segment.entry.format {
                // SAFETY: `segment` satisfies the engine contract, as `CpuEngine::new` requires.
                Compression::None => unsafe {
                    memory::copy(view, 0, view.len, segment.codes.address(), is_decoding)
                },
                _ => self.run_pass(pass, segment),
            }
        }
    }
}

impl Engine for CpuEngine {
    fn encode(
        &mut self,
        _: usize,
        segments: &[Segment],
        key: Key,
        _: Option<DigestArgs>,
    ) -> Result<()> {
        self.run_codec_pass(
            &Encode {
                key,
                is_non_temporal: self.is_non_temporal,
            },
            segments,
            false,
        );
        self.fence_stores();
        Ok(())
    }

    fn reduce(
        &mut self,
        _: usize,
        segments: &[Segment],
        reduction: &Reduction,
        guard: Option<WriteGuardArgs>,
    ) -> Result<()> {
        assert!(guard.is_none(), "{NO_GUARD}");
        for segment in segments {
            let dtype = segment.entry.view.dtype;
            // SAFETY: `segment` satisfies the engine contract, as `CpuEngine::new` requires.
            unsafe {
                // Wrapping addition is the same for signed and unsigned integers.
                match dtype.size() {
                    _ if dtype.sums_in_f32() => self.run_pass(
                        &Reduce {
                            reduction,
                            is_non_temporal: self.is_non_temporal,
                        },
                        segment,
                    ),
                    _ if dtype == DType::F64 => sum_exactly(
                        segment,
                        reduction,
                        |a, b| a + b,
                        |total, terms| reduction.finish_f64(total, terms),
                    ),
                    1 => sum_exactly(segment, reduction, u8::wrapping_add, |total, _| total),
                    2 => sum_exactly(segment, reduction, u16::wrapping_add, |total, _| total),
                    4 => sum_exactly(segment, reduction, u32::wrapping_add, |total, _| total),
                    _ => sum_exactly(segment, reduction, u64::wrapping_add, |total, _| total),
                }
            }
        }
        self.fence_stores();
        Ok(())
    }

    fn set_non_temporal_stores(&mut self, is_non_temporal: bool) {
        self.is_non_temporal = is_non_temporal;
    }

    fn decode(
        &mut self,
        _: usize,
        segments: &[Segment],
        guard: Option<WriteGuardArgs>,
    ) -> Result<()> {
        assert!(guard.is_none(), "{NO_GUARD}");
        self.run_codec_pass(&Decode, segments, true);
        Ok(())
    }

    fn add_checksums(&mut self, segments: &[Segment]) -> Result<()> {
        for segment in segments {
            let view = &segment.entry.view;
            // SAFETY: the engine contract makes `view` readable.
            let checksum = dispatch!(self.level, _ => unsafe { checksum::compute_checksum(view) });
            let target = segment.codes.prefix(size_of::<u64>()).address() as *mut u64;
            // SAFETY: in this pass, `segment.codes` is an aligned `u64` that nothing else accesses.
            unsafe { *target = checksum.wrapping_add(*target) };
        }
        Ok(())
    }

    fn measure(&mut self, segments: &[Segment], key: Key) -> Result<()> {
        segments
            .iter()
            .for_each(|segment| self.run_pass(&Measure(key), segment));
        Ok(())
    }
}
