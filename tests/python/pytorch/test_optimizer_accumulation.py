"""DistributedOptimizer with several backward passes per step, with and without no_sync()."""

import contextlib
from functools import partial

import pytest
from torch.nn.utils import clip_grad_norm_
from training import (
    WORLDS,
    TrafficCounter,
    assert_matches_single_process,
    build_wide_model,
    make_sgd,
    make_wrapped_model,
)

from harness import parametrize_worlds


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("no_sync_count", [0, 2, 3], ids=["none", "all but the last", "all"])
def test_accumulation_matches_single_process(pool, no_sync_count):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            for micro_batch in range(3):
                with (
                    optimizer.no_sync() if micro_batch < no_sync_count else contextlib.nullcontext()
                ):
                    context.backward(partial(model, extra=micro_batch == 0), 3 * step + micro_batch)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_no_sync_reduces_once_per_step(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank, build_wide_model)

        def run_step(no_sync_count):
            with TrafficCounter(rank.comm) as traffic:
                optimizer.zero_grad()
                for micro_batch in range(no_sync_count):
                    with optimizer.no_sync():
                        context.backward(model, micro_batch)
                context.backward(model, 9)
                optimizer.synchronize()
                clip_grad_norm_(model.parameters(), 0.1)
                optimizer.synchronize()
                optimizer.step()
            return traffic.raw_bytes

        for _ in range(2):
            run_step(0)
        assert run_step(0) == run_step(3)
        size = sum(p.nbytes for p in model.parameters())
        assert run_step(0) < 1.1 * size * 2 * (rank.size - 1) / rank.size

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_accumulation_does_not_compound_rounding(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for micro_batch in range(128):
            context.backward(model, micro_batch)
        optimizer.step()

    # Rounding the running sum again after each part gives 2e-2.
    assert_matches_single_process(pool, run_loop, tolerance=3e-3, compression="bf16", bucket_mb=1)


@parametrize_worlds(*WORLDS)
def test_batch_counts_may_differ_between_ranks(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            for micro_batch in range(3):
                context.backward(
                    model,
                    3 * step + micro_batch,
                    skipped_ranks=[step % context.size] * (micro_batch > 0),
                )
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_discarded_backward_does_not_affect_the_update(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            context.backward(model, 10 + step)
            model.zero_grad(set_to_none=step != 1)
            context.backward(model, step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)
