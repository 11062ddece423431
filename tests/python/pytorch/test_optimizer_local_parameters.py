"""A parameter that is omitted from named_parameters(), or is on DDP's ignore list, stays local."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from training import make_scalars, make_sgd

import halfwire
from halfwire.torch import DistributedOptimizer, check_in_sync
from harness import parametrize_worlds

SELECTIONS = ["omitted", "ignore list", "nested ignore list", "attribute"]


class Mixture(nn.Module):
    """Rank r has r + 1 experts of r + 2 values each, which come before the shared parameters."""

    def __init__(self, rank):
        super().__init__()
        shape = (rank.rank + 2,)
        experts = [torch.full(shape, 10.0 + rank.rank) for _ in range(rank.rank + 1)]
        self.experts = nn.ParameterList(experts)
        self.shared = make_scalars("cpu", weight=1 + rank.rank)
        self.to(rank.device)

    def forward(self, shared_gradient, expert_gradient):
        expert_sum = sum(expert.sum() for expert in self.experts)
        return self.shared.weight.sum() * shared_gradient + expert_sum * expert_gradient


def select_shared(model, selection):
    """Makes the experts local, and returns the wrapper's `model` argument."""
    if selection == "omitted":
        return model.shared.named_parameters("shared")
    if selection == "ignore list":
        names = [name for name, _ in model.experts.named_parameters("experts")]
        model._ddp_params_and_buffers_to_ignore = names
    elif selection == "nested ignore list":
        model.experts._ddp_params_and_buffers_to_ignore = list(model.experts.state_dict())
    else:
        for expert in model.experts:
            expert._ddp_ignored = True
    return model


def wrap_mixture(rank, selection="omitted", **options):
    model = Mixture(rank)
    inner = make_sgd(model.parameters(), **{"lr": 0.5, "momentum": 0, **options})
    return model, DistributedOptimizer(inner, select_shared(model, selection), "none", rank.comm)


def assert_all_equal(tensors, expected):
    values = torch.cat(list(tensors)).tolist()
    assert values == pytest.approx([expected] * len(values))


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("selection", SELECTIONS)
def test_local_parameters_are_not_broadcast_averaged_or_compared(pool, selection):
    def run_rank(rank):
        model, optimizer = wrap_mixture(rank, selection)
        for step in range(4):
            assert_all_equal(model.experts, 10 + rank.rank - step * rank.rank / 2)
            assert model.shared.weight.item() == 1 - step
            optimizer.zero_grad()
            model(1 + 2 * rank.rank, rank.rank).backward()
            assert_all_equal([expert.grad for expert in model.experts], rank.rank)
            optimizer.step()
        check_in_sync(select_shared(model, selection), rank.comm)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_ignored_buffers_are_not_broadcast(pool):
    def run_rank(rank):
        model = make_scalars(rank.device, weight=0)
        for name in ("shared", "listed", "marked"):
            model.register_buffer(name, torch.tensor(float(rank.rank), device=rank.device))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["listed"])
        model.marked._ddp_ignored = True
        optimizer = DistributedOptimizer(make_sgd(model.parameters()), model, comm=rank.comm)
        model.double()
        optimizer.broadcast_state()
        assert [buffer.item() for buffer in model.buffers()] == [0, rank.rank, rank.rank]

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("grouping", ["one group", "a group for each parameter"])
@pytest.mark.parametrize("root", [0, 1])
def test_broadcast_state_keeps_local_optimizer_state(pool, grouping, root):
    def run_rank(rank):
        model = Mixture(rank)
        named = list(model.named_parameters())
        groups = named if grouping == "one group" else [{"params": [item]} for item in named]
        inner = make_sgd(groups)
        optimizer = DistributedOptimizer(inner, select_shared(model, "omitted"), comm=rank.comm)
        for index, parameter in enumerate(model.parameters()):
            momentum = torch.full_like(parameter, 100 * rank.rank + index)
            optimizer.state[parameter]["momentum_buffer"] = momentum
        model.shared.weight.data.fill_(rank.rank)
        optimizer.param_groups[-1]["lr"] = 1 + rank.rank

        optimizer.broadcast_state(root)

        assert_all_equal(model.experts, 10 + rank.rank)
        for index, expert in enumerate(model.experts):
            assert_all_equal([optimizer.state[expert]["momentum_buffer"]], 100 * rank.rank + index)
        assert model.shared.weight.item() == root
        assert optimizer.state[model.shared.weight]["momentum_buffer"].item() == 101 * root + 1
        assert optimizer.param_groups[-1]["lr"] == 1 + root
        names = [name for group in optimizer.param_groups for name in group["param_names"]]
        assert names == [name for name, _ in named]

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("selection", ["omitted", "ignore list"])
def test_add_param_group_averages_only_shared_parameters(pool, selection):
    def run_rank(rank):
        model, optimizer = wrap_mixture(rank, selection)
        added = make_scalars(rank.device, local=rank.rank, shared=rank.rank)
        added.local._ddp_ignored = True
        optimizer.add_param_group({"params": list(added.parameters())})
        assert (added.local.item(), added.shared.item()) == (rank.rank, 0)
        (model(1, rank.rank) + (added.local + added.shared) * rank.rank).backward()
        optimizer.step()
        assert (added.local.item(), added.shared.item()) == (rank.rank / 2, -0.25)
        assert_all_equal(model.experts, 10 + rank.rank / 2)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("selection", SELECTIONS)
def test_parameters_stay_local_after_load_state_dict_assigns_them(pool, selection):
    def run_rank(rank):
        model, optimizer = wrap_mixture(rank, selection)
        model.load_state_dict({n: t.clone() for n, t in model.state_dict().items()}, assign=True)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        model(rank.rank, rank.rank).backward()
        optimizer.step()
        assert model.shared.weight.item() == 0.75
        assert_all_equal(model.experts, 10 + rank.rank / 2)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("use_scaler", [False, True])
def test_clipping_with_local_gradients_averages_the_clip_factor(pool, use_scaler):
    def run_rank(rank):
        model, optimizer = wrap_mixture(rank)
        scaler = torch.amp.GradScaler(rank.device, init_scale=256.0, enabled=use_scaler)
        for _ in range(3):
            optimizer.zero_grad()
            # The norms are 3 and 5, so the shared gradient is clipped to 1 and to 0.6.
            scaler.scale(model(3, rank.rank * 4 / 6**0.5)).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert model.shared.weight.item() == pytest.approx(1 - 3 * 0.5 * 0.8, abs=1e-5)
        check_in_sync(model.shared, rank.comm)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("variant", ["plain", "fused", "clipped", "inner", "local on one rank"])
def test_overflow_of_one_local_gradient_skips_the_step_on_all_ranks(pool, variant):
    def run_rank(rank):
        model = Mixture(rank)
        optimizes_experts = variant != "local on one rank" or rank.rank == 1
        optimized = model.parameters() if optimizes_experts else model.shared.parameters()
        inner = make_sgd(optimized, lr=0.5, momentum=0, fused=variant == "fused")
        wrapper = DistributedOptimizer(inner, select_shared(model, "omitted"), "none", rank.comm)
        optimizer = inner if variant == "inner" else wrapper
        scaler = torch.amp.GradScaler(rank.device, init_scale=256.0)
        for step in range(4):
            optimizer.zero_grad()
            overflows = rank.rank == 1 and step % 2 == 0
            scaler.scale(model(1 + 2 * rank.rank, torch.inf if overflows else 1)).backward()
            if variant == "clipped":
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 100.0)
            scaler.step(optimizer)
            scaler.update()
        assert (scaler.get_scale(), model.shared.weight.item()) == (64, -1)
        assert_all_equal(model.experts, 10 + rank.rank - optimizes_experts)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_different_loss_scales_raise(pool):
    def run_rank(rank):
        model, optimizer = wrap_mixture(rank)
        scaler = torch.amp.GradScaler(rank.device, init_scale=256.0 * (1 + rank.rank))
        scaler.scale(model(1, 1)).backward()
        with pytest.raises(halfwire.MismatchError, match="scale differs.*256.0 to 512.0"):
            scaler.step(optimizer)
        assert model.shared.weight.item() == 1

    pool.run(run_rank)
