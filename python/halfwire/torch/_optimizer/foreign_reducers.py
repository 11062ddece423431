"""Rejects parameters whose gradients DDP, FSDP1 or DeepSpeed already reduces."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import (
    find_calling_objects,
    get_ddp_parameters,
    has_fsdp1_parameter,
    is_module_initialized,
)
from .._frameworks import (
    DEEPSPEED_CLASS,
    build_deepspeed_error,
    check_parameter_attributes,
    inherits_from,
)


def check_optimizer(optimizer: object) -> None:
    """Raises TypeError for DeepSpeed's optimizer wrappers. Its plain optimizers are accepted."""
    if any(base.__module__.startswith("deepspeed.runtime.") for base in type(optimizer).__mro__):
        raise build_deepspeed_error(f"optimizer {type(optimizer).__name__}")


def _find_engine_parameter(parameters: dict[str, Tensor], engines: Iterable[Any]) -> str | None:
    # An engine whose constructor has raised may be uninitialized.
    initialized = filter(is_module_initialized, engines)
    managed_ids = {id(p) for engine in initialized for p in engine.parameters()}
    return next((name for name, p in parameters.items() if id(p) in managed_ids), None)


def _find_instances(base_classes: Iterable[type]) -> list[Any]:
    """Scans the heap for the instances of `base_classes` and of all their subclasses."""
    classes = list(base_classes)
    for cls in classes:
        classes.extend(cls.__subclasses__())
    referrers = gc.get_referrers(*classes) if classes else []
    return [referrer for referrer in referrers if type(referrer) in classes]


def _find_live_engines() -> list[object]:
    # Below ZeRO stage 3, DeepSpeed sets no attribute on the model that it wraps.
    return _find_instances(c for c in nn.Module.__subclasses__() if c.__name__ == DEEPSPEED_CLASS)


def check_not_managed_by_framework(parameters: dict[str, Tensor]) -> None:
    """Raises TypeError for a parameter of FSDP1 or of any live DeepSpeed engine."""
    for name, parameter in parameters.items():
        check_parameter_attributes(name, parameter)
    if _find_engine_parameter(parameters, _find_live_engines()) is not None:
        gc.collect()
        if (managed_name := _find_engine_parameter(parameters, _find_live_engines())) is not None:
            raise build_deepspeed_error(f"parameter {managed_name!r}")


def _find_calling_engines() -> set[object]:
    callers = find_calling_objects("deepspeed.")
    return {caller for caller in callers if inherits_from(caller, DEEPSPEED_CLASS)}


def check_calling_engine(parameters: dict[str, Tensor]) -> None:
    """Raises TypeError if the DeepSpeed engine of one of `parameters` is on the call stack.

    Unlike `check_not_managed_by_framework`, it does not scan the heap, so every step can call it.
    """
    if "deepspeed" in sys.modules and (engines := _find_calling_engines()):
        if (name := _find_engine_parameter(parameters, engines)) is not None:
            raise build_deepspeed_error(f"parameter {name!r}")


def check_late_wrapping(parameters: dict[str, Tensor]) -> None:
    """Raises TypeError if FSDP1 or DeepSpeed has wrapped the model since. Runs in every step."""
    if has_fsdp1_parameter(parameters.values()):
        check_not_managed_by_framework(parameters)
    check_calling_engine(parameters)


def _find_ddp_parameter_ids() -> set[int]:
    # DDP sets no attribute on the model, and a framework may create it without the script's
    # knowledge.
    models = _find_instances([DistributedDataParallel])
    return {id(p) for ddp in models for p in get_ddp_parameters(ddp)}


def check_not_managed_by_ddp(parameters: dict[str, Tensor]) -> None:
    """Raises ValueError if DDP wraps a parameter: it would read partly averaged gradients."""
    parameter_ids = map(id, parameters.values())
    if not dist.is_initialized() or _find_ddp_parameter_ids().isdisjoint(parameter_ids):
        return
    gc.collect()
    managed_ids = _find_ddp_parameter_ids()
    for name, parameter in parameters.items():
        if id(parameter) in managed_ids:
            raise ValueError(
                f"DDP already averages the gradient of {name!r}: use compress_ddp instead of "
                "DistributedOptimizer, or delete the DistributedDataParallel"
            )
