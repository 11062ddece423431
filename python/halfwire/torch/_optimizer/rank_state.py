"""The per-rank state from which all ranks derive the same decisions, and its allreduce.

Each flag is 0 or 1 in a `LocalState`. In a `ReducedState` it is the number of ranks that set it.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..._core import Communicator

# Checksums are reduced modulo this prime, so that the sum of their squares cannot overflow.
_MODULUS = 1_048_573


class OptimizerFlags(NamedTuple):
    """The state of one wrapped optimizer. `OptimizerEntry` documents the fields that it shares."""

    registered: int = 1  # the garbage collector has not freed it
    active: int = 0  # a backward pass reaches its parameters, or synchronize() was called
    stepping: int = 0  # the rank is about to step it
    reduced_in_step: int = 0
    measuring: int = 0
    needs_full_check: int = 0
    in_backward: int = 0
    reduced_local_in_step: int = 0
    has_local_parameters: int = 0
    unscaling: int = 0  # like `stepping`, but GradScaler has not checked for overflow yet


class GradientFlags(NamedTuple):
    """The state of one gradient. `GradientState` documents the fields that it shares."""

    expected: int = 0  # the running backward pass will accumulate into it
    local: int = 0
    averaged: int = 0
    modified: int = 0
    set_to_none: int = 0
    sent: int = 0  # the rank has sent a gradient, not a placeholder
    sparse: int = 0
    sparse_dim: int = 0  # not a flag: the local gradient's sparse_dim()
    zeroed: int = 0  # modified to all zeros


class LocalState(NamedTuple):
    """One rank's state for one optimizer. Omitted checksums count as None."""

    optimizer: OptimizerFlags
    gradients: list[GradientFlags]
    # The checksum of the weights that this step compares, then that of each gradient.
    checksums: Sequence[int | None] = ()


class ReducedState(NamedTuple):
    """The sum of all ranks' flags, and which checksums differ between ranks."""

    optimizer: OptimizerFlags
    gradients: list[GradientFlags]
    weights_differ: bool
    gradients_differ: list[bool]


# Most gradients have one of a few combinations of flags.
@lru_cache(256)
def _pack_flags(flags: OptimizerFlags | GradientFlags) -> bytes:
    return array("q", flags).tobytes()


@lru_cache(256)
def _unpack_flags(packed: bytes) -> GradientFlags:
    return GradientFlags(*array("q", packed))


def _encode_state(local_state: LocalState) -> "array[int]":
    residues = [
        0 if checksum is None else checksum % _MODULUS + 1 for checksum in local_state.checksums
    ]
    residues += [0] * (1 + len(local_state.gradients) - len(residues))
    words = array("q", b"".join(map(_pack_flags, [local_state.optimizer, *local_state.gradients])))
    words.fromlist(residues + [value * value for value in residues])
    return words


def _decode_state(sums: "array[int]", gradient_count: int, rank_count: int) -> ReducedState:
    optimizer_width = len(OptimizerFlags._fields)
    gradient_width = len(GradientFlags._fields)
    end = optimizer_width + gradient_count * gradient_width
    packed = sums[optimizer_width:end].tobytes()
    stride = gradient_width * sums.itemsize
    gradient_flags = [
        _unpack_flags(packed[offset : offset + stride]) for offset in range(0, len(packed), stride)
    ]
    # The variance of the ranks' checksums is zero only if all are equal.
    moments = zip(
        sums[end : end + 1 + gradient_count], sums[end + 1 + gradient_count :], strict=True
    )
    weights_differ, *gradients_differ = [
        squares * rank_count != total * total for total, squares in moments
    ]
    return ReducedState(
        OptimizerFlags(*sums[:optimizer_width]), gradient_flags, weights_differ, gradients_differ
    )


def all_reduce_state(
    comm: Communicator, local_states: dict[int, LocalState], tag: str
) -> dict[int, ReducedState]:
    """Sums all ranks' `local_states`, which are keyed by optimizer id."""
    buffers = {
        optimizer_id: _encode_state(local_state)
        for optimizer_id, local_state in local_states.items()
    }
    tensors = {
        f"state flags of optimizer {optimizer_id}": torch.frombuffer(words, dtype=torch.int64)
        for optimizer_id, words in buffers.items()
    }
    comm.all_reduce(tensors, "none", "sum", tag=tag)
    return {
        optimizer_id: _decode_state(sums, len(local_states[optimizer_id].gradients), comm.size)
        for optimizer_id, sums in buffers.items()
    }
