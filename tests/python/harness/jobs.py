"""Starts a command on several ranks under a launcher, and kills all of its processes afterwards."""

import contextlib
import functools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import psutil
import pytest

REPOSITORY = Path(__file__).resolve().parents[3]

# By implementation: the variable that sets its prefix, and the markers in `mpiexec --version`.
_MPI_IMPLEMENTATIONS = {
    "mpich": ("HALFWIRE_TEST_MPICH", ("HYDRA",)),
    "openmpi": ("HALFWIRE_TEST_OPENMPI", ("Open MPI", "OpenRTE")),
}
_MPI_LIBRARIES = {"mpich": "libmpi.so.12", "openmpi": "libmpi.so.40"}

_COMMON_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}

# NCCL lets ranks share a GPU only if their NCCL_HOSTID values differ.
_UNIQUE_NCCL_HOST_WRAPPER = ["sh", "-c", 'NCCL_HOSTID="${NCCL_HOSTID-rank-$$}" exec "$@"', "sh"]

_RUN_PICKLED_CALL = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))()"


class MpiInstallation(NamedTuple):
    mpiexec: Path
    # The variables that make mpi4py load this implementation's library.
    environment: dict[str, str]


@functools.cache
def _find_mpiexec(name):
    prefix_variable, version_markers = _MPI_IMPLEMENTATIONS[name]
    if prefix := os.environ.get(prefix_variable):
        return Path(prefix, "bin", "mpiexec")
    for candidate in (Path(sys.prefix, "bin", "mpiexec"), shutil.which("mpiexec")):
        if candidate and Path(candidate).exists():
            version = subprocess.run([candidate, "--version"], capture_output=True, text=True)
            if any(marker in version.stdout for marker in version_markers):
                return Path(candidate)
    return None


def find_mpi(name):
    """Returns the installation of "mpich" or "openmpi", and skips the test if there is none."""
    mpiexec = _find_mpiexec(name)
    if mpiexec is None:
        pytest.skip(f"{name} is not installed; {_MPI_IMPLEMENTATIONS[name][0]} sets its prefix")
    library = mpiexec.parent.parent / "lib" / _MPI_LIBRARIES[name]
    environment = {"MPI4PY_LIBMPI": str(library) if library.exists() else library.name}
    return MpiInstallation(mpiexec, environment)


def find_free_port():
    """Returns a port below the ephemeral range, so that no outgoing connection can take it."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(6000)))
            return probe.getsockname()[1]


def pickle_call(function, *args, **kwargs):
    """Pickles the test module by value, which preserves pytest's assertion rewriting."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return cloudpickle.dumps(functools.partial(function, *args, **kwargs))


def _build_commands(launcher, size, command):
    """Returns the command and the additional environment variables of each process to start."""
    if launcher == "single_process":
        return [(command, {})]
    if launcher == "subprocess":
        common_variables = {
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": find_free_port(),
        }
        return [
            (command, {**common_variables, "RANK": rank, "LOCAL_RANK": rank})
            for rank in range(size)
        ]
    if launcher == "torchrun":
        options = [f"--nproc-per-node={size}", f"--master-port={find_free_port()}", "--no-python"]
        return [([sys.executable, "-m", "torch.distributed.run", *options, *command], {})]
    name, *options = launcher.split()
    mpiexec, variables = find_mpi(name)
    options += ["--oversubscribe", "--bind-to", "none"] if name == "openmpi" else []
    return [([mpiexec, *options, "-n", size, *command], variables)]


class Job:
    """Runs `program` on `size` ranks: a function without arguments, or arguments for `python`.

    `launcher` is one of:
    - "torchrun";
    - "mpich" or "openmpi", optionally followed by options for mpiexec;
    - "subprocess": torchrun's variables, but no supervisor to kill the other ranks if one fails;
    - "single_process": one process without launcher variables.
    """

    def __init__(self, program, launcher, size=2, env=None, cwd=None):
        self._directory = tempfile.TemporaryDirectory(prefix="halfwire-")
        self._log_path = Path(self._directory.name, "output")
        self._descendants = set()
        if callable(program):
            pickle_path = Path(self._directory.name, "program")
            pickle_path.write_bytes(pickle_call(program))
            program = ["-c", _RUN_PICKLED_CALL, pickle_path]
        commands = _build_commands(
            launcher, size, [*_UNIQUE_NCCL_HOST_WRAPPER, sys.executable, *program]
        )
        path_variable = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self.processes = []
        with self._log_path.open("ab") as log:
            for command, process_variables in commands:
                variables = {
                    **os.environ,
                    **_COMMON_ENVIRONMENT,
                    **path_variable,
                    **process_variables,
                    **(env or {}),
                }
                process = subprocess.Popen(
                    [str(argument) for argument in command],
                    env={name: str(value) for name, value in variables.items()},
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                self.processes.append(process)

    @property
    def output(self):
        """The combined stdout and stderr of all ranks."""
        return self._log_path.read_text(errors="replace")

    @property
    def returncodes(self):
        """One per rank for "subprocess", otherwise only the launcher's. None means running."""
        return [process.poll() for process in self.processes]

    def _poll_processes(self):
        """Returns the running processes, and records their descendants while they are traceable."""
        running = [process for process in self.processes if process.poll() is None]
        for process in running:
            with contextlib.suppress(psutil.Error):
                self._descendants.update(psutil.Process(process.pid).children(recursive=True))
        return running

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while True:
            running = self._poll_processes()
            if condition():
                return
            if not running or time.monotonic() > deadline:
                self.kill()
                outcome = (
                    f"timed out after {timeout} s"
                    if running
                    else "exited before the condition was met"
                )
                pytest.fail(f"the job {outcome}:\n{self.output}", pytrace=False)
            time.sleep(0.05)

    def wait(self, timeout=120):
        self.wait_until(lambda: None not in self.returncodes, timeout)
        return self

    def find_surviving_processes(self, timeout=5):
        """Returns the descendants that are still alive after `timeout` seconds."""
        _, alive = psutil.wait_procs(self._descendants, timeout=timeout)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]

    def kill(self):
        for process in [*self._poll_processes(), *self._descendants]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self.processes:
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def run_job(program, launcher, size=2, *, env=None, cwd=None, timeout=120, check=True):
    """Runs a `Job` until it exits. If `check` is true, a non-zero exit code fails the test."""
    with Job(program, launcher, size, env, cwd) as job:
        job.wait(timeout)
    if check and any(job.returncodes):
        pytest.fail(f"exit codes {job.returncodes}:\n{job.output}", pytrace=False)
    return job
