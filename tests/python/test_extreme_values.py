"""A mean of finite values is finite, up to each type's largest value."""

import pytest
import torch

import halfwire
from harness import parametrize_worlds

WORLDS = ("threads:2", "threads:7", "gloo:3", "nccl:2", "nccl:3", "staged_mpi:2")
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# Bounds on the error of any one value, relative to the absmax of its block.
TOLERANCES = {"none": 1e-6, "fp16": 3e-3, "bf16": 2e-2, "int8": 3e-2, "fp8": 0.13, "int4": 0.45}


def make_extremes(dtype, device, length=3000):
    """The type's limits, values just inside them, and runs of ordinary values."""
    limit = torch.finfo(dtype).max
    values = torch.full((length,), -limit, dtype=torch.float64)
    values[1000:2000] = limit * torch.linspace(0.99, 1, 1000, dtype=torch.float64)
    values[2048:2560] = 1
    return values.to(dtype).to(device)


def assert_close(actual, expected, compression):
    label = f"{compression} in {expected.dtype}"
    assert actual.isfinite().all(), label
    tolerance = max(TOLERANCES[compression], 2 * torch.finfo(expected.dtype).eps)
    assert (actual.double() / expected.double() - 1).abs().max() <= tolerance, label


def check_means(comm, device):
    for dtype in DTYPES:
        expected = make_extremes(dtype, device)
        for compression in halfwire.FORMATS:
            for accumulate in ("auto", "f32"):
                values = expected.clone()
                comm.all_reduce(values, compression, accumulate=accumulate)
                assert_close(values, expected, compression)
            values = expected.clone()
            comm.all_reduce(values, compression, "sum", scale=1 / comm.size)
            assert_close(values, expected, compression)
            shard = comm.reduce_scatter(expected.repeat(comm.size), compression)
            assert_close(shard, expected, compression)


@parametrize_worlds(*WORLDS)
def test_mean_of_the_largest_values_is_finite(pool):
    pool.run(lambda rank: check_means(rank.comm, rank.device))


@parametrize_worlds("gloo:3", "gloo:4", "nccl:3")
def test_mean_of_the_largest_values_is_finite_across_hosts(pool):
    def run_rank(rank):
        check_means(rank.connect(host=str(rank.rank == 0)), rank.device)

    pool.run(run_rank)


@parametrize_worlds("nccl:2", "nccl:3")
def test_mean_of_the_largest_values_is_finite_with_bf16_on_the_wire(pool):
    def run_rank(rank):
        values = make_extremes(torch.float32, rank.device)
        rank.comm.all_reduce(values, "bf16", accumulate="wire")
        assert_close(values, make_extremes(torch.float32, rank.device), "bf16")

    pool.run(run_rank)


@parametrize_worlds("threads:2", "gloo:3", "nccl:2")
def test_largest_values_stay_finite_in_all_gather_broadcast_and_codec(pool):
    def run_rank(rank):
        for dtype in DTYPES:
            expected = make_extremes(dtype, rank.device)
            for compression in halfwire.FORMATS:
                gathered = rank.comm.all_gather(expected, compression)
                assert_close(gathered[-len(expected) :], expected, compression)
                values = expected.clone()
                rank.comm.broadcast(values, 0, compression)
                assert_close(values, expected, compression)
                halfwire.decompress(halfwire.compress(expected, compression), values)
                assert_close(values, expected, compression)

    pool.run(run_rank)


@parametrize_worlds("threads:2", "gloo:3", "nccl:2")
def test_sum_that_overflows_and_mean_of_an_infinity_are_not_finite(pool):
    def run_rank(rank):
        for dtype in DTYPES:
            for compression in halfwire.FORMATS:
                values = make_extremes(dtype, rank.device)
                rank.comm.all_reduce(values, compression, "sum")
                assert not values[:2000].isfinite().any(), (dtype, compression)
                assert values[2048:2560].isfinite().all(), (dtype, compression)
                values = make_extremes(dtype, rank.device)
                values[5] = torch.inf if rank.rank == 1 else 0
                rank.comm.all_reduce(values, compression)
                assert not values[5].isfinite() and values[256:].isfinite().all()

    pool.run(run_rank)


@parametrize_worlds("threads:4", "nccl:4")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_large_terms_that_cancel_give_zero(pool, dtype):
    def run_rank(rank):
        values = make_extremes(dtype, rank.device)[:1000] * (1 if rank.rank < 2 else -1)
        rank.comm.all_reduce(values, accumulate="f32")
        assert values.abs().max() <= torch.finfo(dtype).max * torch.finfo(dtype).eps

    pool.run(run_rank)
