"""Prevents the gradients of a failed DDP or FSDP reduction from being applied to the weights.

On NCCL, backward returns before the reduction has completed, and the hooks do not know which
optimizer belongs to their model. The next step of any optimizer therefore waits for the reduction.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._core import Communicator, HalfwireError
from ._autograd import PostBackwardCallback
from ._compat import disable_compile, is_in_backward
from ._guards import abort_on_exception, is_capturing_graph
from ._step_hooks import StepArguments, call_when_gradients_ready, iterate_parameters


def check_wait_at_step(wait_at_step: Any) -> None:
    if not isinstance(wait_at_step, bool):
        raise TypeError(f"wait_at_step must be True or False, not {wait_at_step!r}")


class StepGuard:
    """Tracks the outcome of one model's reductions on one communicator, while it is referenced.

    Args:
        get_parameters: returns the parameters whose gradients are reduced.
        is_incomplete: returns whether a backward pass has left its reduction unfinished.
    """

    def __init__(
        self,
        comm: Communicator,
        wait_at_step: bool,
        get_parameters: Callable[[], Iterable[Tensor]],
        is_incomplete: Callable[[], bool] = lambda: False,
    ) -> None:
        self.comm = comm
        self._wait_at_step = wait_at_step
        self._get_parameters = get_parameters
        self._is_incomplete = is_incomplete
        self._is_pending = False  # A GPU reduction has been enqueued and not yet waited for.
        self._failure: str | None = None
        self._failure_raised_by_step = False
        # The ids of the trainable parameters that no optimizer has stepped yet.
        self._unstepped_ids: set[int] | None = None
        self._is_wait_queued = False
        # Register now: a step whose closure runs the first reduction has already run its pre-hooks
        # by then.
        _register_step_hook()
        _guards.add(self)

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Context for part of a reduction. An exception aborts `comm` and clears the gradients."""
        try:
            with abort_on_exception(self.comm):
                yield
        except BaseException as error:
            self._discard_gradients(repr(error))
            raise

    def mark_pending(self) -> None:
        """Called when a reduction of GPU tensors has been enqueued."""
        self._is_pending = True
        if self._unstepped_ids is None:
            self._unstepped_ids = {id(p) for p in self._get_parameters() if p.requires_grad}
        if not self._wait_at_step or not self._unstepped_ids or self._is_wait_queued:
            return
        # These weights may be updated without an optimizer, where no step hook could intervene.
        if is_in_backward():
            self._is_wait_queued = True
            PostBackwardCallback(self._wait_after_backward, self._cancel_wait)
        else:
            self._wait_for_reduction()

    def flush(self) -> None:
        """Before the guard is replaced, waits for the pending reduction and raises if it fails."""
        if self._is_pending and not self.comm.closed:
            self._wait_for_reduction()
        self._poll_failure()

    def _poll_failure(self) -> None:
        if self._is_pending and self.comm.failure is not None:
            self._discard_gradients(self.comm.failure)

    def _cancel_wait(self) -> None:
        self._is_wait_queued = False

    def _wait_after_backward(self) -> None:
        # DDP and FSDP write the gradients in callbacks of their own, which must run first.
        PostBackwardCallback(self._wait_for_reduction, self._cancel_wait)

    def _wait_for_reduction(self) -> None:
        self._is_wait_queued = False
        try:
            self.comm.wait()
        except HalfwireError as error:
            self._discard_gradients(repr(error))
            raise
        self._is_pending = False

    def _discard_gradients(self, failure: str) -> None:
        self._is_pending = False
        self._failure = failure
        self._failure_raised_by_step = False
        for parameter in self._get_parameters():
            parameter.grad = None

    def _get_shared_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        optimized_ids = set(map(id, iterate_parameters(optimizer)))
        return [parameter for parameter in self._get_parameters() if id(parameter) in optimized_ids]

    def check_step(self, optimizer: Optimizer) -> None:
        """Raises if `optimizer` must not step."""
        if self._unstepped_ids:
            self._unstepped_ids.difference_update(map(id, iterate_parameters(optimizer)))
        self._poll_failure()
        if self.comm.closed:
            self._check_step_after_close(optimizer)
        elif self._failure is not None or (self._is_pending and self._wait_at_step):
            try:
                self._wait_for_reduction()  # A failed communicator raises its first failure.
            finally:
                self._failure_raised_by_step = self._failure is not None
        elif self._is_incomplete() and _has_gradient(self._get_shared_parameters(optimizer)):
            raise HalfwireError(
                "step() would apply local gradients, because DDP has not finished its reduction. "
                "Either backward raised, or a parameter received no gradient, which requires "
                "DistributedDataParallel(find_unused_parameters=True)"
            )

    def _check_step_after_close(self, optimizer: Optimizer) -> None:
        """Raises once if a failed reduction has cleared the gradients that the step needs."""
        if self._failure is None or self._failure_raised_by_step:
            return
        if parameters := self._get_shared_parameters(optimizer):
            self._failure_raised_by_step = True
            if not _has_gradient(parameters):
                raise HalfwireError(
                    f"step() has no gradients, because their reduction failed: {self._failure}"
                )


def _has_gradient(parameters: Iterable[Tensor]) -> bool:
    return any(parameter.grad is not None for parameter in parameters)


_guards: weakref.WeakSet[StepGuard] = weakref.WeakSet()


@functools.cache
def _register_step_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


@disable_compile
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> StepArguments:
    # An optimizer may change the weights before it runs its closure.
    _check_guards(optimizer)
    return call_when_gradients_ready(args, kwargs, functools.partial(_check_guards, optimizer))


def _check_guards(optimizer: Optimizer) -> None:
    if _guards and not is_capturing_graph():
        for guard in list(_guards):
            guard.check_step(optimizer)
