"""Every use of torch's private API: underscore names, stack inspection and monkey patches.

A new torch release can break these without notice, so no other module uses them;
test_package_layout.py enforces that. An accessor that runs for every parameter in every step is an
`operator` object, which adds no Python frame.
"""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import skip_code
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._core import HalfwireError

_F = TypeVar("_F", bound=Callable[..., Any])

# --- Tensors and streams ---

# The version counter, which each in-place operation increments.
get_version: Callable[[Tensor], int] = attrgetter("_version")

# The raw handle of a device's current stream, which is many times cheaper than a Stream object.
# CPU builds of torch lack the private function.
get_current_stream_handle: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda device_index: torch.cuda.current_stream(device_index).cuda_stream,
)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_storage_shared(tensor: Tensor) -> bool:
    """Returns whether another tensor uses the same storage."""
    # The tensor counts once, and so does the Python object of its storage.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def get_uncoalesced_values(tensor: Tensor) -> Tensor:
    """Returns the values of a sparse COO tensor. Unlike values(), it needs no coalesce()."""
    return tensor._values()


def foreach_add_(targets: list[Tensor], values: list[Tensor]) -> None:
    torch._foreach_add_(targets, values)


def foreach_sub_(targets: list[Tensor], values: list[Tensor]) -> None:
    torch._foreach_sub_(targets, values)


# --- Parameter hooks ---

# The hooks by handle id, in calling order.
get_post_accumulate_hooks: Callable[[Tensor], dict[int, Any]] = attrgetter(
    "_post_accumulate_grad_hooks"
)


def get_weak_key(parameter: Tensor) -> object:
    """Returns an object with the lifetime of `parameter`, to be weakly referenced instead of it.

    swap_tensors raises for a tensor that has a weak reference.
    """
    if parameter._post_accumulate_grad_hooks is None:
        parameter._post_accumulate_grad_hooks = OrderedDict()
    return parameter._post_accumulate_grad_hooks


def reattach_hooks(parameter: Tensor) -> None:
    """Reactivates the hooks after swap_tensors, which keeps their dicts but disconnects them."""
    # Each setter registers its dict with the current TensorImpl.
    parameter._backward_hooks = parameter._backward_hooks
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


# --- torch.compile ---

# Decorates every function that torch calls back, which Dynamo would otherwise trace inside a
# compiled training step.
disable_compile: Callable[[_F], _F] = torch.compiler.disable


def skip_compile(function: _F) -> _F:
    """Makes Dynamo skip the frame of `function` but not its callees. It adds no wrapper."""
    skip_code(function.__code__)
    return function


def is_in_compiled_autograd() -> bool:
    return compiled_autograd.in_compiled_autograd_region


def unwrap_compiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


# --- The autograd engine ---


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@functools.cache
def register_pre_backward_hook(callback: Callable[[], None]) -> None:
    """Calls `callback` at the start of every outermost backward() in this process.

    Torch has no such hook, so this patches the function that starts the engine. Tensor hooks are
    insufficient: a pass may reach only parameters that were just added, unfrozen or swapped, and
    that therefore have none.
    """
    run_backward = torch.autograd._engine_run_backward
    eager_callback = disable_compile(callback)

    # Dynamo skips the frames of torch.autograd, and must skip this one between them.
    @skip_compile
    def run_backward_after_callback(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad") and not is_in_backward():
            eager_callback()
        return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_backward_after_callback


def _will_execute(node: Any) -> bool:
    return torch._C._will_engine_execute_node(node)


def is_accumulating() -> bool:
    """In a parameter's tensor hook, returns True in backward() and False in autograd.grad()."""
    try:
        _will_execute(get_current_autograd_node())
    except RuntimeError:  # Raised for a leaf node under autograd.grad().
        return False
    return True


def will_accumulate(parameters: Iterable[Tensor]) -> list[bool]:
    """Returns whether this pass will reach each parameter, ignoring reentrant checkpoints."""
    with torch.enable_grad():
        views = (p.view_as(p).grad_fn for p in parameters)
        return [view is not None and _will_execute(view.next_functions[0][0]) for view in views]


def get_current_autograd_node() -> Any:
    """Returns the node that the engine is executing on this thread, or None."""
    return torch._C._current_autograd_node()


def queue_backward_callback(callback: Callable[[], None]) -> None:
    """Calls `callback` when the innermost running backward pass ends without an exception."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# --- The call stack ---


def _iterate_frames() -> Iterator[FrameType]:
    """Yields the frames of this thread, starting at the caller of the function that iterates."""
    # A function that stored its own frame in a variable would create a reference cycle.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_calling_objects(module_prefix: str) -> list[object]:
    """Returns the `self`, or None, of each caller whose module name starts with `module_prefix`."""
    return [
        frame.f_locals.get("self")
        for frame in _iterate_frames()
        if frame.f_globals.get("__name__", "").startswith(module_prefix)
    ]


# --- Modules ---

# What torch.compile and checkpoint_wrapper insert into parameter names.
WRAPPER_PREFIXES = ("_orig_mod.", "_checkpoint_wrapped_module.")

# A module's dicts of direct parameters and of direct children.
get_member_dicts: Callable[[Any], tuple[dict[str, Any], ...]] = attrgetter(
    "_parameters", "_modules"
)


def get_direct_parameter(module: nn.Module, name: str) -> Tensor | None:
    return module._parameters.get(name)


def is_module_initialized(module: nn.Module) -> bool:
    """Returns whether Module.__init__ has run."""
    return "_modules" in vars(module)


# --- Optimizers and GradScaler ---

# By device, a scalar that is nonzero if a gradient is not finite.
OverflowFlags: TypeAlias = dict[torch.device, Tensor]

# An optimizer's attribute of this name is called as `hook(scaler, check_overflow)` instead of
# `check_overflow()`.
_OVERFLOW_HOOK = "_halfwire_overflow_hook"


class OptimizerWrapper(Optimizer):
    """A base class that forwards GradScaler's private protocol to the inner `optimizer`."""

    optimizer: Optimizer

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler inspects the wrapper's `step`, so it would not pass `grad_scaler` to an inner
        # optimizer that takes it. That one would ignore the scale, so it gets unscaled gradients.
        supported = getattr(self.optimizer, "_step_supports_amp_scaling", False)
        return supported and "grad_scaler" not in inspect.signature(self.optimizer.step).parameters


def get_step_pre_hooks(optimizer: Optimizer) -> object | None:
    """Returns the container of the hooks, or None if Optimizer.__init__ has not run."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", None)


def get_scale_tensor(scaler: GradScaler) -> Tensor:
    scale = scaler._get_scale_async()
    assert scale is not None
    return scale


def is_called_by_grad_scaler() -> bool:
    """GradScaler passes nothing to an optimizer that is not fused, so this inspects the stack."""
    for frame in _iterate_frames():
        if frame.f_code is GradScaler.step.__code__:
            return bool(frame.f_locals["self"].is_enabled())
    return False


def set_overflow_hook(
    optimizer: Optimizer, hook: Callable[[GradScaler, Callable[[], OverflowFlags]], OverflowFlags]
) -> None:
    """After `enable_overflow_hooks`, GradScaler checks `optimizer` for overflow through `hook`."""
    setattr(optimizer, _OVERFLOW_HOOK, hook)


@functools.cache
def enable_overflow_hooks() -> None:
    """Wraps GradScaler's overflow check. Optimizers without a hook are not affected."""
    unscale = GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_with_hook(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        check_overflow: Callable[[], OverflowFlags]
        check_overflow = functools.partial(unscale, scaler, optimizer, *args, **kwargs)
        hook = getattr(optimizer, _OVERFLOW_HOOK, None)
        return check_overflow() if hook is None else hook(scaler, check_overflow)

    GradScaler._unscale_grads_ = unscale_with_hook  # type: ignore[method-assign,assignment]


# --- Process groups and DistributedDataParallel ---


def get_backend_timeouts(group: dist.ProcessGroup) -> list[timedelta]:
    """Returns the timeout of each backend of `group` that has one."""
    backends = (group._get_backend(device) for device in group._device_types)
    return [backend.options._timeout for backend in backends if hasattr(backend, "options")]


def is_ddp_ignored(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_ddp_ignored", False))


def get_ddp_ignore_list(module: nn.Module) -> Iterable[str]:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def get_ddp_parameters(ddp: DistributedDataParallel) -> Sequence[Tensor]:
    """Returns the parameters that `ddp` manages: none, if its constructor has raised early."""
    return getattr(ddp, "_module_parameters", ())


def uses_python_reducer(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._use_python_reducer)


def get_comm_hook_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


def get_comm_hook_name(ddp: DistributedDataParallel) -> str | None:
    # Unlike _comm_hooks, the logging data includes torch's built-in hooks.
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")
    return name


def is_reducer_finalized(ddp: DistributedDataParallel) -> bool:
    """Returns whether DDP has finished every reduction it began. Takes the reducer's mutex."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def is_join_enabled(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)


def divides_by_initial_world_size(ddp: DistributedDataParallel) -> bool:
    """Returns that argument of the enclosing `ddp.join()`."""
    return bool(ddp._divide_by_initial_world_size)


# --- FSDP ---


def has_fsdp1_parameter(parameters: Iterable[Tensor]) -> bool:
    """Returns whether FSDP1 has flattened one of `parameters`. It has no Python loop."""
    return any(map(methodcaller("get", "_fsdp_flattened"), map(vars, parameters)))


def get_fsdp_param_groups(module: Any) -> list[Any]:
    """Returns the nonempty `FSDPParamGroup` objects of an `FSDPModule`."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # Torch 2.11 has at most one group for each module.
        groups = [state._fsdp_param_group]
    return [group for group in groups if group is not None and group.fsdp_params]


def find_reduced_fsdp_shards() -> dict[int, int]:
    """Returns the padded length of each shard in the running collective's buffer, in order.

    The keys are those of `FSDPGroupAdapter.get_module_parameters`. A collective receives only the
    flat buffer. Its contents vary between passes and torch versions, and FSDP has cleared the
    gradients before the call, so this reads the `fsdp_params` argument of `foreach_reduce`.
    """
    for frame in _iterate_frames():
        if frame.f_code.co_name == "foreach_reduce" and "fsdp_params" in frame.f_code.co_varnames:
            fsdp_parameters = frame.f_locals["fsdp_params"]
            return {id(p): p.padded_sharded_param_size.numel() for p in fsdp_parameters}
    raise HalfwireError(
        f"compress_fsdp does not support torch {torch.__version__}: FSDP called a collective "
        "outside foreach_reduce(fsdp_params, ...)"
    )


class FSDPGroupAdapter:
    """Access to one of FSDP2's private `FSDPParamGroup` objects."""

    def __init__(self, fsdp_group: Any) -> None:
        self._fsdp_group = fsdp_group
        self.device: torch.device = fsdp_group.device
        mesh = fsdp_group.mesh_info
        self.shard_group: dist.ProcessGroup | None = getattr(mesh, "shard_process_group", None)
        self.replica_group: dist.ProcessGroup | None = getattr(
            mesh, "replicate_process_group", None
        )
        self.supports_custom_all_reduce = hasattr(fsdp_group, "_all_reduce_comm")

    def get_module_parameters(self) -> dict[int, Tensor]:
        """Returns the parameters that the modules now hold, by a key that never changes."""
        infos = {id(p): p._module_info for p in self._fsdp_group.fsdp_params}
        return {key: getattr(info.module, info.param_name) for key, info in infos.items()}

    def get_sharded_parameters(self) -> list[Tensor]:
        """Returns the parameters that an optimizer holds. Moving the model replaces them."""
        return [fsdp_parameter.sharded_param for fsdp_parameter in self._fsdp_group.fsdp_params]

    def get_divide_factor(self) -> float:
        return float(self._fsdp_group.gradient_divide_factor)

    def get_collectives(self) -> list[Any]:
        collectives = [self._fsdp_group._reduce_scatter_comm]
        if self.supports_custom_all_reduce:
            collectives.append(self._fsdp_group._all_reduce_comm)
        return collectives

    # FSDPModule's public setters raise for a module that has several groups.

    def set_reduce_scatter(self, collective: object) -> None:
        self._fsdp_group._reduce_scatter_comm = collective

    def set_all_reduce(self, collective: object) -> None:
        self._fsdp_group._all_reduce_comm = collective
