"""FSDP2's parameter groups, with parameter names and the layout of their flat buffers."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core import HalfwireError
from ._compat import FSDPGroupAdapter, find_reduced_fsdp_shards, get_fsdp_param_groups
from ._names import get_named_parameters


class ParameterGroup(FSDPGroupAdapter):
    """The parameters whose gradients FSDP flattens into one buffer.

    A module has one such group for each mesh that `shard_placement_fn` gives its parameters.
    """

    def __init__(self, fsdp_group: Any, names: dict[int, str]) -> None:
        """`names` maps the id of each of the model's parameters to its name."""
        super().__init__(fsdp_group)
        self._names = {key: names[id(p)] for key, p in self.get_module_parameters().items()}
        self.names = list(self._names.values())

    def convert_reduce_op(self, op: Any) -> tuple[str, float]:
        """Returns halfwire's `op` and `scale` for one of torch's reduce operations."""
        if op == dist.ReduceOp.AVG:
            return "mean", 1.0
        if op == dist.ReduceOp.SUM:
            return "sum", 1.0
        if op == dist.ReduceOp.RedOpType.PREMUL_SUM:  # type: ignore[attr-defined]
            return "sum", 1 / self.get_divide_factor()
        raise ValueError(f"unsupported FSDP reduce op {op}, expected AVG, SUM or PREMUL_SUM")

    def get_shard_layout(self, shards: Tensor) -> tuple[list[str], list[int]]:
        """Returns the names and padded lengths of the shards in the running collective's output."""
        lengths_by_key = find_reduced_fsdp_shards()
        lengths = list(lengths_by_key.values())
        if sum(lengths) != shards.numel():
            raise HalfwireError(
                f"the FSDP buffer of torch {torch.__version__} has an unknown layout: it holds "
                f"{shards.numel()} values for each rank, expected {sum(lengths)}"
            )
        return [self._names[key] for key in lengths_by_key], lengths


def find_parameter_groups(model: nn.Module) -> list[ParameterGroup]:
    # FSDP is slow to import, so it is imported only when it is used.
    from torch.distributed.fsdp import FSDPModule

    names = {id(parameter): name for name, parameter in get_named_parameters(model).items()}
    modules = (module for module in model.modules() if isinstance(module, FSDPModule))
    # Modules that were sharded in one call share their groups.
    groups = {id(group): group for module in modules for group in get_fsdp_param_groups(module)}
    return [ParameterGroup(group, names) for group in groups.values()]


def iterate_sharded_parameters(groups: Iterable[ParameterGroup]) -> Iterator[Tensor]:
    for group in groups:
        yield from group.get_sharded_parameters()
