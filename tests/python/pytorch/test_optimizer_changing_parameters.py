"""Gradients are averaged after parameters are unfrozen, added, replaced or swapped."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from training import WORLDS, assert_matches_single_process, build_model, make_scalars, make_sgd

from halfwire.torch import DistributedOptimizer
from harness import parametrize_worlds


def assert_backward_averages(rank, parameter):
    """Runs a backward pass that reaches only `parameter`."""
    parameter.grad = None
    (parameter * (1 + 2 * rank.rank)).sum().backward()
    assert (parameter.grad == 2).all(), parameter.grad


def train_head(rank, model, as_iterable=False):
    """Wraps an optimizer of `model.head`, and runs the steps that compare all weights."""
    argument = model.named_parameters() if as_iterable else model
    optimizer = DistributedOptimizer(make_sgd([model.head]), argument, "none", rank.comm)
    for _ in range(3):
        assert_backward_averages(rank, model.head)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


@contextlib.contextmanager
def enable_conversion_mode(mode):
    set_flag = getattr(torch.__future__, f"set_{mode}_module_params_on_conversion", lambda _: None)
    set_flag(True)
    try:
        yield
    finally:
        set_flag(False)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("as_iterable", [False, True])
@pytest.mark.parametrize("change", ["unfreeze", "assign", "add_param_group", "append to a group"])
def test_backward_through_only_a_newly_trainable_parameter_averages_it(pool, change, as_iterable):
    def run_rank(rank):
        model = make_scalars(rank.device, head=1, body=1)
        model.body.requires_grad_(change != "unfreeze")
        optimizer = train_head(rank, model, as_iterable)
        parameter = make_scalars(rank.device, added=1).added
        if change == "unfreeze":
            parameter = model.body.requires_grad_(True)
        elif change == "assign":
            state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            model.load_state_dict(state, assign=True)
            parameter = model.body
        elif change == "add_param_group":
            optimizer.optimizer.add_param_group({"params": [parameter]})
        else:
            optimizer.param_groups[0]["params"].append(parameter)
        assert_backward_averages(rank, parameter)
        optimizer.step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize(
    "change", ["parameter", "submodule", "insert", "replace", "assign to a None parameter"]
)
def test_backward_through_only_a_new_module_parameter_averages_it(pool, change):
    def run_rank(rank):
        model = make_scalars(rank.device, head=1)
        model.layers = nn.ModuleList([nn.Identity(), nn.Linear(1, 1, False, rank.device)])
        optimizer = train_head(rank, model)
        added = make_scalars(rank.device, weight=1)
        if change == "parameter":
            model.layers[0].weight = added.weight
        elif change == "submodule":
            model.layers.append(added)
        elif change == "insert":
            model.layers.insert(0, added)
        elif change == "replace":
            model.layers[0] = added
        else:
            model.layers[1].bias = added.weight
        assert_backward_averages(rank, added.weight)
        optimizer.step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_parameter_unfrozen_between_micro_batches_is_averaged_once(pool):
    def run_rank(rank):
        model = make_scalars(rank.device, head=1, body=1)
        model.body.requires_grad_(False)
        optimizer = train_head(rank, model)
        with optimizer.no_sync():
            model.body.requires_grad_(True)
            (model.body * rank.rank).backward()
            assert model.body.grad.item() == rank.rank
        (model.body * rank.rank).backward()
        assert model.body.grad.item() == 1

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_unfreezing_for_a_local_pass_on_one_rank_does_not_raise(pool):
    def run_rank(rank):
        model = make_scalars(rank.device, head=1, body=1)
        model.body.requires_grad_(False)
        optimizer = train_head(rank, model)
        if rank.rank == 0:
            with optimizer.no_sync():
                model.body.requires_grad_(True).sum().backward()
            model.body.requires_grad_(False).grad = None
        assert_backward_averages(rank, model.head)
        optimizer.step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_wrapper_on_another_communicator_acquires_unoptimized_parameters(pool):
    def run_rank(rank):
        model = make_scalars(rank.device, head=1, body=1)
        optimizers = [
            DistributedOptimizer(make_sgd([model.head]), model, "none", comm)
            for comm in (rank.comm, rank.connect())
        ]
        assert_backward_averages(rank, model.body)
        optimizers[-1].step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("mode", ["default", "swap", "overwrite"])
def test_gradients_are_averaged_after_a_conversion(pool, mode):
    def run_rank(rank):
        model = make_scalars("cpu", head=1, body=1)
        optimizer = train_head(rank, model)
        with enable_conversion_mode(mode):
            for target in (rank.device, torch.float64, torch.bfloat16, torch.float32, "cpu"):
                # From the second iteration on, this also converts averaged gradients.
                model.to(target)
                assert_backward_averages(rank, model.body)
                assert_backward_averages(rank, model.head)
        optimizer.step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("swap", ["load_state_dict", "assign", "to", "swap_tensors"])
@pytest.mark.parametrize("swap_before", ["backward", "step"])
def test_training_continues_after_swap_tensors(pool, swap, swap_before):
    def swap_parameters(model):
        with enable_conversion_mode("swap"):
            if swap == "to":
                model.double().float()
            elif swap == "swap_tensors":
                for parameter in model.parameters():
                    torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
            else:
                state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
                model.load_state_dict(state, assign=swap == "assign")

    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(4):
            optimizer.zero_grad()
            if swap_before == "backward":
                swap_parameters(model)
            context.backward(model, step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if swap_before == "step" and step % 2 == 0:
                swap_parameters(model)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_freezing_and_unfreezing_match_single_process(pool):
    def run_loop(model, context):
        model.first.requires_grad_(False)
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(4):
            model.first.requires_grad_(step >= 2)
            model.middle.requires_grad_(step != 1)
            optimizer.zero_grad()
            context.backward(model, step)
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("added_through", ["wrapper", "inner"])
def test_add_param_group_matches_single_process(pool, added_through):
    def run_loop(model, context):
        inner = make_sgd(model.parameters())
        optimizer = context.wrap(inner, model)
        for step in range(4):
            if step == 2:
                seed = 7 + (context.ranks[0] if added_through == "wrapper" else 0)
                model.head = build_model(lambda: nn.Linear(32, 4), context.device, seed)
                group = {"params": model.head.parameters(), "lr": 0.05}
                (optimizer if added_through == "wrapper" else inner).add_param_group(group)
            optimizer.zero_grad()
            context.backward(model, step)
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)
