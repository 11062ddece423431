"""The search order for NCCL and NVRTC, tested with the real wheels, and the kernel cache."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import halfwire
from harness import run_job
from harness.arrays import assert_same_bits, make_gaussian
from reference import round_to_format

LIBRARY_FILE_NAMES = {"nccl": "libnccl.so", "nvrtc": "libnvrtc.so"}


def find_wheel_libraries(library):
    files = (
        file
        for package in importlib.metadata.distributions()
        if package.name.lower().startswith("nvidia")
        for file in package.files
    )
    paths = [
        Path(file.locate()).resolve()
        for file in files
        if file.name.startswith(LIBRARY_FILE_NAMES[library])
    ]
    return paths or pytest.skip(f"no wheel with {library} is installed")


def run_diagnose(before="", after="", env=None):
    """Returns `diagnose()` of a new process, with its mapped NCCL libraries under "mapped"."""
    script = f"""
{before}
import json, halfwire
diagnostics = halfwire._core.diagnose()
{after}
mapped = {{line.split()[-1] for line in open("/proc/self/maps")}}
diagnostics["mapped"] = [path for path in mapped if "libnccl.so" in path]
print(json.dumps(diagnostics))
"""
    return json.loads(run_job(["-c", script], "single_process", env=env).output.splitlines()[-1])


def resolve_path(entry):
    return Path(entry["path"]).resolve()


@pytest.fixture(scope="module")
def system_nccl(tmp_path_factory):
    """A copy of NCCL outside the wheels, which simulates a system installation."""
    directory = tmp_path_factory.mktemp("system")
    yield Path(shutil.copy(find_wheel_libraries("nccl")[0], directory / "libnccl.so.2"))
    shutil.rmtree(directory)


def test_wheels_take_precedence_over_system_libraries(system_nccl):
    result = run_diagnose(env={"LD_LIBRARY_PATH": system_nccl.parent})
    for library in LIBRARY_FILE_NAMES:
        assert resolve_path(result[library]) in find_wheel_libraries(library)
    assert result["nccl"]["version"].startswith("2.")


def test_system_library_is_the_fallback(system_nccl):
    hide_wheels = "import halfwire; halfwire._core.set_library_dirs([])"
    result = run_diagnose(hide_wheels, env={"LD_LIBRARY_PATH": system_nccl.parent})
    assert resolve_path(result["nccl"]) == system_nccl


@pytest.mark.parametrize("order", ["before", "after"])
def test_only_one_nccl_is_loaded_in_either_import_order(order):
    result = run_diagnose(**{order: "import torch"})
    assert result["mapped"] == [str(resolve_path(result["nccl"]))]


def test_loaded_library_takes_precedence_over_wheels(system_nccl):
    result = run_diagnose(f"import ctypes; ctypes.CDLL({str(system_nccl)!r})")
    assert result["mapped"] == [str(system_nccl)] == [str(resolve_path(result["nccl"]))]


def test_explicit_path_has_the_highest_precedence(system_nccl):
    for nvrtc in find_wheel_libraries("nvrtc"):
        result = run_diagnose(env={"HALFWIRE_NCCL_LIB": system_nccl, "HALFWIRE_NVRTC_LIB": nvrtc})
        assert (resolve_path(result["nccl"]), resolve_path(result["nvrtc"])) == (system_nccl, nvrtc)
        assert result["nvrtc"]["version"].startswith(nvrtc.suffix[1:])


@pytest.mark.parametrize("library", LIBRARY_FILE_NAMES)
@pytest.mark.parametrize("path", ["/no/such/library.so", "libm.so.6"])
def test_unusable_explicit_path_has_no_fallback(library, path):
    variable = f"HALFWIRE_{library.upper()}_LIB"
    result = run_diagnose(env={variable: path})
    assert variable in result[library]["error"]
    assert any(variable in problem for problem in result["problems"])


def run_codec_kernels():
    import cupy

    values = make_gaussian(1000, 0)
    tensor = cupy.asarray(values)
    halfwire.decompress(halfwire.compress(tensor), tensor)
    assert_same_bits(tensor, round_to_format(values, "fp16"))


@pytest.mark.gpu
def test_corrupt_kernel_cache_is_rebuilt(tmp_path):
    env = {"HALFWIRE_CACHE_DIR": tmp_path}
    run_job(run_codec_kernels, "subprocess", env=env, timeout=60)
    sizes = {path: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}
    assert sizes
    for path, size in sizes.items():
        path.write_bytes(path.read_bytes()[: size // 2])
    run_job(run_codec_kernels, "single_process", env=env, timeout=60)
    assert {path: path.stat().st_size for path in sizes} == sizes


@pytest.mark.gpu
def test_kernels_run_with_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    run_job(
        run_codec_kernels,
        "single_process",
        env={"HALFWIRE_CACHE_DIR": tmp_path / "file/cache"},
        timeout=60,
    )


@pytest.mark.gpu
def test_all_ranks_fall_back_when_one_lacks_nccl():
    def run_rank():
        import os

        import cupy
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 1:
            os.environ["HALFWIRE_NCCL_LIB"] = "/no/such/library.so"
        comm = halfwire.init(timeout=30)
        tensor = cupy.asarray(np.float32([comm.rank]))
        comm.all_reduce(tensor, "fp16")
        route, reason = comm.gpu_routes()["all_reduce"]
        assert float(tensor[0]) == 0.5 and route != "nccl" and "rank 1" in reason

    run_job(run_rank, "openmpi", timeout=60)
