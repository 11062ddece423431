"""DLPack export, current streams and allocation for each array library.

python/src/arrays.rs calls the public functions by name.
"""

import sys
from collections.abc import Sequence
from typing import Any


def _is_instance(array: object, library: str, class_name: str) -> bool:
    # If `library` has not been imported, `array` cannot be an instance of one of its classes.
    return isinstance(array, getattr(sys.modules.get(library), class_name, ()))


def export_dlpack(array: Any) -> tuple[object, int, object]:
    """Returns a zero-copy DLPack capsule of `array`, and its CUDA stream's handle and owner."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"expected a torch, NumPy, CuPy or other DLPack array, not {type(array).__name__}"
        )
    # The core enqueues on the producer's stream, so `stream=-1` disables DLPack's synchronization.
    # Other libraries get no `stream` argument, and order their work before the default stream.
    options = {}
    if _is_instance(array, "torch", "Tensor"):
        array = array.detach()
        options = {"stream": -1} if array.is_cuda else {}
    elif _is_instance(array, "cupy", "ndarray"):
        options = {"stream": -1}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), copy=False, **options)
        except TypeError:  # The producer predates DLPack 1.0.
            capsule = array.__dlpack__(**options)
    except BufferError as error:
        description = f"{type(array).__name__} of {getattr(array, 'dtype', 'unknown type')}"
        raise TypeError(f"this {description} cannot be exported through DLPack: {error}") from error
    return capsule, *get_current_stream(array)


def get_current_stream(array: Any) -> tuple[int, object]:
    """Returns the handle and owner of the current stream of `array`, or (0, None) if unknown."""
    if _is_instance(array, "torch", "Tensor") and array.is_cuda:
        stream = sys.modules["torch"].cuda.current_stream(array.device)
        return stream.cuda_stream, stream
    if _is_instance(array, "cupy", "ndarray"):
        stream = sys.modules["cupy"].cuda.get_current_stream(array.device.id)
        return stream.ptr, stream
    return 0, None


def is_writable(array: Any) -> bool:
    """Returns whether `array` is mutable. Capsules before DLPack 1.0 have no read-only flag."""
    if _is_instance(array, "jax", "Array") or _is_instance(array, "tensorflow", "Tensor"):
        return False
    return bool(getattr(getattr(array, "flags", None), "writeable", True))


def allocate_like(like: Any, shape: Sequence[int]) -> Any:
    """Allocates an uninitialized array of `shape` with the library, dtype and device of `like`."""
    shape = tuple(shape)
    if _is_instance(like, "torch", "Tensor"):
        return like.new_empty(shape)
    if _is_instance(like, "numpy", "ndarray"):
        return sys.modules["numpy"].empty(shape, like.dtype)
    if _is_instance(like, "cupy", "ndarray"):
        with like.device:
            return sys.modules["cupy"].empty(shape, like.dtype)
    if hasattr(like, "__array_namespace__") and is_writable(like):
        return like.__array_namespace__().empty(shape, dtype=like.dtype, device=like.device)
    raise TypeError(
        f"cannot allocate a writable {type(like).__name__} for the result; "
        "pass a torch, NumPy or CuPy view of it, created with that library's from_dlpack"
    )
