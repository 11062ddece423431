"""Sharpness-aware minimization (SAM), which runs backward on temporarily perturbed weights."""

import contextlib
import copy

import pytest
import torch
from training import (
    Net,
    TrainingContext,
    assert_identical,
    assert_raises_without_update,
    assert_same_update,
    build_model,
    copy_weights,
    make_batch,
    make_sgd,
)

import halfwire
from harness import parametrize_worlds

RADIUS = 0.5
STEP_COUNT = 5


class Perturbation:
    """Moves the weights along their gradient by `RADIUS`."""

    @torch.no_grad()
    def __init__(self, parameters, restore_by):
        self.restore_by = restore_by
        self.targets = [
            p.data if restore_by == "subtraction through data" else p for p in parameters
        ]
        self.originals = [p.clone() for p in parameters]
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        self.offsets = [p.grad * (RADIUS / norm) for p in parameters]
        torch._foreach_add_(self.targets, self.offsets)

    @torch.no_grad()
    def restore_weights(self):
        if self.restore_by == "copy":
            for target, original in zip(self.targets, self.originals, strict=True):
                target.data = original
        else:
            torch._foreach_sub_(self.targets, self.offsets)


class Sam(torch.optim.Optimizer):
    """Without `base`, it applies plain gradient descent itself."""

    def __init__(self, parameters, base, restore_by):
        super().__init__(parameters, {})
        self.base = base
        self.restore_by = restore_by

    def first_step(self):
        self.perturbation = Perturbation(self.param_groups[0]["params"], self.restore_by)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        self.perturbation.restore_weights()
        if self.base is not None:
            self.base.step()
        else:
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad

    def step(self, closure, first_context=None):
        if first_context is not None:
            with first_context():
                closure()
        self.first_step()
        closure()
        self.second_step()


def run_backward(model, rank_index, step, device):
    x, y = make_batch(rank_index, step, device)
    (model(x) - y).square().mean().backward()


def train_reference(rank, is_local):
    model = build_model(Net, rank.device)
    for step in range(STEP_COUNT):
        replicas = [copy.deepcopy(model) for _ in range(rank.size)]
        for index, replica in enumerate(replicas):
            for source in [index] if is_local else range(rank.size):
                run_backward(replica, source, step, rank.device)
            Perturbation(list(replica.parameters()), "copy")
            replica.zero_grad()
            run_backward(replica, index, step, rank.device)
        for parameter, *copies in zip(*(m.parameters() for m in [model, *replicas]), strict=True):
            parameter.data -= 0.1 * sum(p.grad for p in copies) / rank.size
    return copy_weights(model)


def build_trainer(rank, variant, restore_by, is_local):
    """Returns the model, and a function that runs the step with a given index."""
    model = build_model(Net, rank.device)
    context = TrainingContext(rank, is_reference=False, compression="none")
    base = None if variant == "no base" else make_sgd(model.parameters(), momentum=0)
    sam = Sam(model.parameters(), base, restore_by)
    if variant.startswith("wrapped base"):
        wrapper = context.wrap(base, model)
        sam.base = wrapper
    else:
        wrapper = context.wrap(sam, model)
    optimizer = sam if variant.startswith("wrapped base") or variant == "inner" else wrapper
    first_context = wrapper.no_sync if is_local else contextlib.nullcontext

    def take_step(step):
        def closure():
            run_backward(model, rank.rank, step, rank.device)

        optimizer.zero_grad()
        if variant == "closure runs twice":
            return optimizer.step(closure, first_context)
        with first_context():
            closure()
        if not variant.endswith("two calls"):
            return optimizer.step(closure)
        optimizer.first_step()
        closure()
        optimizer.second_step()

    return model, take_step


VARIANTS = [
    "closure",
    "inner",
    "no base",
    "closure runs twice",
    "two calls",
    "wrapped base",
    "wrapped base, two calls",
]


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("restore_by", "is_local"),
    [("copy", False), ("copy", True), ("subtraction", True), ("subtraction through data", True)],
)
def test_sam_matches_the_reference(pool, variant, restore_by, is_local):
    def run_rank(rank):
        model, take_step = build_trainer(rank, variant, restore_by, is_local)
        initial = copy_weights(model)
        for step in range(STEP_COUNT):
            take_step(step)
        assert_same_update(initial, copy_weights(model), train_reference(rank, is_local), 1e-4)
        return copy_weights(model)

    assert_identical(pool.run(run_rank))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("variant", VARIANTS)
def test_weight_mismatch_raises_under_sam(pool, variant):
    def run_rank(rank):
        model, take_step = build_trainer(rank, variant, "subtraction", is_local=True)
        for step in range(3):
            take_step(step)
        with torch.no_grad():
            model.middle.bias[3] += 1e-4 * rank.rank
        with pytest.raises(halfwire.MismatchError, match="differs between rank 0 and rank 1"):
            take_step(3)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_weight_mismatch_raises_before_perturbation(pool):
    def run_rank(rank):
        model, take_step = build_trainer(rank, "closure", "copy", is_local=True)
        model.middle.bias.data.view(torch.int32)[3] ^= rank.rank
        match = "'middle.bias' differs"
        assert_raises_without_update(model, lambda: take_step(0), halfwire.MismatchError, match)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_gradient_accumulation_does_not_hide_a_one_bit_difference(pool):
    def run_rank(rank):
        model = build_model(Net, rank.device)
        context = TrainingContext(rank, is_reference=False)
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        model.middle.bias.data.view(torch.int32)[3] ^= rank.rank
        with optimizer.no_sync():
            context.backward(model, 0)
        context.backward(model, 1)
        assert_raises_without_update(model, optimizer.step, halfwire.MismatchError, "'middle.bias'")

    pool.run(run_rank)
