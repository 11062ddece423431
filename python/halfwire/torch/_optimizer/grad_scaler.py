"""Makes GradScaler skip a step on all ranks or on none.

An averaged gradient overflows on all ranks, but a local parameter's overflows on one. GradScaler
has no hook between its overflow check and its decision, so `enable_overflow_hooks` patches it.
"""

import torch
from torch.amp.grad_scaler import GradScaler

from ..._core import Communicator, HalfwireError, MismatchError
from .._compat import OverflowFlags, get_scale_tensor


def all_reduce_overflow(comm: Communicator, scaler: GradScaler, flags: OverflowFlags) -> None:
    """Sets `flags` on every rank if they are set on any."""
    local_state = [[any(flag.item() for flag in flags.values()), scaler.get_scale()]]
    states = comm.all_gather(torch.tensor(local_state, dtype=torch.float64, device="cpu"))
    overflows, scales = states.t().tolist()
    if len(set(scales)) > 1:
        raise MismatchError(
            f"GradScaler's scale differs between ranks, from {min(scales)} to {max(scales)}. Wrap "
            "every optimizer that the scaler steps, and load its state on every rank"
        )
    if any(overflows):
        for flag in flags.values():
            flag.fill_(1)
    if not flags:
        # This rank has no gradient, and GradScaler requires at least one flag.
        scale = get_scale_tensor(scaler)
        flags[scale.device] = torch.full_like(scale, any(overflows))


def build_early_overflow_check_error() -> HalfwireError:
    return HalfwireError(
        "GradScaler checked for overflow before the gradients were averaged. Call "
        "optimizer.synchronize() before unscale_() and step() if a rank skips "
        "backward, runs the last one under no_sync(), or assigns gradients manually"
    )
