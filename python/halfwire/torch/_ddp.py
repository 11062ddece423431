"""A communication hook that compresses DistributedDataParallel's buckets tensor by tensor."""

import weakref
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .._core import Communicator, HalfwireError, Policy, Report, Work
from ._autograd import PostBackwardCallback
from ._communicators import assign_model_id, get_group_communicator, validate_communicator
from ._compat import (
    disable_compile,
    divides_by_initial_world_size,
    get_comm_hook_name,
    get_comm_hook_states,
    is_in_backward,
    is_join_enabled,
    is_reducer_finalized,
    unwrap_compiled,
    uses_python_reducer,
)
from ._compressor import Compressor, as_policy, take_rounding_seed
from ._ddp_accumulation import AccumulationTracker
from ._ddp_baseline import Baseline, compare_baselines
from ._guards import check_not_capturing_graph
from ._names import get_named_parameters, strip_wrapper_prefixes
from ._sparse_updates import register_sparse_step_hooks
from ._step_guard import StepGuard, check_wait_at_step


class _PendingBucket(NamedTuple):
    """A started bucket. A sparse one is reduced synchronously, and has no `work` or `gradients`."""

    work: "Work[None] | None"
    future: Future[Tensor]
    result: Tensor
    parameters: list[Tensor]
    gradients: tuple[Tensor, ...]


def _unwrap_ddp(model: nn.Module) -> DistributedDataParallel:
    ddp = unwrap_compiled(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"model must be a DistributedDataParallel, not {type(ddp).__name__}. "
            "Without DDP, use DistributedOptimizer"
        )
    if uses_python_reducer(ddp):
        raise ValueError("optimize_ddp='python_reducer' has no buckets: use torch's default")
    return ddp


def _find_registered_state(ddp: DistributedDataParallel) -> "DDPState | None":
    # A copy of a DDP model lists the hooks of the original, but does not run them.
    states = (state for state in get_comm_hook_states(ddp) if isinstance(state, DDPState))
    return next((state for state in states if state._ddp_reference() is ddp), None)


def _check_has_no_hook(ddp: DistributedDataParallel) -> None:
    if _find_registered_state(ddp) is not None:
        raise ValueError("model already has halfwire's hook: call compress_ddp() to update it")
    if name := get_comm_hook_name(ddp):
        raise ValueError(
            f"model already has the communication hook {name!r}, and DDP allows only one. "
            "Remove the call or the framework option that registers it"
        )


def _is_reduction_incomplete(reference: "weakref.ref[DistributedDataParallel]") -> bool:
    ddp = reference()
    # A step inside backward may come from a communication hook, which holds the reducer's mutex.
    return ddp is not None and not is_in_backward() and not is_reducer_finalized(ddp)


class DDPState:
    """The state for `model.register_comm_hook(state, ddp_hook)`. See `compress_ddp`."""

    def __init__(
        self,
        model: nn.Module,
        compression: Any = "fp16",
        comm: Communicator | None = None,
        accumulate: str = "auto",
        *,
        wait_at_step: bool = True,
    ) -> None:
        ddp = _unwrap_ddp(model)
        _check_has_no_hook(ddp)
        # DDP's C++ reducer references this state, so the garbage collector could not free a cycle.
        self._ddp_reference = weakref.ref(ddp)
        self._ddp = cast(DistributedDataParallel, weakref.proxy(ddp))
        module = ddp.module
        self._module = module
        parameters = get_named_parameters(module)
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._ignored_names = set(map(strip_wrapper_prefixes, ddp.parameters_to_ignore))
        self._parameters = {n: p for n, p in parameters.items() if n not in self._ignored_names}
        self._configure(compression, comm, accumulate, wait_at_step)
        # Register now: a step whose closure produces the first sparse gradient has already run its
        # pre-hooks by then.
        embeddings = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        if any(embedding.sparse and embedding.weight.is_cuda for embedding in embeddings):
            register_sparse_step_hooks()
        self._tracker = AccumulationTracker(list(self._parameters.values()))
        weakref.finalize(ddp, self._tracker.remove_hooks)
        self._is_reducing = False
        self._seed = 0
        self._tag = ""
        self._active_rank_count: int | None = None
        self._trainable_ids = {id(p) for p in parameters.values() if p.requires_grad}
        self._bucketed_ids: set[int] = set()
        self._baseline: Baseline | None = None
        self._comparison: Work[Tensor] | None = None
        self._pending: list[_PendingBucket] = []

    def _configure(
        self, compression: Any, comm: Communicator | None, accumulate: str, wait_at_step: bool
    ) -> None:
        """Applies the arguments of `compress_ddp`. If one is invalid, nothing changes."""
        check_wait_at_step(wait_at_step)
        policy = as_policy(compression)
        group = self._ddp.process_group
        module = self._module
        comm = get_group_communicator(group) if comm is None else validate_communicator(comm)
        if comm.size != group.size():
            raise ValueError(f"comm has {comm.size} ranks, but DDP's group has {group.size()}")
        compressor = Compressor(comm, policy, accumulate, lambda: get_named_parameters(module))
        compressor.warm_up(self._parameters)
        self._model_id = assign_model_id(comm)
        self._compressor = compressor
        self._reduction_count = 0
        self._group = weakref.ref(group)
        self._group_was_default = group is dist.group.WORLD
        is_incomplete = partial(_is_reduction_incomplete, self._ddp_reference)
        self._guard = StepGuard(comm, wait_at_step, self._parameters.values, is_incomplete)

    @property
    def comm(self) -> Communicator:
        return self._compressor.comm

    @property
    def policy(self) -> Policy:
        """The formats in use. Change them with `policy.set`, between steps and on every rank."""
        return self._compressor.policy

    def measure(self) -> None:
        """Measures the next reduction for `report`, like the first. Call it on every rank."""
        self._compressor.should_measure = True

    def report(self) -> Report:
        """Returns each gradient's error in each format, as last measured. Does not communicate."""
        return self._compressor.get_report()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or pickled DDP model lists its hooks, though it never runs them again.
        return type(None), ()

    def _check_process_group(self) -> None:
        group = self._ddp.process_group
        if group is not self._group():
            raise HalfwireError(
                "DDP's process group was replaced after the hook was registered: call "
                "compress_ddp() again after replacing it"
            )
        was_single_rank_job = self._group_was_default and self.comm.size == 1
        if was_single_rank_job and dist.is_initialized() and dist.get_world_size() > 1:
            raise HalfwireError(
                "DDP wrapped this model in a process group of 1 rank, but the job now has "
                f"{dist.get_world_size()} ranks. Wrap the model after init_process_group()"
            )

    def _begin_reduction(self, device: torch.device) -> None:
        self._check_process_group()
        self._compressor.validate_policy()
        self._is_reducing = True
        self._seed = take_rounding_seed(self.comm)
        self._tag = f"DDP model {self._model_id}, reduction {self._reduction_count}"
        self._bucketed_ids.clear()
        self._pending.clear()
        self._active_rank_count = None
        # A rank that has exhausted its inputs calls the hook outside backward, with zeros.
        is_under_join = is_join_enabled(self._ddp)
        has_joined = is_under_join and not is_in_backward()
        if is_under_join and not divides_by_initial_world_size(self._ddp):
            active_rank_count = torch.tensor([int(not has_joined)], device="cpu")
            self.comm.all_reduce(
                {"active rank count": active_rank_count}, "none", "sum", tag="DDP join"
            )
            self._active_rank_count = int(active_rank_count)
        baseline = self._tracker.take_baseline()
        self._baseline = None if has_joined else baseline
        divisor = (self._active_rank_count or self.comm.size) if is_under_join else None
        self._comparison = compare_baselines(self.comm, self._baseline, device, has_joined, divisor)
        if self._ddp.skip_all_reduce_unused_params and is_in_backward():
            # DDP may then never call the hook for its last bucket.
            PostBackwardCallback(self._end_after_backward)

    @disable_compile
    def _reduce_bucket(self, bucket: GradBucket) -> Future[Tensor]:
        result = bucket.buffer()
        if not self._is_reducing or bucket.index() == 0:
            self._begin_reduction(result.device)
        parameters = bucket.parameters()
        parameter_ids = list(map(id, parameters))
        names = [self._names[key] for key in parameter_ids]
        self._bucketed_ids.update(parameter_ids)

        work = None
        gradients: tuple[Tensor, ...] = ()
        if result.is_sparse:
            result = self._reduce_sparse(names[0], parameters[0], result)
        else:
            # For complex parameters the buffer holds (real, imaginary) pairs, and
            # bucket.gradients() covers only half of it.
            values_per_element = 1 + (parameters[0].is_complex() and not result.is_complex())
            lengths = [values_per_element * parameter.numel() for parameter in parameters]
            gradients = result.split(lengths)
            if self._baseline is not None:
                self._baseline.subtract(parameters, gradients)
            named_gradients = dict(zip(names, gradients, strict=True))
            tag = f"{self._tag}, bucket {bucket.index()}"
            work = self._compressor.all_reduce_mean(
                named_gradients, self._seed, tag, self._active_rank_count
            )
        future: Future[Tensor] = Future(devices=[result.device] if result.is_cuda else None)
        self._pending.append(_PendingBucket(work, future, result, parameters, gradients))

        if bucket.is_last():
            self._end_reduction()
        return future

    def _reduce_sparse(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        baseline = self._baseline
        if baseline is not None:
            gradient = baseline.subtract_sparse(parameter, gradient)
        mean = self._compressor.all_reduce_sparse_mean(
            name, gradient, self._seed, self._active_rank_count
        )
        return mean if baseline is None else baseline.add_sparse(parameter, mean)

    def _end_after_backward(self) -> None:
        if self._is_reducing:
            with self._guard.record_failure():
                self._end_reduction()

    def _end_reduction(self) -> None:
        """Completes all futures. DDP waits for none before the last bucket has been started."""
        self._is_reducing = False
        self._check_all_bucketed()
        pending = self._pending
        self._pending = []
        baseline = self._baseline
        self._baseline = None
        comparison = self._comparison
        self._comparison = None
        if comparison is not None:
            comparison.wait_on_stream()
        for bucket in pending:
            if bucket.work is not None:
                bucket.work.wait_on_stream()
                if baseline is not None:
                    baseline.add(bucket.parameters, bucket.gradients)
            bucket.future.set_result(bucket.result)
        if baseline is not None:
            baseline.record_stream()
        self._compressor.end_reduction()
        self._tracker.end_reduction()
        self._reduction_count += 1
        if any(bucket.result.is_cuda for bucket in pending):
            self._guard.mark_pending()

    def _check_all_bucketed(self) -> None:
        if self._ddp.skip_all_reduce_unused_params:
            self._bucketed_ids |= self._trainable_ids
        for name, parameter in self._module.named_parameters():
            is_missing = parameter.requires_grad and id(parameter) not in self._bucketed_ids
            if is_missing and strip_wrapper_prefixes(name) not in self._ignored_names:
                raise HalfwireError(
                    f"parameter {strip_wrapper_prefixes(name)!r} was unfrozen or added after DDP "
                    "wrapped the model, so DDP never averages its gradient. Wrap the model again, "
                    "or use DistributedOptimizer"
                )


def ddp_hook(state: DDPState, bucket: GradBucket) -> Future[Tensor]:
    """The hook for `model.register_comm_hook(DDPState(model), ddp_hook)`."""
    check_not_capturing_graph()
    with state._guard.record_failure():
        return state._reduce_bucket(bucket)


def compress_ddp(
    model: nn.Module,
    compression: Any = "fp16",
    comm: Communicator | None = None,
    accumulate: str = "auto",
    *,
    wait_at_step: bool = True,
) -> DDPState:
    """Makes a DistributedDataParallel model send compressed gradients. Call it on every rank.

    If the model already has the hook, this replaces the hook's settings and returns the same state.

    Args:
        model: the DDP model, compiled or not.
        compression: a format, or a `Policy` or its dict. Names have no "module." prefix.
        comm: the communicator; by default, one with the ranks and timeout of DDP's process group.
        accumulate: as for `Communicator.all_reduce`.
        wait_at_step: an optimizer's `step()` waits for the reduction on a GPU, and raises if that
            has failed. Without this the host never waits, and a failure is raised a step late.
    """
    ddp = _unwrap_ddp(model)
    if (state := _find_registered_state(ddp)) is None:
        state = DDPState(ddp, compression, comm, accumulate, wait_at_step=wait_at_step)
        ddp.register_comm_hook(state, ddp_hook)
    else:
        previous_guard = state._guard
        state._configure(compression, comm, accumulate, wait_at_step)
        previous_guard.flush()
    return state
