"""Compressed gradient collectives: f32 in, 16 bits or fewer on the wire, f32 out.

Importing this package does not import or initialize torch, NumPy, MPI or CUDA. The PyTorch wrappers
are in `halfwire.torch`.
"""

from . import _core, _libraries
from ._bootstrap.init import init
from ._core import (
    FORMATS,
    CollectiveTimeout,
    Communicator,
    Group,
    HalfwireError,
    MismatchError,
    Packed,
    PeerError,
    Policy,
    Report,
    Stats,
    Work,
    __version__,
    compress,
    decompress,
)

__all__ = [
    "FORMATS",
    "CollectiveTimeout",
    "Communicator",
    "Group",
    "HalfwireError",
    "MismatchError",
    "Packed",
    "PeerError",
    "Policy",
    "Report",
    "Stats",
    "Work",
    "__version__",
    "compress",
    "decompress",
    "init",
]

_core.set_library_dirs(_libraries.find_wheel_library_directories())
