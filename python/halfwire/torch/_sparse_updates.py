"""Makes optimizer steps on sparse gradients bit-identical on all ranks.

Momentum creates duplicate indices, which a GPU adds to the weights in a nondeterministic order. A
step on sparse gradients therefore enables torch's deterministic algorithms.
"""

from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ._compat import disable_compile
from ._step_hooks import StepArguments, call_when_gradients_ready, iterate_parameters

_are_hooks_registered = False
# The optimizers for whose running step the deterministic algorithms were turned on.
_deterministic_optimizer_ids: set[int] = set()


def register_sparse_step_hooks() -> None:
    """Applies to all optimizers' later steps, because the DDP hook does not know its optimizer."""
    global _are_hooks_registered
    if not _are_hooks_registered:
        _are_hooks_registered = True
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(end_sparse_update)


@disable_compile
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> StepArguments:
    return call_when_gradients_ready(args, kwargs, partial(begin_sparse_update, optimizer))


def begin_sparse_update(optimizer: Optimizer) -> None:
    """Enables deterministic algorithms if a gradient is sparse. The gradients must be final."""
    if not _are_hooks_registered or torch.are_deterministic_algorithms_enabled():
        return
    grads = (parameter.grad for parameter in iterate_parameters(optimizer))
    if any(grad is not None and grad.is_sparse for grad in grads):
        _deterministic_optimizer_ids.add(id(optimizer))
        torch.set_deterministic_debug_mode("warn")


@disable_compile
def end_sparse_update(optimizer: Optimizer, *_: object) -> None:
    if id(optimizer) in _deterministic_optimizer_ids:
        _deterministic_optimizer_ids.remove(id(optimizer))
        torch.set_deterministic_debug_mode("default")
