"""`init`: chooses the backend and connects the ranks."""

import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from .. import _core
from .._libraries import require_module
from . import lifetime
from .deadline import Deadline


def init(
    backend: str | None = None,
    group: Any = None,
    timeout: float | timedelta = _core.DEFAULT_TIMEOUT,
    gpu_operations: str | Mapping[str, str] | None = None,
    *,
    host: str | None = None,
    warn_after: float | timedelta = _core.DEFAULT_WARN_AFTER,
) -> _core.Communicator:
    """Connects this process to the other ranks. Every rank of the group must call it.

    Args:
        backend: "mpi" (mpi4py) or "torch" (torch.distributed). The default is inferred from
            `group`, then from an existing process group, then from the launcher. A process
            without a launcher is the only rank.
        group: An mpi4py communicator or a torch ProcessGroup; by default, all ranks.
        timeout: Seconds, or a timedelta, after which a wait raises `CollectiveTimeout`. It
            applies to this call too.
        gpu_operations: The route of GPU tensors: "auto", "nccl", "mpi" or "host", or a dict of
            these by "all", "all_reduce", "all_gather", "reduce_scatter", "broadcast" and
            "send_recv".
        host: This rank's host identity. Ranks that share one reduce among themselves first.
        warn_after: Seconds, or a timedelta, after which a wait logs a warning.
    """
    settings = _core.Settings(timeout, gpu_operations, host, warn_after)
    backend = _choose_backend(backend, group)
    deadline = Deadline(settings.timeout, settings.warn_after)
    if backend == "mpi":
        require_module("mpi4py", "mpi", 'the "mpi" backend')
        from . import mpi

        comm, is_world = mpi.create_communicator(group, settings, deadline)
    elif backend == "torch":
        require_module("torch", "torch", 'the "torch" backend')
        from . import gloo

        comm, is_world = gloo.create_communicator(group, settings, deadline)
    else:
        comm = _core.connect_threads(1, settings)[0]
        is_world = True
    lifetime.register_communicator(comm, is_world)
    return comm


def _choose_backend(backend: str | None, group: Any) -> str | None:
    """Returns "mpi" or "torch", or None for a single process."""
    if backend is not None:
        if not isinstance(backend, str):
            raise TypeError(f'backend must be "mpi", "torch" or None, not {backend!r}')
        backend = backend.strip().lower()
        if backend not in ("mpi", "torch"):
            raise ValueError(f'unknown backend {backend!r}; choose "mpi" or "torch"')
    if group is None:
        return backend or _detect_backend()
    group_backend = _get_group_backend(group)
    if backend not in (None, group_backend):
        raise ValueError(f'backend is "{backend}", but this group belongs to "{group_backend}"')
    return group_backend


def _get_group_backend(group: Any) -> str:
    # `group` can only belong to a library that is already imported.
    mpi = sys.modules.get("mpi4py.MPI")
    dist = sys.modules.get("torch.distributed")
    if mpi and isinstance(group, mpi.Comm):
        return "mpi"
    if dist and dist.is_available():
        if isinstance(group, dist.ProcessGroup):
            return "torch"
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of the group; only members call init")
    raise TypeError(
        f"group must be an mpi4py communicator or a torch ProcessGroup, not {type(group).__name__}"
    )


def _detect_backend() -> str | None:
    mpi = sys.modules.get("mpi4py.MPI")
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return "torch"
    launcher = _core.Launcher.find()
    if launcher and launcher.ranks > 1:
        return "torch" if launcher.name == "torchrun" else "mpi"
    # The environment gives no rank count above 1, so query MPI.
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return "mpi" if mpi.COMM_WORLD.size > 1 else None
    return "mpi" if launcher and not launcher.counted else None
