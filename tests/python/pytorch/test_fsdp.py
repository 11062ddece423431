"""compress_fsdp, compared with a single process on all ranks' data."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from training import (
    FORMATS,
    WORLDS,
    Net,
    TrafficCounter,
    TrainingContext,
    assert_identical,
    assert_same_update,
    build_model,
    build_wide_model,
    compute_relative_error,
    copy_weights,
    make_sgd,
)

import halfwire
from halfwire.torch import DistributedOptimizer, compress_fsdp
from harness import parametrize_worlds


def _make_sharded_model(rank, build=build_wide_model, shape=None, **options):
    rank.init_torch()
    names = ("replicate", "shard") if shape else ("shard",)
    mesh = init_device_mesh(rank.device, shape or (rank.size,), mesh_dim_names=names)
    model = build_model(build, rank.device)
    for module in [*list(model.children())[2:3], model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def _train(model, context, factor=1, accumulate=False):
    optimizer = make_sgd(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        for micro_batch in range(1 + accumulate):
            if isinstance(model, FSDPModule):
                model.set_requires_gradient_sync(micro_batch == accumulate)
            (context.compute_loss(model, 10 * micro_batch + step) * factor).backward()
        optimizer.step()


def _compare_with_reference(
    rank, model, build=build_wide_model, factor=1, tolerance=3e-3, accumulate=False
):
    reference = build_model(build, rank.device)
    initial = copy_weights(reference)
    _train(reference, TrainingContext(rank, is_reference=True), factor, accumulate)
    _train(model, TrainingContext(rank, is_reference=False), accumulate=accumulate)
    trained = {name: p.full_tensor().detach().cpu() for name, p in model.named_parameters()}
    assert_same_update(initial, trained, copy_weights(reference), tolerance)
    return trained


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("accumulate", [False, True])
def test_every_sharded_module_is_compressed(pool, accumulate):
    def run_rank(rank):
        model = _make_sharded_model(rank)
        hook = compress_fsdp(model)
        assert hook.comm is rank.comm
        with TrafficCounter(hook.comm) as traffic:
            _compare_with_reference(rank, model, accumulate=accumulate)
        expected_bytes = 3 * sum(p.numel() * 4 for p in model.parameters()) * (1 - 1 / rank.size)
        assert traffic.raw_bytes == pytest.approx(expected_bytes, rel=0.02)
        assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(0.5, abs=0.01)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_each_format_meets_error_bound_and_wire_ratio(pool):
    def run_rank(rank):
        exact = build_model(build_wide_model, rank.device)
        model = _make_sharded_model(rank)
        TrainingContext(rank, is_reference=True).backward(exact, 0)
        hook = compress_fsdp(model)
        for name, (bound, wire_ratio) in FORMATS.items():
            hook.policy.set("*", name)
            model.zero_grad()
            with TrafficCounter(hook.comm) as traffic:
                TrainingContext(rank, is_reference=False).backward(model, 0)
            grad = model[2].weight.grad.full_tensor()
            assert compute_relative_error(grad, exact[2].weight.grad) < bound, name
            assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(wire_ratio, abs=0.02), (
                name
            )

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("force_sum", [False, True])
@pytest.mark.parametrize("divisor", [None, 5])
def test_gradient_divide_factor_is_applied(pool, divisor, force_sum):
    def run_rank(rank):
        model = _make_sharded_model(rank, Net)
        compress_fsdp(model)
        for module in (model, model.extra):
            module.set_force_sum_reduction_for_comms(force_sum)
            if divisor:
                module.set_gradient_divide_factor(divisor)
        _compare_with_reference(rank, model, Net, factor=rank.size / (divisor or rank.size))

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_matches_single_process(pool, reduce_dtype):
    def run_rank(rank):
        model = _make_sharded_model(
            rank, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
        )
        compress_fsdp(model, "int8")
        _compare_with_reference(rank, model, tolerance=5e-2)

    pool.run(run_rank)


@parametrize_worlds("gloo:4", "nccl:4")
@pytest.mark.parametrize("divisor", [None, 5])
def test_hybrid_sharding_is_compressed_and_matches_single_process(pool, divisor):
    def run_rank(rank):
        model = _make_sharded_model(rank, shape=(2, 2))
        hook = compress_fsdp(model)
        for module in (model, model[2]) if divisor else ():
            module.set_gradient_divide_factor(divisor)
        trained = _compare_with_reference(rank, model, factor=4 / (divisor or 4))
        assert (hook.replica_comm is not None) == hasattr(model, "set_custom_all_reduce")
        for comm in filter(None, (hook.comm, hook.replica_comm)):
            with comm:
                assert comm.size == 2
                assert comm.stats().wire_bytes < 0.52 * comm.stats().raw_bytes
        return trained

    assert_identical(pool.run(run_rank, timeout=90))


@parametrize_worlds("gloo:2")
def test_policy_change_applies_to_next_step(pool):
    def run_rank(rank):
        model = _make_sharded_model(rank)
        hook = compress_fsdp(model, halfwire.Policy("none", {"2.*": "int8"}))
        for name, wire_ratio in [("int8", 0.29), ("bf16", 0.52)]:
            hook.policy.set("2.*", name)
            with TrafficCounter(hook.comm) as traffic:
                TrainingContext(rank, is_reference=False).backward(model, 0)
            assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(wire_ratio, abs=0.02)

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
def test_asynchronous_failure_leaves_zero_gradients(pool):
    def run_rank(rank):
        model = _make_sharded_model(rank, lambda: nn.Linear(8, 4))
        hook = compress_fsdp(model, comm=rank.connect(), wait_at_step=False)
        hook.policy.set("*", ["fp16", "bf16"][rank.rank])
        loss = TrainingContext(rank, is_reference=False).compute_loss(model, 0)
        # In this mode, torch fills uninitialised tensors with NaN.
        torch.set_deterministic_debug_mode("warn")
        try:
            loss.backward()
        finally:
            torch.set_deterministic_debug_mode("default")
        with pytest.raises(halfwire.MismatchError, match="fp16.*bf16"):
            hook.comm.wait()
        assert not any(p.grad.to_local().any() for p in model.parameters())

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_invalid_arguments_raise(pool):
    def run_rank(rank):
        with pytest.raises(ValueError, match="fully_shard"):
            compress_fsdp(nn.Linear(2, 2))
        model = _make_sharded_model(rank)
        with pytest.raises(TypeError, match="compress_fsdp"):
            DistributedOptimizer(make_sgd(model.parameters()), model)

    pool.run(run_rank)
