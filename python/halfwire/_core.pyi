"""Types of the compiled module. The `halfwire` package re-exports the public names."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, final, overload

_T = TypeVar("_T")

# A torch, NumPy, CuPy or other DLPack array; a list of them; or a dict of name to array.
_Tensors: TypeAlias = Any
# A format name, None, or a torch or NumPy dtype; a list with one per tensor; a Policy or its dict.
_Compression: TypeAlias = Any

__version__: str
FORMATS: tuple[str, ...]
# By format, the bounds on an allreduce's error: per value, and relative L2.
ERROR_BOUNDS: dict[str, tuple[float, float]]
DEFAULT_TIMEOUT: float
DEFAULT_WARN_AFTER: float
CONTROL_TAG: int
FIRST_UNUSED_TAG: int

class HalfwireError(RuntimeError): ...
class MismatchError(HalfwireError): ...
class CollectiveTimeout(HalfwireError): ...
class PeerError(HalfwireError): ...

@final
class Policy:
    def __new__(
        cls, default: Any = "fp16", rules: Mapping[str, Any] | Sequence[Sequence[Any]] | None = None
    ) -> Policy: ...
    @property
    def default(self) -> str: ...
    @property
    def _revision(self) -> int:
        """Grows with every `set`."""
    def set(self, pattern: str, compression: Any) -> None: ...
    def get(self, name: str) -> str: ...
    def _check(self, names: Iterable[str]) -> None:
        """Raises ValueError for a pattern that matches none of `names`."""
    def to_dict(self) -> dict[str, Any]: ...
    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Policy: ...

@final
class Stats:
    @property
    def wire_bytes(self) -> int: ...
    @property
    def raw_bytes(self) -> int: ...

@final
class Packed:
    @property
    def nbytes(self) -> int: ...

@final
class Report:
    def suggest(self, tolerance: float = 1e-2) -> Policy: ...
    def to_dict(self) -> dict[str, dict[str, Any]]:
        """By tensor name: format, values, share, error, flushed, and errors by format."""
    def _with_compression(self, compression: _Compression) -> Report:
        """The same measurements, shown for another choice of formats."""
    def __add__(self, other: Report) -> Report: ...

@final
class Work(Generic[_T]):
    def wait(self) -> _T:
        """Blocks until the operation has ended; returns its result or raises its error."""
    def wait_on_stream(self) -> None:
        """On NCCL, makes the current stream wait and returns at once. Elsewhere, `wait`."""
    def is_completed(self) -> bool: ...

@final
class Group(AbstractContextManager["Group"]):
    def __exit__(self, *exception: object) -> None: ...
    def wait(self) -> None:
        """After the block of an `async_op=True` group, waits for its transfers."""

@final
class Communicator:
    rounding_counter: int
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def backend(self) -> str: ...
    @property
    def timeout(self) -> float:
        """The seconds that any one wait for other ranks may last."""
    @property
    def closed(self) -> bool: ...
    @property
    def failure(self) -> str | None:
        """The first failure's message. A failed communicator raises it in every later call."""
    def _take_seed(self) -> int:
        """Returns `rounding_counter` and advances it. Calls take the result as `_seed`."""
    def gpu_routes(self) -> dict[str, tuple[str, str]]:
        """By operation, the route of GPU tensors ("nccl", "mpi", "host", "undecided") and why."""
    def connect_gpu(self, device: int) -> None:
        """Does now, on every rank, the set-up that the first GPU collective would do."""
    @overload
    def all_reduce(
        self,
        tensors: _Tensors,
        compression: _Compression = "none",
        op: str = "mean",
        accumulate: str = "auto",
        scale: float = 1.0,
        *,
        tag: str = "",
        async_op: Literal[False] = False,
        _seed: int | None = None,
    ) -> None: ...
    @overload
    def all_reduce(
        self,
        tensors: _Tensors,
        compression: _Compression = "none",
        op: str = "mean",
        accumulate: str = "auto",
        scale: float = 1.0,
        *,
        tag: str = "",
        async_op: Literal[True],
        _seed: int | None = None,
    ) -> Work[None]: ...
    def reduce_scatter(
        self,
        tensor: Any,
        compression: _Compression = "none",
        op: str = "mean",
        scale: float = 1.0,
        *,
        out: Any = None,
        async_op: bool = False,
    ) -> Any: ...
    def _reduce_scatter_into(
        self,
        inputs: _Tensors,
        outputs: _Tensors,
        compression: _Compression,
        op: str = "mean",
        scale: float = 1.0,
        *,
        tag: str = "",
    ) -> None:
        """One blocking `reduce_scatter` of each of `inputs` to its tensor of `outputs`."""
    def all_gather(
        self,
        tensor: Any,
        compression: _Compression = "none",
        *,
        rows: Sequence[int] | None = None,
        async_op: bool = False,
        _seed: int | None = None,
    ) -> Any: ...
    def broadcast(
        self,
        tensors: _Tensors,
        root: int = 0,
        compression: _Compression = "none",
        *,
        async_op: bool = False,
    ) -> Any: ...
    def send(
        self,
        tensors: _Tensors,
        to: int,
        compression: _Compression = "none",
        *,
        async_op: bool = False,
    ) -> Any: ...
    def recv(
        self,
        tensors: _Tensors,
        source: int,
        compression: _Compression = "none",
        *,
        async_op: bool = False,
    ) -> Any: ...
    def group(self, *, async_op: bool = False) -> Group: ...
    def barrier(self, *, async_op: bool = False) -> Any: ...
    def measure(self, tensors: _Tensors, compression: _Compression = "fp16") -> Report:
        """A collective: what each format would do to these unreduced tensors, over all ranks."""
    def wait(self) -> None:
        """Blocks until all of this rank's operations have ended; raises the first failure."""
    def stats(self) -> Stats: ...
    def abort(self, reason: str) -> None:
        """Fails the communicator from this rank, as a failed operation would."""
    def close(self) -> None: ...
    def __enter__(self) -> Communicator: ...
    def __exit__(self, *exception: object) -> None: ...

def compress(
    tensors: _Tensors, compression: _Compression = "fp16", *, seed: int | None = None
) -> Packed: ...
def decompress(packed: Packed, tensors: _Tensors) -> None: ...

# What follows serves the `halfwire` package alone.

def add_checksums(tensors: _Tensors, checksums: Any) -> None:
    """Adds each tensor's checksum to its element of an int64 array on the same device."""

@final
class Settings:
    """Checks the arguments of `init` and reads the HALFWIRE_* variables."""

    def __new__(
        cls,
        timeout: float | timedelta = ...,
        gpu_operations: str | Mapping[str, str] | None = None,
        host: str | None = None,
        warn_after: float | timedelta = ...,
    ) -> Settings: ...
    @property
    def timeout(self) -> float:
        """In seconds."""
    @property
    def warn_after(self) -> float:
        """In seconds."""

@final
class Transfer:
    """One message of a Python transport. Dropping it unfinished fails it."""

    @property
    def peer(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def buffer(self) -> memoryview:
        """Writable, never empty, and valid while this object lives unfinished."""
    def finish(self) -> None: ...
    def fail(self, reason: str) -> None: ...

class _Transport(Protocol):
    name: str
    rank: int
    size: int
    message_bytes: int
    def post(self, sends: list[Transfer], receives: list[Transfer]) -> None: ...
    def close(self, has_failed: bool) -> None: ...

def connect_threads(
    size: int, settings: Settings, *, separate_hosts: bool = False
) -> list[Communicator]: ...
def connect_python(transport: _Transport, settings: Settings) -> Communicator: ...
def connect_mpi(
    library: str,
    constants: Sequence[int],
    handle_size: int,
    any_thread: bool,
    parent: int,
    settings: Settings,
) -> Communicator: ...
def leave_mpi_job(has_crashed: bool) -> None: ...

@final
class Launcher:
    """The program that started this process."""

    @staticmethod
    def find() -> Launcher | None:
        """Raises ValueError if the launcher's variables are invalid or incomplete."""
    @property
    def name(self) -> str:
        """One of "torchrun", "mpirun" and "srun"."""
    @property
    def ranks(self) -> int:
        """It started at least this many."""
    @property
    def counted(self) -> bool:
        """Whether it reports their number."""

def set_library_dirs(dirs: Sequence[str]) -> None: ...
def diagnose() -> dict[str, Any]: ...
