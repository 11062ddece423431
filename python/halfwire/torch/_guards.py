"""Rejects contexts in which a reduction cannot run, and aborts one that an exception ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._core import Communicator, HalfwireError
from ._compat import is_in_compiled_autograd


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_not_capturing_graph() -> None:
    if is_capturing_graph():
        raise HalfwireError(
            "halfwire's collectives cannot be captured in a CUDA graph. With DistributedOptimizer, "
            "capture forward and backward under no_sync(), and call step() after each replay"
        )


def check_no_compiled_autograd() -> None:
    if is_in_compiled_autograd():
        raise HalfwireError(
            "DistributedOptimizer does not support compiled autograd. Set "
            "torch._dynamo.config.compiled_autograd to False, or run backward under no_sync()"
        )


@contextmanager
def abort_on_exception(comm: Communicator) -> Iterator[None]:
    """Aborts `comm` on an exception, so that the other ranks do not wait for further calls."""
    try:
        yield
    except BaseException as error:
        if comm.failure is None and not comm.closed:
            comm.abort(f"a gradient reduction was interrupted by {error!r}")
        raise
