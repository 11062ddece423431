"""examples/finetune.py matches the f32 loss, and its gradients are the mean of the ranks'."""

import runpy

import pytest
import torch
from training import TrafficCounter, make_sgd

import halfwire
from halfwire.torch import DistributedOptimizer
from harness import REPOSITORY, parametrize_worlds, run_job

EXAMPLE = str(REPOSITORY / "examples" / "finetune.py")


def _measure_gradient_error(example, args, comm):
    """Returns the error against the f64 mean, whose scale Adam would hide, and the wire ratio."""
    model, tokens = example["load_model_and_tokens"](args, comm.local_rank)
    parameters = list(model.eval().parameters())

    def compute_loss(rank):
        batch = next(example["sample_batches"](tokens, args, rank, comm.size))
        return model(batch, labels=batch).loss

    exact = [torch.zeros_like(p, dtype=torch.float64) for p in parameters]
    for rank in range(comm.size):
        for total, grad in zip(
            exact, torch.autograd.grad(compute_loss(rank), parameters), strict=True
        ):
            total += grad.double() / comm.size
    optimizer = DistributedOptimizer(make_sgd(parameters), model, comm=comm)
    for _ in range(2):
        optimizer.zero_grad()
        with TrafficCounter(comm) as traffic:
            compute_loss(comm.rank).backward()
    error = sum((p.grad - total).square().sum() for p, total in zip(parameters, exact, strict=True))
    return (
        error / sum(t.square().sum() for t in exact)
    ).sqrt().item(), traffic.wire_bytes / traffic.raw_bytes


def _check_example(options, comm=None):
    comm = comm or halfwire.init()
    example = runpy.run_path(EXAMPLE)
    exact, compressed = (
        torch.tensor(
            example["train_model"](
                example["parse_arguments"]([*options, "--compression", name]), comm
            )
        )
        for name in ("none", "fp16")
    )
    loss_difference = (compressed / exact - 1).abs().max().item()
    error, wire_ratio = _measure_gradient_error(example, example["parse_arguments"](options), comm)
    print(
        f"loss difference {loss_difference:.1e}, gradient error {error:.1e}, bytes {wire_ratio:.4f}"
    )
    assert exact[-3:].mean() < 0.9 * exact[:3].mean()
    assert loss_difference < 5e-3
    assert 1e-5 < error < 6e-4
    assert wire_ratio < 0.51


@parametrize_worlds("gloo:2", "nccl:2", "nccl:4", "staged_mpi:2")
def test_gpt2_fp16_loss_and_gradients_match_f32(pool):
    pytest.importorskip("transformers")
    options = ["--layers", "1", "--cpu"] if pool.device == "cpu" else ["--layers", "2"]
    pool.run(lambda rank: _check_example([*options, "--steps", "8"], rank.comm), timeout=120)


@pytest.mark.large
@pytest.mark.parametrize("launcher", ["mpich", "torchrun"])
def test_distilgpt2_fp16_loss_and_gradients_match_f32(launcher):
    pytest.importorskip("transformers")
    print(
        run_job(lambda: _check_example(["--cpu", "--steps", "20"]), launcher, 2, timeout=900).output
    )


def test_example_runs_under_mpirun():
    pytest.importorskip("transformers")
    job = run_job([EXAMPLE, "--layers", "1", "--steps", "2", "--cpu"], "mpich", 2)
    assert "bit-identical on all 2 ranks" in job.output
