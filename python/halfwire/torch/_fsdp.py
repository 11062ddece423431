"""Compressed collectives for the gradients of FSDP2 (`fully_shard`) modules."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core import Communicator, Policy
from ._communicators import assign_model_id, get_group_communicator, validate_communicator
from ._compat import disable_compile
from ._compressor import Compressor, as_policy, warm_up
from ._fsdp_groups import ParameterGroup, find_parameter_groups, iterate_sharded_parameters
from ._guards import check_not_capturing_graph
from ._names import get_named_parameters
from ._step_guard import StepGuard, check_wait_at_step

_logger = logging.getLogger("halfwire")


@dataclass
class FSDPState:
    """The communicators and policy that `compress_fsdp` has installed.

    Attributes:
        comm: the communicator of the reduce-scatter.
        replica_comm: that of hybrid sharding's allreduce; None if the allreduce is not compressed.
        policy: the formats in use. Change them with `policy.set`, between steps and on every rank.
    """

    comm: Communicator
    replica_comm: Communicator | None
    policy: Policy


_states: weakref.WeakKeyDictionary[nn.Module, FSDPState] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Connection:
    """The state that all collectives of one model on one communicator share."""

    compressor: Compressor
    guard: StepGuard
    tag: str


@dataclass
class _Collective:
    """FSDP's interface for a custom collective. FSDP sets the current stream before each call."""

    parameters: ParameterGroup
    connection: _Connection

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    @contextmanager
    def _guard_reduction(self, output: Tensor) -> Iterator[Compressor]:
        """Context for a collective that writes `output`. Its outcome goes to the step guard."""
        check_not_capturing_graph()
        with self.connection.guard.record_failure():
            self.connection.compressor.validate_policy()
            yield self.connection.compressor
            if output.is_cuda:
                self.connection.guard.mark_pending()


class _ReduceScatter(_Collective):
    @disable_compile
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **_: Any
    ) -> None:
        with self._guard_reduction(output_tensor) as compressor:
            op_name, scale = self.parameters.convert_reduce_op(op)
            names, lengths = self.parameters.get_shard_layout(output_tensor)
            # Row r of the input holds rank r's shard of each parameter.
            rows = input_tensor.view(compressor.comm.size, len(output_tensor))
            inputs = rows.split(lengths, dim=1)
            if output_tensor.is_cuda:
                # A call on NCCL can fail after it has returned, and then writes no output.
                output_tensor.zero_()
            compressor.comm._reduce_scatter_into(
                dict(zip(names, inputs, strict=True)),
                list(output_tensor.split(lengths)),
                compressor.policy,
                op_name,
                scale,
                tag=self.connection.tag,
            )


class _AllReduce(_Collective):
    @disable_compile
    def __call__(self, tensor: Tensor, group: Any, op: Any, **_: Any) -> None:
        with self._guard_reduction(tensor) as compressor:
            op_name, scale = self.parameters.convert_reduce_op(op)
            names, lengths = self.parameters.get_shard_layout(tensor)
            compressor.comm.all_reduce(
                dict(zip(names, tensor.split(lengths), strict=True)),
                compressor.policy,
                op_name,
                compressor.accumulate,
                scale,
                tag=self.connection.tag,
            )


def _check_no_foreign_collective(groups: list[ParameterGroup]) -> None:
    for group in groups:
        for collective in group.get_collectives():
            is_builtin = type(collective).__module__.startswith("torch.")
            if not is_builtin and not isinstance(collective, _Collective):
                raise ValueError(
                    f"the FSDP module of parameter {group.names[0]!r} already has the custom "
                    f"collective {type(collective).__name__}, and FSDP allows only one. Remove "
                    "its set_custom_reduce_scatter() or set_custom_all_reduce() call"
                )


def _check_communicator(comm: Communicator, groups: list[ParameterGroup]) -> None:
    """Checks that an explicit `comm` matches the shard group of each of `groups`."""
    shard_groups = [group.shard_group for group in groups if group.shard_group is not None]
    rank_lists = {tuple(dist.get_process_group_ranks(group)) for group in shard_groups}
    if len(rank_lists) > 1:
        raise ValueError(
            f"the model is sharded over several groups of ranks, {sorted(rank_lists)}, but comm "
            "can match only one: omit comm"
        )
    for group in shard_groups:
        if (comm.rank, comm.size) != (group.rank(), group.size()):
            raise ValueError(
                f"this is rank {comm.rank} of {comm.size} in comm, but rank {group.rank()} "
                f"of {group.size()} in FSDP's shard group"
            )


def _install_collectives(
    groups: list[ParameterGroup],
    reduce_scatters: list[_ReduceScatter],
    all_reduces: list[_AllReduce],
) -> None:
    """Replaces torch's collectives, or those of an earlier `compress_fsdp` call."""
    previous = [collective for group in groups for collective in group.get_collectives()]
    for reduce_scatter in reduce_scatters:
        reduce_scatter.parameters.set_reduce_scatter(reduce_scatter)
    for all_reduce in all_reduces:
        all_reduce.parameters.set_all_reduce(all_reduce)
    for collective in previous:
        if isinstance(collective, _Collective):
            collective.connection.guard.flush()


def compress_fsdp(
    model: nn.Module,
    compression: Any = "fp16",
    comm: Communicator | None = None,
    accumulate: str = "auto",
    *,
    wait_at_step: bool = True,
) -> FSDPState:
    """Compresses the gradients of every `fully_shard` module in `model`. Call it on every rank.

    Calling it again on the same model replaces the settings and returns the same state.

    Args:
        model: the root module, after all `fully_shard` calls.
        compression: a format, or a `Policy` or its dict, which picks one for each parameter.
        comm: the communicator; by default, one with the ranks and timeout of each shard group.
        accumulate: for hybrid sharding's allreduce. The reduce-scatter always adds in f32.
        wait_at_step: as for `compress_ddp`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    policy = as_policy(compression)
    check_wait_at_step(wait_at_step)
    groups = find_parameter_groups(model)
    if not groups:
        raise ValueError("model has no FSDP2 module: call fully_shard() on it first")
    _check_no_foreign_collective(groups)
    if comm is not None:
        _check_communicator(validate_communicator(comm), groups)
    names = list(get_named_parameters(model))
    policy._check(names)
    formats = {policy.get(name) for group in groups for name in group.names}

    @cache
    def connect(
        process_group: dist.ProcessGroup, explicit_comm: Communicator | None
    ) -> _Connection:
        group_comm = (
            get_group_communicator(process_group) if explicit_comm is None else explicit_comm
        )
        compressor = Compressor(group_comm, policy, accumulate, lambda: names)
        warm_up(group_comm, groups[0].device, formats, accumulate, may_sum_in_f32=True)
        guard = StepGuard(group_comm, wait_at_step, partial(iterate_sharded_parameters, groups))
        return _Connection(compressor, guard, f"FSDP model {assign_model_id(group_comm)}")

    reduce_scatters: list[_ReduceScatter] = []
    all_reduces: list[_AllReduce] = []
    for group in groups:
        if group.shard_group is not None:
            reduce_scatters.append(_ReduceScatter(group, connect(group.shard_group, comm)))
        if group.replica_group is not None and group.supports_custom_all_reduce:
            all_reduces.append(_AllReduce(group, connect(group.replica_group, None)))

    reason = f"torch {torch.__version__} has no FSDPModule.set_custom_all_reduce"
    if not reduce_scatters and not all_reduces:
        raise ValueError(f"this model is only replicated, and {reason}: use compress_ddp")
    is_replicated = any(group.replica_group is not None for group in groups)
    if is_replicated and not all_reduces and dist.get_rank() == 0:
        _logger.warning("%s, so the allreduce between replicas stays uncompressed", reason)
    _install_collectives(groups, reduce_scatters, all_reduces)

    main_comm = (reduce_scatters or all_reduces)[0].connection.guard.comm
    replica_comm = all_reduces[0].connection.guard.comm if all_reduces else None
    state = _states.setdefault(model, FSDPState(main_comm, replica_comm, policy))
    state.comm = main_comm
    state.replica_comm = replica_comm
    state.policy = policy
    return state
