"""Selects or creates the communicator for a wrapper or a hook."""

import itertools
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._bootstrap import lifetime
from .._bootstrap.init import init
from .._core import DEFAULT_TIMEOUT, Communicator, Launcher
from ._compat import get_backend_timeouts

# The communicators that this module has created, by the process group whose timeout they have.
_communicators_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator] = (
    weakref.WeakKeyDictionary()
)
_model_counter = itertools.count(1)


def validate_communicator(comm: Any) -> Communicator:
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"comm must be a Communicator from halfwire.init(), not {type(comm).__name__}"
        )
    return comm


def get_default_communicator() -> Communicator:
    """Returns the latest open communicator that `init` created over all ranks, or a new one."""
    comm = lifetime.get_latest_world_communicator()
    # Without a launcher, an `init` before init_process_group has found no other rank.
    if comm is not None and not (comm.size == 1 and _is_multi_rank_job()):
        return comm
    return init() if dist.group.WORLD is None else _connect_group(dist.group.WORLD)


def resolve_communicator(comm: Any) -> Communicator:
    """Returns the communicator for a `comm` argument that defaults to all ranks."""
    return get_default_communicator() if comm is None else validate_communicator(comm)


def get_group_communicator(group: dist.ProcessGroup) -> Communicator:
    """Returns a communicator with the ranks and rank order of `group`, and a compatible timeout."""
    comm = lifetime.get_latest_world_communicator()
    if (
        comm is not None
        and comm.size == group.size()
        and dist.get_process_group_ranks(group) == list(range(dist.get_world_size()))
        and _has_compatible_timeout(comm, group)
        # MPI and torch may number the processes differently. All ranks must reach the same result.
        and _has_same_rank_order(comm, group)
    ):
        return comm
    return _connect_group(group)


def assign_model_id(comm: Communicator) -> int:
    """A collective. Returns a number, equal on all ranks, that no other model on `comm` has.

    In a call's tag it distinguishes models whose parameters have the same names and shapes.
    """
    model_id = torch.tensor([next(_model_counter)], device="cpu")
    comm.all_reduce({"model id": model_id}, "none", "sum", tag="setup", _seed=0)
    return int(model_id)


def get_mpi_world_size() -> int:
    """Returns 1 unless the script has imported mpi4py, and MPI is running."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return 1
    return int(mpi.COMM_WORLD.size)


def _is_multi_rank_job() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() > 1
    launcher = Launcher.find()
    return (launcher is not None and launcher.ranks > 1) or get_mpi_world_size() > 1


def _connect_group(group: dist.ProcessGroup) -> Communicator:
    """Creates a communicator with the timeout of `group`, or reuses the last one created."""
    comm = _communicators_by_group.get(group)
    timeout = _get_timeout(group)
    if comm is None or comm.closed or comm.timeout != timeout:
        comm = init(backend="torch", group=group, timeout=timeout)
        _communicators_by_group[group] = comm
    return comm


def _get_timeout(group: dist.ProcessGroup) -> float:
    """Returns the shortest timeout of the group's backends in seconds. Torch's MPI has none."""
    timeouts = get_backend_timeouts(group)
    return float(min(timeouts, default=dist.constants.default_pg_timeout).total_seconds())


def _has_compatible_timeout(comm: Communicator, group: dist.ProcessGroup) -> bool:
    """Returns whether `comm` has the group's timeout, or a shorter one that takes precedence.

    A shorter one takes precedence if the user has set it, or if the group's is torch's default.
    """
    timeout = _get_timeout(group)
    if comm.timeout >= timeout or comm in _communicators_by_group.values():
        return comm.timeout == timeout
    torch_defaults = (dist.constants.default_pg_timeout, dist.constants.default_pg_nccl_timeout)
    group_has_default = any(
        default is not None and default.total_seconds() == timeout for default in torch_defaults
    )
    return group_has_default or comm.timeout != DEFAULT_TIMEOUT


def _has_same_rank_order(comm: Communicator, group: dist.ProcessGroup) -> bool:
    ranks = comm.all_gather(torch.tensor([group.rank()], device="cpu"))
    return bool(ranks.tolist() == list(range(comm.size)))
