"""Detects a process that created its communicator alone and has since joined a larger job."""

import torch.distributed as dist

from ..._bootstrap import lifetime
from ..._core import Communicator, HalfwireError
from .._communicators import get_mpi_world_size


class WorldSizeGuard:
    """Applies to a communicator of one rank that was meant to span all ranks, not a sub-group."""

    def __init__(self, comm: Communicator) -> None:
        self._is_enabled = comm.size == 1 and lifetime.is_world_communicator(comm)
        # Under MPI, each process may have been given a torch process group of its own.
        self._checks_mpi = self._is_enabled and (
            not dist.is_initialized() or get_mpi_world_size() == 1
        )

    def check(self) -> None:
        if not self._is_enabled:
            return
        if dist.is_initialized() and (size := dist.get_world_size()) > 1:
            world_name = "torch.distributed's process group"
        elif self._checks_mpi and (size := get_mpi_world_size()) > 1:
            world_name = "MPI.COMM_WORLD"
        else:
            return
        raise HalfwireError(
            f"DistributedOptimizer's communicator has 1 rank, but {world_name} now has {size}, so "
            "this process would train alone. Call halfwire.init() and wrap the optimizer after "
            "init_process_group or MPI_Init"
        )
