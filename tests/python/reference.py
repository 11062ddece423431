"""A NumPy implementation of the documented results, and the formats' documented limits."""

import functools

import ml_dtypes
import numpy as np

import halfwire
from harness.arrays import to_numpy

# Relative L2 error of an allreduce of Gaussian data, with f32 accumulation and no hierarchy.
ERROR_BOUNDS = {
    "none": 2e-7,
    "fp16": 3.3e-4,
    "bf16": 2.6e-3,
    "int8": 9e-3,
    "fp8": 4e-2,
    "int4": 0.22,
}
BITS_PER_VALUE = {"none": 32, "fp16": 16.04, "bf16": 16, "int8": 8.5, "fp8": 8.13, "int4": 4.5}
DETERMINISTIC_FORMATS = ("none", "fp16", "bf16", "int8", "fp8")


def _round_to_fp16(values):
    blocks = np.pad(values, (0, -len(values) % 256)).reshape(-1, 256)
    exponents = (blocks.view(np.uint32) >> 23 & 255).astype(np.int32)
    max_exponents = np.where(np.isfinite(blocks), exponents, 0).max(
        axis=1, keepdims=True, initial=15
    )
    codes = np.ldexp(blocks.astype(np.float64), 141 - max_exponents).astype(np.float16)
    return (
        np.ldexp(codes.astype(np.float64), max_exponents - 141)
        .astype(np.float32)
        .ravel()[: len(values)]
    )


def round_to_format(values, format):
    """Q in docs/formats.md. For int8 and fp8 it calls the CPU codec, which test_codec.py tests."""
    flat = np.array(values, np.float32).ravel()
    if format == "fp16":
        flat = _round_to_fp16(flat)
    elif format == "bf16":
        flat = flat.astype(ml_dtypes.bfloat16).astype(np.float32)
    elif format != "none":
        halfwire.decompress(halfwire.compress(flat, format), flat)
    return flat.reshape(np.shape(values))


def compute_reduction(inputs, format, op="mean", scale=1.0):
    """Returns the sum in rank order, before an allreduce's final rounding."""
    total = functools.reduce(np.add, (round_to_format(values, format) for values in inputs))
    return (total / np.float32(len(inputs)) if op == "mean" else total) * np.float32(scale)


def compute_all_reduce(inputs, format, op="mean", scale=1.0):
    return round_to_format(compute_reduction(inputs, format, op, scale), format)


def compute_exact_mean(inputs):
    return np.mean(inputs, axis=0, dtype=np.float64)


def compute_relative_error(actual, exact):
    exact = np.asarray(exact, np.float64)
    return np.linalg.norm(to_numpy(actual) - exact) / np.linalg.norm(exact)
