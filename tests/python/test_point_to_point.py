"""send, recv and groups of them."""

import re

import numpy as np
import pytest

from harness import REPOSITORY, parametrize_worlds, run_job
from harness.arrays import LENGTHS, assert_same_bits, copy_to_device, make_gaussian, to_numpy
from harness.worlds import ONE_WORLD_PER_TRANSPORT, WORLDS
from reference import DETERMINISTIC_FORMATS, compute_relative_error, round_to_format


def get_ring_neighbors(rank):
    return (rank.rank + 1) % rank.size, (rank.rank - 1) % rank.size


def make_zeros(length, rank, dtype=np.float32):
    return copy_to_device(np.zeros(length, dtype), rank.device)


@parametrize_worlds(*WORLDS)
def test_ring_exchange_supports_every_format_and_length(pool):
    def run_rank(rank):
        destination, source = get_ring_neighbors(rank)
        cases = [
            (format, length) for length in LENGTHS for format in (*DETERMINISTIC_FORMATS, "int4")
        ]
        formats = [format for format, _ in cases]
        sent = [
            copy_to_device(make_gaussian(length, rank.rank), rank.device) for _, length in cases
        ]
        received = [make_zeros(length, rank) for _, length in cases]
        with rank.comm.group():
            rank.comm.send(sent, destination, formats)
            rank.comm.recv(received, source, formats)
        for (format, length), sent_tensor, received_tensor in zip(
            cases, sent, received, strict=True
        ):
            assert_same_bits(sent_tensor, make_gaussian(length, rank.rank))
            if format != "int4":
                assert_same_bits(
                    received_tensor,
                    round_to_format(make_gaussian(length, source), format),
                    (format, length),
                )
        assert (
            0.05 < compute_relative_error(received[-1], make_gaussian(LENGTHS[-1], source)) < 0.16
        )

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_messages_to_each_peer_and_to_self_are_ordered(pool):
    def run_rank(rank):
        peers = range(rank.size)
        received = {(peer, index): make_zeros(500, rank) for peer in peers for index in range(3)}
        with rank.comm.group():
            for peer, index in received:
                rank.comm.send(
                    copy_to_device(make_gaussian(500, rank.rank, peer, index), rank.device),
                    peer,
                    "bf16",
                )
            for (peer, _), tensor in received.items():
                rank.comm.recv(tensor, peer, "bf16")
        for (peer, index), tensor in received.items():
            assert_same_bits(
                tensor, round_to_format(make_gaussian(500, peer, rank.rank, index), "bf16")
            )

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_ring_exchange_supports_large_unequal_messages(pool):
    def run_rank(rank):
        destination, source = get_ring_neighbors(rank)
        lengths = [9_000_001 // (1 + 5 * peer) for peer in range(rank.size)]
        received = make_zeros(lengths[source], rank)
        with rank.comm.group():
            rank.comm.recv(received, source)
            rank.comm.send(
                copy_to_device(make_gaussian(lengths[rank.rank], rank.rank), rank.device),
                destination,
            )
        assert_same_bits(received, make_gaussian(lengths[source], source))

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT, "nccl:3")
def test_send_recv_does_not_involve_other_ranks(pool):
    def run_rank(rank):
        last_rank = rank.size - 1
        values = np.arange(1000) << 40
        if rank.rank == 0:
            rank.comm.send(copy_to_device(values, rank.device), last_rank)
            rank.comm.send(
                copy_to_device(values + 1, rank.device)[::2], last_rank, async_op=True
            ).wait()
        elif rank.rank == last_rank:
            first = make_zeros(1000, rank, np.int64)
            second = make_zeros(500, rank, np.int64)
            work = rank.comm.recv(first, 0, async_op=True)
            rank.comm.recv(second, 0)
            work.wait()
            assert_same_bits(first, values)
            assert_same_bits(second, values[::2] + 1)
        tensor = copy_to_device(np.ones(5, np.float32), rank.device)
        rank.comm.all_reduce(tensor, "int4", "sum")
        np.testing.assert_allclose(to_numpy(tensor), rank.size, rtol=0.3)

    pool.run(run_rank)


@parametrize_worlds("threads:4")
def test_short_shared_memory_send_does_not_wait_for_the_receivers_group(pool):
    def run_rank(rank):
        comm = rank.comm
        long_message = make_gaussian(1_000_000, rank.rank)
        short_messages = make_gaussian((2, 9), rank.rank)
        # Rank 2's group depends on rank 3's send, which depends on rank 0's whole long message.
        if rank.rank == 0:
            with comm.group():
                comm.send(long_message, 1)
                comm.send(short_messages[0], 2)
        elif rank.rank == 1:
            comm.recv(long_message, 0)
            comm.send(long_message[-9:], 3)
        elif rank.rank == 3:
            comm.recv(short_messages[0], 1)
            comm.send(short_messages[0], 2)
        else:
            with comm.group():
                comm.recv(short_messages[0], 0)
                comm.recv(short_messages[1], 3)
            assert_same_bits(
                short_messages,
                np.stack([make_gaussian((2, 9), 0)[0], make_gaussian(1_000_000, 0)[-9:]]),
            )

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_grouped_sends_match_one_recv_of_a_list(pool):
    def run_rank(rank):
        inputs = [make_gaussian(length, length) for length in (300, 70_000)]
        if rank.rank == 0:
            with rank.comm.group():
                for values in inputs:
                    rank.comm.send(copy_to_device(values, rank.device), 1, "fp16")
        elif rank.rank == 1:
            tensors = [make_zeros(len(values), rank) for values in inputs]
            rank.comm.recv(tensors, 0, "fp16")
            for tensor, values in zip(tensors, inputs, strict=True):
                assert_same_bits(tensor, round_to_format(values, "fp16"))

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_exception_in_a_group_discards_its_transfers(pool):
    def run_rank(rank):
        destination, source = get_ring_neighbors(rank)
        received = make_zeros(100, rank)
        if rank.rank == 0:
            with pytest.raises(KeyError), rank.comm.group():
                rank.comm.send(make_zeros(7, rank), destination)
                raise KeyError
        with pytest.raises(ValueError, match="group"), rank.comm.group():
            rank.comm.all_reduce(received, "fp16")
        with rank.comm.group(async_op=True) as group:
            rank.comm.send(copy_to_device(make_gaussian(100, rank.rank), rank.device), destination)
            rank.comm.recv(received, source)
        group.wait()
        assert_same_bits(received, make_gaussian(100, source))

    pool.run(run_rank)


@pytest.mark.parametrize(
    ("launcher", "size"), [("mpich", 3), ("torchrun", 2), ("single_process", 1)]
)
def test_halo_example_matches_a_single_process(launcher, size):
    output = run_job([REPOSITORY / "examples/halo.py"], launcher, size).output
    assert f"{size} ranks" in output
    assert float(re.search(r"error against one process: (\S+)", output)[1]) < 3e-4


@parametrize_worlds("nccl:2")
def test_more_messages_than_the_queue_limit_are_delivered(pool):
    def run_rank(rank):
        rows = copy_to_device(np.arange(1100, dtype=np.float32)[:, None] * rank.rank, "cuda")
        for row in rows:
            if rank.rank:
                rank.comm.send(row, 0)
            else:
                rank.comm.recv(row, 1)
        rank.comm.wait()
        assert (to_numpy(rows)[:, 0] == np.arange(1100)).all()

    pool.run(run_rank, timeout=90)
