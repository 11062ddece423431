"""Rank processes that tests share, because starting them takes longer than most tests."""

import contextlib
import pickle
import socket
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

from .jobs import Job, pickle_call
from .rank import TRANSPORTS

_GPU_TRANSPORTS = tuple(name for name, config in TRANSPORTS.items() if config.device == "cuda")

# The timeout for the remaining replies after one rank has failed.
_REPLY_GRACE_PERIOD_SECONDS = 3


def parametrize_worlds(*worlds):
    """Runs a test once for each "transport:size", with that world as its `pool` fixture."""

    def get_marks(world):
        gpu_marks = [pytest.mark.gpu] if world.split(":")[0] in _GPU_TRANSPORTS else []
        return [*gpu_marks, pytest.mark.xdist_group(world.replace(":", "-"))]

    cases = [pytest.param(world, marks=get_marks(world), id=world) for world in worlds]
    return pytest.mark.parametrize("pool", cases, indirect=True)


class Pool:
    """The ranks of one "transport:size". They start on first use, and again after a hang."""

    def __init__(self, world):
        self.transport, size = world.split(":")
        self.size = int(size)
        self.device = TRANSPORTS[self.transport].device
        self._job = None
        self._connections = []
        self._needs_reconnect = False
        self._startup_error = None

    def _start_ranks(self):
        launcher = TRANSPORTS[self.transport].launcher
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
            address = str(Path(directory, "socket"))
            listener.bind(address)
            listener.listen()
            program = ["-c", "from harness.rank import main; main()", address, self.transport]
            self._job = Job([*program, self.size], launcher, self.size)
            connections_by_rank = {}
            while len(connections_by_rank) < self.size:
                self._job.wait_until(lambda: wait([listener], 0), timeout=90)
                connection = Connection(listener.accept()[0].detach())
                connections_by_rank[connection.recv()] = connection
        self._connections = [connections_by_rank[rank] for rank in range(self.size)]

    def run(self, function, *args, timeout=None, **kwargs):
        """Calls `function(rank, *args, **kwargs)` on every rank; returns the results by rank."""
        if self._startup_error:
            pytest.fail(f"the pool failed to start in an earlier test: {self._startup_error}")
        if not self._connections:
            try:
                self._start_ranks()
            except pytest.fail.Exception as error:
                self._startup_error = error.msg
                raise
        output_offset = len(self._job.output)
        request = (sys.path, self._needs_reconnect, pickle_call(function, *args, **kwargs))
        for connection in self._connections:
            connection.send(request)
        replies = self._collect_replies(timeout or (30 if self.device == "cuda" else 90))
        errors = {rank: reply.error for rank, reply in replies.items() if reply and reply.error}
        lost_ranks = [rank for rank in range(self.size) if not replies.get(rank)]
        self._needs_reconnect = bool(errors) or any(
            reply.needs_reconnect for reply in replies.values() if reply
        )
        if not errors and not lost_ranks:
            return [pickle.loads(replies[rank].result) for rank in range(self.size)]

        report = [f"rank {rank}: {error}" for rank, error in sorted(errors.items())]
        report += [f"ranks {lost_ranks} exited or timed out"] if lost_ranks else []
        report.append(f"output:\n{self._job.output[output_offset:]}")
        # Ranks that all failed at the same line are still synchronized, and can be reused.
        if lost_ranks or len({reply.traceback_lines for reply in replies.values()}) > 1:
            self._job.kill()
            self.close()
        pytest.fail("\n".join(report), pytrace=False)

    def _collect_replies(self, timeout):
        """Returns the replies within `timeout` by rank, with None for a rank that has exited."""
        replies = {}
        deadline = time.monotonic() + timeout
        pending_ranks = {connection: rank for rank, connection in enumerate(self._connections)}
        while pending_ranks and (ready := wait(list(pending_ranks), deadline - time.monotonic())):
            for connection in ready:
                reply = None
                with contextlib.suppress(EOFError, OSError):
                    reply = connection.recv()
                replies[pending_ranks.pop(connection)] = reply
                if not reply or reply.error:
                    deadline = min(deadline, time.monotonic() + _REPLY_GRACE_PERIOD_SECONDS)
        return replies

    def close(self):
        for connection in self._connections:
            connection.close()
        self._connections = []
        self._needs_reconnect = False
        if job := self._job:
            self._job = None
            with job, contextlib.suppress(pytest.fail.Exception):
                job.wait(timeout=5)
