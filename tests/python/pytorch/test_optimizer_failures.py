"""DistributedOptimizer after an exception in backward, a failed reduction or SIGINT."""

import os
import signal
import threading
import time
from functools import partial

import pytest
import torch
from training import (
    WORLDS,
    Net,
    assert_matches_single_process,
    assert_raises_without_update,
    build_model,
    make_sgd,
    make_wrapped_model,
)

import halfwire
from halfwire.torch._optimizer import reducer
from harness import parametrize_worlds


def _forward_with_failing_backward(model, x):
    def raise_error(_):
        raise ZeroDivisionError

    hidden = model.first(x)
    hidden.register_hook(raise_error)
    return model.head(model.middle(hidden))


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("failing_ranks", ["every rank", "rank 1"])
def test_training_continues_after_backward_raises(pool, failing_ranks):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            if failing_ranks == "every rank" or 1 in context.ranks:
                with pytest.raises(ZeroDivisionError):
                    context.backward(partial(_forward_with_failing_backward, model), 10 + step)
            else:
                context.backward(model, 10 + step)
            if not context.is_reference:
                context.comm.barrier()  # A real loop would agree here to skip the batch.
            model.zero_grad(set_to_none=step != 1)
            context.backward(model, step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_step_raises_after_failed_reduction(pool):
    def run_rank(rank):
        comm = rank.connect(timeout=2 if rank.device == "cpu" else 6)
        model = build_model(Net, rank.device)
        optimizer = halfwire.torch.DistributedOptimizer(
            make_sgd(model.parameters()), model, comm=comm
        )

        def backward(hook=lambda _: None):
            hidden = model.first(torch.ones(2, 8, device=rank.device))
            hidden.register_hook(hook)
            model.head(hidden).sum().backward()

        backward()
        optimizer.step()
        optimizer.zero_grad()
        with pytest.raises(halfwire.HalfwireError):
            backward(lambda _: comm.abort("injected failure") if rank.rank == 1 else None)
        cause = comm.failure
        assert_raises_without_update(model, optimizer.step, halfwire.HalfwireError)
        assert comm.failure == cause
        assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
        assert optimizer.state_dict()["state"]
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_backward_exception_propagates_while_peers_block_in_another_collective(pool):
    def run_rank(rank):
        model, optimizer, _ = make_wrapped_model(rank)

        def wait_or_raise(_):
            if rank.rank == 1:
                raise ZeroDivisionError
            rank.barrier()

        hidden = model.first(torch.ones(2, 8))
        hidden.register_hook(wait_or_raise)
        start_time = time.monotonic()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reducer, "_BACKWARD_ERROR_TIMEOUT_SECONDS", 0.3)
            with pytest.raises(ZeroDivisionError if rank.rank == 1 else halfwire.HalfwireError):
                model.head(hidden).sum().backward()
        if rank.rank == 1:
            assert time.monotonic() - start_time < 30, "it waited for the communicator's timeout"
            rank.barrier()
            assert_raises_without_update(
                model, optimizer.step, halfwire.HalfwireError, "backward raised"
            )
        else:
            rank.comm.abort("the test has ended")

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_sigint_interrupts_blocked_backward(pool):
    """On a GPU the wait is on autograd's thread, where Python runs no signal handler."""

    def run_rank(rank):
        # A launcher may start its ranks with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shared_comm = rank.comm
        rank.comm = rank.connect(timeout=10)
        model, optimizer, context = make_wrapped_model(rank)
        rank.comm = shared_comm
        context.backward(model, 0)
        if rank.rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            start_time = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                context.backward(model, 1)
            # A second KeyboardInterrupt, from the main thread's own handler, would fail here.
            time.sleep(0.1)
            assert time.monotonic() - start_time < 2.4
            assert_raises_without_update(
                model, optimizer.step, halfwire.HalfwireError, "(?i)interrupt"
            )
        rank.barrier()

    pool.run(run_rank)
