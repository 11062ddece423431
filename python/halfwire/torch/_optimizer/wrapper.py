"""DistributedOptimizer: any torch optimizer, stepping on the mean of all ranks' gradients."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from torch.optim import Optimizer

from ..._core import Communicator, Policy, Report
from .._communicators import resolve_communicator
from .._compat import OptimizerWrapper, disable_compile, enable_overflow_hooks
from .._compressor import Compressor, as_policy
from .._names import Model
from .broadcast import broadcast_state_dict, broadcast_tensors
from .foreign_reducers import (
    check_not_managed_by_ddp,
    check_not_managed_by_framework,
    check_optimizer,
)
from .parameters import ParameterTracker
from .reducer import get_reducer
from .registry import OptimizerEntry
from .state_dicts import merge_local_state, remove_local_state
from .steps import StepRunner


class DistributedOptimizer(OptimizerWrapper):
    """Wraps `optimizer` so that an unchanged training loop is data-parallel.

    All ranks start from rank 0's parameters. Gradients are compressed and averaged while backward
    runs, and are in place when it returns. Construct it on every rank, and call `step` on every
    rank.

    Args:
        optimizer: any torch optimizer. The wrapper forwards its attributes and `state_dict`.
        model: the module, or its `named_parameters()`, which gives the parameters their names.
            Its trainable parameters are averaged even if `optimizer` does not hold them.
            Given the module, all ranks also get rank 0's buffers. A parameter that is left out of
            `named_parameters()`, or is on DDP's ignore list, stays local to each rank.
        compression: a format, or a `Policy` that picks one by parameter name.
        comm: the communicator; by default, one over all ranks.
        accumulate: as for `Communicator.all_reduce`.
        bucket_mb: the approximate size of a gradient bucket, in MiB.
    """

    # All other attributes are forwarded to the inner optimizer. Schedulers set `step` on instances.
    _WRAPPER_ATTRIBUTES = frozenset(
        {"optimizer", "step", "_model", "_step_runner", "_entry", "_reducer", "__class__"}
    )

    def __init__(
        self,
        optimizer: Optimizer,
        model: Model,
        compression: Any = "fp16",
        comm: Communicator | None = None,
        accumulate: str = "auto",
        *,
        bucket_mb: float = 64.0,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("optimizer is already a DistributedOptimizer")
        check_optimizer(optimizer)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if not 0 < bucket_mb < float("inf"):
            raise ValueError(f"bucket_mb must be a positive number, not {bucket_mb}")
        policy = as_policy(compression)
        parameters = ParameterTracker(optimizer, model)
        parameters.refresh()
        check_not_managed_by_framework(parameters.averaged)
        check_not_managed_by_ddp(parameters.averaged)
        comm = resolve_communicator(comm)
        compressor = Compressor(comm, policy, accumulate, parameters.list_names)
        compressor.warm_up(parameters.averaged)
        broadcast_tensors(comm, parameters.get_shared_with_buffers(), root=0)

        self.optimizer = optimizer
        # Keeps the model alive: it may be a container that was created only for this call.
        self._model = model
        self._reducer = get_reducer(comm)
        optimizer_id = next(self._reducer.optimizer_ids)
        self._entry = OptimizerEntry(optimizer_id, parameters, compressor, int(bucket_mb * 2**20))
        self._reducer.registry.add(self._entry)
        self._step_runner = StepRunner(optimizer, self._reducer, self._entry)
        if parameters.has_local_parameters:
            enable_overflow_hooks()
        # The script may release the wrapper and continue to step the inner optimizer.
        weakref.finalize(optimizer, self._reducer.registry.remove, self._entry)

    @property
    def comm(self) -> Communicator:
        return self._reducer.comm

    @property
    def policy(self) -> Policy:
        """The formats in use. Change them with `policy.set`, between steps and on every rank."""
        return self._entry.compressor.policy

    @disable_compile
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Averages any local gradients, then steps. A closure's loss is averaged too."""
        if closure is not None or args:
            args = (closure, *args)
        return self._step_runner.run(self.optimizer, args, kwargs)

    @disable_compile
    def synchronize(self) -> None:
        """Averages the gradients now, unless backward has already done so on this rank.

        A rank that skips backward must call it before it clips or unscales. Any rank may call it.
        """
        self._reducer.synchronize(self._entry)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside only accumulate. The next one outside, or `step`, averages all."""
        return self._reducer.no_sync(self._entry)

    def measure(self) -> None:
        """Measures the next reduction for `report`. The first one is always measured."""
        self._entry.compressor.should_measure = True

    def report(self) -> Report:
        """Returns each gradient's error in each format, as last measured. Does not communicate."""
        return self._entry.compressor.get_report()

    def broadcast_state(self, root: int = 0) -> None:
        """Broadcasts `root`'s parameters, optimizer state and rounding counter.

        Call it on every rank, after loading a checkpoint on `root` alone. It sends the buffers too
        if the wrapper was given the module. Local parameters and their state are not sent.
        """
        broadcast_tensors(self.comm, self._entry.parameters.get_shared_with_buffers(), root)
        masks = self._entry.parameters.get_local_masks()
        root_state = None
        if self.comm.rank == root:
            shared_state = remove_local_state(self.state_dict(), masks)
            root_state = {"optimizer": shared_state, "counter": self.comm.rounding_counter}
        state = broadcast_state_dict(self.comm, root_state, root)
        if self.comm.rank != root:
            self.load_state_dict(merge_local_state(state["optimizer"], self.state_dict(), masks))
        self.comm.rounding_counter = state["counter"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, with rank 0's values unless they are local. Call it on every rank."""
        self.optimizer.add_param_group(param_group)
        self._reducer.registry.refresh_entries()
        added_ids = set(map(id, self.param_groups[-1]["params"]))
        named = {
            name: p for name, p in self._entry.parameters.get_shared().items() if id(p) in added_ids
        }
        broadcast_tensors(self.comm, named, root=0)

    @disable_compile
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._reducer.finish_pending_reduction()
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self._entry.schedule_full_checks()

    def __getattr__(self, name: str) -> Any:
        if name in self._WRAPPER_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._WRAPPER_ATTRIBUTES or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__dict__:
            object.__delattr__(self, name)
        else:
            delattr(self.optimizer, name)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be pickled or copied: use its state_dict()")

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r})"
