"""Compares the ranks' weights in each step, and removes rounding differences left by SAM."""

import torch
from torch import Tensor

from ..._core import Communicator
from .._compat import get_version
from .._replicas import compare_parameters
from .broadcast import broadcast_copies, overwrite_tensors
from .foreign_reducers import check_not_managed_by_ddp, check_not_managed_by_framework
from .rank_state import ReducedState
from .registry import OptimizerEntry

# Bounds the rounding error that a perturbation may leave in a 16-bit weight near zero.
_MAX_PERTURBATION_ERROR = 1e-3


def is_true_on_any_rank(comm: Communicator, name: str, condition: bool) -> bool:
    rank_count = torch.tensor([int(condition)], device="cpu")
    comm.all_reduce({name: rank_count}, "none", "sum")
    return bool(rank_count)


def _is_within_rounding(weights: Tensor, reference: Tensor) -> Tensor:
    epsilon = 2 * torch.finfo(weights.dtype).eps
    absmax = reference.abs().nan_to_num(posinf=0).max()
    tolerance = epsilon * absmax + min(epsilon, _MAX_PERTURBATION_ERROR)
    return (((weights - reference).abs() <= tolerance) | (weights == reference)).all()


@torch.inference_mode()
def remove_rounding_differences(comm: Communicator, parameters: dict[str, Tensor]) -> bool:
    """Broadcasts rank 0's weights and returns True, unless some differ by more than rounding.

    `(w + e) - e` is not exactly `w`, so ranks with different perturbations `e` end up a few units
    in the last place apart.
    """
    for pairs in broadcast_copies(comm, {n: p for n, p in parameters.items() if p.numel()}, 0):
        is_close = bool(torch.stack([_is_within_rounding(*pair) for pair in pairs]).all())
        if is_true_on_any_rank(comm, "ranks whose weights have diverged", not is_close):
            return False
        overwrite_tensors(pairs)
    return True


def select_weights(entry: OptimizerEntry) -> list[Tensor]:
    """Returns the weights modified since the last step, and one more in round-robin order."""
    trainable = [g for g in entry.gradients.values() if g.parameter.requires_grad]
    if entry.compares_all_weights or not trainable:
        return [gradient.parameter for gradient in trainable]
    round_robin = trainable[entry.step_count % len(trainable)]
    return [
        g.parameter
        for g in trainable
        if g is round_robin or get_version(g.parameter) != g.version_after_step
    ]


def compare_weights(
    comm: Communicator, entry: OptimizerEntry, reduced: ReducedState, were_perturbed: bool = False
) -> None:
    """Raises MismatchError if the weights differ by more than restoring a perturbation explains."""
    if not (reduced.optimizer.needs_full_check or reduced.weights_differ):
        return
    parameters = {name: gradient.parameter for name, gradient in entry.gradients.items()}
    were_perturbed = were_perturbed or any(g.may_be_perturbed() for g in entry.gradients.values())
    if is_true_on_any_rank(comm, "ranks that perturb their weights", were_perturbed):
        if remove_rounding_differences(comm, parameters):
            # The next perturbation may write through `.data`, which `select_weights` cannot detect.
            entry.compares_all_weights = True
            if not reduced.optimizer.needs_full_check:
                return
    check_not_managed_by_framework(parameters)
    check_not_managed_by_ddp(parameters)
    compare_parameters(comm, parameters)
