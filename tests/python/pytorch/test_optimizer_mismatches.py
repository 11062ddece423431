"""Loops in which the ranks would diverge raise an error, and leave the weights unchanged."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from training import (
    WORLDS,
    Net,
    TrainingContext,
    assert_raises_without_update,
    build_model,
    copy_weights,
    make_sgd,
    make_wrapped_model,
    run_basic_loop,
)

import halfwire
from halfwire.torch import check_in_sync
from harness import parametrize_worlds


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("earlier_batch_count", [0, 1])
def test_clipping_after_skipped_backward_without_synchronize_raises(pool, earlier_batch_count):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)

        def step():
            for micro_batch in range(earlier_batch_count):
                context.backward(model, micro_batch)
            context.backward(model, 9, skipped_ranks=[1])
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        assert_raises_without_update(
            model, step, halfwire.MismatchError, r"'first.weight'.*synchronize\(\)"
        )

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("case", ["skips backward", "only no_sync"])
def test_grad_scaler_step_on_local_gradients_raises(pool, fused, case):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(
            rank, make_optimizer=lambda p: make_sgd(p, fused=fused)
        )
        scaler = torch.amp.GradScaler(rank.device, init_scale=256.0)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        loss = scaler.scale(context.compute_loss(model, 0))
        if case == "only no_sync":
            with optimizer.no_sync():
                loss.backward()
        elif rank.rank != 1:
            loss.backward()
        assert_raises_without_update(
            model, lambda: scaler.step(optimizer), halfwire.HalfwireError, "synchronize"
        )

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
@pytest.mark.parametrize("next_action", ["steps", "runs backward", "accumulates"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_discarding_averaged_gradient_on_one_rank_raises(pool, next_action, set_to_none):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)
        context.backward(model, 0)

        def step():
            if rank.rank == 1:
                optimizer.zero_grad(set_to_none)
                if next_action == "accumulates":
                    with optimizer.no_sync():
                        context.backward(model, 1)
                elif next_action != "steps":
                    context.backward(model, 1)
            optimizer.step()

        assert_raises_without_update(model, step, halfwire.MismatchError, "discarded")

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_stepping_different_optimizers_raises(pool):
    def run_rank(rank):
        setups = [make_wrapped_model(rank) for _ in range(2)]
        model, optimizer, _ = setups[rank.rank]
        assert_raises_without_update(
            model, optimizer.step, halfwire.MismatchError, "different optimizers"
        )

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_policy_mismatch_raises(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)
        context.backward(model, 0)
        optimizer.step()
        optimizer.policy.set("head.bias", "bf16" if rank.rank else "fp16")
        with pytest.raises(halfwire.MismatchError, match="head.bias"):
            context.backward(model, 1)
        assert_raises_without_update(model, optimizer.step, halfwire.MismatchError, "head.bias")

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_checkpoint_loaded_on_one_rank_raises(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)
        if rank.rank == 1:
            model.middle.load_state_dict(build_model(Net, rank.device, seed=5).middle.state_dict())
        context.backward(model, 0)
        match = "'middle.weight' differs between rank 0 and rank 1 "
        assert_raises_without_update(model, optimizer.step, halfwire.MismatchError, match)
        optimizer.broadcast_state()
        optimizer.step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_optimizer_state_loaded_on_one_rank_raises(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)
        for step in range(3):
            context.backward(model, step)
            optimizer.step()
        if rank.rank == 0:
            optimizer.load_state_dict(make_sgd(model.parameters()).state_dict())
        optimizer.step()
        assert_raises_without_update(
            model, optimizer.step, halfwire.MismatchError, "'first.weight' differs"
        )

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("cause", ["checkpoint", "write through data", "learning rates"])
def test_weight_mismatch_after_full_checks_raises(pool, cause):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank)

        def train(step_count):
            for step in range(step_count):
                optimizer.zero_grad()
                context.backward(model, step)
                optimizer.step()

        train(3)
        # Modifications that keep the ranks equal must not raise.
        with torch.no_grad():
            model.head.weight.clamp_(-0.1, 0.1)
        if rank.rank == 0:
            model.load_state_dict(copy_weights(model))
        train(1)
        if rank.rank == 1 and cause == "checkpoint":
            model.first.load_state_dict(build_model(Net, rank.device, seed=5).first.state_dict())
        elif rank.rank == 1 and cause == "write through data":
            model.first.weight.data[0, 0] += 1e-3
        elif rank.rank == 1:
            optimizer.param_groups[0]["lr"] /= 2  # like a scheduler that reads the local loss
        max_step_count = {"checkpoint": 1, "learning rates": 2}.get(cause, len(copy_weights(model)))
        with pytest.raises(halfwire.MismatchError, match="'first.weight' differs"):
            train(max_step_count)

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
@pytest.mark.parametrize("ddp_order", ["first", "second"])
def test_model_wrapped_in_ddp_is_rejected(pool, ddp_order):
    def run_rank(rank):
        model = Net()
        context = TrainingContext(rank, is_reference=False)
        if ddp_order == "second":
            optimizer = context.wrap(make_sgd(model.parameters()), model)
        ddp = DistributedDataParallel(model)
        if ddp_order == "second":
            context.backward(ddp, 0)
            assert_raises_without_update(
                model, optimizer.step, ValueError, "'first.weight'.*compress_ddp"
            )
        else:
            with pytest.raises(ValueError, match="'first.weight'.*compress_ddp"):
                context.wrap(make_sgd(model.parameters()), model)
        del ddp
        run_basic_loop(model, context)

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_model_wrapped_in_indirect_ddp_subclass_is_rejected(pool):
    def run_rank(rank):
        class FrameworkDDP(DistributedDataParallel):
            pass

        class UserDDP(FrameworkDDP):
            pass

        context = TrainingContext(rank, is_reference=False)
        ddp = UserDDP(Net())
        with pytest.raises(ValueError, match="'first.weight'.*compress_ddp"):
            context.wrap(make_sgd(ddp.parameters()), ddp.module)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_check_in_sync_detects_one_bit_difference(pool):
    def run_rank(rank):
        model = build_model(Net, rank.device)
        model.first.bias.data[0] = torch.nan
        check_in_sync(model)
        if rank.rank == rank.size - 1:
            model.extra.bias.data.view(torch.int32)[7] ^= 1
        with pytest.raises(halfwire.MismatchError, match=f"'extra.bias'.* rank {rank.size - 1} "):
            check_in_sync(model.named_parameters(), rank.comm)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_control_characters_in_names_are_escaped(pool):
    def run_rank(rank):
        weight = torch.zeros(1, device=rank.device, requires_grad=True)
        named = [("line\nbreak\x1b", weight)]
        optimizer = halfwire.torch.DistributedOptimizer(make_sgd([weight]), named, comm=rank.comm)
        weight.data += rank.rank
        with pytest.raises(halfwire.MismatchError, match=r"'line\\nbreak\\x1b' differs"):
            optimizer.step()

    pool.run(run_rank)
