"""Detects gradients that were modified on some ranks only, or before they were averaged.

A rank that skips its last backward pass reaches the script's clipping before any reduction. The
mean of its clipped gradient and the other ranks' unclipped ones can even have the wrong sign.
"""

import torch

from ..._core import Communicator, MismatchError
from .._checksums import PendingChecksums, compute_checksums
from .._compat import disable_compile, get_version
from .._guards import is_capturing_graph
from .gradient import Gradient, GradientState, LocalSnapshot
from .rank_state import ReducedState
from .registry import OptimizerEntry


@disable_compile
def take_snapshots(entry: OptimizerEntry) -> None:
    """Records checksums at the end of no_sync(), as writes through `.data` change no version."""
    if is_capturing_graph():
        return
    gradients = [gradient for gradient in entry.gradients.values() if gradient.needs_snapshot()]
    grads = [grad for gradient in gradients if (grad := gradient.parameter.grad) is not None]
    checksums = PendingChecksums(grads)
    for checksum_index, (gradient, grad) in enumerate(zip(gradients, grads, strict=True)):
        gradient.snapshot = LocalSnapshot(checksums, checksum_index, get_version(grad))


def _compute_local_checksums(entry: OptimizerEntry) -> dict[Gradient, int]:
    grads = {
        gradient: grad
        for gradient in entry.gradients.values()
        if GradientState.LOCAL in gradient.get_state()
        and (grad := gradient.parameter.grad) is not None
    }
    return dict(zip(grads, compute_checksums(list(grads.values())), strict=True))


def _is_modified(gradient: Gradient, checksum: int) -> bool:
    """Compares with the snapshot. Zeroing discards a local gradient, which any rank may do."""
    snapshot = gradient.snapshot
    if snapshot is None or checksum == 0:
        return False
    return checksum != snapshot.checksums.wait()[snapshot.checksum_index]


def check_local_modifications(
    comm: Communicator,
    reduced_states: dict[OptimizerEntry, ReducedState],
    in_backward: bool,
    in_step: bool,
) -> None:
    """Raises on all ranks if one that is past its backward pass has modified a local gradient.

    It also updates `reduced_local_in_step`. It communicates only if some rank has a local gradient,
    and the ranks are in different phases or in step().
    """
    active_states = {
        entry: reduced for entry, reduced in reduced_states.items() if reduced.optimizer.active
    }
    if not in_step:
        for entry in active_states:
            entry.reduced_local_in_step = False
    backward_count = max(
        (reduced.optimizer.in_backward for reduced in reduced_states.values()), default=0
    )
    any_in_step = any(reduced.optimizer.stepping for reduced in reduced_states.values())
    if not (any_in_step or 0 < backward_count < comm.size):
        return
    if not any(flags.local for reduced in active_states.values() for flags in reduced.gradients):
        return

    is_ahead = in_step or (backward_count > 0 and not in_backward)
    names = []
    is_modified = []
    for entry in active_states:
        local_checksums = _compute_local_checksums(entry) if is_ahead else {}
        if in_step and any(
            checksum or g.snapshot is not None for g, checksum in local_checksums.items()
        ):
            entry.reduced_local_in_step = True
        names += list(entry.gradients)
        is_modified += [
            _is_modified(g, local_checksums.get(g, 0)) for g in entry.gradients.values()
        ]
    rank_counts = torch.tensor(is_modified, dtype=torch.int64, device="cpu")
    comm.all_reduce({"ranks that modified a local gradient": rank_counts}, "none", "sum")
    if rank_counts.any():
        name = names[int(rank_counts.nonzero()[0])]
        raise MismatchError(
            f"the local gradient of {name!r} was clipped or scaled before it was averaged, on a "
            "rank that skipped the last backward pass. Call optimizer.synchronize() before "
            "clipping or scaling. To modify only this rank's gradient, do so inside no_sync()"
        )


def _build_modification_error(name: str) -> MismatchError:
    return MismatchError(
        f"the averaged gradient of {name!r} was discarded, clipped or scaled on some ranks only. "
        "A rank that skips backward must call optimizer.synchronize() before it clips or scales, "
        "and run the step's earlier backward passes under no_sync(). "
        "Discard an averaged gradient on all ranks or on none; under no_sync() it is still local"
    )


def check_averaged_modifications(reduced_states: dict[OptimizerEntry, ReducedState]) -> None:
    """Before a reduction, raises if only some ranks have modified an averaged gradient."""
    for entry, reduced in reduced_states.items():
        if reduced.optimizer.active:
            for name, flags in zip(entry.gradients, reduced.gradients, strict=True):
                if flags.averaged and (flags.modified or flags.set_to_none):
                    raise _build_modification_error(name)


def find_unequal_gradients(entry: OptimizerEntry, reduced: ReducedState) -> set[Gradient]:
    """Returns the gradients that must still be averaged. Raises if a mean would be wrong."""
    unequal = set()
    rows = zip(entry.gradients.items(), reduced.gradients, reduced.gradients_differ, strict=True)
    for (name, gradient), flags, differs in rows:
        # Zeroing a gradient discards it, as setting it to None does.
        is_discarded = (flags.set_to_none and flags.modified > flags.zeroed) or (
            (flags.set_to_none or flags.zeroed) and flags.averaged
        )
        # If a rank was already in step(), only further backward passes justify a difference.
        missed_pass = (
            reduced.optimizer.reduced_in_step
            and flags.averaged
            and (flags.modified or not flags.local)
        )
        # The rank in step() modified its local gradient instead of the mean, so the result is
        # wrong even if it is equal on all ranks.
        is_modified_before_mean = (
            reduced.optimizer.reduced_local_in_step and flags.averaged and flags.modified
        )
        if is_modified_before_mean or (differs and (is_discarded or missed_pass)):
            raise _build_modification_error(name)
        if differs or flags.local:
            unequal.add(gradient)
    return unequal
