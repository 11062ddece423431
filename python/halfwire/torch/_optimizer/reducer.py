"""Decides when gradients are averaged, for all wrapped optimizers on one communicator.

A rank enters a state exchange when its backward pass reaches its first parameter, in synchronize()
and in step(). Unless all ranks are in step(), a reduction follows, in which each rank takes part
from its current call. The ranks may therefore run different numbers of backward passes, through
different parameters and optimizers.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from torch import Tensor

from ..._core import Communicator, HalfwireError, MismatchError
from .._autograd import PostBackwardCallback
from .._compat import (
    disable_compile,
    is_accumulating,
    is_called_by_grad_scaler,
    register_pre_backward_hook,
    will_accumulate,
)
from .._guards import abort_on_exception, check_no_compiled_autograd, check_not_capturing_graph
from .foreign_reducers import (
    check_calling_engine,
    check_late_wrapping,
    check_not_managed_by_framework,
)
from .grad_scaler import build_early_overflow_check_error
from .gradient import Gradient, GradientState
from .gradient_checks import (
    check_averaged_modifications,
    check_local_modifications,
    find_unequal_gradients,
    take_snapshots,
)
from .rank_state import ReducedState
from .reduction import Reduction
from .registry import OptimizerEntry, OptimizerRegistry
from .state_exchange import Phase, exchange_state
from .weight_checks import compare_weights
from .world_size import WorldSizeGuard

# How long a rank whose backward raised waits for the other ranks before the exception propagates.
# They may be waiting for it in one of torch's collectives, such as SyncBatchNorm's.
_BACKWARD_ERROR_TIMEOUT_SECONDS = 20.0

_reducers: dict[int, "Reducer"] = {}


def get_reducer(comm: Communicator) -> "Reducer":
    for key, reducer in list(_reducers.items()):
        if reducer.comm.closed:
            _reducers.pop(key, None)
    if id(comm) not in _reducers:
        _reducers[id(comm)] = Reducer(comm)
    register_pre_backward_hook(_prepare_backward)
    return _reducers[id(comm)]


def _prepare_backward() -> None:
    for reducer in list(_reducers.values()):
        if not reducer.comm.closed:
            reducer.prepare_backward()


class Reducer:
    """Sequences the state exchanges and reductions on one communicator."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.optimizer_ids = itertools.count()
        # A model on the CPU and a GPU runs its hooks on two threads.
        self._lock = threading.RLock()
        create_gradient = partial(
            Gradient, pre_hook=self._before_accumulation, post_hook=self._after_accumulation
        )
        self.registry = OptimizerRegistry(comm, create_gradient)
        self._reduction: Reduction | None = None
        self._world_size_guard = WorldSizeGuard(comm)
        # Whether `prepare_backward` has refreshed the registry for the running pass.
        self._is_prepared = False

    def prepare_backward(self) -> None:
        """Hooks every parameter that the next pass may reach. Does not communicate."""
        # The pass may be unrelated to this communicator, on which another thread may be waiting.
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._is_prepared = False
            entries = self.registry.list_entries()
            for entry in entries:
                check_calling_engine(entry.parameters.averaged)
            self.registry.restore_hooks()
            if self._reduction is None and not all(entry.no_sync_depth for entry in entries):
                # An unsupported parameter raises again once a pass or a step reaches the model.
                with suppress(TypeError, ValueError):
                    self.registry.refresh_entries()
                    self._is_prepared = True
        finally:
            self._lock.release()

    @contextmanager
    def no_sync(self, entry: OptimizerEntry) -> Iterator[None]:
        self._add_no_sync_depth(entry, 1)
        try:
            yield
        finally:
            self._add_no_sync_depth(entry, -1)
        if self.comm.size > 1 and not entry.no_sync_depth:
            take_snapshots(entry)

    @disable_compile
    def _add_no_sync_depth(self, entry: OptimizerEntry, increment: int) -> None:
        entry.no_sync_depth += increment
        if entry in self.registry:
            for gradient in entry.gradients.values():
                gradient.no_sync_depth += increment

    @disable_compile
    def _before_accumulation(self, gradient: Gradient, _: Tensor) -> None:
        """The tensor hook, which runs before autograd accumulates into `gradient`."""
        if self._reduction is None and not self.comm.closed:
            if not gradient.no_sync_depth:
                check_no_compiled_autograd()
            if not is_accumulating():
                return
            with self._lock:
                if self._reduction is None and gradient.no_sync_depth:
                    gradient.record_local_pass()
                elif self._reduction is None:
                    self._begin_backward(gradient)
        gradient.move_post_hook_last()
        if gradient.parts and is_accumulating():
            gradient.detach_averaged_part()

    @disable_compile
    def _after_accumulation(self, gradient: Gradient, _: Tensor) -> None:
        """The post-accumulate-grad hook."""
        with self._lock:
            if self._reduction is not None:
                gradient.mark_local()
                if not gradient.no_sync_depth:
                    self._reduction.mark_ready(gradient)

    def _begin_backward(self, first_gradient: Gradient) -> None:
        check_not_capturing_graph()
        self._world_size_guard.check()
        if self._is_prepared:
            entries = self.registry.list_entries()
        else:
            entries = self.registry.refresh_entries()
        self._is_prepared = False
        for entry in entries:
            if entry.remaining_full_checks:
                check_not_managed_by_framework(entry.parameters.averaged)
        first_gradient.record_backward()
        gradients = list(self.registry.gradients.values())
        predictions = will_accumulate(gradient.parameter for gradient in gradients)
        for gradient, is_reached in zip(gradients, predictions, strict=True):
            if gradient.no_sync_depth:
                gradient.expected_count = 0
            else:
                planned_count = int(is_reached or gradient is first_gradient)
                gradient.expected_count = max(planned_count, gradient.reentrant_count)
        reduced_states = exchange_state(self.comm, self.registry, entries, Phase.BACKWARD)
        reduction = self._begin_reduction(reduced_states, Phase.BACKWARD)
        PostBackwardCallback(
            partial(self._finish_reduction, reduction), partial(self._finish_after_error, reduction)
        )

    def _begin_reduction(
        self, reduced_states: dict[OptimizerEntry, ReducedState], phase: Phase
    ) -> Reduction:
        in_step = phase in (Phase.STEP, Phase.UNSCALE)
        check_averaged_modifications(reduced_states)
        check_local_modifications(self.comm, reduced_states, phase is Phase.BACKWARD, in_step)
        with abort_on_exception(self.comm):
            self._reduction = Reduction(self.comm, reduced_states, in_step)
        return self._reduction

    def _finish_reduction(self, reduction: Reduction | None, minimize_memory: bool = False) -> None:
        with self._lock:
            if reduction is None or reduction is not self._reduction:
                return
            try:
                with abort_on_exception(self.comm):
                    reduction.finish(minimize_memory)
            finally:
                self._reduction = None

    @disable_compile
    def _finish_after_error(self, reduction: Reduction) -> None:
        """Finishes the reduction after backward has raised, so that other ranks can continue."""
        reason = "backward raised on this rank, and the other ranks did not finish theirs"
        timer = threading.Timer(_BACKWARD_ERROR_TIMEOUT_SECONDS, self.comm.abort, [reason])
        timer.daemon = True
        timer.start()
        # Backward's exception is propagating. The communicator records a failure of the reduction.
        with suppress(BaseException):
            self._finish_reduction(reduction, minimize_memory=True)
        timer.cancel()

    def _prepare_outside_backward(self, entry: OptimizerEntry) -> list[OptimizerEntry]:
        check_not_capturing_graph()
        self.finish_pending_reduction()
        entries = self.registry.refresh_entries()
        if entry not in entries:
            raise HalfwireError(
                "a newer DistributedOptimizer has replaced this one: it wraps the same optimizer, "
                "or the same parameters on another communicator. Use the newer one"
            )
        self._world_size_guard.check()
        check_late_wrapping(entry.parameters.averaged)
        for gradient in list(self.registry.gradients.values()):
            gradient.expected_count = 0
        return entries

    def finish_pending_reduction(self) -> None:
        """Returns once no collective is writing to the gradients."""
        self._finish_reduction(self._reduction)

    def synchronize(self, entry: OptimizerEntry) -> None:
        with self._lock:
            entries = self._prepare_outside_backward(entry)
            gradients = entry.gradients.values()
            has_local = any(GradientState.LOCAL in gradient.get_state() for gradient in gradients)
            averaged_states = GradientState.AVERAGED | GradientState.MODIFIED
            # Lazy, because reading the states may synchronize with the GPU.
            states = (gradient.get_state_checking_zeros() for gradient in gradients)
            if has_local or not any(state & averaged_states for state in states):
                self._average_now(entries, entry)

    def _average_now(self, entries: list[OptimizerEntry], caller: OptimizerEntry) -> None:
        reduced_states = exchange_state(
            self.comm, self.registry, entries, Phase.SYNCHRONIZE, caller
        )
        self._finish_reduction(self._begin_reduction(reduced_states, Phase.SYNCHRONIZE))

    def _wait_for_all_ranks(
        self, entry: OptimizerEntry, phase: Phase
    ) -> dict[OptimizerEntry, ReducedState]:
        """Takes part in the other ranks' reductions until all are about to step `entry`."""
        entries = self._prepare_outside_backward(entry)
        while True:
            reduced_states = exchange_state(self.comm, self.registry, entries, phase, entry)
            stepping_count = sum(reduced.optimizer.stepping for reduced in reduced_states.values())
            if stepping_count == self.comm.size:
                break
            self._finish_reduction(self._begin_reduction(reduced_states, phase))
            entries = list(reduced_states)
        if entry not in reduced_states or reduced_states[entry].optimizer.stepping < self.comm.size:
            raise MismatchError(
                f"the ranks are stepping different optimizers, and rank {self.comm.rank} is at "
                f"{entry}. Call step() on every rank, even on one that skips backward"
            )
        if 0 < reduced_states[entry].optimizer.unscaling < self.comm.size:
            raise build_early_overflow_check_error()
        return reduced_states

    def _average_unequal(
        self, entries: list[OptimizerEntry], entry: OptimizerEntry, unequal: set[Gradient]
    ) -> None:
        if not unequal:
            return
        # The other gradients are equal, but their version counters may differ between ranks.
        for gradient in entry.gradients.values():
            if gradient in unequal:
                gradient.mark_local()
            else:
                gradient.mark_averaged()
        self._average_now(entries, entry)

    def prepare_step(self, entry: OptimizerEntry) -> ReducedState:
        """Returns once all ranks are about to step `entry`, with equal gradients."""
        with self._lock:
            reduced_states = self._wait_for_all_ranks(entry, Phase.STEP)
            reduced = reduced_states[entry]
            unequal = find_unequal_gradients(entry, reduced)
            if (unequal or reduced.optimizer.reduced_in_step) and self.comm.size > 1:
                if not entry.has_shared_overflow and is_called_by_grad_scaler():
                    raise build_early_overflow_check_error()
            self._average_unequal(list(reduced_states), entry, unequal)
            return reduced

    def prepare_unscale(self, entry: OptimizerEntry) -> None:
        """Returns once all ranks are about to check the same averaged gradients for overflow."""
        with self._lock:
            reduced_states = self._wait_for_all_ranks(entry, Phase.UNSCALE)
            unequal = find_unequal_gradients(entry, reduced_states[entry])
            self._average_unequal(list(reduced_states), entry, unequal)
            entry.reduced_in_step = False
            entry.reduced_local_in_step = False
            entry.has_shared_overflow = True

    def check_weights(self, entry: OptimizerEntry, were_perturbed: bool = False) -> None:
        """Compares the ranks' weights without averaging local gradients."""
        with self._lock:
            reduced = self._wait_for_all_ranks(entry, Phase.STEP)[entry]
            compare_weights(self.comm, entry, reduced, were_perturbed)
