"""The benchmark scripts run and validate their results."""

import pytest

from harness import REPOSITORY, run_job


@pytest.mark.parametrize(
    ("part", "launcher"),
    [
        ("allreduce", "mpich"),
        ("small", "subprocess"),
        ("operations", "mpich"),
        ("gather", "subprocess"),
    ],
)
def test_collectives_benchmark_validates_its_results(part, launcher):
    script = [REPOSITORY / "benches/collectives.py", part, "--sizes", "64K", "--seconds", "0.01"]
    assert "KiB per rank" in run_job(script, launcher).output


def test_step_benchmark_validates_its_results():
    schemes = ["ddp:bf16-hook", "optimizer:fp16", "ddp:int8", "fsdp:bf16-reduce", "fsdp:fp16"]
    script = [REPOSITORY / "benches/step.py", "small-mlp", "--cpu", "--steps", "1", "--schemes"]
    output = run_job([*script, *schemes], "torchrun").output
    assert all(scheme in output for scheme in schemes)
