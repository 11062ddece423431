"""compress and decompress, without any communicator."""

import ml_dtypes
import numpy as np
import pytest

import halfwire
from harness.arrays import (
    LENGTHS,
    assert_same_bits,
    copy_to_device,
    make_gaussian,
    make_heavy_tailed,
    to_numpy,
)
from reference import BITS_PER_VALUE, ERROR_BOUNDS, compute_relative_error, round_to_format

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.xdist_group("codec")])]


def compress_and_decompress(values, format, device="cpu", **options):
    tensor = copy_to_device(values, device)
    out = copy_to_device(np.full_like(values, 7), device)
    halfwire.decompress(halfwire.compress(tensor, format, **options), out)
    assert_same_bits(tensor, values)
    return to_numpy(out)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["none", "fp16", "bf16"])
def test_16_and_32_bit_formats_match_reference(format, device):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    bf16_ties = ((patterns.astype(np.uint32) << 16) | 0x8000).view(np.float32)
    fp16_values = patterns.view(np.float16).astype(np.float32)
    fp16_ties = (fp16_values.view(np.uint32) | 0x1000).view(np.float32)
    cases = [make_heavy_tailed(length, length) for length in LENGTHS]
    cases += [bf16_ties, fp16_values, fp16_ties, make_gaussian(1000, 0) * np.float32(1e-41)]
    with np.errstate(invalid="ignore", over="ignore"):
        for values in cases:
            values = values[~(abs(values) > 3e38) | np.isinf(values)]
            result = compress_and_decompress(values, format, device)
            expected = round_to_format(values, format)
            np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
            assert_same_bits(result[~np.isnan(result)], expected[~np.isnan(expected)])


@pytest.mark.parametrize("format", halfwire.FORMATS)
@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_compressed_size_and_error_are_within_bounds(format, magnitude):
    values = make_gaussian(1 << 16, 0) * np.float32(magnitude)
    bits = halfwire.compress(values, format).nbytes * 8 / len(values)
    assert BITS_PER_VALUE[format] - 0.3 < bits <= BITS_PER_VALUE[format] + 0.01
    # ERROR_BOUNDS is for an allreduce, which rounds twice.
    assert (
        compute_relative_error(compress_and_decompress(values, format), values)
        <= ERROR_BOUNDS[format] / 2**0.5
    )


def test_fp8_is_e4m3():
    # An absmax of 448 in every block makes the scale 1.
    values = make_heavy_tailed((4096, 16), 0).clip(-448, 448)
    values[:, 0] = 448
    expected = values.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(compress_and_decompress(values, "fp8"), expected)


@pytest.mark.gpu
@pytest.mark.xdist_group("codec")
@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_4_and_8_bit_formats_match_between_cpu_and_gpu(format):
    for length in LENGTHS:
        values = make_heavy_tailed(length, length)
        expected = compress_and_decompress(values, format, seed=5)
        assert_same_bits(compress_and_decompress(values, format, "cuda", seed=5), expected)


def test_int4_is_reproducible_only_with_a_seed():
    values = make_gaussian(1000, 0)
    first, same_seed, other_seed = (
        compress_and_decompress(values, "int4", seed=seed) for seed in (1, 1, 2)
    )
    assert_same_bits(same_seed, first)
    assert not np.array_equal(other_seed, first)
    assert not np.array_equal(
        compress_and_decompress(values, "int4"), compress_and_decompress(values, "int4")
    )


@pytest.mark.parametrize("device", DEVICES)
def test_named_tensors_of_mixed_formats_round_trip(device):
    inputs = {
        "a.weight": make_gaussian((9, 70), 0),
        "a.bias": make_gaussian(9, 1),
        "steps": np.arange(3),
    }
    tensors = {name: copy_to_device(values, device) for name, values in inputs.items()}
    packed = halfwire.compress(tensors, halfwire.Policy("bf16", {"*.bias": "none"}))
    out = {name: copy_to_device(np.zeros_like(values), device) for name, values in inputs.items()}
    halfwire.decompress(packed, out)
    inputs["a.weight"] = round_to_format(inputs["a.weight"], "bf16")
    for name, expected in inputs.items():
        assert_same_bits(out[name], expected)


@pytest.mark.parametrize("lengths", [[], [100], [100, 199], [200, 100], [100, 200, 1]])
def test_decompress_rejects_mismatched_tensors(lengths):
    packed = halfwire.compress([make_gaussian(100, 0), make_gaussian(200, 1)])
    tensors = [np.zeros(length, np.float32) for length in lengths]
    with pytest.raises(ValueError, match="tensor"):
        halfwire.decompress(packed, tensors)
    assert not any(tensor.any() for tensor in tensors)


def test_decompress_requires_a_packed_object():
    with pytest.raises(TypeError, match="Packed"):
        halfwire.decompress(bytes(200), np.zeros(100, np.float32))
