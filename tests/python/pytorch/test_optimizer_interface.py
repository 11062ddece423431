"""DistributedOptimizer's interface: schedulers, checkpoints, policies, reports and arguments."""

import copy
import gc
import io
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from training import (
    WORLDS,
    Net,
    TrafficCounter,
    TrainingContext,
    assert_identical,
    assert_matches_single_process,
    build_model,
    build_wide_model,
    compute_relative_error,
    copy_weights,
    make_sgd,
    make_wrapped_model,
    run_basic_loop,
)

import halfwire
from halfwire.torch import DistributedOptimizer, check_in_sync
from halfwire.torch._optimizer.buckets import split_into_buckets
from harness import parametrize_worlds


def _run_steps(model, optimizer, context, steps):
    for step in steps:
        optimizer.zero_grad()
        context.backward(model, step)
        optimizer.step()


def _save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@parametrize_worlds(*WORLDS)
def test_wrapping_broadcasts_parameters_and_buffers(pool):
    def run_rank(rank):
        model = build_model(lambda: nn.Sequential(Net(), nn.BatchNorm1d(4)), rank.device, rank.rank)
        model[0].first.requires_grad_(False)
        model[1].running_mean += 1 + rank.rank
        model[1].num_batches_tracked += 1 + rank.rank
        model.register_buffer("expanded", torch.full((1,), rank.rank, device=rank.device).expand(5))
        model.register_buffer("view", model[1].running_mean[1:])
        with torch.inference_mode():
            model.register_buffer("cached", torch.full((2,), rank.rank, device=rank.device))
        model[0].head.bias.data.fill_(-0.0 if rank.rank else 0.0)
        before = {name: value.cpu().clone() for name, value in model.state_dict().items()}
        DistributedOptimizer(make_sgd(model[0].head.parameters()), model)
        check_in_sync(model)
        return before, {name: value.cpu() for name, value in model.state_dict().items()}

    results = pool.run(run_rank)
    assert_identical([results[0][0], *(after for _, after in results)])


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("created", ["before", "after"])
def test_scheduler_matches_single_process(pool, created):
    def run_loop(model, context):
        inner = make_sgd(model.parameters())
        if created == "before":
            scheduler = OneCycleLR(inner, 0.2, total_steps=6)
        optimizer = context.wrap(inner, model)
        if created == "after":
            scheduler = OneCycleLR(optimizer, 0.2, total_steps=6)
        assert isinstance(optimizer, torch.optim.Optimizer)
        for step in range(4):
            _run_steps(model, optimizer, context, [step])
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())

    assert_matches_single_process(pool, run_loop)


class ThirdPartyOptimizer(torch.optim.Optimizer):
    """An optimizer with custom arguments, attributes and methods."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.rate = 1.0

    @torch.no_grad()
    def step(self, closure=None, factor=1.0):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.rate * factor * parameter.grad
        return "stepped"

    def halve_rate(self):
        self.rate /= 2


@parametrize_worlds("gloo:2")
def test_third_party_optimizer_attributes_are_forwarded(pool):
    def run_loop(model, context):
        optimizer = context.wrap(ThirdPartyOptimizer(model.parameters()), model.named_parameters())
        hook_calls = []
        optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))
        optimizer.rate = 0.4
        for step in range(3):
            optimizer.zero_grad()
            context.backward(model, step)
            assert optimizer.step(factor=0.5) == "stepped"
            optimizer.halve_rate()
        assert (optimizer.rate, len(hook_calls)) == (0.05, 3)

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_parameter_outside_the_model_is_averaged(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model.first)
        _run_steps(model, optimizer, context, range(3))

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS, "nccl:3")
@pytest.mark.parametrize("compression", ["fp16", "int4"])
@pytest.mark.parametrize("loaded_on", ["all ranks", "rank 0"])
def test_resumed_run_is_bit_identical(pool, compression, loaded_on):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(
            rank, make_optimizer=torch.optim.Adam, compression=compression
        )
        _run_steps(model, optimizer, context, range(3))
        saved = _save_and_load(
            [model.state_dict(), optimizer.state_dict(), rank.comm.rounding_counter]
        )
        _run_steps(model, optimizer, context, range(3, 6))

        resumed, optimizer, context = make_wrapped_model(
            rank, make_optimizer=torch.optim.Adam, compression=compression
        )
        if loaded_on == "all ranks" or rank.rank == 0:
            resumed.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            rank.comm.rounding_counter = saved[2]
        if loaded_on == "rank 0":
            optimizer.broadcast_state()
        _run_steps(resumed, optimizer, context, range(3, 6))
        assert_identical([copy_weights(model), copy_weights(resumed)])
        return copy_weights(resumed)

    assert_identical(pool.run(run_rank))


@parametrize_worlds("gloo:2")
def test_broadcast_state_sends_arbitrary_objects_from_nonzero_root(pool):
    def run_rank(rank):
        _, optimizer, _ = make_wrapped_model(rank)
        optimizer.param_groups[0]["lr"] = np.linspace(0.1, 0.2, 2)[rank.rank]
        optimizer.broadcast_state(root=1)
        return optimizer.param_groups[0]["lr"]

    assert pool.run(run_rank) == [0.2, 0.2]


@parametrize_worlds("gloo:2")
def test_state_dict_is_compatible_with_unwrapped_optimizer(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        _run_steps(model, optimizer, context, range(2))
        plain = make_sgd(model.parameters(), lr=9)
        plain.load_state_dict(_save_and_load(optimizer.state_dict()))
        optimizer = context.wrap(make_sgd(model.parameters(), lr=9), model)
        optimizer.load_state_dict(_save_and_load(plain.state_dict()))
        _run_steps(model, optimizer, context, range(2, 4))

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_results_are_independent_of_bucket_size(pool):
    def run_rank(rank):
        results = []
        for bucket_mb in (1e-4, 25):
            model = build_model(Net, rank.device)
            rank.comm.rounding_counter = 5
            run_basic_loop(
                model,
                TrainingContext(rank, is_reference=False, compression="int4", bucket_mb=bucket_mb),
            )
            assert rank.comm.rounding_counter == 5 + 3
            results.append(copy_weights(model))
        assert_identical(results)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_policy_change_applies_to_next_step(pool):
    def run_rank(rank):
        policy = halfwire.Policy("fp16", {"*.bias": "none"})
        model, optimizer, context = make_wrapped_model(rank, build_wide_model, compression=policy)
        for name, wire_ratio in [("fp16", 0.5), ("int8", 0.27), ("none", 1)]:
            policy.set("2.weight", name)
            _run_steps(model, optimizer, context, [0])
            with TrafficCounter(rank.comm) as traffic:
                context.backward(model, 0)
            optimizer.step()
            assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(wire_ratio, abs=0.03)
        policy.set("heda.*", "int8")
        with pytest.raises(ValueError, match="heda"):
            context.backward(model, 0)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_report_gives_measured_errors_on_all_ranks(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank, build_wide_model, compression="int8")
        with pytest.raises(halfwire.HalfwireError, match="no report"):
            optimizer.report()
        exact = copy.deepcopy(model)
        TrainingContext(rank, is_reference=True).backward(exact, 0)
        context.backward(model, 0)
        first_report = optimizer.report().to_dict()
        assert first_report.keys() == dict(model.named_parameters()).keys()
        error = compute_relative_error(model[2].weight.grad, exact[2].weight.grad)
        assert error / 2 < first_report["2.weight"]["error"] < error * 2
        assert sum(row["share"] for row in first_report.values()) == pytest.approx(1)

        _run_steps(model, optimizer, context, [1])
        assert optimizer.report().to_dict() == first_report
        if rank.rank == 1:
            optimizer.measure()
        _run_steps(model, optimizer, context, [2])
        assert optimizer.report().to_dict() != first_report

        optimizer.policy.set("2.weight", "bf16")
        assert optimizer.report().to_dict()["2.weight"]["format"] == "bf16"
        assert "2.weight" in str(optimizer.report())
        suggested = optimizer.report().suggest(tolerance=1e-3)
        assert suggested.get("2.weight") == "fp16"
        return optimizer.report().to_dict(), suggested.to_dict()

    results = pool.run(run_rank)
    assert results == [results[0]] * pool.size


@parametrize_worlds("gloo:2")
def test_report_skips_overflowed_step(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank, build_wide_model)
        (context.compute_loss(model, 0) * torch.inf).backward()
        _run_steps(model, optimizer, context, [1])
        assert 1e-4 < optimizer.report().to_dict()["2.weight"]["error"] < 6e-4

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_freed_wrapper_releases_the_model(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)
        _run_steps(model, optimizer, context, [0])
        del optimizer
        gc.collect()
        if rank.rank == 0:
            context.backward(model, 1)
        parameter = weakref.ref(model.head.weight)
        del model
        gc.collect()
        assert parameter() is None

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_model_that_references_its_optimizer_is_freed(pool):
    def run_rank(rank):
        model, model.optimizer, context = make_wrapped_model(rank)
        _run_steps(model, model.optimizer, context, [0])
        parameter = weakref.ref(model.head.weight)
        del model
        gc.collect()
        gc.collect()
        assert parameter() is None

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_invalid_arguments_raise(pool):
    def run_rank(rank):
        model = Net()
        inner = make_sgd(model.parameters())
        lazy = nn.LazyLinear(3)
        ddp = nn.parallel.DistributedDataParallel(Net())
        duplicate_names = [("w", model.head.weight), ("w", model.head.bias)]
        for error, match, arguments in [
            (TypeError, "torch optimizer", (model, inner)),
            (TypeError, "named_parameters", (inner, model.parameters())),
            (TypeError, "named_parameters", (inner, None)),
            (ValueError, "no parameters", (inner, iter([]))),
            (ValueError, "two parameters are named 'w'", (inner, duplicate_names)),
            (ValueError, "fp17.*fp16", (inner, model, "fp17")),
            (ValueError, "tail", (inner, model, halfwire.Policy("fp16", {"tail.*": "none"}))),
            (TypeError, "halfwire.init", (inner, model, "fp16", torch.distributed.group.WORLD)),
            (ValueError, "sometimes", (inner, model, "fp16", None, "sometimes")),
            (ValueError, "wire", (inner, model, "fp16", None, "wire")),
            (ValueError, "'weight' has no values", (make_sgd(lazy.parameters()), lazy)),
            (ValueError, "compress_ddp", (make_sgd(ddp.parameters()), ddp)),
        ]:
            with pytest.raises(error, match=match):
                DistributedOptimizer(*arguments)
        with pytest.raises(ValueError, match="bucket_mb"):
            DistributedOptimizer(inner, model, bucket_mb=0)
        optimizer = DistributedOptimizer(inner, model)
        assert optimizer.comm is rank.comm
        with pytest.raises(ValueError, match="already"):
            DistributedOptimizer(optimizer, model)
        with pytest.raises(TypeError, match="state_dict"):
            copy.deepcopy(optimizer)

    pool.run(run_rank)


def test_buckets_respect_limit_and_first_and_last_are_small():
    def get_bucket_sizes(sizes):
        buckets = split_into_buckets(sizes, lambda size: torch.empty(size, dtype=torch.uint8), 64)
        assert sum(buckets, []) == sizes
        return list(map(sum, buckets))

    assert get_bucket_sizes([2] * 100) == [16, 64, 64, 40, 16]
    assert get_bucket_sizes([30] * 5 + [100, 1]) == [30, 60, 60, 100, 1]
    assert get_bucket_sizes([1, 64] * 3) == [65] * 3
    assert get_bucket_sizes([1, 1, 1]) == [3]
