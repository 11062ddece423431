"""When a rank stalls, closes or aborts, its peers raise and neither hang nor get wrong results."""

import contextlib
import logging
import logging.handlers
import time

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian
from harness.worlds import ONE_WORLD_PER_TRANSPORT


@contextlib.contextmanager
def capture_log_messages():
    """Yields a list, which receives halfwire's log messages when the block ends."""
    logger = logging.getLogger("halfwire")
    handler = logging.handlers.BufferingHandler(100)
    messages = []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT, "gloo:2")
def test_stalled_rank_is_named_in_warning_and_timeout(pool):
    def run_rank(rank):
        timeout = 6 if rank.transport == "nccl" else 1.5  # Includes NCCL's initialization.
        comm = rank.connect(timeout=timeout, warn_after=0.6)
        values = make_gaussian(100_000, rank.rank)
        comm.all_reduce(copy_to_device(values, rank.device), "fp16")
        comm.wait()
        tensor = copy_to_device(values, rank.device)
        failure = None
        if rank.rank != 1:
            # The first rank to time out may cause a PeerError on the other waiting ranks.
            expected_errors = (halfwire.CollectiveTimeout, halfwire.PeerError)
            with capture_log_messages() as warnings, pytest.raises(expected_errors) as caught:
                comm.all_reduce(tensor, "fp16")
                comm.wait()
            failure = caught.type.__name__, str(caught.value), warnings
        rank.barrier()
        if rank.rank == 1:
            # The data that the peers sent before their timeout may complete the allreduce.
            with pytest.raises(halfwire.HalfwireError):
                comm.all_reduce(tensor, "fp16")
                comm.barrier()
        rank.barrier()
        if rank.rank != 1 or rank.transport == "nccl":
            assert_same_bits(tensor, values, "the tensor was written after the call had failed")
        return failure

    timeouts = [
        result for result in pool.run(run_rank) if result and result[0] == "CollectiveTimeout"
    ]
    assert timeouts
    for _, message, warnings in timeouts:
        for text in (message, warnings[0]):
            assert "all_reduce" in text
            assert pool.transport == "nccl" or "rank 1" in text


@pytest.mark.large
@parametrize_worlds("mpich:2")
def test_warn_after_defaults_to_60_seconds(pool):
    def run_rank(rank):
        comm = rank.connect(timeout=600)
        with capture_log_messages() as warnings:
            time.sleep(62 * rank.rank)
            comm.barrier()
        return warnings

    (warning,), late_rank_warnings = pool.run(run_rank)
    assert (
        "has waited 60." in warning and "barrier for rank 1" in warning and not late_rank_warnings
    )


@parametrize_worlds("gloo:3")
@pytest.mark.parametrize("async_op", [False, True])
def test_rust_panic_raises_halfwire_error(pool, async_op):
    def run_rank(rank):
        from unittest import mock

        from halfwire._bootstrap.gloo_transport import GlooTransport

        # pyo3 turns this exception back into a Rust panic where a callback raises it.
        (panic_type,) = (
            error_type
            for error_type in BaseException.__subclasses__()
            if "Panic" in error_type.__name__
        )
        comm = rank.connect()
        tensor = np.float32([rank.rank])
        with mock.patch.object(GlooTransport, "post", side_effect=panic_type):
            with pytest.raises(halfwire.HalfwireError, match="panicked"):
                comm.all_reduce(tensor, "fp16", async_op=async_op)
                comm.wait()
        assert tensor[0] == rank.rank and "panicked" in comm.failure
        comm.close()

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
def test_timeout_is_raised_while_a_torch_collective_is_stalled(pool):
    """In this case ncclCommAbort blocks until torch's kernel completes."""

    def run_rank(rank):
        import torch

        comm = rank.connect(timeout=6)
        tensor = torch.ones(1000, device="cuda")
        torch.distributed.all_reduce(tensor)
        comm.all_reduce(tensor, "fp16")
        comm.wait()
        if rank.rank == 0:
            torch.distributed.all_reduce(tensor)
            start_time = time.monotonic()
            with pytest.raises(halfwire.CollectiveTimeout):
                comm.all_reduce(tensor, "fp16", scale=100.0)
                comm.wait()
            assert time.monotonic() - start_time < 9
        rank.barrier()
        if rank.rank == 1:
            torch.distributed.all_reduce(tensor)
        assert (tensor == 4).all()

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT, "gloo:2")
@pytest.mark.parametrize("action", ["close", "abort"])
def test_close_or_abort_raises_peer_error_before_the_timeout(pool, action):
    def run_rank(rank):
        comm = rank.connect(timeout=600)
        values = make_gaussian(100_000, rank.rank)
        comm.all_reduce(copy_to_device(values, rank.device), "fp16")
        comm.wait()
        rank.barrier()
        if rank.rank == 1:
            if action == "close":
                comm.close()
            else:
                comm.abort("out of data")
        else:
            tensor = copy_to_device(values, rank.device)
            with pytest.raises(halfwire.PeerError):
                comm.all_reduce(tensor, "fp16")
                comm.wait()
            assert_same_bits(tensor, values)
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("threads:2", "gloo:2", "mpich:2", "openmpi:2")
@pytest.mark.parametrize("host_count", [1, 2])
def test_abort_during_transfer_leaves_each_value_as_input_or_result(pool, host_count):
    def run_rank(rank):
        comm = rank.connect(timeout=600, host=str(rank.rank % host_count))
        tensor = np.full(30_000_000, 1.0 + 2 * rank.rank, np.float32)
        with pytest.raises(halfwire.HalfwireError):
            work = comm.all_reduce(tensor, "fp16", async_op=True)
            if rank.rank == 1:
                while tensor[0] != 2 and tensor[-1] != 2:
                    time.sleep(0.0005)
                comm.abort("test")
            work.wait()
            comm.barrier()
        snapshot = tensor.copy()
        rank.barrier()
        time.sleep(0.2)
        assert np.array_equal(tensor, snapshot)
        assert ((tensor == 2) | (tensor == 1 + 2 * rank.rank)).all()

    pool.run(run_rank)


@parametrize_worlds("threads:2")
def test_abort_reason_is_escaped(pool):
    def run_rank(rank):
        comm = rank.connect()
        if rank.rank == 0:
            comm.abort("first\nsecond\x1b[2J")
            assert comm.failure.endswith(r"first\nsecond\u{1b}[2J")
        with pytest.raises(halfwire.HalfwireError) as raised:
            comm.barrier()
        assert str(raised.value).isprintable()

    pool.run(run_rank)
