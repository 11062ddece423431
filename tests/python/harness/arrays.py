"""Generates test inputs, copies them between devices, and compares results bit for bit."""

import numpy as np

LENGTHS = (0, 1, 7, 31, 255, 256, 257, 1000, 4099, 70_001)


def make_gaussian(shape, *seed):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def make_heavy_tailed(shape, *seed):
    """Returns signed values over many binades, so that neighbouring blocks get different scales."""
    return make_gaussian(shape, *seed) * np.exp(3 * make_gaussian(shape, 99, *seed))


def copy_to_device(array, device):
    """Returns a NumPy array if `device` is "cpu", and a torch tensor otherwise."""
    if device == "cpu":
        return np.array(array)
    import torch

    return torch.tensor(array, device=device)


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    return array.get() if hasattr(array, "get") else array.detach().cpu().numpy()


def assert_same_bits(actual, expected, label=""):
    actual = to_numpy(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    bits_dtype = f"u{min(expected.itemsize, 8)}"
    np.testing.assert_array_equal(
        np.ascontiguousarray(actual).view(bits_dtype),
        np.ascontiguousarray(expected).view(bits_dtype),
        str(label),
    )
