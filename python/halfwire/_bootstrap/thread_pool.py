"""The threads on which the gloo transport makes its blocking waits."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

_MAX_IDLE_THREADS = 8
_JOIN_TIMEOUT_SECONDS = 0.5


class DaemonThreadPool:
    """Starts every task immediately. Unlike ThreadPoolExecutor, it never blocks process exit."""

    def __init__(self) -> None:
        # None tells one thread to exit.
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        # One element per idle thread. `append` and `pop` are atomic, so this needs no lock.
        self._idle_tokens: list[None] = []

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        try:
            self._idle_tokens.pop()
        except IndexError:
            thread = threading.Thread(target=self._run_tasks, name="halfwire-gloo", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            task()
            if len(self._idle_tokens) >= _MAX_IDLE_THREADS:
                break
            self._idle_tokens.append(None)
        self._threads.discard(threading.current_thread())

    def shutdown(self) -> None:
        """Joins the threads: one that wakes inside torch at interpreter exit aborts the process.

        The join has a timeout, because a wait for a partly transferred message never returns.
        """
        threads = list(self._threads)
        for _ in threads:
            self._tasks.put(None)
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for thread in threads:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
