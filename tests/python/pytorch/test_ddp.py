"""compress_ddp with each of DDP's options, compared with a single process on all ranks' data."""

import contextlib
import copy
import pickle
import random
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import (
    BUCKET_MB,
    FORMATS,
    WORLDS,
    MixedDtypeNet,
    Net,
    SparseEmbeddingNet,
    TrafficCounter,
    TrainingContext,
    assert_identical,
    assert_matches_single_process,
    assert_same_update,
    build_model,
    build_wide_model,
    compute_relative_error,
    copy_weights,
    make_batch,
    make_sgd,
)

import halfwire
from halfwire.torch import DDPState, check_in_sync, compress_ddp, ddp_hook
from harness import parametrize_worlds


def _wrap_ddp(model, context, compression="fp16", **options):
    """Returns the model to call and the hook. The reference gets neither DDP nor a hook."""
    if context.is_reference:
        model.no_sync = contextlib.nullcontext
        return model, None
    context.init_torch()
    ddp = DistributedDataParallel(model, bucket_cap_mb=BUCKET_MB, **options)
    return ddp, compress_ddp(ddp, compression)


def _train(model, context, forwards, steps=range(3), **arguments):
    optimizer = make_sgd(model.parameters(), weight_decay=0.01)
    for step in steps:
        optimizer.zero_grad()
        context.backward(forwards, step, **arguments)
        optimizer.step()


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
)
def test_ddp_options_match_single_process(pool, option):
    def run_loop(model, context):
        ddp, _ = _wrap_ddp(model, context, **({option: True} if option else {}))
        using_ranks = {"find_unused_parameters": [1], "static_graph": []}.get(
            option, range(context.size)
        )
        _train(
            model,
            context,
            [partial(ddp, extra=rank in using_ranks) for rank in range(context.size)],
        )

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_skip_all_reduce_unused_params_matches_single_process(pool):
    class UnusedLayerNet(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(64, 64), Net())

        def forward(self, x):
            return self[1](x)

    def run_loop(model, context):
        options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
        _train(model, context, _wrap_ddp(model, context, **options)[0])

    assert_matches_single_process(pool, run_loop, UnusedLayerNet)


@parametrize_worlds(*WORLDS)
def test_no_sync_sends_nothing_and_matches_single_process(pool):
    def run_loop(model, context):
        ddp, _ = _wrap_ddp(model, context)
        optimizer = make_sgd(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            with TrafficCounter(context.comm) as traffic, ddp.no_sync():
                context.backward(ddp, 10 + step)
            assert traffic.wire_bytes == 0
            context.backward(ddp, step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("divide_by_initial_size", [True, False])
def test_join_uses_the_requested_divisor(pool, divide_by_initial_size):
    def run_loop(model, context):
        ddp, _ = _wrap_ddp(model, context)
        if not context.is_reference:
            with ddp.join(divide_by_initial_world_size=divide_by_initial_size):
                return _train(model, context, ddp, range(2 if context.ranks == [0] else 4))
        optimizer = make_sgd(model.parameters(), weight_decay=0.01)
        for step in range(4):
            optimizer.zero_grad()
            loss = context.compute_loss(model, step, skipped_ranks=[0] * (step >= 2))
            (
                loss
                if divide_by_initial_size or step < 2
                else loss * context.size / (context.size - 1)
            ).backward()
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:3", "nccl:3")
def test_subgroup_matches_single_process(pool):
    def run_rank(rank):
        group = dist.new_group([0, 2])
        if rank.rank == 1:
            return None
        reference = build_model(Net, rank.device)
        context = TrainingContext(rank, is_reference=True)
        initial = copy_weights(reference)
        context.ranks = [0, 2]
        _train(reference, context, reference)
        model = build_model(Net, rank.device)
        context = TrainingContext(rank, is_reference=False)
        ddp, hook = _wrap_ddp(model, context, process_group=group)
        with hook.comm:
            assert hook.comm.size == 2
            _train(model, context, ddp)
        assert_same_update(initial, copy_weights(model), copy_weights(reference))
        return copy_weights(model)

    assert_identical(pool.run(run_rank)[::2])


@parametrize_worlds(*WORLDS)
def test_registered_hook_interleaves_with_user_collectives(pool):
    def run_loop(model, context):
        def run_collectives(_):
            ones = torch.ones(2, 3, device=context.device)
            dist.all_reduce(ones[0])
            context.comm.all_reduce(ones[1], op="sum")
            assert (ones == context.size).all()

        forward = model
        if not context.is_reference:
            context.init_torch()
            forward = DistributedDataParallel(model, bucket_cap_mb=BUCKET_MB)
            forward.register_comm_hook(DDPState(forward, "fp16"), ddp_hook)
            model.middle.register_full_backward_pre_hook(lambda _, grads: run_collectives(grads))
        _train(model, context, forward)

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2", "nccl:2")
def test_compiled_ddp_matches_single_process(pool):
    def run_loop(model, context):
        if context.is_reference:
            return _train(model, context, model)
        compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
        compress_ddp(compiled, halfwire.Policy("fp16", {"first.bias": "none"}))
        _train(model, context, compiled)

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_channels_last_matches_single_process(pool):
    def build():
        layers = nn.Conv2d(3, 4, 3), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def run_loop(model, context):
        _train(model, context, _wrap_ddp(model, context)[0], shape=(3, 3, 3))

    assert_matches_single_process(pool, run_loop, build)


@parametrize_worlds("gloo:2", "nccl:2")
def test_sparse_gradients_match_single_process(pool):
    def run_loop(model, context):
        ddp, _ = _wrap_ddp(model, context)
        optimizer = make_sgd(model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            context.backward(ddp, step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop, SparseEmbeddingNet)


@parametrize_worlds("nccl:2")
def test_first_sparse_step_with_closure_is_deterministic(pool):
    def run_rank(rank):
        embedding = nn.Embedding(9, 4, sparse=True, device="cuda")
        deterministic_flags = []
        ddp, _ = _wrap_ddp(embedding, TrainingContext(rank, is_reference=False))
        optimizer = make_sgd(embedding.parameters(), nesterov=True)
        optimizer.register_step_post_hook(
            lambda *_: deterministic_flags.append(torch.are_deterministic_algorithms_enabled())
        )
        optimizer.step(lambda: ddp(torch.tensor([rank.rank, 2], device="cuda")).sum().backward())
        assert deterministic_flags == [True] and not torch.are_deterministic_algorithms_enabled()

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_parameter_dtypes_match_single_process(pool, dtype):
    def run_loop(model, context):
        _train(model, context, _wrap_ddp(model, context)[0])

    tolerance = 0.15 if dtype == torch.bfloat16 else 3e-3
    assert_matches_single_process(pool, run_loop, partial(MixedDtypeNet, dtype), tolerance)


@parametrize_worlds(*WORLDS)
def test_each_format_meets_error_bound_and_wire_ratio(pool):
    def run_rank(rank):
        exact = build_model(build_wide_model, rank.device)
        model = build_model(build_wide_model, rank.device)
        TrainingContext(rank, is_reference=True).backward(exact, 0)
        context = TrainingContext(rank, is_reference=False)
        ddp, hook = _wrap_ddp(model, context)
        for name, (bound, wire_ratio) in FORMATS.items():
            hook.policy.set("*", name)
            model.zero_grad()
            with TrafficCounter(hook.comm) as traffic:
                context.backward(ddp, 0)
            assert compute_relative_error(model[2].weight.grad, exact[2].weight.grad) < bound, name
            assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(wire_ratio, abs=0.02), (
                name
            )
        return {name: p.grad.cpu() for name, p in model.named_parameters()}

    assert_identical(pool.run(run_rank))


@parametrize_worlds("gloo:2")
def test_hooked_model_supports_deepcopy_and_pickle(pool):
    def run_rank(rank):
        ddp, _ = _wrap_ddp(build_wide_model(), TrainingContext(rank, is_reference=False))
        for duplicate in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
            assert_identical([copy_weights(ddp), copy_weights(duplicate)])

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_policy_selects_formats_and_report_gives_their_errors(pool):
    def run_rank(rank):
        exact = build_model(build_wide_model, rank.device)
        model = build_model(build_wide_model, rank.device)
        TrainingContext(rank, is_reference=True).backward(exact, 0)
        context = TrainingContext(rank, is_reference=False)
        ddp, hook = _wrap_ddp(model, context, halfwire.Policy("none", {"2.weight": "int8"}))
        assert hook.comm is rank.comm
        for _ in range(2):  # DDP rebuilds its buckets in between.
            model.zero_grad()
            with TrafficCounter(hook.comm) as traffic:
                context.backward(ddp, 0)
            error = compute_relative_error(model[2].weight.grad, exact[2].weight.grad)
            assert 1e-3 < error < 2e-2
            assert compute_relative_error(model[0].weight.grad, exact[0].weight.grad) < 1e-6
        assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(0.29, abs=0.02)

        first_report = hook.report().to_dict()
        assert first_report.keys() == dict(model.named_parameters()).keys()
        assert error / 2 < first_report["2.weight"]["error"] < error * 2
        context.backward(ddp, 1)
        assert hook.report().to_dict() == first_report
        hook.measure()
        context.backward(ddp, 2)
        assert hook.report().to_dict() != first_report
        return hook.report().suggest(1e-2).to_dict()

    results = pool.run(run_rank)
    assert results == [results[0]] * pool.size


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("skips_buckets", [False, True])
def test_parameter_unfrozen_after_wrapping_raises(pool, skips_buckets):
    def run_rank(rank):
        model = build_model(Net, rank.device)
        context = TrainingContext(rank, is_reference=False)
        model.first.requires_grad_(False)
        if skips_buckets:
            model.unused = nn.Parameter(torch.zeros(64, 64, device=rank.device))
        options = ("find_unused_parameters", "skip_all_reduce_unused_params")
        ddp, _ = _wrap_ddp(model, context, **dict.fromkeys(options, skips_buckets))
        _train(model, context, ddp)
        model.first.bias.requires_grad_(True)
        with pytest.raises(halfwire.HalfwireError) as exception_info:
            context.backward(ddp, 0)
        return None if exception_info.type is halfwire.PeerError else str(exception_info.value)

    # A slower rank may get a PeerError before it detects the parameter itself.
    messages = list(filter(None, pool.run(run_rank)))
    if len(messages) < pool.size:
        pool.close()  # That rank may have skipped one of DDP's collectives.
    assert messages and all("'first.bias' was unfrozen" in message for message in messages)


@parametrize_worlds("gloo:2")
def test_invalid_arguments_raise(pool):
    def run_rank(rank):
        with pytest.raises(TypeError, match="DistributedDataParallel, not Net"):
            compress_ddp(Net())
        ddp = DistributedDataParallel(Net())
        with pytest.raises(ValueError, match="module.head"):
            compress_ddp(ddp, halfwire.Policy("fp16", {"module.head.*": "none"}))
        single_rank_group, _ = dist.new_subgroups(1)
        with (
            halfwire.init(group=single_rank_group) as comm,
            pytest.raises(ValueError, match="1 ranks"),
        ):
            compress_ddp(ddp, comm=comm)

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
@pytest.mark.parametrize("gradients", ["set to None", "zeroed", "accumulated"])
def test_backward_does_not_synchronize_with_the_gpu(pool, gradients):
    def run_rank(rank):
        model = build_model(build_wide_model, rank.device)
        context = TrainingContext(rank, is_reference=False)
        ddp, _ = _wrap_ddp(model, context)
        _train(model, context, ddp)
        if gradients == "accumulated":
            context.backward(ddp, 0)  # CUDA loads a kernel at its first launch, which may block.
        else:
            model.zero_grad(set_to_none=gradients == "set to None")
        loss = context.compute_loss(ddp, 0)
        torch.cuda._sleep(2_000_000_000)
        sleep_end = torch.cuda.current_stream().record_event()
        loss.backward()
        assert not sleep_end.query()

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
@pytest.mark.parametrize("with_closure", [False, True])
def test_step_raises_after_asynchronous_reduction_failure(pool, with_closure):
    def run_rank(rank):
        model = build_model(lambda: nn.Linear(8, 4), rank.device)
        context = TrainingContext(rank, is_reference=False)
        ddp = DistributedDataParallel(model)
        hook = compress_ddp(ddp, comm=rank.connect())
        _train(model, context, ddp)
        before = copy_weights(model)
        optimizer = make_sgd(model.parameters(), weight_decay=0.01)
        hook.policy.set("*", ["fp16", "bf16"][rank.rank])
        loss = context.compute_loss(ddp, 0)
        # The signature check then completes long after backward has returned.
        torch.cuda._sleep(500_000_000)
        if not with_closure:
            loss.backward()
        with pytest.raises(halfwire.MismatchError, match="fp16.*bf16"):
            optimizer.step(loss.backward if with_closure else None)
        with pytest.raises(halfwire.MismatchError):
            optimizer.step()
        assert_identical([before, copy_weights(model)])
        hook.comm.close()
        optimizer.step()

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
def test_step_does_not_synchronize_without_wait_at_step(pool):
    def run_rank(rank):
        model = build_model(build_wide_model, rank.device)
        context = TrainingContext(rank, is_reference=False)
        ddp = DistributedDataParallel(model, bucket_cap_mb=BUCKET_MB)
        compress_ddp(ddp, wait_at_step=False)
        _train(model, context, ddp)
        model.zero_grad()
        loss = context.compute_loss(ddp, 0)
        torch.cuda._sleep(2_000_000_000)
        sleep_end = torch.cuda.current_stream().record_event()
        loss.backward()
        make_sgd(model.parameters(), weight_decay=0.01).step()
        assert not sleep_end.query()

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
@pytest.mark.parametrize("steps", [30, pytest.param(1000, marks=pytest.mark.large)])
def test_sync_batch_norm_stays_in_sync_under_random_delays(pool, steps):
    def build():
        return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))

    def run_rank(rank):
        reference = build_model(build, "cuda")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(build_model(build, "cuda"))
        context = TrainingContext(rank, is_reference=False)
        ddp, _ = _wrap_ddp(model, context, broadcast_buffers=False)
        generator = random.Random(rank.rank)

        def add_delay(*_):
            if generator.random() < 0.3:
                time.sleep(generator.uniform(0, 0.004))
            if generator.random() < 0.3:
                torch.cuda._sleep(generator.randrange(4_000_000))

        for layer in model[1:]:
            layer.register_full_backward_pre_hook(add_delay)
        context.backward(ddp, 0)
        x, y = map(
            torch.cat, zip(*(make_batch(r, 0, "cuda") for r in range(rank.size)), strict=True)
        )
        (reference(x) - y).square().mean().backward()
        assert compute_relative_error(model[0].weight.grad, reference[0].weight.grad) < 3e-3
        _train(model, context, ddp, range(steps))
        check_in_sync(model)

    pool.run(run_rank, timeout=30 + steps / 5)
