"""The part of DDP's gradients that earlier backward passes have already averaged.

DDP's buckets hold the running sum of all passes. The hook subtracts this baseline, reduces the
difference and adds the baseline back, so that each pass is rounded once. That gives the mean for
any baseline, provided that all ranks use the same one. So the ranks compare checksums first, and
use a baseline of zero if these differ. The comparison stays on the device: the host does not wait.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import Communicator, Work
from ._checksums import enqueue_checksums
from ._compat import foreach_add_, foreach_sub_
from ._layout import make_sparse_like, permute_to_memory_order, record_current_stream, view_as_real

# Sentinels that a rank sends instead of a checksum, which is always positive.
_NO_BASELINE = 0
_JOINED = -1


class Baseline:
    """A copy of the gradients of `parameters`, which maps an index common to all ranks to each.

    Non-finite values are stored as zero, so they stay in the difference and reach all ranks.
    """

    def __init__(self, parameters: dict[int, Tensor]) -> None:
        self._layout_hash = hash(tuple(parameters))
        # By the id of the parameter: its values in bucket order, and its indices if it is sparse.
        self._values: dict[int, Tensor] = {}
        self._indices: dict[int, Tensor] = {}
        self._buffers: list[Tensor] = []
        dense: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for parameter in parameters.values():
            assert parameter.grad is not None
            grad = parameter.grad.detach()
            if grad.is_sparse:
                grad = grad.coalesce()
                self._indices[id(parameter)] = grad.indices().clone()
                self._values[id(parameter)] = grad.values().clone()
                self._buffers.append(view_as_real(self._values[id(parameter)]))
            else:
                values = view_as_real(permute_to_memory_order(grad, parameter)).reshape(-1)
                dense[values.device, values.dtype][id(parameter)] = values
        for gradients in dense.values():
            buffer = torch.cat(list(gradients.values()))
            copies = buffer.split([len(values) for values in gradients.values()])
            self._values.update(zip(gradients, copies, strict=True))
            self._buffers.append(buffer)
        for buffer in self._buffers:
            buffer.nan_to_num_(0.0, 0.0, 0.0)
        # The factor with which the baseline is added back; None means 1.
        self._scale: Tensor | None = None

    def clear(self, parameter: Tensor) -> None:
        """Zeroes the baseline of a parameter whose gradient no longer contains it."""
        self._values[id(parameter)].zero_()

    def compute_checksum(self, device: torch.device) -> Tensor:
        """Returns one positive int64 value on `device`."""
        tensors = [*self._buffers, *self._indices.values()]
        checksums = torch.cat([enqueue_checksums([t], t.device).to(device) for t in tensors])
        checksum = enqueue_checksums([checksums], device) ^ self._layout_hash
        return checksum & torch.iinfo(torch.int64).max | 1

    def apply_comparison(self, is_mismatch: Tensor, scale: Tensor | None) -> None:
        """Zeroes the baseline if the scalar `is_mismatch` is true, and sets the scale."""
        self._scale = scale
        for buffer in self._buffers:
            # Adding -0.0 changes no bit, whereas adding +0.0 would turn -0.0 into +0.0.
            buffer.masked_fill_(is_mismatch.to(buffer.device), -0.0)

    def subtract(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Subtracts in place from `gradients`, which are the parameters' ranges of one bucket."""
        targets, values = self._pair_with_gradients(parameters, gradients)
        if targets:
            foreach_sub_(targets, values)

    def add(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The inverse of `subtract`, for the reduced bucket."""
        targets, values = self._pair_with_gradients(parameters, gradients)
        if targets:
            foreach_add_(targets, list(map(self._apply_scale, values)))

    def subtract_sparse(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if (indices := self._indices.get(id(parameter))) is None:
            return gradient
        return gradient.coalesce() - make_sparse_like(
            gradient, indices, self._values[id(parameter)]
        )

    def add_sparse(self, parameter: Tensor, mean: Tensor) -> Tensor:
        """`mean` already has the baseline's indices: `subtract_sparse` has kept them."""
        if (indices := self._indices.get(id(parameter))) is None:
            return mean
        values = self._apply_scale(self._values[id(parameter)])
        return (mean + make_sparse_like(mean, indices, values)).coalesce()

    def record_stream(self) -> None:
        for buffer in self._buffers:
            record_current_stream(buffer)

    def _apply_scale(self, values: Tensor) -> Tensor:
        return values if self._scale is None else values * self._scale.to(values.device)

    def _pair_with_gradients(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        targets = []
        values = []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if id(parameter) in self._values and id(parameter) not in self._indices:
                targets.append(view_as_real(gradient).view(-1))
                values.append(self._values[id(parameter)])
        return targets, values


def compare_baselines(
    comm: Communicator,
    baseline: Baseline | None,
    device: torch.device,
    has_joined: bool,
    divisor: int | None,
) -> "Work[Tensor] | None":
    """A collective that every rank starts before its first bucket, with or without a baseline.

    It gathers, because an integer sum would make NCCL allocate its point-to-point buffers. A rank
    without a baseline does not need the result, and gets the asynchronous call's `Work`.

    Args:
        has_joined: this rank has exhausted its inputs under `join()`, and sends zeros.
        divisor: under `join()`, the divisor of the reduction; otherwise None.
    """
    rows = [1] * comm.size
    if baseline is None:
        sentinel = _JOINED if has_joined else _NO_BASELINE
        tensor = torch.full((1,), sentinel, dtype=torch.int64, device=device)
        work: Work[Tensor] = comm.all_gather(tensor, rows=rows, async_op=True, _seed=0)
        return work
    checksum = baseline.compute_checksum(device)
    checksums = comm.all_gather(checksum, rows=rows, _seed=0)
    is_active = checksums != _JOINED
    # DDP counts the whole running sum of a joined rank as zero.
    scale = None if divisor is None else is_active.sum(dtype=torch.float64) / divisor
    baseline.apply_comparison((is_active & (checksums != checksum)).any(), scale)
    return None
