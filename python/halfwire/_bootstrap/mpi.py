"""The "mpi" backend. mpi4py loads and initializes MPI, and the core then calls it directly."""

import faulthandler
import functools
import sys
from typing import Any

from .. import _core
from .._core import HalfwireError
from . import lifetime
from .deadline import Deadline


def create_communicator(
    group: Any, settings: _core.Settings, deadline: Deadline
) -> tuple[_core.Communicator, bool]:
    """Returns a communicator over `group`, and whether it spans all ranks of the job."""
    mpi = _initialize_mpi(deadline)
    if group is None:
        group = mpi.COMM_WORLD
    if group == mpi.COMM_NULL:
        raise ValueError("the group is MPI.COMM_NULL; only members of a group call init")
    if group.Is_inter():
        raise ValueError("the group is an MPI intercommunicator; pass group.Merge()")
    constants = [mpi.COMM_WORLD, mpi.COMM_SELF, mpi.BYTE, mpi.ERRORS_RETURN]
    comm = _core.connect_mpi(
        mpi.__file__,
        list(map(mpi._handleof, constants)),
        mpi._sizeof(mpi.Comm),
        mpi.Query_thread() == mpi.THREAD_MULTIPLE,
        mpi._handleof(group),
        settings,
    )
    _register_finalize_callback(mpi)
    return comm, group.Compare(mpi.COMM_WORLD) in (mpi.IDENT, mpi.CONGRUENT)


def _initialize_mpi(deadline: Deadline) -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_finalized():
        raise HalfwireError("MPI has been finalized, and cannot start again")
    if mpi and mpi.Is_initialized():
        return mpi
    # MPI_Init waits for all ranks, holds the GIL and cannot be interrupted. faulthandler's timer
    # runs without the GIL: it prints this rank's traceback and terminates the process.
    faulthandler.dump_traceback_later(deadline.timeout, exit=True, file=2)
    try:
        return _wait_for_all_ranks_in_mpi_init()
    except (ImportError, RuntimeError) as error:
        raise HalfwireError(
            f"mpi4py cannot start MPI: {error}\nLoad your cluster's MPI, or run "
            "`pip install mpich`; or start the job with torchrun"
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_in_mpi_init() -> Any:
    """This function's name explains faulthandler's traceback, and the manual quotes it."""
    from mpi4py import MPI

    if not MPI.Is_initialized():
        raise RuntimeError("mpi4py.rc.initialize is off, and MPI.Init_thread() was not called")
    return MPI


@functools.cache
def _register_finalize_callback(mpi: Any) -> None:
    """Closes the MPI communicators when the script calls MPI.Finalize() itself.

    MPI_Finalize first deletes the attributes of COMM_SELF, newest first. So this callback runs
    before the core's, which may abort the job.
    """
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: lifetime.close_communicators("mpi"))
    mpi.COMM_SELF.Set_attr(key, None)
