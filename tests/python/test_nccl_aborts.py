"""An aborted NCCL kernel completes its peers' operations with stale bytes.

This is most reproducible with NCCL's peer-to-peer memory transport. On one GPU that transport
needs NCCL 2.30, and HALFWIRE_TEST_NEW_NCCL must be the path of that library.
"""

import os
import signal
import time

import numpy as np
import psutil
import pytest

import halfwire
from harness import parametrize_worlds, run_job


def send_to_rank_0(comm, tensor):
    if comm.rank == 0:
        comm.recv(tensor, 1, "fp16")
    elif comm.rank == 1:
        comm.send(tensor, 0, "fp16")


# Each case is (length, call, expected value) for ranks whose inputs are 1, 2 and 3.
CALLS = {
    "small wire accumulation": (1000, lambda comm, tensor: comm.all_reduce(tensor, "fp16"), 2),
    "wire accumulation": (20_000_000, lambda comm, tensor: comm.all_reduce(tensor, "fp16"), 2),
    "f32 accumulation": (20_000_000, lambda comm, tensor: comm.all_reduce(tensor, "bf16"), 2),
    "broadcast": (20_000_000, lambda comm, tensor: comm.broadcast(tensor, 1), 2),
    "send and recv": (20_000_000, send_to_rank_0, 2),
}


def count_corrupted_values_after_abort(comm, torch, length, call, expected):
    """Rank 0 is suspended with `call` enqueued, so it misses rank 1's shutdown notice."""
    suspended_process = psutil.Process(int(comm.all_gather(np.int64([os.getpid()]))[0]))
    comm.connect_gpu(0)
    call(comm, torch.full((length,), 77.0, device="cuda"))
    tensor = torch.full((length,), comm.rank + 1.0, device="cuda")
    torch.cuda._sleep(1)
    comm.barrier()
    if comm.rank == 0:
        torch.cuda._sleep(2_000_000_000)
        call(comm, tensor)
        suspended_process.suspend()
    else:
        while suspended_process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        call(comm, tensor)
        if comm.rank == 1:
            comm.abort("out of data")
            time.sleep(2.5)
            suspended_process.send_signal(signal.SIGCONT)
    try:
        comm.wait()
        valid_values = [expected if call is not send_to_rank_0 or comm.rank < 2 else comm.rank + 1]
    except halfwire.HalfwireError as error:
        assert comm.rank == 1 or isinstance(error, halfwire.PeerError), error
        valid_values = [expected, comm.rank + 1]
    return length - sum(int((tensor == value).sum()) for value in set(valid_values))


@pytest.mark.gpu
@pytest.mark.parametrize("nccl_transport", ["sockets", "memory"])
def test_abort_corrupts_no_value_of_a_suspended_rank(nccl_transport):
    def run_rank():
        import torch

        torch.distributed.init_process_group("gloo")
        corrupted_counts = {}
        for name, case in CALLS.items():
            with halfwire.init(timeout=30, gpu_operations="nccl") as comm:
                corrupted_counts[name] = count_corrupted_values_after_abort(comm, torch, *case)
                torch.distributed.barrier()
        assert not any(corrupted_counts.values()), corrupted_counts

    env = {}
    if nccl_transport == "memory":
        library = os.environ.get("HALFWIRE_TEST_NEW_NCCL") or pytest.skip("needs NCCL 2.30")
        env = {"HALFWIRE_NCCL_LIB": library, "NCCL_HOSTID": "one", "NCCL_MULTI_RANK_GPU_ENABLE": 1}
    run_job(run_rank, "subprocess", 3, env=env, timeout=100)


@parametrize_worlds("nccl:2", "staged_mpi:2")
def test_tensor_stream_waits_for_the_kernels_of_a_failed_call(pool):
    """Otherwise the tensor could be freed while a queued kernel still has to read it."""

    def run_rank(rank):
        import torch

        comm = rank.connect()
        first, second = torch.ones(2, 1000, device="cuda")
        slow_stream = torch.cuda.Stream()
        tensor_stream = torch.cuda.Stream()
        comm.all_reduce(first, "fp16")
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(slow_stream):
            torch.cuda._sleep(6_000_000_000)
            sleep_finished = slow_stream.record_event()
            works = [comm.all_reduce(first, "fp16", async_op=True)]
        with torch.cuda.stream(tensor_stream):
            works.append(comm.all_reduce(second, "fp16", async_op=True))
        time.sleep(0.1)
        comm.abort("out of data")
        for work in works:
            with pytest.raises(halfwire.HalfwireError):
                work.wait()
        is_idle = tensor_stream.query()
        assert not sleep_finished.query(), "the delay kernel ended too early for this test"
        assert not is_idle
        torch.cuda.synchronize()
        assert (second == 1).all()

    pool.run(run_rank)
