"""step() averages gradients that the script has assigned or modified."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from training import (
    WORLDS,
    assert_identical,
    assert_matches_single_process,
    build_wide_model,
    copy_weights,
    make_sgd,
    make_wrapped_model,
)

from halfwire.torch import DistributedOptimizer
from harness import parametrize_worlds


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("method", ["assigned", "copied", "added", "through data", "on one rank"])
def test_manually_set_gradients_are_averaged(pool, method):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        parameters = list(model.parameters())
        for step in range(3):
            optimizer.zero_grad(set_to_none=method != "copied")
            if method in ("added", "through data") or step == 0:
                context.backward(model, step)
                if method not in ("added", "through data"):
                    optimizer.step()
                    continue
            loss = context.compute_loss(
                model, 10 + step, skipped_ranks=range(1, context.size) if "one" in method else ()
            )
            grads = [] if loss is None else torch.autograd.grad(loss, parameters)
            for parameter, grad in zip(parameters, grads, strict=False):
                if method == "copied":
                    parameter.grad.copy_(grad)
                elif method == "added":
                    parameter.grad += grad
                elif method == "through data":
                    parameter.grad.data.add_(grad)
                else:
                    parameter.grad = grad
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_addition_to_averaged_gradient_on_one_rank_is_averaged(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            context.backward(model, step)
            if 0 in context.ranks:
                clip_grad_norm_(model.parameters(), torch.inf)  # to log the norm
                model.head.weight.grad += model.head.weight.detach() / len(context.ranks)
                model.head.bias.grad = model.head.bias.grad + 1 / len(context.ranks)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_modification_below_f32_norm_precision_is_detected(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank, build_wide_model, compression="none")
        context.backward(model, 0)
        grad = model[2].weight.grad
        grad[0, 0] = 1e-4 * grad.norm() * rank.rank / rank.size
        optimizer.step()
        return copy_weights(model)

    assert_identical(pool.run(run_rank))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("length", [2, 4096])
def test_gradients_that_differ_only_in_sign_or_order_are_averaged(pool, length, dtype):
    def run_rank(rank):
        parameters = {
            name: torch.zeros(length, dtype=dtype, device=rank.device, requires_grad=True)
            for name in ("sign", "two signs", "order")
        }
        inner = make_sgd(parameters.values(), lr=1.0)
        optimizer = DistributedOptimizer(inner, parameters.items(), "none", rank.comm)
        sum(parameters.values()).sum().backward()
        parameters["sign"].grad.fill_(1 - 2 * rank.rank)
        parameters["two signs"].grad[-2:] = 1 - 2 * rank.rank
        parameters["order"].grad[-1 - rank.rank] = 0
        optimizer.step()
        assert not parameters["sign"].any()
        assert parameters["two signs"][-2:].tolist() == [0, 0]
        assert parameters["order"][-2:].tolist() == [-0.5, -0.5]

    pool.run(run_rank)
