"""A rank without a batch gets the correct update, or all ranks raise before they update."""

import contextlib
import itertools
from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from training import (
    WORLDS,
    assert_matches_single_process,
    assert_raises_without_update,
    make_scalars,
    make_sgd,
)

import halfwire
from halfwire.torch import DistributedOptimizer
from harness import parametrize_worlds

# Each changes rank 1's local gradient of 3. Only "scale" changes the mean of 0.25.
MODIFICATIONS = {
    "clip norm": lambda p: clip_grad_norm_([p], 1.0),
    "clip value": lambda p: clip_grad_value_([p], 1.0),
    "clip if large": lambda p: p.grad.div_(p.grad.norm()) if p.grad.norm() > 1 else None,
    "clamp through data": lambda p: p.grad.data.clamp_(-1, 1),
    "clamp out of place": lambda p: setattr(p, "grad", p.grad.clamp(-1, 1)),
    "replace data": lambda p: setattr(p.grad, "data", p.grad.clamp(-1, 1)),
    "zero if large": lambda p: p.grad.mul_(p.grad.abs() < 1),
    "scale": lambda p: p.grad.div_(2),
}


def accumulate_and_skip_on_rank_1(rank):
    model = make_scalars(rank.device, weight=0)
    optimizer = DistributedOptimizer(make_sgd(model.parameters(), lr=1.0), model, "none", rank.comm)
    with optimizer.no_sync():
        (model.weight * (-1.0, 3.0)[rank.rank]).backward()

    def run_last_backward():
        if rank.rank == 0:
            (model.weight * -1.5).backward()

    return model, optimizer, run_last_backward


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modifying_local_gradient_raises_on_all_ranks(pool, modification):
    def run_rank(rank):
        model, optimizer, run_last_backward = accumulate_and_skip_on_rank_1(rank)

        def step():
            run_last_backward()
            MODIFICATIONS[modification](model.weight)
            optimizer.step()

        match = r"'weight'.*synchronize\(\)"
        assert_raises_without_update(model, step, halfwire.MismatchError, match)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modification_after_synchronize_applies_to_the_mean(pool, modification):
    def run_rank(rank):
        model, optimizer, run_last_backward = accumulate_and_skip_on_rank_1(rank)
        run_last_backward()
        optimizer.synchronize()
        MODIFICATIONS[modification](model.weight)
        optimizer.step()
        assert model.weight.item() == (-0.125 if modification == "scale" else -0.25)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_synchronize_after_modification_raises_on_all_ranks(pool):
    def run_rank(rank):
        model, optimizer, run_last_backward = accumulate_and_skip_on_rank_1(rank)
        with pytest.raises(halfwire.MismatchError, match="local gradient of 'weight'"):
            run_last_backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.synchronize()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_modification_inside_no_sync_is_local(pool):
    def run_rank(rank):
        model, optimizer, run_last_backward = accumulate_and_skip_on_rank_1(rank)
        with optimizer.no_sync():
            model.weight.sum().backward()
            clip_grad_value_(model.parameters(), 1.0)
        run_last_backward()
        optimizer.step()
        assert model.weight.item() == 0.25

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_clipping_an_assigned_gradient_raises_on_all_ranks(pool):
    def run_rank(rank):
        model = make_scalars(rank.device, weight=0)
        optimizer = DistributedOptimizer(make_sgd(model.parameters()), model, "none", rank.comm)
        if rank.rank == 0:
            (model.weight * -2.5).backward()
        else:
            model.weight.grad = torch.full_like(model.weight, 3.0)
        clip_grad_norm_(model.parameters(), 1.0)
        assert_raises_without_update(model, optimizer.step, halfwire.MismatchError, "'weight'")

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("foreach", [False, True])
def test_zeroed_gradients_with_skipped_batch_match_single_process(pool, foreach):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters(), lr=0.02, foreach=foreach), model)
        contexts = (contextlib.nullcontext, optimizer.no_sync)
        cases = itertools.product(contexts, [False, True], contexts, [False, True])
        for step, (first_context, takes_step, second_context, synchronizes) in enumerate(cases):
            with first_context():
                context.backward(model, 100 + step)
            if takes_step:
                optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            with second_context():
                context.backward(model, step, skipped_ranks=[step % context.size])
            if synchronizes:
                optimizer.synchronize()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    assert_matches_single_process(pool, run_loop, tolerance=1e-4, compression="none")


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("synchronize", ["no rank", "skipping rank", "all ranks"])
def test_skipped_backward_counts_as_zero(pool, synchronize):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step, skipped_ranks in enumerate([[1], [], [0], range(context.size), [1]]):
            optimizer.zero_grad()
            context.backward(model, step, skipped_ranks)
            if synchronize == "all ranks" or (
                synchronize != "no rank" and context.ranks[0] in skipped_ranks
            ):
                optimizer.synchronize()
            if synchronize != "no rank":
                clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_skipped_backward_counts_as_zero_under_grad_scaler(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        scaler = torch.amp.GradScaler(context.device, init_scale=256.0)
        for step, skipped_ranks in enumerate([[], [1], [0]]):
            optimizer.zero_grad()
            if (loss := context.compute_loss(model, step, skipped_ranks)) is not None:
                scaler.scale(loss).backward()
            optimizer.synchronize()
            scaler.step(optimizer)
            scaler.update()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_skipped_backward_counts_as_zero_after_discarded_or_no_sync_pass(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(2):
            context.backward(model, 10 + step)
            model.zero_grad(set_to_none=False)
            if step:
                with optimizer.no_sync():
                    context.backward(model, 20)
            context.backward(model, step, skipped_ranks=[1])
            optimizer.synchronize()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_closure_may_skip_backward_on_one_rank(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)

        def closure(step):
            optimizer.zero_grad()
            loss = context.compute_loss(model, step, skipped_ranks=[1])
            if loss is not None:
                loss.backward()
            return loss

        for step in range(3):
            optimizer.step(closure=partial(closure, step))

    assert_matches_single_process(pool, run_loop)
