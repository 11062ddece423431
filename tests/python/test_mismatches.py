"""Mismatched calls raise an error with both values on all ranks, and modify no tensor."""

import threading
import time

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian, to_numpy


def split_into_named_halves(names, x):
    return dict(zip(names, (x[:300], x[300:]), strict=True))


def convert_to_int32(x):
    return x.view(np.int32) if isinstance(x, np.ndarray) else x.int()


# Each case is (call, fragments of the error message). `x` has 600 values, and `differs` is true
# on the one rank that makes a different call.
MISMATCH_CASES = {
    "operation": (
        lambda comm, x, differs: comm.broadcast(x) if differs else comm.all_reduce(x, "fp16"),
        ["broadcast", "all_reduce"],
    ),
    "barrier": (
        lambda comm, x, differs: comm.barrier() if differs else comm.all_reduce(x, "fp16"),
        ["barrier"],
    ),
    "count": (
        lambda comm, x, differs: comm.all_reduce([x[:300], x[300:]] if differs else [x], "fp16"),
        ["number of tensors", "has 2", "has 1"],
    ),
    "length": (
        lambda comm, x, differs: comm.all_reduce({"head": x[: 600 - differs]}, "fp16"),
        ["head", "599", "600"],
    ),
    "split": (
        lambda comm, x, differs: comm.all_reduce([x[: 300 + differs], x[300 + differs :]], "fp16"),
        ["300", "301"],
    ),
    "dtype": (
        lambda comm, x, differs: comm.all_reduce(
            convert_to_int32(x) if differs else x, None, "sum"
        ),
        ["float32", "int32"],
    ),
    "format": (
        lambda comm, x, differs: comm.all_reduce({"head": x}, "bf16" if differs else "fp16"),
        ["head", "bf16", "fp16"],
    ),
    "order": (
        lambda comm, x, differs: comm.all_reduce(
            split_into_named_halves(["up", "down"][:: -1 if differs else 1], x), "fp16"
        ),
        ["up", "down"],
    ),
    "root": (lambda comm, x, differs: comm.broadcast(x, int(differs)), ["root", "has 0", "has 1"]),
    "policy": (
        lambda comm, x, differs: comm.all_reduce(
            split_into_named_halves(["up", "down"], x),
            halfwire.Policy("fp16", {"down": "int8"} if differs else {}),
        ),
        ["down", "int8", "fp16"],
    ),
    "op": (
        lambda comm, x, differs: comm.all_reduce(x, "fp16", op="sum" if differs else "mean"),
        ["sum", "mean"],
    ),
    "scale": (
        lambda comm, x, differs: comm.all_reduce(x, "fp16", scale=0.5 if differs else 0.25),
        ["0.5", "0.25"],
    ),
    "tag": (
        lambda comm, x, differs: comm.all_reduce(x, "fp16", tag=f"step {7 + differs}"),
        ["step 7", "step 8"],
    ),
    "row shape": (
        lambda comm, x, differs: comm.all_gather(x.reshape(-1, 20 if differs else 30)),
        ["20", "30"],
    ),
    "scattered rows": (
        lambda comm, x, differs: comm.reduce_scatter(x[: 600 - differs], "fp16"),
        ["599", "600"],
    ),
}


def run_mismatch_case(rank, case, warm_up_count=1, **settings):
    call, expected_fragments = MISMATCH_CASES[case]
    comm = rank.connect(**settings)
    tensor = copy_to_device(make_gaussian(600, 0), rank.device)
    for _ in range(warm_up_count):
        call(comm, tensor, False)
    values = make_gaussian(600, rank.rank)
    tensor = copy_to_device(values, rank.device)
    comm.wait()
    rank.barrier()
    start_time = time.monotonic()
    with pytest.raises(halfwire.MismatchError) as caught:
        call(comm, tensor, rank.rank == 1)
        comm.wait()
    assert time.monotonic() - start_time < 2
    for fragment in [*expected_fragments, "rank 1"]:
        assert fragment in str(caught.value)
    assert_same_bits(tensor, values)
    assert comm.failure in str(caught.value)
    with pytest.raises(halfwire.HalfwireError) as caught_later:
        comm.barrier()
    assert comm.failure in str(caught_later.value)


@parametrize_worlds("threads:3", "threads:4", "gloo:3", "mpich:3", "openmpi:2")
@pytest.mark.parametrize("case", MISMATCH_CASES)
def test_signature_mismatch_raises_on_all_ranks(pool, case):
    pool.run(run_mismatch_case, case)


@parametrize_worlds("nccl:2", "staged_mpi:2")
@pytest.mark.parametrize("case", ["operation", "barrier", "length", "format", "order"])
def test_gpu_signature_mismatch_raises_on_all_ranks(pool, case):
    pool.run(run_mismatch_case, case)


@parametrize_worlds("nccl:3", "nccl:5", "nccl_mpi:2")
@pytest.mark.parametrize("case", ["barrier", "format"])
def test_gpu_signature_mismatch_raises_across_hosts(pool, case):
    pool.run(lambda rank: run_mismatch_case(rank, case, host=str(rank.rank)))


def run_send_against_all_reduce(rank, host_count):
    comm = rank.connect(host=str(rank.rank % host_count))
    values = make_gaussian(600, rank.rank)
    comm.all_reduce(copy_to_device(make_gaussian(3_000_000, 0), rank.device), "fp16")
    tensor = copy_to_device(values, rank.device)
    sender = rank.size - 1
    destination = rank.size // 3
    comm.wait()
    rank.barrier()
    start_time = time.monotonic()
    with pytest.raises(halfwire.MismatchError, match=f"all_reduce, rank {sender} has send or recv"):
        if rank.rank == sender:
            comm.send(tensor, destination)
        else:
            comm.all_reduce(tensor, "fp16")
        comm.wait()
    assert time.monotonic() - start_time < 2
    assert_same_bits(tensor, values)
    rank.barrier()


@parametrize_worlds(
    "threads:4", "gloo:2", "gloo:3", "mpich:3", "nccl:2", "nccl:3", "nccl:5", "nccl_mpi:2"
)
@pytest.mark.parametrize("host_count", [1, 5])
def test_send_against_collective_raises_on_all_ranks(pool, host_count):
    pool.run(run_send_against_all_reduce, host_count)


@pytest.mark.large
@parametrize_worlds("nccl:18")
def test_send_against_collective_raises_on_18_hosts(pool):
    pool.run(run_send_against_all_reduce, 18, timeout=90)


@parametrize_worlds("gloo:3", "mpich:3")
def test_send_against_collective_raises_on_a_late_rank(pool):
    def run_rank(rank):
        comm = rank.connect()
        tensor = make_gaussian(600, 0)
        time.sleep(2 * (rank.rank == 1))
        with pytest.raises(halfwire.MismatchError, match="all_reduce, rank 2 has send or recv"):
            if rank.rank == 2:
                comm.send(tensor, 0)
            else:
                comm.all_reduce(tensor, "fp16")
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("gloo:3")
def test_deferred_gloo_receive_uses_no_thread(pool):
    def run_rank(rank):
        from types import SimpleNamespace

        import torch.distributed as dist

        from halfwire._bootstrap.gloo_transport import GlooTransport

        def make_control_transfer(peer, content):
            done = threading.Event()
            return SimpleNamespace(
                peer=peer,
                tag=halfwire._core.CONTROL_TAG,
                buffer=bytearray(content),
                done=done,
                finish=done.set,
                fail=id,
            )

        transport = GlooTransport(dist.new_group())
        if rank.rank == 0:
            receives = [make_control_transfer(peer, 8) for peer in (1, 2)]
            for receive in receives:
                transport.post([], [receive])
            time.sleep(0.5)
            assert len(transport._thread_pool._threads) == 1
        rank.barrier()
        if rank.rank == 0:
            assert receives[1].done.wait(5) and receives[1].buffer == b"a header"
            assert not receives[0].done.is_set()
        elif rank.rank == 2:
            transport.post([make_control_transfer(0, b"a header")], [])
        rank.barrier()
        transport.close(False)

    pool.run(run_rank)


@parametrize_worlds("nccl:3")
def test_mismatch_in_a_queued_send_raises_promptly(pool):
    def run_rank(rank):
        comm = rank.connect()
        tensor = copy_to_device(np.full(600, rank.rank, np.float32), "cuda")
        comm.connect_gpu(0)
        start_time = time.monotonic()
        with pytest.raises((halfwire.MismatchError, halfwire.PeerError)):
            for peer in (2, 0) if rank.rank == 1 else (1,):
                (comm.send if rank.rank == 1 else comm.recv)({str(rank.rank): tensor}, peer)
            comm.wait()
        assert time.monotonic() - start_time < 3 and (tensor == rank.rank).all()
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("nccl:3")
def test_buffer_of_a_failed_recv_is_not_forwarded(pool):
    def run_rank(rank):
        import torch

        comm = rank.connect()
        tensor = copy_to_device(np.full(600, rank.rank, np.float32), "cuda")
        comm.connect_gpu(0)
        # Both of rank 1's calls are then enqueued before the first fails.
        torch.cuda._sleep(200_000_000)
        with pytest.raises((halfwire.MismatchError, halfwire.PeerError)):
            if rank.rank < 2:
                comm.recv({"activations": tensor}, rank.rank + 1)
            if rank.rank > 0:
                comm.send({["activations", "labels"][rank.rank - 1]: tensor}, rank.rank - 1)
            comm.wait()
        assert (tensor == rank.rank).all()
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("nccl:2", "nccl_mpi:2")
def test_send_recv_device_mismatch_raises(pool):
    def run_rank(rank):
        comm = rank.connect()
        comm.connect_gpu(0)
        tensor = copy_to_device(np.full(600, rank.rank, np.float32), ["cpu", "cuda"][rank.rank])
        with pytest.raises(halfwire.MismatchError, match="rank 0 has cpu, rank 1 has cuda"):
            if rank.rank:
                comm.recv(tensor, 0)
            else:
                comm.send(tensor, 1)
            comm.wait()
        assert (to_numpy(tensor) == rank.rank).all()

    pool.run(run_rank)


@parametrize_worlds("nccl:3", "nccl_mpi:2")
@pytest.mark.parametrize("host_count", [1, 3])
def test_cpu_calls_succeed_after_a_gpu_stall(pool, host_count):
    def run_rank(rank):
        comm = rank.connect(host=str(rank.rank % host_count))
        comm.connect_gpu(0)
        for late_rank in (0, 1, 1):
            tensors = [
                copy_to_device(np.float32([rank.rank + 1]), device) for device in ("cuda", "cpu")
            ]
            time.sleep(0.35 * (rank.rank == late_rank))
            for tensor in tensors:
                comm.all_reduce(tensor, "fp16", op="sum")
            assert [to_numpy(tensor)[0] for tensor in tensors] == [sum(range(rank.size + 1))] * 2

    pool.run(run_rank)


@parametrize_worlds("nccl:2", "nccl:5")
def test_mismatch_does_not_affect_the_preceding_async_call(pool):
    def run_rank(rank):
        comm = rank.connect()
        first, second = (
            copy_to_device(np.full(length, rank.rank, np.float32), "cuda")
            for length in (9_000_000, 9)
        )
        comm.connect_gpu(0)
        matching_work = comm.all_reduce(first, "fp16", op="sum", async_op=True)
        mismatched_work = comm.all_reduce(second[: 9 - (rank.rank == 1)], "fp16", async_op=True)
        with pytest.raises(halfwire.MismatchError, match="has 8"):
            mismatched_work.wait()
        matching_work.wait()
        assert (first == sum(range(rank.size))).all() and (second == rank.rank).all()
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("threads:2", "gloo:2", "mpich:2")
def test_mismatch_is_detected_after_1000_matching_calls(pool):
    pool.run(run_mismatch_case, "format", 1000)


@parametrize_worlds(
    *("threads:2", "gloo:2", "mpich:2", "openmpi:2"),
    *("threads:3", "gloo:3", "mpich:3", "openmpi:3", "nccl:3"),
)
def test_length_mismatch_between_small_and_large_call_raises(pool):
    def run_rank(rank):
        comm = rank.connect()
        tensor = copy_to_device(
            np.full(5_000_000 if rank.rank else 5, rank.rank, np.float32), rank.device
        )
        with pytest.raises(halfwire.MismatchError, match="5000000"):
            comm.all_reduce(tensor, "none")
            comm.wait()
        assert (to_numpy(tensor) == rank.rank).all()

    pool.run(run_rank)


@parametrize_worlds("threads:2", "gloo:2", "mpich:2", "nccl:2")
def test_send_recv_length_mismatch_raises(pool):
    def run_rank(rank):
        comm = rank.connect()
        received = copy_to_device(np.zeros(500, np.float32), rank.device)
        with pytest.raises(halfwire.MismatchError, match="500.*600|600.*500"):
            with comm.group():
                comm.send(copy_to_device(make_gaussian(600, 0), rank.device), 1 - rank.rank)
                comm.recv(received, 1 - rank.rank)
            comm.wait()
        assert not to_numpy(received).any()

    pool.run(run_rank)
