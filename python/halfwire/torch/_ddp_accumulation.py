"""Detects that a backward pass accumulates into gradients that DDP has averaged, and copies them.

A loop that clears its gradients must not pay for a copy, so detection uses the tensors' version
counters. A wrong result affects only memory and rounding: the mean is correct for any baseline.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ._autograd import PostBackwardCallback
from ._compat import disable_compile, get_version, is_in_backward, skip_compile
from ._ddp_baseline import Baseline
from ._guards import is_capturing_graph
from ._step_hooks import iterate_parameters

# Replaces a parameter's recorded version after a step: fused optimizers do not increment it.
_STEPPED = -1


def _get_gradient_version(parameter: Tensor) -> tuple[int, int] | None:
    grad = parameter.grad
    return None if grad is None else (id(grad), get_version(grad))


class AccumulationTracker:
    """Tracks the gradients of one DDP model's `parameters` from one reduction to the next."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._baseline: Baseline | None = None
        self._baseline_parameters: dict[int, Tensor] = {}  # By index in `parameters`.
        self._is_between_passes = False
        # By the id of the parameter, as of the end of the last backward pass or step.
        self._gradient_versions: dict[int, tuple[int, int] | None] = {}
        self._weight_versions: dict[int, int] = {}
        # DDP keeps these nodes alive. Unlike tensor hooks, node hooks do not run in
        # autograd.grad().
        nodes = (get_gradient_edge(p).node for p in parameters if p.requires_grad)
        self._hooks = [node.register_prehook(self._before_accumulation) for node in nodes]
        _register_step_hook()
        _trackers.add(self)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def take_baseline(self) -> Baseline | None:
        """At the start of a reduction, returns the gradients' already averaged part, if any."""
        baseline = self._baseline
        self._release_baseline()
        return baseline

    def end_reduction(self) -> None:
        if is_in_backward():
            # DDP copies the buckets to the gradients in a callback that it has yet to queue.
            PostBackwardCallback(self._queue_record_versions)

    def record_step(self, optimizer: Optimizer) -> None:
        if self._is_between_passes and self._baseline is None:
            for parameter in iterate_parameters(optimizer):
                # Record only the first step: an enclosing optimizer's may also zero the gradients.
                if self._weight_versions.get(id(parameter), _STEPPED) != _STEPPED:
                    self._weight_versions[id(parameter)] = _STEPPED
                    self._gradient_versions[id(parameter)] = _get_gradient_version(parameter)

    def _queue_record_versions(self) -> None:
        PostBackwardCallback(self._record_versions)

    def _record_versions(self) -> None:
        self._gradient_versions = {id(p): _get_gradient_version(p) for p in self._parameters}
        self._weight_versions = {id(p): get_version(p) for p in self._parameters}
        self._is_between_passes = True

    def _release_baseline(self) -> None:
        self._baseline = None
        self._baseline_parameters = {}
        self._is_between_passes = False

    def _is_modified(self, parameter: Tensor) -> bool:
        return _get_gradient_version(parameter) != self._gradient_versions[id(parameter)]

    # This runs for every parameter, and the disable_compile wrapper would cost more than its body.
    @skip_compile
    def _before_accumulation(self, _: Any) -> None:
        if self._is_between_passes:
            self._begin_pass()

    @disable_compile
    def _begin_pass(self) -> None:
        """Runs once for each backward pass, before autograd has changed any gradient."""
        self._is_between_passes = False
        if is_capturing_graph():
            self._release_baseline()
        elif self._baseline is None:
            self._baseline_parameters = self._find_retained_gradients()
            self._baseline = (
                Baseline(self._baseline_parameters) if self._baseline_parameters else None
            )
        else:
            self._clear_modified_gradients(self._baseline)
        if self._baseline is not None:
            PostBackwardCallback(self._end_local_pass, self._release_baseline)

    def _end_local_pass(self) -> None:
        """Keeps the baseline after a pass without a reduction, such as one under no_sync()."""
        if self._baseline is not None:
            self._record_versions()

    def _find_retained_gradients(self) -> dict[int, Tensor]:
        retained = {}
        modified = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is None or not parameter.requires_grad:
                continue
            if self._gradient_versions[id(parameter)] is None:
                continue
            if not self._is_modified(parameter):
                retained[index] = parameter
            elif get_version(parameter) == self._weight_versions[id(parameter)]:
                modified[index] = parameter
        # An in-place modification after a step is assumed to be zero_grad(set_to_none=False).
        # Without a step it may also be clipping or unscaling, so read the values, which
        # synchronizes with the GPU.
        if any(p.grad is not None and p.grad.any() for p in modified.values()):
            retained.update(modified)
        return dict(sorted(retained.items()))

    def _clear_modified_gradients(self, baseline: Baseline) -> None:
        """Clears the baseline of gradients modified after a local pass: their share is unknown."""
        modified = [
            index
            for index, parameter in self._baseline_parameters.items()
            if self._is_modified(parameter)
        ]
        if len(modified) == len(self._baseline_parameters):
            self._release_baseline()
            return
        for index in modified:
            baseline.clear(self._baseline_parameters.pop(index))


_trackers: weakref.WeakSet[AccumulationTracker] = weakref.WeakSet()


@functools.cache
def _register_step_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


@disable_compile
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for tracker in list(_trackers):
        tracker.record_step(optimizer)
