"""Unchanged training loops on N ranks give the updates of a single process on all ranks' data."""

import contextlib
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from training import (
    FORMATS,
    WORLDS,
    TrafficCounter,
    TrainingContext,
    assert_matches_single_process,
    build_model,
    build_wide_model,
    compute_relative_error,
    make_batch,
    make_sgd,
    make_wrapped_model,
    run_basic_loop,
)

from harness import parametrize_worlds


@parametrize_worlds(*WORLDS, "openmpi:2", "nccl:3", "staged_mpi:2")
def test_basic_loop_matches_single_process(pool):
    assert_matches_single_process(pool, run_basic_loop)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("compression", FORMATS)
def test_grad_holds_the_mean_after_backward(pool, compression):
    bound, wire_ratio = FORMATS[compression]

    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(
            rank, build_wide_model, compression=compression
        )
        exact = build_model(build_wide_model, rank.device).double()
        for step in range(2):  # The first reduction is measured, and the second overlaps.
            optimizer.zero_grad()
            exact.zero_grad()
            with TrafficCounter(rank.comm) as traffic:
                context.backward(model, step)
            for source in range(rank.size):
                x, y = make_batch(source, step, rank.device)
                ((exact(x.double()) - y).square().mean() / rank.size).backward()
            error = compute_relative_error(model[2].weight.grad, exact[2].weight.grad)
            assert bound / 100 < error < bound
        assert traffic.wire_bytes / traffic.raw_bytes == pytest.approx(wire_ratio, abs=0.02)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_clipping_matches_single_process(pool, set_to_none):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            model.zero_grad(set_to_none)
            context.backward(model, step)
            assert clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_overflow_on_one_rank_skips_the_step_on_all_ranks(pool, fused, clip):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters(), fused=fused, momentum=0), model)
        scaler = torch.amp.GradScaler(context.device, init_scale=256.0)

        def forward(overflows, x):
            with torch.autocast(context.device, torch.float16, cache_enabled=False):
                return model(x).float() * (1e6 if overflows else 1)

        for step in range(4):
            optimizer.zero_grad()
            forwards = [partial(forward, (step, rank) == (1, 1)) for rank in range(context.size)]
            scaler.scale(context.compute_loss(forwards, step)).backward()
            if clip:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128

    assert_matches_single_process(pool, run_loop, tolerance=1e-2)


@parametrize_worlds(*WORLDS)
def test_unused_parameter_counts_as_zero_or_stays_none(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters(), weight_decay=0.1), model)
        for step, using_ranks in enumerate([[], [1], [], [0]]):
            optimizer.zero_grad()
            context.backward(
                [partial(model, extra=rank in using_ranks) for rank in range(context.size)], step
            )
            assert (model.extra.weight.grad is not None) == bool(using_ranks)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_gradient_penalty_matches_single_process(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)

        def compute_penalized_loss(step, rank):
            x, y = make_batch(rank, step, context.device)
            loss = (model(x) - y).square().mean()
            grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
            return loss + 0.1 * sum(grad.square().sum() for grad in grads)

        for step in range(3):
            optimizer.zero_grad()
            context.backward(model, 10 + step)
            context.compute_mean(partial(compute_penalized_loss, step)).backward()
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_lbfgs_iterates_are_identical_on_all_ranks(pool):
    def train(rank, is_reference):
        model = build_model(lambda: nn.Linear(8, 4), rank.device)
        context = TrainingContext(rank, is_reference, compression="none")
        inner = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = context.wrap(inner, model)

        def closure():
            optimizer.zero_grad()
            loss = context.compute_loss(model, 0)
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)], model.weight.tolist()

    def run_rank(rank):
        losses, weight = train(rank, is_reference=False)
        assert losses == pytest.approx(train(rank, is_reference=True)[0], rel=1e-3)
        assert losses[1] < 0.8 * losses[0]
        return losses, weight

    results = pool.run(run_rank)
    assert results == [results[0]] * pool.size


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("seed", range(3))
def test_randomized_loop_matches_single_process(pool, seed):
    """Randomizes each rank's number of passes, its use of no_sync() and its layers."""

    def forward(model, layers, recompute, x):
        x = model.first(x)
        for layer in layers:
            x = (checkpoint(layer, x, use_reentrant=True) if recompute else layer(x)).tanh()
        return model.head(x)

    def run_loop(model, context):
        halves = [model.first, model.extra], [model.middle, model.head]
        optimizers = [
            context.wrap(
                make_sgd(nn.ModuleList(half).parameters(), lr=0.02, weight_decay=0.1), model
            )
            for half in halves
        ]
        generator = random.Random(seed)
        for step in range(12 if context.device == "cpu" else 4):
            model.zero_grad(set_to_none=generator.random() < 0.7)
            model.extra.requires_grad_(generator.random() < 0.8)
            for rank in range(context.size):
                for part in range(generator.randrange(4)):
                    layers = generator.choices(
                        [model.middle, model.extra], k=generator.randrange(4)
                    )
                    net = partial(forward, model, layers, generator.random() < 0.3)
                    with contextlib.ExitStack() as stack:
                        for optimizer in optimizers:
                            if generator.random() < 0.4:
                                stack.enter_context(optimizer.no_sync())
                        context.backward(
                            net, 4 * step + part, skipped_ranks=set(range(context.size)) - {rank}
                        )
            for optimizer in optimizers:
                optimizer.step()

    assert_matches_single_process(pool, run_loop, tolerance=1e-4, compression="none")
