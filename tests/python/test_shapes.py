"""Arrays of equal length and different shapes are never combined."""

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian


def send_to_rank_1(comm, values):
    with comm.group():
        if comm.rank == 0:
            comm.send(values, 1)
        else:
            comm.recv(values, 0)


CALLS = {
    "all_reduce": lambda comm, values: comm.all_reduce({"weight": values}, "fp16"),
    "reduce_scatter": lambda comm, values: comm.reduce_scatter(values),
    "all_gather": lambda comm, values: comm.all_gather(values),
    "all_gather with rows": lambda comm, values: comm.all_gather(values, rows=[4, 4]),
    "broadcast": lambda comm, values: comm.broadcast(values),
    "send": send_to_rank_1,
    "measure": lambda comm, values: comm.measure(values),
}


@parametrize_worlds("threads:2", "gloo:2", "nccl:2")
@pytest.mark.parametrize("call", CALLS)
def test_shape_mismatch_raises_on_all_ranks(pool, call):
    def run_rank(rank):
        comm = rank.connect()
        values = make_gaussian([(4, 2, 3), (4, 3, 2)][rank.rank], rank.rank)
        tensor = copy_to_device(values, rank.device)
        with pytest.raises(halfwire.MismatchError, match=r"shape.*2, 3\).*3, 2\)"):
            CALLS[call](comm, tensor)
            comm.wait()
        assert_same_bits(tensor, values)

    pool.run(run_rank)


@parametrize_worlds("threads:2")
@pytest.mark.parametrize("shapes", [((6,), (2, 3)), ((1, 6), (6, 1)), ((), (1,)), ((0, 2), (0, 3))])
def test_shapes_are_compared_exactly(pool, shapes):
    def run_rank(rank):
        with pytest.raises(halfwire.MismatchError) as caught:
            rank.connect().all_reduce(np.ones(shapes[rank.rank], np.float32))
        assert f"rank 0 has {shapes[0]}, rank 1 has {shapes[1]}" in str(caught.value)

    pool.run(run_rank)


@parametrize_worlds("threads:2", "nccl:2")
def test_strides_may_differ_between_ranks(pool):
    def run_rank(rank):
        values = make_gaussian((3, 5), 0)
        tensor = (
            copy_to_device(values, rank.device)
            if rank.rank
            else copy_to_device(values.T.copy(), rank.device).T
        )
        rank.comm.all_reduce(tensor)
        assert_same_bits(tensor, values)

    pool.run(run_rank)


def test_outputs_of_another_shape_are_rejected():
    values = make_gaussian((2, 3), 0)
    transposed = np.zeros((3, 2), np.float32)
    with pytest.raises(ValueError, match=r"shape.*\(2, 3\).*\(3, 2\)"):
        halfwire.decompress(halfwire.compress(values), transposed)
    with halfwire.init() as comm:
        with pytest.raises(ValueError, match=r"shape \(3, 2\), expected \(2, 3\)"):
            comm.reduce_scatter(values, out=transposed)
        assert not transposed.any()
        assert_same_bits(comm.reduce_scatter(values, out=transposed.ravel()), values.ravel())
