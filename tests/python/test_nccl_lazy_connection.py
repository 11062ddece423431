"""With more than four NCCL ranks, peers are connected by the first call that needs them."""

import os
import time

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds, run_job
from harness.arrays import copy_to_device, to_numpy


def make_filled_tensor(value):
    return copy_to_device(np.full(3000, value, np.float32), "cuda")


def connect_with_gpu(rank, host_count=5, **settings):
    comm = rank.connect(host=str(rank.rank % host_count), **settings)
    comm.connect_gpu(0)
    rank.barrier()
    return comm


@pytest.mark.gpu
def test_only_f32_accumulation_connects_peers(tmp_path):
    def run_rank():
        def has_peer_connections():
            comm.wait()
            # Over a network, this is how NCCL logs the connections of its sends.
            return "/Shared" in (tmp_path / str(os.getpid())).read_text()

        comm = halfwire.init(timeout=60)
        tensor = make_filled_tensor(1)
        comm.all_reduce(tensor, "fp16", op="sum")
        comm.broadcast(comm.all_gather(tensor))
        assert not has_peer_connections()
        comm.all_reduce(tensor, "bf16", op="sum")
        assert has_peer_connections() and (to_numpy(tensor) == 25).all()

    env = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": tmp_path / "%p"}
    run_job(run_rank, "subprocess", 5, env=env, timeout=90)


@parametrize_worlds("nccl:5")
@pytest.mark.parametrize("host_count", [1, 2])
def test_send_recv_and_all_reduce_connect_the_remaining_peers(pool, host_count):
    def run_rank(rank):
        comm = connect_with_gpu(rank, host_count)
        own_rank = rank.rank

        def check_ring_shift(distance):
            received = make_filled_tensor(-1)
            with comm.group():
                comm.send(make_filled_tensor(own_rank), (own_rank + distance) % 5)
                comm.recv(received, (own_rank - distance) % 5)
            assert (to_numpy(received) == (own_rank - distance) % 5).all()

        # Rank 0 then has no unconnected peer, while the other ranks do.
        for peer in range(1, 5) if own_rank == 0 else [0]:
            (comm.send if own_rank == 0 else comm.recv)(make_filled_tensor(0), peer)
        for distance in (1, 2):
            tensor = make_filled_tensor(own_rank)
            time.sleep(0.3 * (own_rank == distance))
            comm.all_reduce(tensor, "bf16", op="sum")
            check_ring_shift(distance)
            assert (to_numpy(tensor) == 10).all()

    pool.run(run_rank, timeout=60)


@parametrize_worlds("nccl:5")
@pytest.mark.parametrize("other_format", ["fp16", "fp8"])
def test_mismatch_in_the_connecting_all_reduce_raises(pool, other_format):
    def run_rank(rank):
        comm = connect_with_gpu(rank)
        tensor = make_filled_tensor(rank.rank)
        start_time = time.monotonic()
        with pytest.raises(
            halfwire.MismatchError, match=f"int8.*{other_format}|{other_format}.*int8"
        ):
            comm.all_reduce(tensor, other_format if rank.rank == 1 else "int8")
            comm.wait()
        assert time.monotonic() - start_time < 2 and (to_numpy(tensor) == rank.rank).all()
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("nccl:5")
def test_device_mismatch_in_the_first_message_raises(pool):
    def run_rank(rank):
        comm = connect_with_gpu(rank)
        if rank.rank < 2:
            with pytest.raises(halfwire.MismatchError, match="rank 0 has cpu, rank 1 has cuda"):
                if rank.rank:
                    comm.recv(make_filled_tensor(1), 0)
                else:
                    comm.send(to_numpy(make_filled_tensor(0)), 1)
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("nccl:5")
def test_timeout_of_the_first_message_names_the_peer(pool):
    def run_rank(rank):
        comm = connect_with_gpu(rank, timeout=7)
        if rank.rank == 0:
            with pytest.raises(halfwire.CollectiveTimeout, match="in send for rank 3"):
                comm.send(make_filled_tensor(0), 3)
        rank.barrier()

    pool.run(run_rank)
