"""Detects modules and parameters that FSDP1 or DeepSpeed manages, without importing either."""

from torch import Tensor, nn

from ._compat import has_fsdp1_parameter

_FSDP1_CLASS = "FullyShardedDataParallel"
DEEPSPEED_CLASS = "DeepSpeedEngine"


def _build_fsdp1_error(subject: str) -> TypeError:
    return TypeError(
        f"{subject} is sharded by FSDP1 ({_FSDP1_CLASS}), which reduces its own gradients: shard "
        "with FSDP2's fully_shard and call compress_fsdp, or pass an unsharded model"
    )


def build_deepspeed_error(subject: str) -> TypeError:
    return TypeError(
        f"{subject} is managed by DeepSpeed, which reduces its own gradients: use either "
        "DeepSpeed or DistributedOptimizer"
    )


def inherits_from(instance: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(instance).__mro__)


def check_modules(model: nn.Module) -> None:
    """Raises TypeError if `model` or a submodule is an FSDP1 wrapper or a DeepSpeed engine."""
    for name, module in model.named_modules():
        subject = f"submodule {name!r}" if name else "model"
        if inherits_from(module, _FSDP1_CLASS):
            raise _build_fsdp1_error(subject)
        if inherits_from(module, DEEPSPEED_CLASS):
            raise build_deepspeed_error(subject)


def check_parameter_attributes(name: str, parameter: Tensor) -> None:
    """Raises TypeError if FSDP1 or ZeRO stage 3 has marked `parameter` as a shard."""
    if has_fsdp1_parameter([parameter]):
        raise _build_fsdp1_error(f"parameter {name!r}")
    if hasattr(parameter, "ds_id"):
        raise build_deepspeed_error(f"parameter {name!r}")
