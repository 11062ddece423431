"""Tracks which part of one parameter's gradient is already averaged, and which is still local.

Between reductions the whole gradient is in `parameter.grad`. During one, the averaged and in-flight
parts are stored here, so autograd never accumulates into memory that is being sent, and no value is
rounded twice.
"""

import enum
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._checksums import PendingChecksums
from .._compat import (
    get_post_accumulate_hooks,
    get_version,
    is_storage_shared,
    is_view,
    reattach_hooks,
)
from .._layout import make_sparse_like, permute_to_memory_order, record_current_stream

# An attribute of this name identifies an averaged gradient. A strong reference would keep a
# discarded gradient alive, and swap_tensors raises for a tensor that has a weak one.
_TENSOR_ID = "_halfwire_id"
_tensor_ids = itertools.count()


class LocalSnapshot(NamedTuple):
    """The checksum and version counter of a local gradient at the end of no_sync()."""

    checksums: PendingChecksums
    checksum_index: int
    version: int


class GradientState(enum.Flag):
    """What `parameter.grad` holds, and what has happened to the last averaged gradient."""

    ABSENT = 0
    LOCAL = enum.auto()  # it holds values that have not been averaged
    AVERAGED = enum.auto()  # it is the averaged gradient, unmodified
    MODIFIED = enum.auto()  # the averaged gradient was clipped, unscaled, zeroed or replaced
    SET_TO_NONE = enum.auto()  # the averaged gradient was set to None


class Gradient:
    """The reduction state of one parameter's gradient, and its two autograd hooks."""

    def __init__(
        self,
        parameter: Tensor,
        pre_hook: Callable[["Gradient", Tensor], None],
        post_hook: Callable[["Gradient", Tensor], None],
    ) -> None:
        self.parameter = parameter
        self.reference_count = 0  # optimizer entries that average it
        self.no_sync_depth = 0  # open no_sync() blocks that apply to it
        self.is_sparse = False  # whether its last reduction was sparse
        self.parts: list[Tensor] = []
        self.was_sent = False  # whether this rank has contributed to the current reduction
        self.ready_count = 0  # accumulations in this backward pass
        self.expected_count = 0  # accumulations to wait for before sending
        self.reentrant_count = 0  # the last `ready_count` that exceeded the prediction
        self.version_after_step = get_version(parameter)  # detects in-place changes between steps
        self.parameter_dict = vars(parameter)  # swap_tensors exchanges this dict
        self.snapshot: LocalSnapshot | None = None
        self._has_local_pass = False
        self._has_discarded_local_pass = False
        self._backward_version = -1  # of the weights, in the latest pass that recorded it
        self._placeholder: Tensor | None = None
        # If a copy is sent, the tensor that receives the result: a CUDA graph reuses its address.
        self._destination: Tensor | None = None
        # The `_TENSOR_ID` and version counter of the last averaged gradient.
        self._averaged_identity: tuple[int, int] | None = None
        self._unaveraged_state = GradientState.LOCAL

        # Registering a hook raises on a frozen parameter, but freezing keeps the existing hooks.
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        self._post_hook = partial(post_hook, self)
        self._pre_hook_handle = parameter.register_hook(partial(pre_hook, self))
        self._post_hook_handle = parameter.register_post_accumulate_grad_hook(self._post_hook)
        parameter.requires_grad_(was_trainable)

    def remove_hooks(self) -> None:
        self._pre_hook_handle.remove()
        self._post_hook_handle.remove()

    def restore_hooks(self) -> None:
        """Reactivates the hooks if swap_tensors has replaced the parameter's contents."""
        if vars(self.parameter) is not self.parameter_dict:
            self.parameter_dict = vars(self.parameter)
            self.version_after_step = -1
            reattach_hooks(self.parameter)

    def move_post_hook_last(self) -> None:
        """Reorders the hooks so that the user's have run before the gradient is sent."""
        hooks = get_post_accumulate_hooks(self.parameter)
        if self.reference_count and next(reversed(hooks)) != self._post_hook_handle.id:
            self._post_hook_handle.remove()
            self._post_hook_handle = self.parameter.register_post_accumulate_grad_hook(
                self._post_hook
            )

    def get_state(self) -> GradientState:
        grad = self.parameter.grad
        if self._averaged_identity is None:
            return GradientState.ABSENT if grad is None else self._unaveraged_state
        if grad is None:
            return GradientState.SET_TO_NONE
        tensor_id, version = self._averaged_identity
        if grad.__dict__.get(_TENSOR_ID) != tensor_id:
            return GradientState.LOCAL | GradientState.MODIFIED
        return GradientState.AVERAGED if get_version(grad) == version else GradientState.MODIFIED

    def get_state_checking_zeros(self) -> GradientState:
        """Like `get_state`, but a zeroed gradient is SET_TO_NONE. May synchronize with the GPU."""
        state = self.get_state()
        grad = self.parameter.grad
        is_zeroed = state is GradientState.MODIFIED and grad is not None and not grad.any()
        return GradientState.SET_TO_NONE if is_zeroed else state

    def mark_local(self) -> None:
        """Treats the contents of `parameter.grad` as not averaged."""
        self._averaged_identity = None
        self.snapshot = None
        self._unaveraged_state = GradientState.LOCAL
        self._has_local_pass = False

    def mark_averaged(self) -> None:
        self.mark_local()
        if (grad := self.parameter.grad) is not None:
            self._averaged_identity = (
                grad.__dict__.setdefault(_TENSOR_ID, next(_tensor_ids)),
                get_version(grad),
            )

    def record_backward(self) -> None:
        """Before autograd accumulates, records what `may_be_perturbed` needs."""
        self._backward_version = get_version(self.parameter)
        if self._has_local_pass:
            grad = self.parameter.grad
            snapshot = self.snapshot
            if grad is None or (snapshot is not None and get_version(grad) != snapshot.version):
                self._has_discarded_local_pass = True

    def may_be_perturbed(self) -> bool:
        """Returns whether the loop appears to perturb the weights, run backward and restore them.

        Sharpness-aware minimization does that. A write through `.data` increments no version
        counter, so it is inferred from a local gradient, the source of the perturbation, that was
        discarded before the next pass.
        """
        was_restored = (
            self.version_after_step < self._backward_version < get_version(self.parameter)
        )
        return was_restored or self._has_discarded_local_pass

    def record_local_pass(self) -> None:
        """Records the state before autograd accumulates under no_sync() and changes the version."""
        self.record_backward()
        self._unaveraged_state = (
            self.get_state_checking_zeros() & ~GradientState.AVERAGED | GradientState.LOCAL
        )
        self._averaged_identity = None
        self.snapshot = None
        self._has_local_pass = True

    def needs_snapshot(self) -> bool:
        """Returns whether a pass under no_sync() has accumulated since the last snapshot."""
        return self._has_local_pass and self.snapshot is None and self.parameter.grad is not None

    def begin_reduction(self, keep_averaged: bool) -> None:
        """Set `keep_averaged` if all ranks hold the same averaged gradient, which is not resent."""
        grad = self.parameter.grad
        self.parts = [grad] if keep_averaged and grad is not None else []
        self.was_sent = False
        self.ready_count = 0

    def get_local_part(self) -> Tensor | None:
        grad = self.parameter.grad
        for part in self.parts:
            if part is grad:
                return None
        return grad

    def detach_averaged_part(self) -> None:
        """Makes autograd allocate a new gradient instead of accumulating into an averaged one."""
        if self.get_local_part() is None:
            self.parameter.grad = None

    def _make_zeros(self) -> Tensor:
        return torch.zeros_like(self.parameter, dtype=getattr(self.parameter, "grad_dtype", None))

    def take_dense(self, densify: bool) -> Tensor:
        """Returns the local part, or zeros, as a contiguous tensor to be averaged in place.

        A sparse gradient stays in `parameter.grad`, unless `densify` is set.
        """
        grad = self.get_local_part()
        parameter = self.parameter
        if grad is None or (grad.is_sparse and not densify):
            grad = self._make_zeros()
            self._placeholder = grad
        else:
            self.was_sent = True
            if grad.layout != torch.strided:
                grad = self._make_zeros().add_(grad)
                parameter.grad = grad
            elif (
                not permute_to_memory_order(grad, parameter).is_contiguous()
                or grad.is_conj()
                # Autograd may give two parameters one buffer, or still be reading it. A view was
                # created by the user, as into a flat gradient buffer, and must not be replaced.
                or (is_storage_shared(grad) and not is_view(grad))
            ):
                if not self.ready_count and not self.parts and 0 not in grad.stride():
                    self._destination = grad
                copy = torch.empty_like(parameter, dtype=grad.dtype)
                grad = copy.copy_(record_current_stream(grad))
                parameter.grad = grad
        self.parts.append(grad)
        return permute_to_memory_order(grad, parameter)

    def take_sparse(self, sparse_dim: int) -> Tensor:
        """Returns the local part, or an empty sparse tensor."""
        grad = self.get_local_part()
        parameter = self.parameter
        if grad is None:
            indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
            return make_sparse_like(parameter, indices, values)
        parameter.grad = None
        return grad

    def free_placeholder(self, only_if_zero: bool = False) -> None:
        """Frees the zeros that this rank sent instead of a gradient."""
        if self._placeholder is not None and not (only_if_zero and self._placeholder.any()):
            self.parts = [part for part in self.parts if part is not self._placeholder]
            self._placeholder = None

    def apply_global_usage(self, is_used: bool) -> None:
        """Keeps the gradient None unless `is_used`, which is whether any rank has sent one."""
        if not is_used:
            self.free_placeholder()
        elif not self.parts:
            self.parts.append(self._make_zeros())

    def end_reduction(self) -> None:
        """Stores the sum of all parts in `parameter.grad`."""
        self._placeholder = None
        if not self.parts:
            return
        local = self.get_local_part()
        total, *others = self.parts if local is None else [*self.parts, local]
        self.parts = []
        for part in map(record_current_stream, others):
            total = part + total if total.is_sparse else total.add_(part)
        if total.is_sparse and local is None:
            # On a GPU, the optimizer would add duplicate indices in a nondeterministic order.
            total = total.coalesce()
        if self._destination is not None:
            total = self._destination.copy_(total)
            self._destination = None
        if self.parameter.grad is not total:
            self.parameter.grad = total
        if local is None:
            self.mark_averaged()
        else:
            self.mark_local()
