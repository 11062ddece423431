"""DistributedOptimizer with sparse gradients."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from training import WORLDS, SparseEmbeddingNet, assert_matches_single_process, make_sgd

from halfwire.torch import DistributedOptimizer, _sparse_updates
from harness import parametrize_worlds, run_job


@parametrize_worlds(*WORLDS, "nccl:3")
def test_sparse_gradients_stay_sparse_and_coalesced(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters(), momentum=0), model)
        all_ranks = range(context.size)
        for step, using_ranks in enumerate([[1], all_ranks, [], [0]]):
            optimizer.zero_grad()
            forwards = [partial(model, embed=rank in using_ranks) for rank in all_ranks]
            context.backward(forwards, step)
            context.backward(forwards, 10 + step)
            grad = model.embed.weight.grad
            assert grad.is_sparse if using_ranks else grad is None
            assert context.is_reference or not using_ranks or grad.is_coalesced()
            optimizer.step()

    assert_matches_single_process(pool, run_loop, SparseEmbeddingNet)


@parametrize_worlds(*WORLDS)
def test_gradient_layout_may_differ_between_steps_and_ranks(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters(), momentum=0), model)

        def forward_dense(x):
            return model(x) + model.embed.weight[:4, 0]

        unused = partial(model, embed=False)
        for step, (rank_0_forward, other_forward) in enumerate(
            [(unused, unused), (model, model), (forward_dense, model)]
        ):
            optimizer.zero_grad()
            context.backward([rank_0_forward] + [other_forward] * context.size, step)
            assert step != 1 or model.embed.weight.grad.is_sparse
            optimizer.step()

    assert_matches_single_process(pool, run_loop, SparseEmbeddingNet)


@parametrize_worlds("gloo:2", "nccl:2")
def test_sparse_step_with_momentum_is_deterministic(pool):
    def run_loop(model, context):
        if context.device == "cpu":
            _sparse_updates.register_sparse_step_hooks()  # as a sparse GPU gradient would
        inner = make_sgd(model.parameters())
        deterministic_flags = []
        optimizer = context.wrap(inner, model)
        inner.register_step_post_hook(
            lambda *_: deterministic_flags.append(torch.are_deterministic_algorithms_enabled())
        )
        for step in range(8):
            optimizer.zero_grad()
            backward = partial(context.backward, model, step, skipped_ranks=[1] * (step == 6))
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Sparse invariant")
                (optimizer if step < 4 else inner).step(backward if step % 2 else backward())
            assert not torch.are_deterministic_algorithms_enabled()
        assert context.is_reference or all(deterministic_flags)

    assert_matches_single_process(pool, run_loop, SparseEmbeddingNet)


@pytest.mark.parametrize("direct", [False, True])
def test_first_sparse_step_with_closure_is_deterministic(direct):
    def run_rank():
        embedding = nn.Embedding(9, 4, sparse=True)
        deterministic_flags = []
        inner = make_sgd(embedding.parameters(), nesterov=True)
        optimizer = DistributedOptimizer(inner, embedding)
        inner.register_step_post_hook(
            lambda *_: deterministic_flags.append(torch.are_deterministic_algorithms_enabled())
        )

        def closure():
            embedding(torch.tensor([1, 2])).sum().backward()
            _sparse_updates.register_sparse_step_hooks()  # as a sparse GPU gradient would

        (inner if direct else optimizer).step(closure)
        assert deterministic_flags == [True] and not torch.are_deterministic_algorithms_enabled()

    run_job(run_rank, "single_process", 1)
