"""The worker side of a pool: the request loop, and the `Rank` object that tests receive."""

import os
import pickle
import sys
import threading
import traceback
from multiprocessing.connection import Client
from typing import NamedTuple

import cloudpickle


class TransportConfig(NamedTuple):
    launcher: str
    backend: str
    device: str = "cpu"
    gpu_operations: str | None = None


TRANSPORTS = {
    "threads": TransportConfig("single_process", "threads"),
    "gloo": TransportConfig("subprocess", "torch"),
    "mpich": TransportConfig("mpich", "mpi"),
    "openmpi": TransportConfig("openmpi", "mpi"),
    "nccl": TransportConfig("subprocess", "torch", "cuda", "nccl"),
    "nccl_mpi": TransportConfig("openmpi", "mpi", "cuda", "nccl"),
    "staged_mpi": TransportConfig("openmpi", "mpi", "cuda", "mpi"),
    "staged_threads": TransportConfig("single_process", "threads", "cuda", "host"),
}


class Reply(NamedTuple):
    result: bytes | None = None
    error: str | None = None
    traceback_lines: tuple = ()
    needs_reconnect: bool = False


class Rank:
    """One rank: `rank`, `size`, `device`, `transport`, and a working communicator `comm`."""

    def __init__(self, transport, rank, size, thread_state=None):
        self.transport = transport
        self.rank = rank
        self.size = size
        self.device = TRANSPORTS[transport].device
        self.comm = None
        self._thread_state = thread_state
        self._test_communicators = []

    def connect(self, **settings):
        """Returns a communicator that is closed after the test. Threads use rank 0's settings."""
        import halfwire

        config = TRANSPORTS[self.transport]
        timeout = 20 if self.device == "cuda" else 60
        settings = {"timeout": timeout, "gpu_operations": config.gpu_operations, **settings}
        if self._thread_state is None:
            # Ranks on one host use shared memory. Odd sizes get a host per rank, so that the
            # transport is tested too.
            if self.size % 2 and self.device == "cpu":
                settings.setdefault("host", f"host {self.rank}")
            comm = halfwire.init(config.backend, **settings)
        else:
            barrier, shared_comms = self._thread_state
            barrier.wait()
            if self.rank == 0:
                core = halfwire._core
                shared_comms[:] = core.connect_threads(self.size, core.Settings(**settings))
            barrier.wait()
            comm = shared_comms[self.rank]
        self._test_communicators.append(comm)
        return comm

    def barrier(self):
        """Waits for all ranks without halfwire, so it works after a failure too."""
        if self._thread_state is not None:
            self._thread_state[0].wait()
        elif TRANSPORTS[self.transport].backend == "mpi":
            from mpi4py import MPI

            MPI.COMM_WORLD.Barrier()
        else:
            import torch

            torch.distributed.all_reduce(torch.zeros(1))

    def init_torch(self):
        """Initializes torch's default process group. The "gloo" and "nccl" pools start with it."""
        import torch.distributed as dist

        if dist.is_initialized():
            return
        address = "env://"
        if TRANSPORTS[self.transport].backend == "mpi":
            from mpi4py import MPI

            from .jobs import find_free_port

            address = MPI.COMM_WORLD.bcast(f"tcp://127.0.0.1:{find_free_port()}")
        backend = "cpu:gloo,cuda:nccl" if self.device == "cuda" else "gloo"
        dist.init_process_group(backend, address, rank=self.rank, world_size=self.size)

    def _close_test_communicators(self):
        import halfwire

        while self._test_communicators:
            comm = self._test_communicators.pop()
            try:
                comm.close()
            except halfwire.HalfwireError:
                pass  # Tests inject failures into these communicators.

    def _run_call(self, reconnect, call):
        if reconnect and self.comm:
            self._test_communicators.append(self.comm)
            self.comm = None
        self._close_test_communicators()
        if self.comm is None:
            self.connect()
            self.comm = self._test_communicators.pop()
        result = call.func(self, *call.args, **call.keywords)
        self._close_test_communicators()
        needs_reconnect = self.comm.closed or self.comm.failure is not None
        if not needs_reconnect:
            self.comm.wait()
        return Reply(cloudpickle.dumps(result), needs_reconnect=needs_reconnect)

    def serve_requests(self, address):
        connection = Client(address)
        connection.send(self.rank)
        while True:
            try:
                module_path, reconnect, call = connection.recv()
            except EOFError:
                return
            sys.path += [entry for entry in module_path if entry not in sys.path]
            try:
                reply = self._run_call(reconnect, pickle.loads(call))
            except BaseException as error:  # pytest's own failures are not Exceptions.
                traceback_lines = tuple(line for _, line in traceback.walk_tb(error.__traceback__))
                reply = Reply(error=traceback.format_exc(), traceback_lines=traceback_lines)
            connection.send(reply)


def main():
    address = sys.argv[1]
    transport = sys.argv[2]
    size = int(sys.argv[3])
    backend = TRANSPORTS[transport].backend
    if backend == "threads":
        thread_state = (threading.Barrier(size), [])
        ranks = [Rank(transport, rank, size, thread_state) for rank in range(size)]
        threads = [threading.Thread(target=rank.serve_requests, args=(address,)) for rank in ranks]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    elif backend == "mpi":
        from mpi4py import MPI

        Rank(transport, MPI.COMM_WORLD.rank, size).serve_requests(address)
    else:
        rank = Rank(transport, int(os.environ["RANK"]), size)
        rank.init_torch()
        rank.serve_requests(address)
