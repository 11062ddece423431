"""init: backend selection, groups, argument validation and the rendezvous."""

import os
import re
import sys
import time
from datetime import timedelta

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds, run_job
from harness.arrays import copy_to_device


def assert_sum_is_correct(comm, members):
    tensor = np.float32([members[comm.rank]])
    comm.all_reduce(tensor, "fp16", op="sum")
    assert (comm.size, tensor[0]) == (len(members), sum(members))


def test_import_and_single_rank_init_load_no_optional_library():
    script = """
import sys, threading, halfwire
assert halfwire.init().size == 1
assert not {"torch", "numpy", "mpi4py", "cupy"} & set(sys.modules), sys.modules
maps = open("/proc/self/maps").read()
assert not [name for name in ("libcuda", "libnccl", "libnvrtc", "libmpi") if name in maps]
"""
    run_job(["-c", script], "single_process")


@pytest.mark.parametrize(
    ("launcher", "backend"), [("torchrun", "torch"), ("mpich", "mpi"), ("openmpi", "mpi")]
)
def test_launcher_determines_the_backend(launcher, backend):
    def run_rank():
        comm = halfwire.init()
        assert (comm.backend, comm.local_rank) == (backend, comm.rank)
        assert_sum_is_correct(comm, range(2))
        assert_sum_is_correct(halfwire.init(backend.upper()), range(2))

    assert run_job(run_rank, launcher).output.count("Traceback") == 0


def test_mpi_launcher_without_a_rank_count_is_detected():
    def run_rank():
        assert "PMI_SIZE" not in os.environ
        assert_sum_is_correct(halfwire.init(), range(2))

    run_job(run_rank, "mpich -pmi-port")


@pytest.mark.parametrize("launcher", ["torchrun", "subprocess"])
def test_communicator_is_independent_of_the_process_group_lifetime(launcher):
    def run_rank():
        import torch.distributed as dist

        earlier_comm = halfwire.init()
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        later_comm = halfwire.init()
        dist.barrier()
        dist.destroy_process_group()
        assert_sum_is_correct(earlier_comm, range(2))
        assert_sum_is_correct(later_comm, range(2))

    run_job(run_rank, launcher)


@parametrize_worlds("gloo:3", "mpich:3", "openmpi:3", "nccl:3")
def test_overlapping_subgroups_reduce_independently(pool):
    def run_rank(rank):
        comms = []
        for members in ([0, 2], [1, 2]):
            if rank.comm.backend == "mpi":
                from mpi4py import MPI

                group = MPI.COMM_WORLD.Split(0 if rank.rank in members else MPI.UNDEFINED)
            else:
                import torch.distributed as dist

                group = dist.new_group(members, backend="nccl" if rank.device == "cuda" else None)
            if rank.rank in members:
                comms.append((rank.connect(group=group), members))
            else:
                with pytest.raises(ValueError, match="member"):
                    halfwire.init(group=group)
        for comm, members in [*comms, (rank.comm, range(3))]:
            tensor = copy_to_device(np.float32([rank.rank]), rank.device)
            comm.all_reduce(tensor, "fp16", op="sum")
            assert (members[comm.rank], float(tensor[0])) == (rank.rank, sum(members))

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "mpich:2")
def test_default_communicator_is_the_latest_open_world_communicator(pool):
    def run_rank(rank):
        from halfwire.torch._communicators import get_default_communicator

        assert get_default_communicator() is rank.comm
        with rank.connect() as later_comm:
            assert get_default_communicator() is later_comm
        if rank.transport == "mpich":
            from mpi4py import MPI

            assert rank.connect(group=MPI.COMM_SELF).size == 1
        assert get_default_communicator() is rank.comm

    pool.run(run_rank)


def test_default_communicator_ignores_single_rank_init_before_the_process_group(tmp_path):
    def run_rank():
        import torch.distributed as dist

        from halfwire.torch._communicators import get_default_communicator

        # As under torch.multiprocessing.spawn, the environment has no rank or size.
        rank = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"]
        assert halfwire.init().size == 1
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        assert_sum_is_correct(get_default_communicator(), range(2))

    run_job(run_rank, "subprocess")


@parametrize_worlds("gloo:3")
@pytest.mark.parametrize("retrying_rank", [0, 1])
def test_rendezvous_succeeds_after_a_failed_attempt_of_one_rank(pool, retrying_rank):
    """torchrun's store keeps the keys of a failed attempt when it restarts the ranks."""

    def run_rank(rank):
        if rank.rank == retrying_rank:
            with pytest.raises(halfwire.CollectiveTimeout):
                halfwire.init(timeout=0.2)
        rank.barrier()
        time.sleep(0.2 * (rank.rank == 0))
        assert_sum_is_correct(rank.connect(timeout=20), range(3))

    pool.run(run_rank)


@parametrize_worlds("mpich:2", "openmpi:2")
def test_application_mpi_messages_are_isolated(pool):
    def run_rank(rank):
        from mpi4py import MPI

        received = np.zeros(1)
        request = MPI.COMM_WORLD.Irecv(received, MPI.ANY_SOURCE, MPI.ANY_TAG)
        assert_sum_is_correct(rank.comm, range(2))
        MPI.COMM_WORLD.Send(np.array([7.0]), 1 - rank.rank)
        request.Wait()
        assert received[0] == 7

    pool.run(run_rank)


def test_async_call_works_with_mpi_thread_funneled():
    def run_rank():
        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        comm = halfwire.init()
        tensor = np.float32([comm.rank])
        comm.all_reduce(tensor, "fp16", async_op=True).wait()
        assert tensor[0] == 0.5

    run_job(run_rank, "mpich")


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"backend": "nccl"}, ValueError, "nccl.*mpi.*torch"),
        ({"backend": 1}, TypeError, "backend"),
        ({"group": [0, 1]}, TypeError, "group.*list"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": timedelta(0)}, ValueError, "timeout"),
        ({"timeout": "10 min"}, TypeError, "timeout.*timedelta.*10 min"),
        ({"warn_after": -1}, ValueError, "warn_after"),
        ({"warn_after": timedelta(seconds=-1)}, ValueError, "warn_after.*-1"),
        (
            {"gpu_operations": {"allreduce": "host", "all_reduce": "auto"}},
            ValueError,
            "all_reduce: HOST and AUTO",
        ),
        ({"gpu_operations": "gloo"}, ValueError, "(?i)gloo.*nccl"),
        ({"gpu_operations": {"allsum": "nccl"}}, ValueError, "allsum.*all_reduce"),
    ],
)
def test_invalid_arguments_raise(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        halfwire.init(**arguments)


@parametrize_worlds("gloo:2", "mpich:2", "nccl:2")
def test_timeout_and_warn_after_accept_a_timedelta(pool):
    def run_rank(rank):
        comm = rank.connect(timeout=timedelta(seconds=2), warn_after=timedelta.max)
        if rank.rank == 0:
            with pytest.raises(halfwire.CollectiveTimeout, match=r"waited 2(\.\d)? s"):
                comm.barrier()
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("nccl:3")
def test_send_recv_chain_works_as_the_first_gpu_operation(pool):
    def run_rank(rank):
        comm = rank.connect()
        tensor = copy_to_device(np.float32([rank.rank + 7]), "cuda")
        if rank.rank > 0:
            comm.recv(tensor, rank.rank - 1)
        if rank.rank < 2:
            comm.send(tensor, rank.rank + 1)
        comm.wait()
        assert float(tensor[0]) == 7

    pool.run(run_rank)


@pytest.mark.parametrize(("backend", "module"), [("mpi", "mpi4py"), ("torch", "torch")])
def test_import_error_names_the_missing_extra(backend, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(halfwire.HalfwireError, match=rf"halfwire\[{backend}\]"):
        halfwire.init(backend)


@pytest.mark.parametrize(
    ("missing_rank", "expected_text"), [(1, "rank 1"), (0, "rank 0 to listen")]
)
def test_gloo_init_timeout_names_the_missing_rank(missing_rank, expected_text):
    def run_rank():
        if int(os.environ["RANK"]) != missing_rank:
            with pytest.raises(
                halfwire.CollectiveTimeout, match=f"init timed out.*{expected_text}"
            ):
                halfwire.init(timeout=timedelta(seconds=1.5), warn_after=0.3)

    assert f"s for {expected_text}" in run_job(run_rank, "subprocess").output


@pytest.mark.parametrize("in_mpi_init", [True, False])
def test_mpi_init_times_out(in_mpi_init):
    def run_rank():
        if not in_mpi_init:
            from mpi4py import MPI  # noqa: F401
        if os.environ["PMI_RANK"] == "1":
            time.sleep(600)
        halfwire.init(timeout=1)

    job = run_job(run_rank, "mpich", check=False, timeout=60)
    assert job.returncodes != [0]
    timeout_pattern = r"timed out: rank 0 has waited \S+ s in start-up for other ranks"
    assert re.search(
        "wait_for_all_ranks_in_mpi_init" if in_mpi_init else timeout_pattern, job.output
    )
