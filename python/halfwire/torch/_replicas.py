"""Checks that a model's parameters are replicated, and bit-identical on all ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._core import Communicator, MismatchError
from ._checksums import compute_checksums
from ._communicators import resolve_communicator
from ._compat import get_ddp_ignore_list, is_ddp_ignored
from ._frameworks import check_modules, check_parameter_attributes
from ._names import Model, get_named_parameters, strip_wrapper_prefixes

_MAX_LISTED_RANKS = 8


def find_ignored_tensor_ids(tensors: Iterable[Tensor], model: nn.Module | None) -> set[int]:
    """Returns the ids of the `tensors` marked as ignored, and of those on DDP's ignore lists."""
    ignored_ids = {id(tensor) for tensor in tensors if is_ddp_ignored(tensor)}
    for module in () if model is None else model.modules():
        # DDP names a parameter of the root module both "weight" and ".weight".
        ignore_list = get_ddp_ignore_list(module)
        if names := {strip_wrapper_prefixes(name).removeprefix(".") for name in ignore_list}:
            named_tensors = [
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            ]
            ignored_ids |= {
                id(tensor)
                for name, tensor in named_tensors
                if strip_wrapper_prefixes(name) in names
            }
    return ignored_ids


def check_replicated(name: str, parameter: Tensor) -> None:
    check_parameter_attributes(name, parameter)
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise ValueError(f"parameter {name!r} has no values yet: initialise the model first")
    if hasattr(parameter, "device_mesh"):
        raise TypeError(f"parameter {name!r} is sharded; for FSDP2, use compress_fsdp alone")
    if parameter.layout != torch.strided:
        raise TypeError(f"parameter {name!r} is {parameter.layout}; only gradients may be sparse")


def compare_parameters(comm: Communicator, parameters: dict[str, Tensor]) -> None:
    if comm.size == 1 or not parameters:
        return
    local_checksums = torch.tensor([compute_checksums(list(parameters.values()))], device="cpu")
    checksums = comm.all_gather(local_checksums)
    is_mismatch = checksums != checksums[0]
    parameter_indices = is_mismatch.any(dim=0).nonzero().flatten().tolist()
    if not parameter_indices:
        return
    ranks = is_mismatch[:, parameter_indices[0]].nonzero().flatten().tolist()
    rank_list = ", ".join(map(str, ranks[:_MAX_LISTED_RANKS]))
    if len(ranks) > _MAX_LISTED_RANKS:
        rank_list += ", ..."
    raise MismatchError(
        f"parameter {list(parameters)[parameter_indices[0]]!r} differs between rank 0 and rank "
        f"{rank_list} ({len(parameter_indices)} of {len(parameters)} parameters differ). Load "
        "checkpoints on every rank, or load on one and call DistributedOptimizer.broadcast_state() "
        "on all. Learning rates, and any change to the weights, must be equal on all ranks"
    )


def check_in_sync(model: Model, comm: Communicator | None = None) -> None:
    """Raises MismatchError on every rank, naming a parameter whose bits differ between ranks.

    Call it on every rank. Buffers, such as BatchNorm's statistics, are not compared, and neither
    are parameters on DDP's ignore list.
    """
    module = model if isinstance(model, nn.Module) else None
    if module is not None:
        check_modules(module)
    parameters = get_named_parameters(model)
    ignored_ids = find_ignored_tensor_ids(parameters.values(), module)
    parameters = {name: p for name, p in parameters.items() if id(p) not in ignored_ids}
    for name, parameter in parameters.items():
        check_replicated(name, parameter)
    comm = resolve_communicator(comm)
    compare_parameters(comm, parameters)
