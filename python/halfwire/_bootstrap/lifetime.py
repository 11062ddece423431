"""Tracks the communicators of `init`, closes them at exit, and sets a failed job's exit code."""

import atexit
import contextlib
import ctypes
import logging
import os
import sys
from typing import NamedTuple

from .._core import Communicator, HalfwireError, leave_mpi_job


class _Entry(NamedTuple):
    comm: Communicator
    # Whether `comm` spans all ranks of the job.
    is_world: bool


# In order of creation.
_communicators: list[_Entry] = []


def register_communicator(comm: Communicator, is_world: bool) -> None:
    _communicators[:] = [entry for entry in _communicators if not entry.comm.closed]
    _communicators.append(_Entry(comm, is_world))


def is_world_communicator(comm: Communicator) -> bool:
    """Returns whether `init` created `comm` over all ranks of the job."""
    return _Entry(comm, is_world=True) in _communicators


def get_latest_world_communicator() -> Communicator | None:
    """Returns the newest open communicator that spans all ranks of the job."""
    candidates = [comm for comm, is_world in _communicators if is_world and not comm.closed]
    return candidates[-1] if candidates else None


def close_communicators(
    backend: str | None = None, uncaught_exception: BaseException | None = None
) -> None:
    """Closes the communicators of `backend`, or all of them if it is None."""
    for comm, _ in list(_communicators):
        if comm.closed or backend not in (None, comm.backend):
            continue
        if uncaught_exception is not None and comm.failure is None:
            # `close` would wait for pending operations, which the peers may never join.
            comm.abort(f"uncaught {type(uncaught_exception).__name__}: {uncaught_exception}")
        try:
            comm.close()
        except HalfwireError as error:
            if uncaught_exception is None:
                logging.getLogger("halfwire").error("unhandled communicator failure: %s", error)
                _set_failure_exit_code()
    # After this point another rank may abort the job. Python itself reports a broken stdout.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()


def _set_failure_exit_code() -> None:
    # An atexit handler cannot set the exit code, and os._exit would skip the other handlers and
    # leave files unflushed. So libc calls _exit(1) after the interpreter has been finalized.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


@atexit.register
def _close_at_exit() -> None:
    is_interactive = hasattr(sys, "ps1")
    uncaught_exception = None if is_interactive else getattr(sys, "last_value", None)
    close_communicators(uncaught_exception=uncaught_exception)
    # The process may exit without MPI_Finalize, as under `python -m mpi4py`.
    leave_mpi_job(has_crashed=uncaught_exception is not None)


def _leak_communicators() -> None:
    """Runs in a forked child, whose copies share the parent's sockets but have no threads."""
    for comm, _ in _communicators:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))  # Keeps its destructor from running.
    _communicators.clear()


os.register_at_fork(after_in_child=_leak_communicators)
