"""Locates optional dependencies: NVIDIA's shared libraries and the packages of the extras."""

import importlib
import os
import sys
from types import ModuleType

from ._core import HalfwireError

# NCCL; NVRTC for CUDA 13; NVRTC for CUDA 12.
_NVIDIA_PACKAGES = ("nccl", "cu13", "cuda_nvrtc")


def find_wheel_library_directories() -> list[str]:
    """Returns the library directories of NVIDIA's wheels, in the order of `sys.path`."""
    roots = [os.path.abspath(os.path.join(entry, "nvidia")) for entry in sys.path]
    candidates = (os.path.join(root, name, "lib") for root in roots for name in _NVIDIA_PACKAGES)
    return [directory for directory in candidates if os.path.isdir(directory)]


def require_module(module: str, extra: str, feature: str) -> ModuleType:
    """Imports `module`, or raises a HalfwireError that names the `extra` that `feature` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HalfwireError(
            f"{feature} needs {module}, which cannot be imported ({error}); "
            f"run `pip install 'halfwire[{extra}]'`"
        ) from error
