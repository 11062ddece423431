"""One interface to NumPy, torch and CuPy arrays, and the ranks' agreement on a device."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core import Communicator, HalfwireError


@dataclass
class ArrayLibrary:
    """The operations of NumPy, torch or CuPy on one device."""

    device: str
    from_numpy: Callable[[Any], Any]
    empty: Callable[[int], Any]
    synchronize: Callable[[], object]

    @staticmethod
    def for_cpu() -> "ArrayLibrary":
        return ArrayLibrary(
            "cpu", np.asarray, lambda count: np.empty(count, np.float32), lambda: None
        )

    @staticmethod
    def for_gpu(local_rank: int) -> "ArrayLibrary | None":
        """Makes the GPU of `local_rank` current. Returns None if torch and CuPy find no GPU."""
        with contextlib.suppress(ImportError):
            torch = importlib.import_module("torch")
            if torch.cuda.is_available():
                torch.cuda.set_device(local_rank % torch.cuda.device_count())
                return ArrayLibrary(
                    "cuda",
                    lambda array: torch.from_numpy(array).cuda(),
                    lambda count: torch.empty(count, device="cuda"),
                    torch.cuda.synchronize,
                )
        with contextlib.suppress(ImportError):
            cupy = importlib.import_module("cupy")
            if cupy.is_available():
                gpu = cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount())
                gpu.use()
                return ArrayLibrary(
                    "cuda", cupy.asarray, lambda count: cupy.empty(count, "f4"), gpu.synchronize
                )
        return None

    @staticmethod
    def select_for_all_ranks(comm: Communicator, device: str | None) -> "ArrayLibrary":
        """A collective. If `device` is None, it selects CUDA if every rank has a GPU."""
        gpu_library = None if device == "cpu" else ArrayLibrary.for_gpu(comm.local_rank)
        if min(all_gather_scalar(comm, gpu_library is not None)) and gpu_library:
            return gpu_library
        if device == "cuda":
            raise HalfwireError("--device cuda needs a GPU, and torch or CuPy, on every rank")
        return ArrayLibrary.for_cpu()


def all_gather_scalar(comm: Communicator, value: float) -> list[float]:
    """Returns every rank's `value`, indexed by rank."""
    return list(comm.all_gather(np.array([value], np.float64)).tolist())
