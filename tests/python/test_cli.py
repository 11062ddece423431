"""`halfwire doctor` and `halfwire bench`."""

import json

import numpy as np
import pytest

import halfwire
from halfwire._cli.array_library import ArrayLibrary
from halfwire._cli.bench import find_break_even_size
from halfwire._cli.main import main
from halfwire._cli.measure import SyntheticGradients
from halfwire._cli.sizes import parse_size
from harness import run_job

DOCTOR_ARGUMENTS = ["-m", "halfwire", "doctor"]


def test_doctor_prints_diagnostics_in_a_single_process():
    output = run_job(DOCTOR_ARGUMENTS, "single_process").output
    for fragment in (halfwire.__version__, "SIMD", "NCCL", "NVRTC", "GPUs", "reduce_scatter"):
        assert fragment in output


@pytest.mark.parametrize("launcher", ["mpich", "torchrun"])
def test_doctor_checks_an_allreduce_under_a_launcher(launcher):
    output = run_job(DOCTOR_ARGUMENTS, launcher).output
    assert "allreduce cpu   correct on 2 ranks" in output and output.count("SIMD") == 1


@pytest.mark.gpu
def test_doctor_checks_nccl():
    output = run_job(DOCTOR_ARGUMENTS, "openmpi", timeout=60).output
    assert "allreduce cuda  correct on 2 ranks" in output and "over nccl" in output


@pytest.mark.parametrize(
    "env",
    [
        {"HALFWIRE_NCCL_LIB": "/no/such/library.so"},
        {"HALFWIRE_GPU_OPERATIONS": "ucx"},
        {"HALFWIRE_GPU_OPERATIONS": "NCCL", "CUDA_VISIBLE_DEVICES": ""},
    ],
)
def test_doctor_fails_on_unusable_configuration(env):
    job = run_job(DOCTOR_ARGUMENTS, "single_process", env=env, check=False)
    assert job.returncodes == [1]
    assert "problem: " in job.output and "Traceback" not in job.output


def test_bench_writes_table_json_and_plot(tmp_path):
    json_path = tmp_path / "rows.json"
    plot_path = tmp_path / "plot.png"
    options = ["--sizes", "4K", "2M", "--seconds", "0.01", "--json", json_path, "--plot", plot_path]
    output = run_job(["-m", "halfwire", "bench", "--device", "cpu", *options], "mpich").output
    assert "busbw" in output and (
        "int4 is faster than f32 from" in output or "int4 is not faster than f32" in output
    )
    rows = {(row["size"], row["format"]): row for row in json.loads(json_path.read_text())["rows"]}
    assert len(rows) == 2 * len(halfwire.FORMATS)
    assert rows[2 << 20, "bf16"]["wire_bytes"] == pytest.approx(1 << 20, rel=0.01)
    assert 1e-3 < rows[2 << 20, "bf16"]["error"] < 2.6e-3
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4096B", 4096),
        ("1.5M", 3 << 19),
        (" .5 kib ", 512),
        ("2Gi", 2 << 30),
        ("1e6", 10**6),
        ("0.1K", 100),
    ],
)
def test_parse_size_accepts_units_and_fractions(text, expected):
    assert parse_size(text) == expected


def test_bench_accepts_dtype_names_and_fractional_sizes(tmp_path):
    json_path = tmp_path / "rows.json"
    options = ["--sizes", "1.5K", "4096B", "--formats", "bfloat16", "float32", "--json", json_path]
    run_job(["-m", "halfwire", "bench", "--device", "CPU", "--seconds", "0.01", *options], "mpich")
    rows = [(row["size"], row["format"]) for row in json.loads(json_path.read_text())["rows"]]
    assert rows == [(1536, "none"), (1536, "bf16"), (4096, "none"), (4096, "bf16")]


def test_bench_rejects_a_single_rank(capsys):
    assert main(["bench"]) == 1
    assert "mpirun" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    [
        ["--sizes", "big"],
        ["--sizes", "1,5M"],
        ["--sizes", "3B"],
        ["--formats", "fp12"],
        ["--json", "/no/x"],
    ],
)
def test_bench_rejects_invalid_options(option, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *option])
    assert option[1] in capsys.readouterr().err


@pytest.mark.parametrize("wrong_value", [np.nan, 9.0])
def test_validation_detects_one_wrong_value(wrong_value):
    with halfwire.init() as comm:
        gradients = SyntheticGradients(comm, ArrayLibrary.for_cpu(), 600_000)
        assert gradients.validate_result(gradients.values, "none") == (0, 0, True)
        gradients.values[-1] = wrong_value
        assert gradients.validate_result(gradients.values, "int4")[1:] == (1, False)


def test_break_even_size_follows_the_last_insignificant_speedup():
    assert find_break_even_size({1: 1.5, 2: 0.9, 4: 1.2, 8: 2.0}) == 4
    assert find_break_even_size({1: 1.5, 2: 1.01}) is None
