"""Which wrapper averages a parameter: partial, multiple, replaced and freed optimizers."""

import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from training import WORLDS, Net, assert_matches_single_process, make_batch, make_sgd

import halfwire
from harness import parametrize_worlds


@parametrize_worlds("gloo:2", "mpich:3")
@pytest.mark.parametrize("body_optimizer", ["no optimizer", "a plain optimizer", "a later wrapper"])
def test_model_parameters_outside_the_optimizer_are_averaged(pool, body_optimizer):
    def run_loop(model, context):
        optimizers = [context.wrap(make_sgd(model.head.parameters()), model)]
        body = nn.ModuleList([model.first, model.middle, model.extra])
        if body_optimizer == "a plain optimizer":
            optimizers.append(make_sgd(body.parameters()))
        for step in range(4):
            has_later_wrapper = body_optimizer == "a later wrapper" and step in (1, 2)
            wrapper = (
                [context.wrap(make_sgd(body.parameters()), model)] if has_later_wrapper else []
            )
            model.zero_grad()
            context.backward(model, step)
            clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in optimizers + wrapper:
                optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("unfrozen_layer", ["first", "head"])
def test_unfrozen_parameter_of_unwrapped_optimizer_is_averaged(pool, unfrozen_layer):
    def run_loop(model, context):
        layer = getattr(model, unfrozen_layer).requires_grad_(False)
        wrapper = context.wrap(make_sgd(p for p in model.parameters() if p.requires_grad), model)
        plain = make_sgd(layer.parameters())
        for step in range(5):
            layer.requires_grad_(step >= 3)
            model.zero_grad()
            context.backward(model, step)
            clip_grad_norm_(model.parameters(), 0.1)
            plain.step()
            wrapper.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_no_sync_does_not_affect_other_wrappers(pool):
    def run_loop(model, context):
        body = nn.ModuleList([model.first, model.middle, model.extra])
        optimizers = [
            context.wrap(make_sgd(part.parameters()), model) for part in (model.head, body)
        ]
        for step in range(3):
            model.zero_grad()
            with optimizers[0].no_sync():
                context.backward(model, step)
            clip_grad_norm_(body.parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2", "mpich:3")
@pytest.mark.parametrize("with_closure", [False, True])
def test_inner_optimizer_averages_after_wrapper_is_freed(pool, with_closure):
    def run_loop(model, context):
        optimizer = make_sgd(model.parameters())
        context.wrap(optimizer, model)
        gc.collect()
        for step in range(3):
            optimizer.zero_grad()
            backward = partial(context.backward, model, step, skipped_ranks=[step])
            optimizer.step(backward if with_closure else backward())

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
@pytest.mark.parametrize("shared_object", ["optimizer", "parameters on another communicator"])
def test_newer_wrapper_replaces_older_one(pool, shared_object):
    def run_loop(model, context):
        inner = make_sgd(model.parameters())
        older = context.wrap(inner, model)
        if shared_object != "optimizer":
            inner = make_sgd(model.parameters())
            context.comm = context.connect()
        optimizer = context.wrap(inner, model)
        for step in range(3):
            optimizer.zero_grad()
            context.backward(model, step)
            optimizer.step()
        if not context.is_reference:
            with pytest.raises(halfwire.HalfwireError, match="newer"):
                older.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_steps_inside_backward_match_single_process(pool):
    def run_loop(model, context):
        optimizers = {p: context.wrap(make_sgd([p]), model) for p in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        hooks = [p.register_post_accumulate_grad_hook(step) for p in model.parameters()]
        for step_index in range(3):
            rows = (make_batch(rank, step_index, "cpu") for rank in context.ranks)
            x, y = map(torch.cat, zip(*rows, strict=True))
            (model(x) - y).square().mean().backward()
        for hook in hooks:
            hook.remove()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_gan_matches_single_process(pool):
    def build():
        return nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.Tanh()), Net()])

    def run_loop(model, context):
        generator, critic = model
        optimizers = [context.wrap(make_sgd(part.parameters()), part) for part in model]
        for step in range(3):
            optimizers[1].zero_grad()
            context.backward(critic, step)
            context.backward(lambda x: -critic(generator(x).detach()), step)
            optimizers[1].step()
            optimizers[0].zero_grad()
            context.backward(lambda x: critic(generator(x)), step, skipped_ranks=[1] * (step == 1))
            optimizers[0].step()

    assert_matches_single_process(pool, run_loop, build)


@parametrize_worlds(*WORLDS)
def test_two_optimizers_share_one_backward(pool):
    def run_loop(model, context):
        # The optimizers share `middle`, and only rank 0 uses `extra`.
        parts = [model.first, model.middle, model.head], [model.middle, model.extra]
        optimizers = [
            context.wrap(make_sgd(nn.ModuleList(part).parameters()), model) for part in parts
        ]
        for step in range(3):
            model.zero_grad()
            forwards = [partial(model, extra=rank == 0) for rank in range(context.size)]
            context.backward(forwards, step, skipped_ranks=[1] * (step == 2))
            for optimizer in optimizers:
                optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_replaced_optimizer_may_be_freed_at_different_times(pool):
    def run_loop(model, context):
        retained = []
        for phase in range(3):
            optimizer = context.wrap(make_sgd(model.parameters()), model)
            if context.ranks == [1]:
                retained.append(optimizer)
            for step in range(2):
                optimizer.zero_grad()
                context.backward(model, 2 * phase + step)
                optimizer.step()

    assert_matches_single_process(pool, run_loop)
