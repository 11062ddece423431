"""Compressed gradients for PyTorch: an optimizer wrapper, a DDP hook and FSDP2 collectives."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "halfwire.torch needs PyTorch: pip install 'halfwire[torch]'", name="torch"
    ) from _error

from ._ddp import DDPState, compress_ddp, ddp_hook
from ._fsdp import FSDPState, compress_fsdp
from ._optimizer import DistributedOptimizer
from ._replicas import check_in_sync

__all__ = [
    "DDPState",
    "DistributedOptimizer",
    "FSDPState",
    "check_in_sync",
    "compress_ddp",
    "compress_fsdp",
    "ddp_hook",
]
