"""DistributedOptimizer on models whose gradients have an unusual dtype, layout or timing."""

import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import (
    WORLDS,
    MixedDtypeNet,
    Net,
    TrafficCounter,
    assert_identical,
    assert_matches_single_process,
    build_wide_model,
    copy_weights,
    make_sgd,
    make_wrapped_model,
    run_basic_loop,
)

from harness import parametrize_worlds


class TiedNet(Net):
    def __init__(self):
        super().__init__()
        self.extra.weight = self.middle.weight


@parametrize_worlds(*WORLDS)
def test_tied_weights_match_single_process(pool):
    assert_matches_single_process(pool, run_basic_loop, TiedNet)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("head_inside", [True, False])
def test_activation_checkpointing_matches_single_process(pool, reentrant, head_inside):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        recompute = partial(checkpoint, use_reentrant=reentrant)

        def forward(use_count, x):
            x = model.first(x)
            for _ in range(use_count):
                x = recompute(lambda x: recompute(model.middle, x).tanh(), x)
            x = model.extra(x)  # shares its weight with `middle`
            return recompute(model.head, x) if head_inside else model.head(x)

        for step, use_count in enumerate([1, 1, 3, 2]):
            optimizer.zero_grad()
            context.backward(
                [partial(forward, use_count + rank % 2) for rank in range(context.size)], step
            )
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    assert_matches_single_process(pool, run_loop, TiedNet)


@parametrize_worlds("gloo:2")
def test_reentrant_checkpoints_send_each_gradient_once(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank, build_wide_model)

        def forward_with_checkpoints(x):
            return checkpoint(model[4], checkpoint(model[1:4], model[0](x), **options), **options)

        options = {"use_reentrant": True}
        sent_bytes = []
        for forward in (forward_with_checkpoints, forward_with_checkpoints, model):
            optimizer.zero_grad()
            with TrafficCounter(rank.comm) as traffic:
                context.backward(forward, 0)
            sent_bytes.append(traffic.raw_bytes)
        assert sent_bytes[1] == sent_bytes[2]

    pool.run(run_rank)


def _build_conv_model():
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 4, 3), nn.Flatten()
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@parametrize_worlds(*WORLDS)
def test_channels_last_layout_is_preserved(pool):
    def run_loop(model, context):
        run_basic_loop(model, context, shape=(3, 5, 5))
        assert model[2].weight.grad.is_contiguous(memory_format=torch.channels_last)

    assert_matches_single_process(pool, run_loop, _build_conv_model)


@parametrize_worlds(*WORLDS)
def test_gradient_strides_may_differ_between_ranks(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        weight = model.middle.weight
        for step in range(3):
            optimizer.zero_grad()
            (grad,) = torch.autograd.grad(context.compute_loss(model, step), weight)
            layouts = grad.t().contiguous().t(), grad.repeat_interleave(2, dim=1)[:, ::2], grad
            assigned = layouts[context.ranks[0] % 3]
            weight.grad = assigned
            optimizer.step()
            assert weight.grad is assigned

    assert_matches_single_process(pool, run_loop)


class AliasedGradientNet(Net):
    """Autograd gives both offsets, and the layer before them, the same gradient buffer."""

    def __init__(self):
        super().__init__()
        self.offsets = nn.ParameterList(torch.randn(6 * 32) for _ in range(2))

    def forward(self, x):
        x = self.first(x).tanh() + self.offsets[0].view(6, 32) + self.offsets[1].view(6, 32)
        return self.head(x.tanh())


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("bucket_mb", [1e-4, 1])
def test_aliased_gradients_match_single_process(pool, bucket_mb):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for offset in model.offsets if context.is_reference else ():
            offset.register_hook(torch.clone)
        for step in range(3):
            optimizer.zero_grad()
            context.backward(model, step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop, AliasedGradientNet, bucket_mb=bucket_mb)


@parametrize_worlds(*WORLDS)
def test_flat_gradient_buffer_is_averaged_in_place(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        sizes = [p.numel() for p in model.parameters()]
        flat = torch.zeros(sum(sizes), device=context.device)
        for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        for step in range(3):
            flat.zero_()
            context.backward(model, step)
            context.backward(model, 10 + step)
            flat /= flat.norm()
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_parameter_dtypes_match_single_process(pool, dtype):
    # In bf16 the weights' own rounding is most of the difference.
    tolerance = 0.15 if dtype == torch.bfloat16 else 3e-3
    assert_matches_single_process(pool, run_basic_loop, partial(MixedDtypeNet, dtype), tolerance)


class CpuGpuNet(Net):
    sets_own_devices = True

    def __init__(self):
        super().__init__()
        self.first.cuda()
        self.head.cuda()

    def forward(self, x):
        return self.head(self.middle(self.first(x).cpu().tanh()).cuda())


@parametrize_worlds("nccl:2", "staged_mpi:2")
def test_mixed_cpu_and_gpu_parameters_match_single_process(pool):
    assert_matches_single_process(pool, run_basic_loop, CpuGpuNet)


@parametrize_worlds("nccl:2", "staged_mpi:2")
def test_reduction_waits_for_gradients_on_side_stream(pool):
    def train(rank, side_stream):
        model, optimizer, context = make_wrapped_model(
            rank, build_wide_model, bucket_mb=1, accumulate="f32"
        )

        def add_delay(_):
            torch.cuda._sleep(20_000_000)
            for size in (384, 384 * 384):  # the sizes of the gradients
                torch.full((size,), torch.nan, device="cuda")

        def forward(x):
            x = model[:2](x)
            if side_stream is None:
                return model[2:](x)
            main_stream = torch.cuda.current_stream()
            side_stream.wait_stream(main_stream)
            with torch.cuda.stream(side_stream):
                x.record_stream(side_stream)
                x = model[2](x)
                x.register_hook(add_delay)
            main_stream.wait_stream(side_stream)
            x.record_stream(main_stream)
            return model[3:](x)

        for step in range(4):
            optimizer.zero_grad()
            context.backward(forward, step)
            context.backward(forward, 10 + step)
            if side_stream is None:
                torch.cuda.synchronize()
            else:
                time.sleep(0.01 * rank.rank)
            optimizer.step()
        return copy_weights(model)

    def run_rank(rank):
        delayed = train(rank, torch.cuda.Stream())
        assert_identical([delayed, train(rank, None)])
        return delayed

    assert_identical(pool.run(run_rank))
