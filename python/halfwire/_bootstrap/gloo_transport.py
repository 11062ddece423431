"""Implements the core's transport interface over a gloo group.

A gloo send or receive cannot be polled or cancelled, and a wait that times out closes every
connection of the group. So worker threads wait without a timeout. A batch, which is the transfers
of one `post` with one tag, normally has one thread. A monitor thread adds more to a stalled batch,
so that its other transfers complete and the core can name the unresponsive peer.

While a GPU call is stalled, the core posts a control receive for every peer, and most never
complete. These receives are deferred: each gets a thread only when its buffer has changed, or when
a control message is sent to its peer.
"""

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from .._core import CONTROL_TAG, FIRST_UNUSED_TAG, Transfer
from .deadline import MAX_TIMEOUT_SECONDS
from .gloo_sockets import GlooSockets
from .thread_pool import DaemonThreadPool

_NO_TIMEOUT = timedelta(seconds=MAX_TIMEOUT_SECONDS)
_STALL_CHECK_INTERVAL_SECONDS = 0.1

# No rank sends with this tag, so a receive on it completes only when its connection closes.
_DISCONNECT_PROBE_TAG = FIRST_UNUSED_TAG


class _PendingTransfer(NamedTuple):
    transfer: Transfer
    # The gloo works of the transfer's batch that no thread waits for yet.
    batch: deque[Any]


class GlooTransport:
    """python/src/transport.rs uses the public attributes and methods by name."""

    name = "torch"
    # Each message costs several thread wake-ups and GIL acquisitions, so messages are large.
    message_bytes = 3 << 20

    def __init__(self, group: Any, sockets: GlooSockets | None = None) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._group = group
        self._sockets = sockets
        self._thread_pool = DaemonThreadPool()
        # By gloo Work.
        self._pending: dict[Any, _PendingTransfer] = {}
        # By peer. The lock keeps a transfer from completing while its buffer is read.
        self._deferred_receives: dict[int, _PendingTransfer] = {}
        self._deferred_receives_lock = threading.Lock()
        self._probe_buffers = [torch.empty(1, dtype=torch.uint8, device="cpu")]
        self._disconnect_probes = {
            peer: group.recv(self._probe_buffers, peer, _DISCONNECT_PROBE_TAG)
            for peer in range(self.size)
            if peer != self.rank
        }
        self._disconnect_reasons: dict[int, str] = {}
        self._closing = threading.Event()
        self._thread_pool.submit(self._monitor_stalls)

    def post(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        batches: dict[int, deque[Any]] = defaultdict(deque)
        # Receives are posted first: a gloo sender transmits only after the receiver's ready
        # notification, and on a slow link that notification would queue behind this rank's data.
        for start_transfer, transfers in ((self._group.recv, receives), (self._group.send, sends)):
            for transfer in transfers:
                tensor = torch.frombuffer(transfer.buffer, dtype=torch.uint8)
                try:
                    work = start_transfer([tensor], transfer.peer, transfer.tag)
                except RuntimeError as error:
                    # A signal handler's exception has a deeper Python frame, and gloo's has none.
                    if error.__traceback__ and error.__traceback__.tb_next:
                        raise
                    transfer.fail(_extract_reason(error))
                    continue
                is_deferred = transfer.tag == CONTROL_TAG and not sends
                batch = deque() if is_deferred else batches[transfer.tag]
                batch.append(work)
                entry = _PendingTransfer(transfer, batch)
                self._pending[work] = entry
                if is_deferred:
                    self._deferred_receives[transfer.peer] = entry
        for batch in batches.values():
            self._thread_pool.submit(functools.partial(self._drain_batch, batch))
        if self._deferred_receives and CONTROL_TAG in batches:
            destinations = {transfer.peer for transfer in sends}
            self._resume_deferred_receives(lambda transfer: transfer.peer in destinations)

    def close(self, failed: bool) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        with self._deferred_receives_lock:
            self._deferred_receives.clear()
        if self._sockets:
            self._sockets.shut_down()
        # Only a timeout makes gloo close its descriptors and fail all pending waits.
        with contextlib.suppress(RuntimeError):
            self._group.recv_anysource(self._probe_buffers, _DISCONNECT_PROBE_TAG).wait(
                timedelta(milliseconds=1)
            )
        self._thread_pool.shutdown()
        for work in list(self._pending):
            self._complete_transfer(work, "the communicator was closed")
        self._disconnect_probes.clear()
        self._group = None

    def _resume_deferred_receives(self, should_resume: Callable[[Transfer], bool]) -> None:
        with self._deferred_receives_lock:
            for peer, (transfer, batch) in self._deferred_receives.copy().items():
                if should_resume(transfer):
                    del self._deferred_receives[peer]
                    self._thread_pool.submit(functools.partial(self._drain_batch, batch))

    def _drain_batch(self, batch: deque[Any]) -> None:
        while True:
            try:
                work = batch.popleft()
            except IndexError:
                return
            self._complete_transfer(work, _wait_for_work(work))

    def _complete_transfer(self, work: Any, failure_reason: str | None) -> None:
        if entry := self._pending.pop(work, None):
            if failure_reason is None:
                entry.transfer.finish()
            else:
                entry.transfer.fail(failure_reason)

    def _monitor_stalls(self) -> None:
        """Treats a work as stalled if it is pending at two consecutive checks."""
        previously_pending: dict[Any, int] = {}
        disconnect_reasons: dict[int, str] = {}
        while not self._closing.wait(_STALL_CHECK_INTERVAL_SECONDS):
            # The core zero-initializes the buffers of control receives.
            self._resume_deferred_receives(lambda transfer: any(transfer.buffer))
            for work, peer in previously_pending.items():
                if entry := self._pending.get(work):
                    self._handle_stall(work, peer, entry.batch, disconnect_reasons)
            # A disconnect takes effect one interval later, because the peer's last message may
            # have arrived in full.
            disconnect_reasons = dict(self._disconnect_reasons)
            previously_pending = self._get_peers_by_work()

    def _get_peers_by_work(self) -> dict[Any, int]:
        return {work: entry.transfer.peer for work, entry in self._pending.copy().items()}

    def _handle_stall(
        self, work: Any, peer: int, batch: deque[Any], disconnect_reasons: dict[int, str]
    ) -> None:
        if work in batch.copy():  # No thread waits for `work` yet.
            return
        if batch:
            self._thread_pool.submit(functools.partial(self._drain_batch, batch))
        # gloo does not wake the waiter of a partly transferred message when its connection breaks.
        if peer in disconnect_reasons:
            self._complete_transfer(work, disconnect_reasons[peer])
        elif probe := self._disconnect_probes.pop(peer, None):
            self._thread_pool.submit(functools.partial(self._wait_for_disconnect, peer, probe))

    def _wait_for_disconnect(self, peer: int, probe: Any) -> None:
        self._disconnect_reasons[peer] = _wait_for_work(probe) or "it sent an unexpected message"


def _wait_for_work(work: Any) -> str | None:
    """Returns None if `work` succeeds, and otherwise the reason for its failure."""
    try:
        work.wait(_NO_TIMEOUT)
    except RuntimeError as error:
        return _extract_reason(error)
    return None


def _extract_reason(error: RuntimeError) -> str:
    """Strips the leading source location and the trailing generic advice from gloo's message."""
    message = str(error).partition("\n")[0]
    if message.startswith("["):
        message = message.partition("] ")[2]
    return message.partition(". This is typically")[0]
