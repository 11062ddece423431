"""A callback at the end of the outermost backward pass."""

from collections.abc import Callable

from ._compat import disable_compile, get_current_autograd_node, queue_backward_callback


class PostBackwardCallback:
    """Calls `on_success` just before the outermost backward() returns, or `on_error` if it raises.

    The engine holds the only reference, and releases it without a call when backward raises.
    """

    def __init__(
        self, on_success: Callable[[], None], on_error: Callable[[], None] | None = None
    ) -> None:
        self._on_success = on_success
        self._on_error = on_error
        self._queue()

    def _queue(self) -> None:
        queue_backward_callback(self._on_pass_end)

    @disable_compile
    def _on_pass_end(self) -> None:
        enclosing_node = get_current_autograd_node()
        if enclosing_node is None:
            self._on_error = None
            self._on_success()
            return

        # This was the inner pass of a reentrant checkpoint: requeue on the enclosing pass.
        def requeue(*_: object) -> None:
            handle.remove()
            self._queue()

        handle = enclosing_node.register_hook(requeue)

    def __del__(self) -> None:
        if self._on_error is not None:
            self._on_error()
