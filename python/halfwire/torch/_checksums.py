"""Tensor checksums that are cheap enough to compare between ranks in every step."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import add_checksums
from ._compat import get_uncoalesced_values
from ._layout import permute_to_memory_order, view_as_real


def _get_dense_values(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = get_uncoalesced_values(tensor) if tensor.is_sparse else tensor.values()
    # Gradients are sent in memory order, so different strides must count as a difference too.
    return view_as_real(permute_to_memory_order(tensor, tensor))


def enqueue_checksums(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns the int64 checksums of dense `tensors` on `device`, without waiting for a GPU."""
    checksums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    add_checksums(tensors, checksums)
    return checksums


class PendingChecksums:
    """An integer checksum for each tensor, which is 0 for zeros. Only `wait` blocks on a GPU."""

    @torch.no_grad()
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._checksums = [0] * len(tensors)
        groups: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for index, tensor in enumerate(tensors):
            groups[tensor.device][index] = _get_dense_values(tensor)
        self._pending = [
            (list(group), enqueue_checksums(list(group.values()), device))
            for device, group in groups.items()
        ]

    def wait(self) -> list[int]:
        while self._pending:
            indices, checksums = self._pending.pop()
            for index, checksum in zip(indices, checksums.tolist(), strict=True):
                self._checksums[index] = checksum
        return self._checksums


def compute_checksums(tensors: Sequence[Tensor]) -> list[int]:
    return PendingChecksums(tensors).wait()
