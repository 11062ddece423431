"""Splits a list of tensors into buckets."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


def split_into_buckets(
    items: Iterable[_T], get_tensor: Callable[[_T], Tensor], limit_bytes: int
) -> list[list[_T]]:
    """Groups consecutive items of one device into buckets, returned in the order they are closed.

    A bucket has about `limit_bytes`, unless one item is larger. The first is a quarter of that, so
    that communication starts early. So is the last, because no computation overlaps it.
    """
    item_tensors = [(item, get_tensor(item)) for item in items]
    remaining_bytes = sum(tensor.nbytes for _, tensor in item_tensors)
    small_bytes = limit_bytes // 4
    closed_buckets: list[list[_T]] = []
    open_buckets: dict[torch.device, list[_T]] = {}
    open_bytes: dict[torch.device, int] = {}

    def close_bucket(device: torch.device) -> None:
        closed_buckets.append(open_buckets.pop(device))
        del open_bytes[device]

    for item, tensor in item_tensors:
        device = tensor.device
        tensor_bytes = tensor.nbytes
        bucket_bytes = open_bytes.get(device, 0)
        # Do not close a bucket of at most `limit_bytes / 64`: exceeding the limit saves one
        # collective.
        overflows = bucket_bytes > limit_bytes // 64 and bucket_bytes + tensor_bytes > limit_bytes
        if overflows or bucket_bytes > small_bytes >= remaining_bytes:
            close_bucket(device)
        open_buckets.setdefault(device, []).append(item)
        open_bytes[device] = open_bytes.get(device, 0) + tensor_bytes
        remaining_bytes -= tensor_bytes
        if open_bytes[device] >= (limit_bytes if closed_buckets else small_bytes):
            close_bucket(device)
    return closed_buckets + list(open_buckets.values())
