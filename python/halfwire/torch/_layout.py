"""Helpers for the memory layout and lifetime of dense, sparse and complex tensors."""

import torch
from torch import Tensor


def permute_to_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """Returns a view that is contiguous if `tensor` is dense and has the strides of `like`."""
    if like.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))


def make_sparse_like(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    # With the check_invariants argument instead, torch would warn that the checks are disabled.
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(indices, values, like.shape)


def view_as_real(tensor: Tensor) -> Tensor:
    """Returns a complex tensor as (real, imaginary) pairs, and any other tensor unchanged."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def record_current_stream(tensor: Tensor) -> Tensor:
    """Prevents the allocator from reusing the memory before the current stream has read it."""
    if tensor.is_cuda and tensor.layout == torch.strided:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
