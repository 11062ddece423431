//! Compares every SIMD level and the GPU kernels with the scalar definition, bit for bit.

use cudarc::driver::result;
use fearless_simd::Level;
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::cpu::CpuEngine;
use super::cuda::source::{generate_source, list_compiler_options};
use super::cuda::{CudaEngine, Kernels};
use super::{Copies, Engine, ErrorSums, Output, Reduction};
use crate::buffer::BufferRange;
use crate::format::Compression;
use crate::format::checksum::compute_checksum;
use crate::format::random::{Key, Stage};
use crate::format::scalar::{self, Encoded};
use crate::plan::{PlanEntry, Segment};
use crate::sys::cuda::memory::DeviceMemory;
use crate::sys::cuda::{Context, ContextGuard, Stream};
use crate::sys::library::LoadedLibrary;
use crate::sys::nvrtc::Nvrtc;
use crate::tensor::DType;
use crate::tensor::view::View;
use crate::testing::{edge_case_values, seeded_config};

/// What unwritten memory holds.
const POISON: u8 = 0xA5;

enum EngineUnderTest {
    Cpu(Level),
    Gpu(&'static Kernels, Context),
}

/// Bytes on the engine's device, in an allocation of their own.
enum Memory {
    Host(Vec<u128>),
    Gpu(DeviceMemory),
}

impl Memory {
    fn range(&mut self) -> BufferRange {
        match self {
            // SAFETY: the range is that of the vector.
            Self::Host(memory) => unsafe {
                BufferRange::from_raw_parts(memory.as_mut_ptr() as usize, size_of_val(&memory[..]))
            },
            Self::Gpu(memory) => memory.range,
        }
    }

    fn address(&mut self) -> usize {
        self.range().address()
    }

    fn read(&mut self, bytes: usize) -> Vec<u8> {
        let mut all = vec![0; bytes];
        // SAFETY: the tests read no more than they have allocated.
        unsafe {
            match self {
                Self::Host(_) => all.as_mut_ptr().copy_from(self.address() as _, bytes),
                Self::Gpu(memory) => {
                    result::memcpy_dtoh_sync(&mut all, memory.range.address() as _).unwrap()
                }
            }
        }
        all
    }
}

impl EngineUnderTest {
    fn allocate(&self, bytes: &[u8]) -> Memory {
        let mut memory = match self {
            Self::Cpu(_) => Memory::Host(vec![0; bytes.len().div_ceil(16)]),
            Self::Gpu(_, context) => {
                Memory::Gpu(DeviceMemory::new(*context, bytes.len(), Stream(0)).unwrap())
            }
        };
        // SAFETY: the memory has just been given this size.
        unsafe {
            match self {
                Self::Cpu(_) => bytes.as_ptr().copy_to(memory.address() as _, bytes.len()),
                Self::Gpu(..) => result::memcpy_htod_sync(memory.address() as _, bytes).unwrap(),
            }
        }
        memory
    }

    fn create_engine(&self) -> Box<dyn Engine> {
        // SAFETY: the tests' segments lie in memory that they read back before freeing it.
        unsafe {
            match self {
                Self::Cpu(level) => Box::new(CpuEngine::new(*level)),
                Self::Gpu(kernels, _) => Box::new(CudaEngine::new(kernels, [Stream(0); 2])),
            }
        }
    }
}

/// One segment, and how its tensor lies in memory.
#[derive(Clone, Debug)]
struct SegmentCase {
    format: Compression,
    dtype: DType,
    /// The values before the first, and the values from one to the next.
    offset: usize,
    step: usize,
    position: usize,
    len: usize,
}

impl SegmentCase {
    fn contiguous_f32(format: Compression, len: usize) -> Self {
        Self {
            format,
            dtype: DType::F32,
            offset: 0,
            step: 1,
            position: 0,
            len,
        }
    }

    fn to_dtype_bytes(&self, value: f32) -> Vec<u8> {
        match self.dtype {
            DType::F16 => f16::from_f32(value).to_le_bytes().into(),
            DType::Bf16 => bf16::from_f32(value).to_le_bytes().into(),
            _ => value.to_le_bytes().into(),
        }
    }

    /// `values` as a tensor of this type holds them.
    fn cast_to_dtype(&self, values: &[f32]) -> Vec<f32> {
        let cast_to_dtype = |value: f32| match self.dtype {
            DType::F16 => f16::from_f32(value).to_f32(),
            DType::Bf16 => bf16::from_f32(value).to_f32(),
            _ => value,
        };
        values
            .iter()
            .copied()
            .map(cast_to_dtype)
            .map(scalar::canonicalize_nan)
            .collect()
    }

    fn tensor_bytes(&self, values: &[f32]) -> Vec<u8> {
        let size = self.dtype.size();
        let mut bytes = vec![POISON; (self.offset + self.len * self.step) * size];
        for (index, &value) in values.iter().enumerate() {
            bytes[(self.offset + index * self.step) * size..][..size]
                .copy_from_slice(&self.to_dtype_bytes(value));
        }
        bytes
    }

    fn data_bytes(&self) -> usize {
        self.format.code_bytes(self.dtype, self.len)
    }

    fn scales_offset(&self) -> usize {
        self.data_bytes().next_multiple_of(16)
    }

    fn wire_len(&self) -> usize {
        self.scales_offset() + self.format.scale_bytes(self.len).next_multiple_of(16)
    }

    fn encode(&self, values: &[f32], key: Key) -> Encoded {
        match self.format {
            Compression::None => Encoded {
                data: values
                    .iter()
                    .flat_map(|&v| self.to_dtype_bytes(v))
                    .collect(),
                scales: vec![],
            },
            format => scalar::encode(format, self.dtype, values, key.get_index(7, self.position)),
        }
    }

    fn round(&self, values: &[f32], key: Key) -> Vec<f32> {
        match self.format {
            Compression::None => self.cast_to_dtype(values),
            format => scalar::round(format, self.dtype, values, key.get_index(7, self.position)),
        }
    }

    fn wire_bytes(&self, encoded: &Encoded) -> Vec<u8> {
        let mut bytes = encoded.data.clone();
        bytes.resize(self.scales_offset(), 0);
        bytes.extend(&encoded.scales);
        bytes.resize(self.wire_len(), POISON);
        bytes
    }

    fn read_wire(&self, wire: &mut Memory) -> Encoded {
        let bytes = wire.read(self.wire_len());
        let scales = bytes[self.scales_offset()..][..self.format.scale_bytes(self.len)].to_vec();
        Encoded {
            data: bytes[..self.data_bytes()].to_vec(),
            scales,
        }
    }

    fn segment(&self, tensor: &mut Memory, wire: &mut Memory) -> [Segment; 1] {
        let address = tensor.address() + self.offset * self.dtype.size();
        let view = View::new(address, self.dtype, &[self.len], &[self.step as isize]).unwrap();
        let entry = PlanEntry {
            view,
            format: self.format,
            id: 7,
        };
        let mut buffer = wire.range();
        let codes = buffer.take(self.scales_offset());
        [Segment {
            entry,
            position: self.position,
            codes,
            scales: buffer.prefix(self.format.scale_bytes(self.len)),
        }]
    }
}

fn get_key(rank: usize) -> Key {
    Key::new(3, Stage::Source { rank })
}

fn check_encode(target: &EngineUnderTest, case: &SegmentCase, values: &[f32]) {
    let values = case.cast_to_dtype(values);
    let (mut tensor, mut wire) = (
        target.allocate(&case.tensor_bytes(&values)),
        target.allocate(&vec![POISON; case.wire_len()]),
    );
    target
        .create_engine()
        .encode(0, &case.segment(&mut tensor, &mut wire), get_key(0), None)
        .unwrap();
    assert!(
        case.read_wire(&mut wire) == case.encode(&values, get_key(0)),
        "encoding {case:?}"
    );
}

fn check_decode(target: &EngineUnderTest, case: &SegmentCase, encoded: &Encoded, expected: &[f32]) {
    let expected = case.tensor_bytes(expected);
    let (mut tensor, mut wire) = (
        target.allocate(&vec![POISON; expected.len()]),
        target.allocate(&case.wire_bytes(encoded)),
    );
    target
        .create_engine()
        .decode(0, &case.segment(&mut tensor, &mut wire), None)
        .unwrap();
    assert!(tensor.read(expected.len()) == expected, "decoding {case:?}");
}

fn check_sum(
    target: &EngineUnderTest,
    case: &SegmentCase,
    sources: &[Vec<f32>],
    local_index: usize,
    is_fused: bool,
    output: Output,
) {
    let sources: Vec<_> = sources
        .iter()
        .map(|values| case.cast_to_dtype(values))
        .collect();
    let encoded = |rank: usize| case.wire_bytes(&case.encode(&sources[rank], get_key(rank)));
    let poison = vec![POISON; case.wire_len()];
    let copies = (0..sources.len()).flat_map(|rank| {
        if rank == local_index {
            poison.clone()
        } else {
            encoded(rank)
        }
    });
    let wire: Vec<_> = (if is_fused {
        poison.clone()
    } else {
        encoded(local_index)
    })
    .into_iter()
    .chain(copies)
    .collect();
    let initial_bytes = case.tensor_bytes(&sources[local_index]);
    let (mut tensor, mut wire) = (target.allocate(&initial_bytes), target.allocate(&wire));
    // A scale above 1 makes finite inputs overflow.
    let scale = [0.7, 1.0, 3.0][case.len % 3];
    let is_mean = scale <= 1.0;
    let mut buffer = wire.range();
    let local = buffer.take(case.wire_len());
    let sum = Reduction {
        sources: Copies::new(
            local,
            buffer.strided(local.len(), local.len(), sources.len()),
        ),
        local_index,
        local_key: is_fused.then(|| get_key(local_index)),
        divisor: sources.len(),
        scale,
        is_mean,
        output,
        result_key: get_key(99),
    };
    target
        .create_engine()
        .reduce(0, &case.segment(&mut tensor, &mut wire), &sum, None)
        .unwrap();

    let rounded: Vec<_> = sources
        .iter()
        .zip(0..)
        .map(|(values, rank)| case.round(values, get_key(rank)))
        .collect();
    let total = scalar::sum(&rounded, case.dtype, sources.len(), scale, is_mean);
    let expected_bytes = match output {
        Output::Codes => initial_bytes,
        Output::Both => case.tensor_bytes(&case.round(&total, get_key(99))),
        Output::Values => case.tensor_bytes(&total),
    };
    assert!(
        tensor.read(expected_bytes.len()) == expected_bytes,
        "the values of {case:?} and {sum:?}"
    );
    if output != Output::Values {
        assert!(
            case.read_wire(&mut wire) == case.encode(&total, get_key(99)),
            "the codes of {case:?} and {sum:?}"
        );
    }
}

fn check_measure(target: &EngineUnderTest, case: &SegmentCase, values: &[f32]) {
    let values = case.cast_to_dtype(values);
    let (mut tensor, mut totals) = (
        target.allocate(&case.tensor_bytes(&values)),
        target.allocate(&[0; size_of::<ErrorSums>()]),
    );
    let mut unused_wire = target.allocate(&vec![POISON; case.wire_len()]);
    let [segment] = case.segment(&mut tensor, &mut unused_wire);
    // `measure` takes its sums instead of codes.
    let segment = Segment {
        codes: totals.range(),
        scales: BufferRange::EMPTY,
        ..segment
    };
    target
        .create_engine()
        .measure(&[segment], get_key(0))
        .unwrap();
    let totals = totals.read(size_of::<ErrorSums>());
    let read_sum = |index: usize| {
        f64::from_le_bytes(
            totals[8 * (index + case.format as usize)..][..8]
                .try_into()
                .unwrap(),
        )
    };
    let rounded = match case.format {
        Compression::None => vec![0.0; case.len],
        _ => case.round(&values, get_key(0)),
    };
    let pairs = values
        .iter()
        .zip(rounded)
        .filter(|(value, rounded)| (rounded - *value).is_finite());
    let squares: f64 = pairs
        .clone()
        .map(|(value, rounded)| f64::from(rounded - value).powi(2))
        .sum();
    approx::assert_relative_eq!(read_sum(0), squares, max_relative = 1e-12, epsilon = 0.0);
    let flushed = pairs
        .filter(|(value, rounded)| *rounded == 0.0 && **value != 0.0)
        .count();
    assert_eq!(read_sum(Compression::ALL.len()), flushed as f64);
}

fn check_all_16_bit_patterns(target: &EngineUnderTest) {
    let patterns = || 0..=u16::MAX;
    let halves: Vec<_> = patterns()
        .map(|bits| f16::from_bits(bits).to_f32())
        .collect();
    let bfloats: Vec<_> = patterns()
        .map(|bits| bf16::from_bits(bits).to_f32())
        .collect();
    let ties = |values: &[f32], half_step: u32| {
        values
            .iter()
            .map(|v| f32::from_bits(v.to_bits() | half_step))
            .collect::<Vec<_>>()
    };
    for values in [
        ties(&halves, 1 << 12),
        ties(&bfloats, 1 << 15),
        halves,
        bfloats,
    ] {
        for &format in &Compression::ALL[1..] {
            let case = SegmentCase::contiguous_f32(format, values.len());
            check_encode(target, &case, &values);
            check_decode(
                target,
                &case,
                &case.encode(&values, get_key(0)),
                &case.round(&values, get_key(0)),
            );
        }
    }
    for (format, scale) in [
        (Compression::Bf16, None),
        (Compression::Fp16, Some(15)),
        (Compression::Fp16, Some(141)),
        (Compression::Fp16, Some(254)),
    ] {
        let scales = scale.map_or(Vec::new(), |scale| vec![scale; 256]);
        let encoded = Encoded {
            data: patterns().flat_map(u16::to_le_bytes).collect(),
            scales,
        };
        check_decode(
            target,
            &SegmentCase::contiguous_f32(format, 1 << 16),
            &encoded,
            &scalar::decode(format, &encoded, 1 << 16),
        );
    }
}

/// Values next to the largest of each type, where rounding up or adding would overflow.
fn check_largest_values(target: &EngineUnderTest) {
    let limits = [
        (DType::F32, f32::MAX),
        (DType::F16, f16::MAX.to_f32()),
        (DType::Bf16, bf16::MAX.to_f32()),
    ];
    for (dtype, limit) in limits {
        for format in Compression::ALL.map(|format| format.for_dtype(dtype)) {
            for len in 1200..1203 {
                let case = SegmentCase {
                    dtype,
                    ..SegmentCase::contiguous_f32(format, len)
                };
                let compute_value = |index: usize| {
                    let sign = if (index / 40).is_multiple_of(2) {
                        1.0
                    } else {
                        -1.0
                    };
                    sign * limit * (1.0 - (index / 2 % 20 * (index % 2)) as f32 / 4096.0)
                };
                let values = case.cast_to_dtype(&(0..len).map(compute_value).collect::<Vec<_>>());
                let rounded = case.cast_to_dtype(&case.round(&values, get_key(0)));
                assert!(rounded.iter().all(|value| value.is_finite()), "{case:?}");
                check_encode(target, &case, &values);
                for (output, is_fused) in [(Output::Both, true), (Output::Values, false)] {
                    check_sum(target, &case, &vec![values.clone(); 5], 1, is_fused, output);
                }
            }
        }
    }
}

fn check_random_cases(target: &EngineUnderTest) {
    let case = (
        prop::sample::select(Compression::ALL.to_vec()),
        prop::sample::select(vec![DType::F32, DType::F32, DType::F16, DType::Bf16]),
        prop_oneof![Just(0), 0..4usize],
        prop::sample::select(vec![1, 1, 1, 3]),
        prop::sample::select(vec![0, 256, (1 << 32) - 512]),
        prop_oneof![3 => 1..1100usize, 1 => 4000..4700usize],
    );
    let case = case.prop_map(|(format, dtype, offset, step, position, len)| SegmentCase {
        format,
        dtype,
        offset,
        step,
        position,
        len,
    });
    let outputs = prop::sample::select(vec![Output::Codes, Output::Both, Output::Values]);
    let sources = case.prop_flat_map(|case| {
        (
            prop::collection::vec(edge_case_values(case.len), 1..7),
            Just(case),
        )
    });
    let strategy = (
        sources,
        any::<prop::sample::Index>(),
        any::<bool>(),
        outputs,
    );
    let test_result = TestRunner::new(seeded_config(300)).run(
        &strategy.no_shrink(),
        |((sources, case), local_index, is_fused, output)| {
            let values = case.cast_to_dtype(&sources[0]);
            check_encode(target, &case, &values);
            check_decode(
                target,
                &case,
                &case.encode(&values, get_key(0)),
                &case.round(&values, get_key(0)),
            );
            check_sum(
                target,
                &case,
                &sources,
                local_index.index(sources.len()),
                is_fused,
                output,
            );
            check_measure(target, &case, &values);
            Ok(())
        },
    );
    // The panic has named the case, and its values would fill the screen.
    assert!(test_result.is_ok());
}

fn check_checksums(target: &EngineUnderTest) {
    use rand::prelude::{Rng, SeedableRng, SmallRng};
    let mut bytes = vec![0u8; 8 * (1 + 3 * 5000)];
    SmallRng::seed_from_u64(1).fill_bytes(&mut bytes);
    let mut values = target.allocate(&bytes);
    for dtype in [DType::U8, DType::Bf16, DType::F32, DType::F64] {
        let layouts = [
            (0, 1, 1),
            (0, 1, 2048),
            (1, 1, 4999),
            (1, 3, 5000),
            (0, 2, 255),
        ];
        let mut checksums = target.allocate(&[1; 8 * 5]);
        let mut unused = checksums.range();
        let segments = layouts.map(|(offset, step, len)| Segment {
            entry: PlanEntry {
                view: View::new(
                    values.address() + offset * dtype.size(),
                    dtype,
                    &[len],
                    &[step as isize],
                )
                .unwrap(),
                format: Compression::None,
                id: 0,
            },
            position: 0,
            codes: unused.take(8),
            scales: BufferRange::EMPTY,
        });
        target.create_engine().add_checksums(&segments).unwrap();
        let expected = layouts.map(|(offset, step, len)| {
            let values = bytes
                .chunks(dtype.size())
                .skip(offset)
                .step_by(step)
                .take(len);
            let to_bits = |value: &[u8]| {
                value
                    .iter()
                    .rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
            };
            compute_checksum(values.map(to_bits))
                .wrapping_add(u64::from_le_bytes([1; 8]))
                .to_le_bytes()
        });
        assert_eq!(checksums.read(8 * 5), expected.as_flattened(), "{dtype}");
    }
}

/// The levels that this processor has, down to the one that every processor of its family has.
fn list_simd_levels() -> Vec<EngineUnderTest> {
    let mut levels = vec![Level::new(), Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(
        [
            Level::new().as_avx2().map(Level::Avx2),
            Level::new().as_sse4_2().map(Level::Sse4_2),
        ]
        .into_iter()
        .flatten(),
    );
    levels.into_iter().map(EngineUnderTest::Cpu).collect()
}

#[test]
fn each_simd_level_agrees_on_every_16_bit_pattern() {
    list_simd_levels()
        .iter()
        .for_each(check_all_16_bit_patterns);
}

#[test]
fn each_simd_level_agrees_on_random_cases() {
    list_simd_levels().iter().for_each(check_random_cases);
}

#[test]
fn each_simd_level_agrees_on_the_largest_values() {
    list_simd_levels().iter().for_each(check_largest_values);
}

#[test]
fn each_simd_level_agrees_on_checksums() {
    list_simd_levels().iter().for_each(check_checksums);
}

fn load_gpu_engine(options: impl Fn(i32) -> Vec<String>) -> (EngineUnderTest, ContextGuard) {
    let context = Context::get(0).unwrap();
    let context_guard = context.enter().unwrap();
    let kernels = Kernels::load(crate::sys::cuda::describe_device(0).unwrap().1, options).unwrap();
    (
        EngineUnderTest::Gpu(Box::leak(Box::new(kernels)), context),
        context_guard,
    )
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_agree() {
    let (target, _context_guard) = load_gpu_engine(list_compiler_options);
    check_all_16_bit_patterns(&target);
    check_largest_values(&target);
    check_random_cases(&target);
    check_checksums(&target);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_for_the_oldest_architecture_agree() {
    let (target, _context_guard) = load_gpu_engine(|architecture| {
        [
            list_compiler_options(architecture),
            vec!["-DFEATURES=700".into()],
        ]
        .concat()
    });
    check_all_16_bit_patterns(&target);
    check_largest_values(&target);
    check_random_cases(&target);
    check_checksums(&target);
}

fn load_nvrtcs() -> Vec<Nvrtc> {
    let paths =
        std::env::var_os("HALFWIRE_TEST_NVRTC").expect("HALFWIRE_TEST_NVRTC lists NVRTC libraries");
    let load = |path: std::path::PathBuf| {
        Nvrtc::load(LoadedLibrary::open(&path, "wheel", 0).unwrap()).unwrap()
    };
    std::env::split_paths(&paths).map(load).collect()
}

#[test]
#[ignore = "needs HALFWIRE_TEST_NVRTC"]
fn nvrtc_compiles_the_kernels_for_every_architecture() {
    for nvrtc in load_nvrtcs() {
        assert!(nvrtc.architectures.contains(&90));
        for &architecture in &nvrtc.architectures {
            let cubin = nvrtc.compile(&generate_source(), &list_compiler_options(architecture));
            assert!(
                cubin
                    .unwrap_or_else(|error| panic!("sm_{architecture}: {error}"))
                    .starts_with(b"\x7fELF")
            );
        }
    }
}

#[test]
#[ignore = "needs HALFWIRE_TEST_NVRTC"]
fn nvrtc_rejects_a_layout_or_format_that_differs_from_rusts() {
    let nvrtc = load_nvrtcs().remove(0);
    let source = generate_source();
    for (original, replacement, expected_error) in [
        (
            "u32 headroom;  ",
            "u64 headroom;  ",
            "sizeof(PassArgs::headroom)",
        ),
        ("struct Int4 ", "struct Int5 ", "Int4"),
        (
            "typedef u16 Word;",
            "typedef u32 Word;",
            "Int4 does not have the sizes",
        ),
    ] {
        let changed_source = source.replacen(original, replacement, 1);
        let error = nvrtc
            .compile(&changed_source, &list_compiler_options(90))
            .unwrap_err();
        assert!(error.to_string().contains(expected_error), "{error}");
    }
}

#[test]
#[ignore = "needs HALFWIRE_TEST_NVRTC"]
fn nvrtc_cache_handles_races_corruption_and_an_invalid_directory() {
    let (nvrtc, directory) = (load_nvrtcs().remove(0), tempfile::tempdir().unwrap());
    let (source, options) = (
        "extern \"C\" __global__ void one(int* x) { *x = 1; }",
        ["-arch=sm_80".into()],
    );
    let cubin = nvrtc.compile(source, &options).unwrap();
    let check = |directory: &std::path::Path| {
        assert!(nvrtc.compile_cached(source, &options, directory).unwrap() == cubin)
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| check(directory.path())))));

    let files: Vec<_> = directory
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let [file] = &files[..] else {
        panic!("{files:?}")
    };
    let (stored, written) = (
        std::fs::read(file).unwrap(),
        file.metadata().unwrap().modified().unwrap(),
    );
    check(directory.path());
    assert_eq!(file.metadata().unwrap().modified().unwrap(), written);
    for damaged in [&stored[..stored.len() / 2], &[]] {
        std::fs::write(file, damaged).unwrap();
        check(directory.path());
        assert!(std::fs::read(file).unwrap() == stored);
    }
    check(&file.join("not a directory"));
}
