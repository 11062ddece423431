"""Invalid arguments raise an error that names the cause, and have no side effects."""

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian
from reference import compute_all_reduce


def make_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_self_overlapping_view(array):
    return np.lib.stride_tricks.as_strided(array, (3, 4), (0, 4))


# Each case is (call, exception type, message pattern). `x` is an f32 array of 600 values.
INVALID_CALLS = {
    "unknown format": (lambda comm, x: comm.all_reduce(x, "fp12"), ValueError, "fp12.*bf16.*int4"),
    "format of a wrong type": (lambda comm, x: comm.all_reduce(x, 16), TypeError, "int"),
    "too few formats": (
        lambda comm, x: comm.all_reduce([x, x + 1], ["fp16"]),
        ValueError,
        "1.*2|2.*1",
    ),
    "unknown op": (
        lambda comm, x: comm.all_reduce(x, "fp16", op="max"),
        ValueError,
        "max.*(mean|sum)",
    ),
    "unknown accumulate": (
        lambda comm, x: comm.all_reduce(x, "fp16", accumulate="f64"),
        ValueError,
        "f64.*f32",
    ),
    "wire without NCCL": (
        lambda comm, x: comm.all_reduce(x, "fp16", accumulate="wire"),
        ValueError,
        "NCCL",
    ),
    "scale is not a number": (
        lambda comm, x: comm.all_reduce(x, "fp16", scale="2"),
        TypeError,
        "scale|str",
    ),
    "not an array": (
        lambda comm, x: comm.all_reduce({"a": x, "b": 1.0}, "fp16"),
        TypeError,
        "b.*float",
    ),
    "None": (lambda comm, x: comm.all_reduce([x, None], "fp16"), TypeError, "1.*None"),
    "a string": (lambda comm, x: comm.all_reduce("weights", "fp16"), TypeError, "str"),
    "an array of objects": (
        lambda comm, x: comm.all_reduce({"unsupported": x.astype("O")}, "fp16"),
        TypeError,
        "unsupported",
    ),
    "big-endian": (
        lambda comm, x: comm.all_reduce({"unsupported": x.astype(">f4")}, "fp16"),
        TypeError,
        "unsupported",
    ),
    "sum of booleans": (
        lambda comm, x: comm.all_reduce({"a": x, "mask": x > 0}, "fp16", op="sum"),
        (TypeError, ValueError),
        "mask",
    ),
    "mean of integers": (
        lambda comm, x: comm.all_reduce({"a": x, "steps": np.arange(3)}, "fp16"),
        ValueError,
        "steps.*sum",
    ),
    "read-only": (
        lambda comm, x: comm.all_reduce({"a": x, "frozen": make_read_only_copy(x)}, "fp16"),
        ValueError,
        "frozen.*read-only",
    ),
    "overlap": (
        lambda comm, x: comm.all_reduce({"left": x[:301], "right": x[300:]}, "fp16"),
        ValueError,
        "left.*right|right.*left",
    ),
    "the same array twice": (
        lambda comm, x: comm.all_reduce([x, x], "fp16"),
        ValueError,
        "overlap",
    ),
    "overlap with itself": (
        lambda comm, x: comm.all_reduce({"w": make_self_overlapping_view(x)}, "fp16"),
        ValueError,
        "w.*overlap",
    ),
    "unmatched pattern": (
        lambda comm, x: comm.all_reduce({"embed": x}, halfwire.Policy("fp16", {"embd": "none"})),
        ValueError,
        "embd",
    ),
    "root out of range": (lambda comm, x: comm.broadcast(x, 5), ValueError, "5"),
    "negative root": (lambda comm, x: comm.broadcast(x, -1), ValueError, "-1"),
    "peer out of range": (lambda comm, x: comm.send(x, 5), ValueError, "5"),
    "negative peer": (lambda comm, x: comm.recv(x, -1), ValueError, "-1"),
    "ungrouped send to self": (lambda comm, x: comm.send(x, comm.rank), ValueError, "group"),
    "receive into read-only": (
        lambda comm, x: comm.recv(make_read_only_copy(x), 1 - comm.rank),
        ValueError,
        "read-only",
    ),
    "out of a wrong length": (
        lambda comm, x: comm.reduce_scatter(x, "fp16", out=x[:7].copy()),
        ValueError,
        "300",
    ),
    "out of a wrong type": (
        lambda comm, x: comm.reduce_scatter(x, "fp16", out=np.zeros(300, "i4")),
        (TypeError, ValueError),
        "out",
    ),
    "too few row counts": (
        lambda comm, x: comm.all_gather(x, rows=[600]),
        ValueError,
        "expected 2",
    ),
    "wrong local row count": (
        lambda comm, x: comm.all_gather(x, rows=[5, 5]),
        ValueError,
        "is 5, but",
    ),
}


@parametrize_worlds("threads:2")
@pytest.mark.parametrize("case", INVALID_CALLS)
def test_invalid_call_raises_and_leaves_data_and_communicator_intact(pool, case):
    def run_rank(rank, call, error_type, message):
        inputs = [make_gaussian(600, peer) for peer in range(2)]
        tensor = inputs[rank.rank].copy()
        if rank.rank == 0:
            with pytest.raises(error_type, match=message):
                call(rank.comm, tensor)
        rank.comm.all_reduce(tensor, "fp16")
        assert_same_bits(tensor, compute_all_reduce(inputs, "fp16"))

    pool.run(run_rank, *INVALID_CALLS[case])


@parametrize_worlds("threads:2")
def test_read_only_arrays_can_be_sent(pool):
    def run_rank(rank):
        inputs = [make_read_only_copy(make_gaussian(600, peer)) for peer in range(2)]
        assert_same_bits(rank.comm.all_gather(inputs[rank.rank]), np.concatenate(inputs))
        assert len(rank.comm.reduce_scatter(inputs[rank.rank], "fp16")) == 300
        assert halfwire.compress(inputs[0], "bf16").nbytes >= 1200

    pool.run(run_rank)


@parametrize_worlds("threads:2")
def test_tuple_reversed_view_and_uppercase_names_are_accepted(pool):
    def run_rank(rank):
        inputs = [make_gaussian(600, peer) for peer in range(2)]
        tensor = inputs[rank.rank].copy()
        rank.comm.all_reduce((tensor[299::-1], tensor[300:]), "BF16", "SUM")
        assert_same_bits(tensor, compute_all_reduce(inputs, "bf16", "sum"))

    pool.run(run_rank)


@parametrize_worlds("threads:2")
def test_misaligned_array_is_reduced(pool):
    def run_rank(rank):
        inputs = [make_gaussian(600, peer) for peer in range(2)]
        tensor = np.zeros(2401, np.uint8)[1:].view(np.float32)
        tensor[:] = inputs[rank.rank]
        rank.comm.all_reduce(tensor, "fp16")
        assert_same_bits(tensor, compute_all_reduce(inputs, "fp16"))

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
def test_tensors_on_different_devices_are_rejected(pool):
    def run_rank(rank):
        tensors = {
            "on_gpu": copy_to_device(make_gaussian(9, 0), "cuda"),
            "on_cpu": make_gaussian(9, 0),
        }
        with pytest.raises(ValueError, match="on_cpu"):
            rank.comm.all_reduce(tensors, "fp16")

    pool.run(run_rank)
