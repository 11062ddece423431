"""A communicator's thread safety, MPI progress and release of resources on close."""

import time

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds
from harness.arrays import copy_to_device, make_gaussian, to_numpy


@parametrize_worlds("threads:2", "gloo:2", "mpich:2", "nccl:2")
def test_calls_from_two_threads_are_serialized(pool):
    def run_rank(rank):
        from concurrent.futures import ThreadPoolExecutor

        def reduce_and_check(_):
            tensor = copy_to_device(np.full(5000, 2.0 * rank.rank, np.float32), rank.device)
            rank.comm.all_reduce(tensor, "fp16")
            return (to_numpy(tensor) == 1).all()

        with ThreadPoolExecutor(2) as executor:
            assert all(executor.map(reduce_and_check, range(20)))

    pool.run(run_rank)


@parametrize_worlds("threads:2", "gloo:2", "mpich:2")
def test_close_completes_pending_calls_and_rejects_new_ones(pool):
    def run_rank(rank):
        tensor = np.float32([rank.rank])
        with rank.connect() as comm:
            comm.all_reduce(tensor, "fp16", async_op=True)
        assert comm.closed and comm.failure is None and tensor[0] == 0.5
        comm.close()
        with pytest.raises(halfwire.HalfwireError, match="closed"):
            comm.all_reduce(tensor, "fp16")

    pool.run(run_rank)


@parametrize_worlds("mpich:2", "openmpi:2")
def test_close_leaves_no_mpi_communicator_or_message_behind(pool):
    def run_rank(rank):
        # MPICH is limited to 2,048 live communicators.
        for _ in range(2100 if rank.transport == "mpich" else 5):
            rank.connect().close()
        comm = rank.connect()
        time.sleep(1.5 * rank.rank)
        comm.barrier()

    pool.run(run_rank)


@parametrize_worlds("mpich:2", "openmpi:2")
def test_wait_progresses_application_mpi_requests(pool):
    def run_rank(rank):
        from mpi4py import MPI

        # MPI packs a strided message incrementally, which requires MPI calls on the sender.
        strided_type = MPI.FLOAT.Create_vector(4_000_000, 1, 2).Commit()
        values = np.full(8_000_000, rank.rank, np.float32)
        comm = rank.connect(timeout=10)
        if rank.rank == 1:
            request = MPI.COMM_WORLD.Isend([values, 1, strided_type], 0)
            comm.barrier()
            request.Wait()
        else:
            MPI.COMM_WORLD.Recv([values, 1, strided_type], 1)
            comm.barrier()
        assert (values[::2] == 1).all()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "mpich:2")
def test_close_releases_threads_and_descriptors(pool):
    def run_rank(rank):
        import psutil

        counts = []
        for _ in range(12):
            with rank.connect() as comm:
                comm.all_reduce(make_gaussian(100_000, 0), "fp16", async_op=True).wait()
            counts.append((psutil.Process().num_threads(), psutil.Process().num_fds()))
        assert all(last <= first + 2 for first, last in zip(counts[1], counts[-1], strict=True))

    pool.run(run_rank)
