"""The "torch" backend: connects the ranks of a process group through a private gloo group."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _core
from .._core import HalfwireError, PeerError
from .deadline import Deadline
from .gloo_sockets import GlooSockets
from .gloo_transport import GlooTransport
from .rendezvous import connect_launcher_store, run_rendezvous

_REQUIRED_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def create_communicator(
    group: Any, settings: _core.Settings, deadline: Deadline
) -> tuple[_core.Communicator, bool]:
    """Returns a communicator over `group`, and whether it spans all ranks of the job."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise HalfwireError('this torch was built without gloo; use backend="mpi"')
    is_world = group is None or group is dist.group.WORLD
    group = dist.group.WORLD if group is None else group
    rank, size = _read_rank_and_size() if group is None else (group.rank(), group.size())
    if size == 1:
        return _core.connect_threads(1, settings)[0], is_world
    try:
        store = connect_launcher_store(rank, deadline) if group is None else group.get_group_store()
        store = run_rendezvous(store, rank, size, deadline)
        with GlooSockets(size - 1) as sockets:
            timeout = timedelta(seconds=deadline.timeout)
            gloo_group = dist.ProcessGroupGloo(store, rank, size, timeout)
            # Under TORCH_GLOO_LAZY_INIT, the transport's first receives open the connections.
            transport = GlooTransport(gloo_group, sockets)
    except HalfwireError:
        raise
    except RuntimeError as error:
        raise PeerError(f"init could not connect rank {rank} to the others: {error}") from error
    try:
        return _core.connect_python(transport, settings), is_world
    except BaseException:
        transport.close(failed=True)
        raise


def _read_rank_and_size() -> tuple[int, int]:
    """Reads the launcher's environment variables, for a process without a process group."""
    launcher = _core.Launcher.find()
    if launcher is None or (size := launcher.ranks) == 1:
        return 0, 1
    if unset := [name for name in _REQUIRED_VARIABLES if not os.environ.get(name, "").strip()]:
        raise HalfwireError(
            f'{launcher}, but the "torch" backend cannot find them without '
            f"{', '.join(unset)}; set these, or call torch.distributed.init_process_group first"
        )
    # Launcher.find has checked that RANK is an integer below WORLD_SIZE.
    return int(os.environ["RANK"]), size
