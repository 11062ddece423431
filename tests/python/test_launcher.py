"""The launchers' environment variables: invalid ones never give a job of one rank."""

import os

import numpy as np
import pytest

import halfwire
from halfwire._cli.main import main
from halfwire._core import Launcher
from harness import run_job
from harness.jobs import find_mpi

VARIABLE_PAIRS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


@pytest.fixture
def set_variables(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize(("rank_variable", "size_variable"), VARIABLE_PAIRS)
def test_invalid_rank_or_size_raises(rank_variable, size_variable, backend, set_variables):
    for size in ("2.0", "0", "-1", "two", "9" * 30):
        set_variables({rank_variable: "0", size_variable: size})
        with pytest.raises(ValueError, match=f'{size_variable} is "{size}"'):
            halfwire.init(backend)
    for rank, size in [("1.0", "2"), ("-1", "2"), ("one", "1"), ("2", "2"), ("1", "1")]:
        set_variables({rank_variable: rank, size_variable: size})
        with pytest.raises(ValueError, match=f'{rank_variable} is "?{rank}'):
            halfwire.init(backend)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        *(({size: "2"}, f"{size} is 2, but {rank} is not set") for rank, size in VARIABLE_PAIRS),
        ({"WORLD_SIZE": "2.0"}, 'WORLD_SIZE is "2.0"'),
        ({"WORLD_SIZE": "2", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, "RANK is not set"),
        ({"RANK": "1", "MASTER_ADDR": "127.0.0.1"}, "RANK is 1, but WORLD_SIZE is not set"),
        ({"PMIX_RANK": "x"}, 'PMIX_RANK is "x"'),
    ],
)
def test_incomplete_variables_raise(variables, message, set_variables, capsys):
    set_variables(variables)
    with pytest.raises(ValueError, match=message):
        halfwire.init()
    assert main(["doctor"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "1"},
        {"WORLD_SIZE": "", "RANK": ""},
        {"WORLD_SIZE": " 1 ", "RANK": "0\n"},
        {"RANK": "16"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
    ],
)
def test_single_process_environments_give_one_rank(variables, set_variables):
    set_variables(variables)
    with halfwire.init() as comm:
        assert comm.size == 1


def test_world_size_without_rank_defers_to_srun(set_variables):
    set_variables({"WORLD_SIZE": "4", "SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"})
    assert str(Launcher.find()) == "srun started 4 ranks"


def test_mpi_backend_checks_the_variables():
    environment = {**find_mpi("mpich").environment, "RANK": 0, "WORLD_SIZE": "2.0"}
    program = ["-c", "import halfwire; halfwire.init('mpi')"]
    job = run_job(program, "single_process", env=environment, check=False)
    assert job.returncodes == [1] and 'WORLD_SIZE is "2.0"' in job.output


def test_whitespace_around_variables_is_accepted():
    def run_rank():
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            os.environ[name] = f" {os.environ[name]} "
        values = np.float32([1])
        halfwire.init(" Torch ").all_reduce(values, op="sum")
        assert values[0] == 2

    run_job(run_rank, "subprocess")


@pytest.mark.parametrize("port", ["http", "29500.0", "0", "70000"])
def test_invalid_master_port_raises(port, set_variables):
    set_variables({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
    with pytest.raises(ValueError, match=f"MASTER_PORT is '{port}'"):
        halfwire.init()


def test_launcher_of_another_mpi_implementation_raises():
    env = find_mpi("openmpi").environment
    job = run_job(["-c", "import halfwire; halfwire.init()"], "mpich", env=env, check=False)
    assert job.returncodes != [0]
    # Some builds of Open MPI detect the incompatible launcher themselves.
    assert "sees only 1" in job.output or "MPI_Init" in job.output


def test_launcher_and_mpi_size_mismatch_raises():
    env = {**find_mpi("mpich").environment, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 0}
    job = run_job(
        ["-c", "import halfwire; halfwire.init()"], "single_process", env=env, check=False
    )
    assert job.returncodes == [1]
    assert "mpirun started 4 ranks" in job.output and "sees only 1" in job.output


# MPICH's own initialization fails if PMIX_RANK is set.
@pytest.mark.parametrize(
    ("variable", "backend", "expected_text"),
    [
        ("PMI_ID", None, "sees only 1"),
        ("PMI_ID", "torch", "MASTER_ADDR"),
        ("PMIX_RANK", "torch", "MASTER_ADDR"),
    ],
)
def test_nonzero_rank_without_a_rank_count_raises(variable, backend, expected_text):
    program = ["-c", f"import halfwire; halfwire.init({backend!r})"]
    job = run_job(
        program, "single_process", env={**find_mpi("mpich").environment, variable: 2}, check=False
    )
    assert job.returncodes == [1]
    assert "mpirun started at least 3 ranks" in job.output and expected_text in job.output


@pytest.mark.parametrize("name", ["mpich", "openmpi"])
def test_singleton_mpi_is_not_detected_as_a_launcher(name):
    program = "from mpi4py import MPI; import halfwire; print(halfwire.init().backend)"
    assert (
        run_job(["-c", program], "single_process", env=find_mpi(name).environment).output.strip()
        == "threads"
    )


def test_torch_backend_names_the_missing_variables(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    with pytest.raises(halfwire.HalfwireError, match="MASTER_ADDR"):
        halfwire.init("torch")
