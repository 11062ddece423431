"""Selects the threads that handle SIGINT in place of the main thread while they wait."""

import signal
import sys
import threading


def is_sigint_delegate() -> bool:
    """Returns whether this is an autograd worker thread and SIGINT has Python's default handler.

    python/src/signals.rs calls this function by name.
    """
    torch = sys.modules.get("torch")
    return (
        # `threading` uses this class for threads that it did not start.
        type(threading.current_thread()).__name__ == "_DummyThread"
        and torch is not None
        # Not through torch/_compat.py, because importing that here would delay the wait by seconds.
        and torch._C._current_graph_task_id() != -1
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
