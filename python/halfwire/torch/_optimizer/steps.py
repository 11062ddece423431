"""The synchronization around an optimizer's step(), called directly or through the wrapper."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._compat import OverflowFlags, disable_compile, get_step_pre_hooks, set_overflow_hook
from .._sparse_updates import begin_sparse_update, end_sparse_update
from .._step_hooks import StepArguments, call_when_gradients_ready, has_closure, iterate_parameters
from .grad_scaler import all_reduce_overflow
from .reducer import Reducer
from .registry import OptimizerEntry
from .weight_checks import compare_weights


def _has_step_hooks(optimizer: Optimizer) -> bool:
    # An optimizer that only forwards to another may not have called Optimizer.__init__.
    return get_step_pre_hooks(optimizer) is not None


def _find_base_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Returns its attributes that optimize the same parameters, such as SAM's `base_optimizer`."""

    def get_parameter_ids(candidate: Optimizer) -> set[int]:
        return set(map(id, iterate_parameters(candidate)))

    return [
        value
        for value in vars(optimizer).values()
        if isinstance(value, Optimizer)
        and _has_step_hooks(value)
        # A forwarding optimizer's hooks are those of its base.
        and get_step_pre_hooks(value) is not get_step_pre_hooks(optimizer)
        and get_parameter_ids(value) == get_parameter_ids(optimizer)
    ]


class StepRunner:
    """Synchronizes before each step of one wrapped optimizer, and updates its entry afterwards."""

    def __init__(self, optimizer: Optimizer, reducer: Reducer, entry: OptimizerEntry) -> None:
        self._reducer = reducer
        self._entry = entry
        # Whether the wrapper's step() is running, and whether the optimizer's is, by any caller.
        self._is_in_wrapper_step = False
        self._is_in_step = False
        # Whether a closure has run on weights that differ between ranks, or under no_sync().
        self._has_diverged = False
        set_overflow_hook(optimizer, self._on_overflow_check)
        if _has_step_hooks(optimizer):
            optimizer.register_step_pre_hook(self._before_direct_step)
            optimizer.register_step_post_hook(self._after_direct_step)
        for base in _find_base_optimizers(optimizer):
            base.register_step_pre_hook(self._before_base_step)
            base.register_step_post_hook(self._after_base_step)

    def run(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._begin_step(optimizer, args, kwargs)
        self._is_in_wrapper_step = True
        self._is_in_step = True
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            self._is_in_wrapper_step = False
            self._is_in_step = False
            end_sparse_update(optimizer)
        self._end_step()
        return result

    def _is_active(self) -> bool:
        return not self._reducer.comm.closed and self._entry in self._reducer.registry

    @disable_compile
    def _before_direct_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepArguments | None:
        if self._is_in_wrapper_step or not self._is_active():
            return None
        arguments = self._begin_step(optimizer, args, kwargs)
        self._is_in_step = True
        return arguments

    @disable_compile
    def _after_direct_step(self, *_: object) -> None:
        if not self._is_in_wrapper_step and self._is_active():
            self._is_in_step = False
            self._end_step()

    @disable_compile
    def _before_base_step(
        self, base: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepArguments | None:
        """Runs after the weights are restored. SAM's `second_step` calls it outside any step()."""
        if not self._is_active():
            return None
        if not self._is_in_step:
            return self._begin_step(base, args, kwargs)
        if self._has_diverged and not has_closure(args, kwargs):
            reduced = self._reducer.prepare_step(self._entry)
            compare_weights(self._reducer.comm, self._entry, reduced, were_perturbed=True)
            self._has_diverged = False
        return None

    @disable_compile
    def _after_base_step(self, *_: object) -> None:
        if not self._is_in_step and self._is_active():
            self._end_step()

    def _begin_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepArguments:
        reducer = self._reducer
        entry = self._entry
        # Torch's own optimizers run their closure on weights that are the same on all ranks. Others
        # may perturb them first, so their weights are compared before the step starts.
        is_builtin = type(optimizer).__module__.startswith("torch.optim")
        may_perturb = not is_builtin and has_closure(args, kwargs)
        if may_perturb:
            reducer.check_weights(entry)
        self._has_diverged = False
        no_sync_depth = entry.no_sync_depth

        def synchronize_step() -> None:
            if entry.no_sync_depth > no_sync_depth:
                # The optimizer has called its closure under no_sync(), to get local gradients.
                self._has_diverged = True
                return
            reduced = reducer.prepare_step(entry)
            if may_perturb:
                self._has_diverged |= reduced.weights_differ
            else:
                compare_weights(reducer.comm, entry, reduced)
            # Sparse gradients can first appear within a step, after its hooks have run.
            begin_sparse_update(optimizer)

        return call_when_gradients_ready(args, kwargs, synchronize_step, self._average_loss)

    def _end_step(self) -> None:
        if self._has_diverged:
            self._has_diverged = False
            self._reducer.check_weights(self._entry, were_perturbed=True)
        self._entry.end_step()

    @disable_compile
    def _on_overflow_check(
        self, scaler: GradScaler, check_overflow: Callable[[], OverflowFlags]
    ) -> OverflowFlags:
        entry = self._entry
        if not (
            self._is_active()
            and (entry.parameters.has_local_parameters or entry.any_rank_has_local_parameters)
        ):
            return check_overflow()
        self._reducer.prepare_unscale(entry)
        flags = check_overflow()
        all_reduce_overflow(self._reducer.comm, scaler, flags)
        return flags

    def _average_loss(self, loss: Any) -> Any:
        comm = self._reducer.comm
        is_scalar = isinstance(loss, Real) or (isinstance(loss, Tensor) and loss.numel() == 1)
        value = float(loss.detach() if isinstance(loss, Tensor) else loss) if is_scalar else 0.0
        sums = torch.tensor([value, is_scalar], dtype=torch.float64, device="cpu")
        comm.all_reduce({"closure loss": sums}, "none", "sum", tag=str(self._entry))
        total, loss_count = sums.tolist()
        if not loss_count or not (is_scalar or loss is None):
            return loss
        mean = total / comm.size
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean
