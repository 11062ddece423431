"""Signals interrupt a wait, and a signal handler's exception propagates unchanged."""

import _thread
import itertools
import logging
import os
import signal
import threading
import time
from queue import SimpleQueue

import numpy as np
import pytest
import torch

import halfwire
from harness import parametrize_worlds, run_job
from harness.arrays import copy_to_device, make_gaussian


class Preempted(Exception):
    pass


@pytest.fixture
def raise_on_alarm():
    previous = signal.getsignal(signal.SIGALRM)

    def install(error_type):
        def raise_error(*_):
            raise error_type("from the handler")

        signal.signal(signal.SIGALRM, raise_error)

    yield install
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


ARGUMENT_FACTORIES = {
    "array": lambda: np.zeros(8, np.float32),
    "list": lambda: [np.zeros(8, np.float32)],
    "dict": lambda: {"weight": np.zeros(8, np.float32)},
    "tensor": lambda: torch.zeros(8),
}


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, SystemExit, Preempted, RuntimeError])
@pytest.mark.parametrize("argument_type", ARGUMENT_FACTORIES)
def test_handler_exception_is_never_lost_or_converted(raise_on_alarm, argument_type, error_type):
    raise_on_alarm(error_type)
    values = ARGUMENT_FACTORIES[argument_type]()
    for attempt, compression in zip(range(90), itertools.cycle(["fp16", None, torch.bfloat16])):
        with halfwire.init() as comm, pytest.raises(error_type) as caught:
            signal.setitimer(signal.ITIMER_REAL, 2e-4 + attempt * 7e-6)
            deadline = time.monotonic() + 2
            while time.monotonic() < deadline:
                comm.all_reduce(values, compression)
        assert caught.type is error_type and str(caught.value) == "from the handler"


def test_exception_in_log_handler_interrupts_the_wait():
    class InterruptedHandler(logging.Handler):
        def emit(self, record):
            raise KeyboardInterrupt

    comm, _idle_peer = halfwire._core.connect_threads(
        2, halfwire._core.Settings(20, warn_after=0.1)
    )
    logger = logging.getLogger("halfwire")
    logger.addHandler(handler := InterruptedHandler())
    try:
        with pytest.raises(KeyboardInterrupt):
            comm.barrier()
    finally:
        logger.removeHandler(handler)
    assert "interrupted" in comm.failure


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_handler_exception_keeps_its_type_on_gloo_and_nccl_ranks(device):
    def run_rank():
        def raise_error(*_):
            raise RuntimeError("from the handler")

        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        signal.signal(signal.SIGALRM, raise_error)
        values = np.zeros(8, np.float32) if device == "cpu" else torch.zeros(8, device=device)
        for attempt in range(12 if device == "cpu" else 2):
            comm = halfwire.init(host=str(rank), timeout=30)
            comm.all_reduce(values)
            with pytest.raises(RuntimeError) as caught:
                if rank == 0:
                    signal.setitimer(signal.ITIMER_REAL, 5e-3 + attempt * 1.3e-4)
                while True:
                    comm.all_reduce(values)
            assert caught.type is (RuntimeError if rank == 0 else halfwire.PeerError), caught.value
            comm.abort("the attempt has ended")
            comm.close()

    run_job(run_rank, "subprocess", 2)


@parametrize_worlds("gloo:2", "gloo:3", "mpich:2", "mpich:3", "openmpi:2", "nccl:2")
def test_sigint_interrupts_a_wait(pool):
    def run_rank(rank):
        comm = rank.connect(timeout=600)
        tensor = copy_to_device(make_gaussian(1000, 0), rank.device)
        comm.all_reduce(tensor, "fp16")
        comm.wait()
        if rank.rank == 0:
            # A launcher may start its ranks with SIGINT ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            start_time = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(tensor, "fp16")
                comm.wait()
            assert time.monotonic() - start_time < 2.3
            with pytest.raises(halfwire.HalfwireError, match="(?i)interrupt"):
                comm.barrier()
        rank.barrier()

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
@pytest.mark.parametrize("in_backward", [True, False])
def test_only_an_autograd_thread_handles_sigint_for_the_main_thread(pool, in_backward):
    def run_rank(rank):
        import torch

        comm = rank.connect(timeout=600)
        raised = SimpleQueue()

        def wait_in_barrier():
            weight = torch.ones((), requires_grad=True)
            engine = torch.autograd.Variable._execution_engine
            weight.register_hook(lambda _: engine.queue_callback(comm.barrier))
            try:
                if in_backward:
                    weight.backward()
                else:
                    comm.barrier()
            except BaseException as error:
                raised.put(error)

        if rank.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            # Like autograd's thread on a GPU, this one is unknown to `threading`.
            _thread.start_new_thread(wait_in_barrier, ())
            time.sleep(1)
            if in_backward:
                signal.raise_signal(signal.SIGINT)
                assert isinstance(raised.get(timeout=2), KeyboardInterrupt)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
                time.sleep(1)
            comm.abort("the test is over")
        rank.barrier()

    pool.run(run_rank)
