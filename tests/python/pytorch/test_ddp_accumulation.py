"""With several synchronized backward passes per step, the DDP hook rounds each pass once."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import (
    BUCKET_MB,
    TrafficCounter,
    assert_identical,
    build_model,
    compute_relative_error,
    make_sgd,
)

from halfwire.torch import compress_ddp
from harness import parametrize_worlds

PASS_COUNT = 24
# One fp8 allreduce has an error of up to 0.04. Rounding the running sum 24 times gives 0.1 or more.
TOLERANCE = 0.04
WIDTH = 256


class Vectors(nn.Module):
    """The gradient of each vector that a pass uses is `x`."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.first = nn.Parameter(torch.ones(WIDTH, dtype=dtype))
        self.second = nn.Parameter(torch.ones(WIDTH, dtype=dtype))
        self.matrix = nn.Parameter(torch.ones(16, WIDTH // 16, dtype=dtype).t())

    def forward(self, x, use_second=True):
        weights = self.first + self.matrix.reshape(-1) + (self.second if use_second else 0)
        return torch.real(weights * x).sum()


def _make_input(rank, index):
    generator = torch.Generator().manual_seed(1000 * index + rank.rank)
    return (torch.randn(WIDTH, generator=generator) + 1).to(rank.device)


def _run_pass(ddp, rank, index, **options):
    ddp(_make_input(rank, index), **options).backward()


def _get_gradients(model):
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: grad.to_dense().cpu().clone() for name, grad in grads.items()}


def _compare_with_plain_ddp(pool, run_loop, build=Vectors, compression="fp8", **options):
    """Asserts that `run_loop(ddp, rank)` gives the same gradients with and without the hook."""

    def run_rank(rank):
        results = []
        for has_hook in (False, True):
            model = build_model(build, rank.device)
            ddp = DistributedDataParallel(model, **{"bucket_cap_mb": BUCKET_MB, **options})
            if has_hook:
                compress_ddp(ddp, compression)
            run_loop(ddp, rank)
            results.append(_get_gradients(model))
        expected, actual = results
        assert actual.keys() == expected.keys()
        for name in expected:
            error = compute_relative_error(actual[name], expected[name])
            assert error < TOLERANCE, f"the gradient of {name} has a relative error of {error:.3f}"
        return actual

    return pool.run(run_rank)


def _accumulate(ddp, rank):
    for index in range(PASS_COUNT):
        _run_pass(ddp, rank, index)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("option", [None, "static_graph", "find_unused_parameters"])
def test_rounding_does_not_compound(pool, option, bucket_view):
    options = {"gradient_as_bucket_view": bucket_view, **({option: True} if option else {})}
    assert_identical(_compare_with_plain_ddp(pool, _accumulate, **options))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_rounding_does_not_compound_in_other_dtypes(pool, dtype):
    assert_identical(_compare_with_plain_ddp(pool, _accumulate, lambda: Vectors(dtype)))


@parametrize_worlds("gloo:2", "nccl:2")
def test_rounding_does_not_compound_in_compiled_function(pool):
    def run_loop(ddp, rank):
        run_pass = torch.compile(lambda x: ddp(x).backward(), backend="eager")
        for index in range(PASS_COUNT):
            run_pass(_make_input(rank, index))

    # torch.compile rejects DDP buckets below 1 MiB.
    assert_identical(_compare_with_plain_ddp(pool, run_loop, bucket_cap_mb=25))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("bucket_view", [False, True])
def test_intermittently_unused_parameters_match_plain_ddp(pool, bucket_view):
    def run_loop(ddp, rank):
        for index in range(PASS_COUNT):
            # Passes alternate between no rank, rank 0 only and both ranks.
            _run_pass(ddp, rank, index, use_second=rank.rank < index % 3)

    options = {"find_unused_parameters": True, "gradient_as_bucket_view": bucket_view}
    assert_identical(_compare_with_plain_ddp(pool, run_loop, **options))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("bucket_view", [False, True])
def test_interleaved_no_sync_passes_match_plain_ddp(pool, bucket_view):
    def run_loop(ddp, rank):
        for index in range(3 * PASS_COUNT + 1):
            with ddp.no_sync() if index % 3 else contextlib.nullcontext():
                _run_pass(ddp, rank, index)

    assert_identical(_compare_with_plain_ddp(pool, run_loop, gradient_as_bucket_view=bucket_view))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("preceded_by", ["backward", "step", "forward", "no_sync"])
def test_zero_grad_discards_the_earlier_mean(pool, preceded_by, set_to_none, bucket_view):
    def run_loop(ddp, rank):
        for _ in range(2):  # DDP rebuilds its buckets after the first pass.
            ddp(1e4 * _make_input(rank, 0)).backward()
        if preceded_by == "step":
            make_sgd(ddp.parameters()).step()
        if preceded_by == "no_sync":
            with ddp.no_sync():
                _run_pass(ddp, rank, 1)
        loss = ddp(_make_input(rank, 2)) if preceded_by == "forward" else None
        ddp.zero_grad(set_to_none)
        if loss is not None:
            loss.backward()
        for index in range(3):
            _run_pass(ddp, rank, index)

    assert_identical(_compare_with_plain_ddp(pool, run_loop, gradient_as_bucket_view=bucket_view))


def _clip(ddp, index):
    nn.utils.clip_grad_norm_(ddp.parameters(), 25.0 * (index + 1))


def _unscale(ddp, index):
    for parameter in ddp.parameters():
        parameter.grad.mul_(2.0**-16 if index == 0 else 1.0)


def _replace(ddp, index):
    for parameter in ddp.parameters():
        parameter.grad = parameter.grad * 0.99


def _scale_data(ddp, index):
    for parameter in ddp.parameters():
        parameter.grad.data.mul_(0.99)


def _clip_and_step(ddp, index):
    _clip(ddp, index)
    make_sgd(ddp.parameters()).step()


def _step_one_parameter(ddp, index):
    optimizer = make_sgd([ddp.module.first])
    _clip(ddp, index)
    if index < PASS_COUNT - 1:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize(
    "modification", [_clip, _unscale, _replace, _scale_data, _clip_and_step, _step_one_parameter]
)
def test_gradient_modifications_between_passes_match_plain_ddp(pool, modification, bucket_view):
    def run_loop(ddp, rank):
        for index in range(PASS_COUNT):
            _run_pass(ddp, rank, index)
            modification(ddp, index)

    assert_identical(_compare_with_plain_ddp(pool, run_loop, gradient_as_bucket_view=bucket_view))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("takes_step", [False, True])
@pytest.mark.parametrize("modification", ["set_to_none", "zero", "negate", "permute", "one_value"])
def test_unequal_baselines_are_averaged(pool, modification, takes_step):
    def run_loop(ddp, rank):
        for index in range(2):
            _run_pass(ddp, rank, index)
        if takes_step:
            make_sgd(ddp.parameters()).step()
        # A write through .data does not increment the version counter.
        grad = ddp.module.second.grad.data
        modifications = {
            "set_to_none": lambda: ddp.zero_grad(set_to_none=True),
            "zero": lambda: ddp.zero_grad(set_to_none=False),
            "negate": grad.neg_,
            "permute": lambda: grad.copy_(grad.flip(0)),
            "one_value": lambda: grad[7].add_(1e-4),
        }
        if rank.rank == 1:
            modifications[modification]()
        _accumulate(ddp, rank)

    assert_identical(_compare_with_plain_ddp(pool, run_loop))


@parametrize_worlds("gloo:3", "nccl:3")
@pytest.mark.parametrize("divide_by_initial_size", [False, True])
def test_accumulation_after_join_matches_plain_ddp(pool, divide_by_initial_size):
    def run_loop(ddp, rank):
        with ddp.join(divide_by_initial_world_size=divide_by_initial_size):
            for index in range(3 if rank.rank == 0 else PASS_COUNT):
                _run_pass(ddp, rank, index)

    assert_identical(_compare_with_plain_ddp(pool, run_loop)[1:])


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_non_finite_gradient_persists_until_zero_grad(pool, value):
    def run_rank(rank):
        model = Vectors().to(rank.device)
        ddp = DistributedDataParallel(model)
        compress_ddp(ddp, "fp16")
        x = torch.ones(WIDTH, device=rank.device)
        x[3] = value if rank.rank == 0 else 1.0
        ddp(x).backward()
        after_first_pass = model.first.grad.clone()
        assert not after_first_pass[3].isfinite()
        for _ in range(2):
            ddp(torch.ones_like(x)).backward()
        torch.testing.assert_close(model.first.grad, after_first_pass + 2, equal_nan=True)
        ddp.zero_grad(set_to_none=False)
        ddp(torch.ones_like(x)).backward()
        assert (model.first.grad == 1).all()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("modification", [None, "scale", "zero_on_one_rank"])
def test_sparse_gradients_do_not_compound_rounding(pool, modification):
    def run_rank(rank):
        embedding = nn.Embedding(8, WIDTH, sparse=True, device=rank.device)
        ddp = DistributedDataParallel(embedding)
        compress_ddp(ddp, "fp8")
        expected = torch.zeros(8, WIDTH, device=rank.device)
        for index in range(2 * PASS_COUNT):
            x = _make_input(rank, index)
            rows = torch.tensor([0, 1 + (index + rank.rank) % 5], device=rank.device)
            (ddp(rows) * x).sum().backward()
            expected[rows] += x
            if modification == "scale":
                embedding.weight.grad.mul_(0.99)
                expected *= 0.99
            if modification == "zero_on_one_rank" and index == 2:
                rank.comm.all_reduce(expected, "none")
                if rank.rank == 1:
                    ddp.zero_grad(set_to_none=False)
                    expected.zero_()
        rank.comm.all_reduce(expected, "none")
        assert embedding.weight.grad.is_sparse
        assert compute_relative_error(embedding.weight.grad.to_dense(), expected) < TOLERANCE / 2
        return _get_gradients(embedding)

    assert_identical(pool.run(run_rank))


@parametrize_worlds("gloo:2", "nccl:2")
def test_accumulated_passes_are_compressed(pool):
    def run_rank(rank):
        ddp = DistributedDataParallel(Vectors().to(rank.device))
        hook = compress_ddp(ddp, "fp8")
        _run_pass(ddp, rank, 0)
        with TrafficCounter(hook.comm) as traffic:
            _run_pass(ddp, rank, 1)
        assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(0.26, abs=0.02)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("update", ["fused", "manual"])
def test_loop_with_zero_grad_neither_copies_nor_reads_gradients(pool, update, set_to_none):
    def count_operations(ddp, rank):
        loss = ddp(_make_input(rank, 0))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss.backward()
        return sum(event.name in ("aten::cat", "aten::any") for event in profile.events())

    def run_rank(rank):
        ddp = DistributedDataParallel(Vectors().to(rank.device))
        compress_ddp(ddp, "fp8")
        optimizer = torch.optim.Adam([ddp.module.first, ddp.module.second], fused=True)
        matrix_optimizer = make_sgd([ddp.module.matrix])
        counts = []
        for _ in range(3):
            ddp.zero_grad(set_to_none)
            counts.append(count_operations(ddp, rank))
            if update == "fused":
                optimizer.step()
                matrix_optimizer.step()
            else:
                with torch.no_grad():
                    for parameter in ddp.parameters():
                        parameter -= parameter.grad
        assert counts[1:] == [0, 0]
        assert count_operations(ddp, rank) > 0, "without zero_grad(), the gradients are copied"

    pool.run(run_rank)
