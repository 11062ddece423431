"""When one rank fails, the job exits with a non-zero code and leaves no process running."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import halfwire
from harness import Job, run_job
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian, to_numpy


def train_until_fault(fault, device, checkpoint_directory, host=None, checkpoint_seconds=0.3):
    comm = halfwire.init(timeout=600, host=host)
    tensor = copy_to_device(make_gaussian(8_000_000, comm.rank), device)
    try:
        for step in range(1000):
            if step == 2 and comm.rank == 1:
                print("injecting the fault")
                if fault == "raise":
                    raise ZeroDivisionError("a bad batch")
                if fault == "exit":
                    sys.exit(0)
                threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGKILL)).start()
            comm.all_reduce(tensor, "fp16")
            comm.wait()
    except halfwire.PeerError:
        time.sleep(checkpoint_seconds)
        np.save(checkpoint_directory / "checkpoint.npy", to_numpy(tensor))
        raise


def make_gpu_case(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("launcher", "fault", "device"),
    [
        *(
            (launcher, fault, "cpu")
            for launcher in ("subprocess", "mpich", "openmpi")
            for fault in ("raise", "exit", "kill")
        ),
        ("torchrun", "raise", "cpu"),
        make_gpu_case("subprocess", "kill"),
        make_gpu_case("openmpi", "raise"),
    ],
)
def test_rank_failure_terminates_the_job(launcher, fault, device, tmp_path):
    with Job(lambda: train_until_fault(fault, device, tmp_path), launcher) as job:
        job.wait(60)
        assert "injecting the fault" in job.output
        assert job.returncodes[0] != 0, job.output
        assert not job.find_surviving_processes()
    # Every launcher kills the other ranks immediately after a SIGKILL; torchrun after any failure.
    if launcher == "subprocess" or (launcher != "torchrun" and fault != "kill"):
        assert job.returncodes[0] == 1, job.output
        assert np.isfinite(np.load(tmp_path / "checkpoint.npy")).all()


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_remote_rank_failure_terminates_the_job(fault, tmp_path):
    with Job(
        lambda: train_until_fault(fault, "cpu", tmp_path, os.environ["RANK"]), "subprocess"
    ) as job:
        job.wait(60)
        assert job.returncodes[0] == 1 and not job.find_surviving_processes(), job.output
    assert np.isfinite(np.load(tmp_path / "checkpoint.npy")).all()


def test_mpi_abort_waits_for_a_slow_checkpoint(tmp_path):
    job = run_job(
        lambda: train_until_fault("raise", "cpu", tmp_path, checkpoint_seconds=12),
        "mpich",
        check=False,
        timeout=60,
    )
    assert job.returncodes != [0] and (tmp_path / "checkpoint.npy").exists(), job.output


def test_exit_without_mpi_finalize_waits_for_peer_checkpoints(tmp_path):
    def run_rank():
        import mpi4py

        mpi4py.rc.finalize = False
        train_until_fault("raise", "cpu", tmp_path, checkpoint_seconds=2)

    job = run_job(run_rank, "mpich", check=False, timeout=60)
    assert job.returncodes != [0] and (tmp_path / "checkpoint.npy").exists(), job.output


def test_uncaught_exception_aborts_idle_mpi_ranks():
    def run_rank():
        # An earlier, handled failure must not delay MPI_Abort.
        with halfwire.init() as comm, pytest.raises(halfwire.MismatchError):
            comm.all_reduce(np.zeros(1 + comm.rank, np.float32), "fp16")
        if halfwire.init().rank == 1:
            raise ZeroDivisionError("a bad batch")
        time.sleep(600)

    job = run_job(run_rank, "mpich", check=False, timeout=60)
    assert job.returncodes != [0] and "a bad batch" in job.output


@pytest.mark.parametrize("finalize", [False, True])
def test_caught_timeout_does_not_hang_in_mpi_finalize(finalize):
    def run_rank():
        comm = halfwire.init(timeout=2)
        time.sleep(600 * comm.rank)
        with pytest.raises(halfwire.CollectiveTimeout):
            comm.barrier()
        print("caught")
        if finalize:
            sys.modules["mpi4py.MPI"].Finalize()

    job = run_job(run_rank, "mpich", check=False, timeout=60)
    assert job.returncodes != [0] and "caught" in job.output


@pytest.mark.parametrize(
    ("launcher", "device"), [("subprocess", "cpu"), ("mpich", "cpu"), make_gpu_case("subprocess")]
)
def test_unhandled_async_failure_sets_the_exit_code(launcher, device):
    def run_rank():
        comm = halfwire.init(timeout=30)
        # A mismatch in the first GPU call would raise synchronously.
        comm.all_reduce(copy_to_device(make_gaussian(100, 0), device), "fp16")
        comm.all_reduce(
            copy_to_device(make_gaussian(100 + comm.rank, 0), device),
            "fp16",
            async_op=device == "cpu",
        )

    job = run_job(run_rank, launcher, check=False, timeout=60)
    assert 0 not in job.returncodes, job.output
    assert "unhandled communicator failure" in job.output and "101" in job.output


@pytest.mark.parametrize("launcher", ["subprocess", "mpich", "openmpi"])
def test_pending_call_completes_at_exit(launcher):
    def run_rank():
        comm = halfwire.init()
        tensor = make_gaussian(3_000_000, comm.rank)
        if comm.rank == 0:
            comm.broadcast(tensor, async_op=True)
        else:
            time.sleep(0.5)
            comm.broadcast(tensor)
            assert_same_bits(tensor, make_gaussian(3_000_000, 0))

    assert run_job(run_rank, launcher).output == ""


@pytest.mark.parametrize("launcher", ["mpich", "openmpi"])
def test_explicit_mpi_finalize_closes_communicators(launcher):
    def run_rank():
        from mpi4py import MPI

        comm = halfwire.init()
        comm.barrier(async_op=True)
        MPI.Finalize()
        assert comm.closed
        with pytest.raises(halfwire.HalfwireError, match="finalized"):
            halfwire.init()

    assert run_job(run_rank, launcher).output == ""
