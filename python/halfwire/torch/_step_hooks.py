"""Runs a callback between an optimizer's gradient computation and its update."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

StepArguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def iterate_parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def _find_closure_index(args: tuple[Any, ...]) -> int | None:
    # A step hook's arguments begin with the optimizer.
    index = int(bool(args) and isinstance(args[0], Optimizer))
    return index if len(args) > index and callable(args[index]) else None


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return kwargs.get("closure") is not None or _find_closure_index(args) is not None


def call_when_gradients_ready(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    callback: Callable[[], None],
    transform_loss: Callable[[Any], Any] = lambda loss: loss,
) -> StepArguments:
    """Returns the arguments for `step`, such that `callback` runs when the gradients are ready.

    Without a closure, it calls `callback` now. Otherwise it wraps the closure to call `callback`
    after each evaluation, and to return `transform_loss(loss)`.
    """

    def run_closure(closure: Callable[[], Any]) -> Any:
        loss = closure()
        callback()
        return transform_loss(loss)

    if kwargs.get("closure") is not None:
        return args, {**kwargs, "closure": functools.partial(run_closure, kwargs["closure"])}
    if (index := _find_closure_index(args)) is not None:
        return (
            *args[:index],
            functools.partial(run_closure, args[index]),
            *args[index + 1 :],
        ), kwargs
    callback()
    return args, kwargs
