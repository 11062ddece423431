"""Broadcasts a model's tensors and an optimizer's state."""

import io
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core import Communicator
from .buckets import split_into_buckets

_BUCKET_BYTES = 32 << 20


def broadcast_copies(
    comm: Communicator, tensors: dict[str, Tensor], root: int
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yields, for each bucket, pairs of a local tensor and a copy of the root's."""
    for names in split_into_buckets(tensors, tensors.__getitem__, _BUCKET_BYTES):
        copies = {
            name: tensors[name].clone(memory_format=torch.contiguous_format) for name in names
        }
        comm.broadcast(copies, root, async_op=True).wait()
        yield [(tensors[name], copy) for name, copy in copies.items()]


def overwrite_tensors(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, copy in pairs:
        # An expanded tensor overlaps itself, so write only index 0 of each dimension of stride 0.
        index = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor.data[index] = copy[index]


@torch.inference_mode()
def broadcast_tensors(comm: Communicator, tensors: dict[str, Tensor], root: int) -> None:
    """Broadcasts in place through temporary copies, because the tensors may alias each other."""
    for pairs in broadcast_copies(comm, tensors, root):
        overwrite_tensors(pairs)


def broadcast_state_dict(comm: Communicator, state: dict[str, Any] | None, root: int) -> Any:
    """Returns the root's `state`. On the other ranks, its tensors are on the CPU."""
    file = io.BytesIO()
    if comm.rank == root:
        torch.save(state, file)
    length = torch.tensor([file.tell()], device="cpu")
    comm.broadcast({"optimizer state size": length}, root)
    if comm.rank != root:
        file = io.BytesIO(bytes(int(length)))
    data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    comm.broadcast({"optimizer state": data}, root)
    # The pickle comes from this job's root, and may hold any object, such as a NumPy scalar.
    return state if comm.rank == root else torch.load(file, "cpu", weights_only=False)
