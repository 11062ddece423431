"""The collective with which each rank announces its phase and the state of its gradients."""

import enum
from functools import cache

from ..._core import Communicator
from .._checksums import compute_checksums
from .._compat import enable_overflow_hooks
from .gradient import GradientState
from .rank_state import GradientFlags, LocalState, OptimizerFlags, ReducedState, all_reduce_state
from .registry import OptimizerEntry, OptimizerRegistry
from .weight_checks import select_weights

_TAG = "DistributedOptimizer: backward, synchronize() or step()"


class Phase(enum.Enum):
    """The call from which a rank enters a state exchange."""

    BACKWARD = enum.auto()
    SYNCHRONIZE = enum.auto()
    UNSCALE = enum.auto()
    STEP = enum.auto()


@cache
def _get_gradient_flags(state: GradientState, is_expected: bool, is_zero: bool) -> GradientFlags:
    return GradientFlags(
        expected=is_expected,
        local=GradientState.LOCAL in state,
        averaged=GradientState.AVERAGED in state,
        modified=GradientState.MODIFIED in state,
        set_to_none=GradientState.SET_TO_NONE in state,
        zeroed=is_zero and GradientState.MODIFIED in state,
    )


def _get_local_state(entry: OptimizerEntry, phase: Phase, is_caller: bool) -> LocalState:
    is_synchronizing = is_caller and phase is Phase.SYNCHRONIZE
    is_stepping = is_caller and not is_synchronizing
    gradients = list(entry.gradients.values())
    gradient_checksums: list[int | None] = [None] * len(gradients)
    weight_checksum = None
    if is_stepping:
        grads = {
            index: grad
            for index, gradient in enumerate(gradients)
            if (grad := gradient.parameter.grad) is not None
        }
        checksums = compute_checksums([*grads.values(), *select_weights(entry)])
        for index, checksum in zip(grads, checksums, strict=False):
            gradient_checksums[index] = checksum
        weight_checksum = hash(tuple(checksums[len(grads) :]))
    gradient_flags = [
        _get_gradient_flags(gradient.get_state(), gradient.expected_count > 0, checksum == 0)
        for gradient, checksum in zip(gradients, gradient_checksums, strict=True)
    ]
    optimizer_flags = OptimizerFlags(
        active=is_synchronizing or any(flags.expected for flags in gradient_flags),
        stepping=is_stepping,
        reduced_in_step=entry.reduced_in_step,
        measuring=entry.compressor.should_measure,
        needs_full_check=entry.remaining_full_checks > 0,
        in_backward=phase is Phase.BACKWARD,
        reduced_local_in_step=entry.reduced_local_in_step,
        has_local_parameters=entry.parameters.has_local_parameters,
        unscaling=phase is Phase.UNSCALE,
    )
    return LocalState(
        optimizer_flags,
        gradient_flags,
        [weight_checksum, *gradient_checksums] if is_stepping else (),
    )


def exchange_state(
    comm: Communicator,
    registry: OptimizerRegistry,
    entries: list[OptimizerEntry],
    phase: Phase,
    caller: OptimizerEntry | None = None,
) -> dict[OptimizerEntry, ReducedState]:
    """Returns the reduced state of each of `entries` that is still registered on all ranks.

    `caller` is the entry whose synchronize() or step() is running.
    """
    flag_counts = registry.flag_counts
    local_states = {key: LocalState(OptimizerFlags(registered=0), []) for key in flag_counts}
    for entry in entries:
        local_states[entry.optimizer_id] = _get_local_state(entry, phase, entry is caller)
    # The ranks may have assigned the gradients differently, but must send equal sizes.
    for optimizer_id, local_state in local_states.items():
        padding_count = flag_counts[optimizer_id] - len(local_state.gradients)
        local_state.gradients.extend([GradientFlags()] * padding_count)
    states = all_reduce_state(comm, local_states, _TAG)

    freed_ids = [key for key, reduced in states.items() if reduced.optimizer.registered < comm.size]
    if freed_ids:
        registry.unregister(freed_ids)
        remaining = [entry for entry in entries if entry.optimizer_id in flag_counts]
        return exchange_state(comm, registry, remaining, phase, caller)

    for entry in entries:
        reduced = states[entry.optimizer_id]
        del reduced.gradients[len(entry.gradients) :]
        del reduced.gradients_differ[len(entry.gradients) :]
        entry.any_rank_has_local_parameters = reduced.optimizer.has_local_parameters > 0
        if entry.any_rank_has_local_parameters:
            enable_overflow_hooks()
    return {entry: states[entry.optimizer_id] for entry in entries}
