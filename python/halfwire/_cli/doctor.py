"""`halfwire doctor`: prints the detected libraries and routes, and validates an allreduce."""

import platform
import sys
from importlib import metadata
from typing import Any

from .. import _core
from .._bootstrap.init import init
from .._libraries import require_module


def run_doctor(backend: str | None, timeout: float) -> int:
    """Returns the exit code."""
    launcher = None
    try:
        launcher = _core.Launcher.find()
        comm = init(backend, timeout=timeout)
    except (_core.HalfwireError, ValueError) as error:
        # The diagnostics often explain why `init` failed.
        diagnostics = _core.diagnose()
        _print_diagnostics(diagnostics, launcher)
        return _report_problems(list(dict.fromkeys([*diagnostics["problems"], str(error)])), "")
    with comm:
        diagnostics = _core.diagnose()
        if comm.rank == 0:
            _print_diagnostics(diagnostics, launcher)
        if comm.size > 1:
            _check_all_reduce(comm, bool(diagnostics["gpus"]), diagnostics["problems"])
        location = f" on rank {comm.rank}" if comm.size > 1 else ""
        return _report_problems(diagnostics["problems"], location)


def _print_field(label: str, value: object) -> None:
    print(f"{label:<16}{value}", flush=True)


def _print_diagnostics(diagnostics: dict[str, Any], launcher: _core.Launcher | None) -> None:
    _print_field("halfwire", f"{_core.__version__} on Python {platform.python_version()}")
    for package in ("torch", "mpi4py"):
        try:
            _print_field(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _print_field(package, "not installed")
    if mpi := sys.modules.get("mpi4py.MPI"):
        _print_field("MPI", " ".join(mpi.Get_library_version().splitlines()[0].strip("\0").split()))
    rank_count_suffix = f", {launcher.ranks} ranks" if launcher and launcher.counted else ""
    _print_field("launcher", launcher.name + rank_count_suffix if launcher else "none")
    _print_field("SIMD", diagnostics["simd"])
    _print_field("GPUs", ", ".join(diagnostics["gpus"]) or "none")
    for key, label in (("driver", "CUDA driver"), ("nccl", "NCCL"), ("nvrtc", "NVRTC")):
        library = diagnostics[key]
        description = library.get("error") or "{version}, {path} ({origin})".format(**library)
        _print_field(label, description)
    _print_field("kernel cache", diagnostics["cache"])
    print("routes of GPU tensors")
    for operation, (route, reason) in diagnostics["routes"].items():
        _print_field(f"  {operation}", f" {route}: {reason}")


def _check_all_reduce(comm: _core.Communicator, has_gpu: bool, problems: list[str]) -> None:
    """Validates an fp16 allreduce on each usable device, and appends failures to `problems`."""
    require_module("numpy", "bench", "the allreduce check")
    from .array_library import ArrayLibrary, all_gather_scalar
    from .measure import SyntheticGradients

    libraries = [ArrayLibrary.for_cpu()]
    gpu_library = ArrayLibrary.for_gpu(comm.local_rank) if has_gpu else None
    if min(all_gather_scalar(comm, gpu_library is not None)) and gpu_library:
        libraries.append(gpu_library)
    elif has_gpu and comm.rank == 0:
        _print_field("allreduce cuda", "not checked: every rank needs a GPU, and torch or CuPy")
    for library in libraries:
        gradients = SyntheticGradients(comm, library, 1 << 20)
        comm.all_reduce(gradients.values, "fp16")
        comm.wait()
        validation = gradients.validate_result(gradients.values, "fp16")
        if not validation.passed:
            problems.append(
                f"an fp16 allreduce on {library.device} has {validation.wrong_count} wrong values "
                f"and error {validation.error:.1e}; test the network and memory with nccl-tests or "
                "an MPI program"
            )
        elif comm.rank == 0:
            route = comm.backend
            if library is gpu_library:
                route = ": ".join(comm.gpu_routes()["all_reduce"])
            _print_field(
                f"allreduce {library.device}",
                f"correct on {comm.size} ranks (fp16 error {validation.error:.1e}), over {route}",
            )


def _report_problems(problems: list[str], location: str) -> int:
    """Prints `problems` to stderr, and returns the exit code."""
    for problem in problems:
        print(f"problem{location}: {problem}", file=sys.stderr)
    return 1 if problems else 0
