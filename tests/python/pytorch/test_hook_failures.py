"""The gradients of a failed DDP or FSDP reduction are never applied to the weights."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import Net, TrainingContext, assert_identical, build_model, make_sgd

import halfwire
from halfwire.torch import compress_ddp, compress_fsdp
from harness import parametrize_worlds


def _make_hooked_model(rank, wrapper, **options):
    """Returns the model to call and its hook, on a communicator that the test may abort."""
    model = build_model(lambda: nn.Linear(8, 4), rank.device)
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
        return model, compress_ddp(model, comm=rank.connect(), **options)
    fully_shard(model, mesh=init_device_mesh(rank.device, (rank.size,)))
    return model, compress_fsdp(model, comm=rank.connect(), **options)


def _copy_local_weights(model):
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return {n: getattr(p, "to_local", p.clone)().cpu().clone() for n, p in parameters.items()}


def _inject_failure(rank, hook, cause):
    rank.barrier()
    if cause == "mismatch":
        hook.policy.set("*", ["fp16", "bf16"][rank.rank])
    elif cause == "policy":
        hook.policy.set("misspelled", "int8")
    elif cause == "abort":
        hook.comm.abort("the test aborts it")
    else:
        hook.comm.close()


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("cause", ["mismatch", "policy", "abort", "close"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_step_raises_after_a_failed_reduction(pool, wrapper, cause):
    def run_rank(rank):
        model, hook = _make_hooked_model(rank, wrapper)
        context = TrainingContext(rank, is_reference=False)
        optimizer = make_sgd(model.parameters(), weight_decay=0.01)
        context.backward(model, 0)
        optimizer.step()
        loss = context.compute_loss(model, 1)
        _inject_failure(rank, hook, cause)
        # NCCL may detect a mismatch only after backward has returned.
        may_return = (rank.device, cause) == ("cuda", "mismatch")
        with (
            contextlib.suppress(halfwire.MismatchError)
            if may_return
            else pytest.raises((halfwire.HalfwireError, ValueError))
        ):
            loss.backward()
        if wrapper == "fsdp":
            model.reshard()
        before = _copy_local_weights(model)
        expected = halfwire.MismatchError if cause == "mismatch" else halfwire.HalfwireError
        for _ in range(1 if cause == "close" else 2):
            with pytest.raises(expected):
                optimizer.step()
        hook.comm.close()
        optimizer.step()
        assert_identical([before, _copy_local_weights(model)])

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_failed_reduction_sets_gradients_to_none(pool, wrapper):
    def run_rank(rank):
        model, hook = _make_hooked_model(rank, wrapper)
        context = TrainingContext(rank, is_reference=False)
        context.backward(model, 0)
        loss = context.compute_loss(model, 1)
        _inject_failure(rank, hook, "mismatch")
        with pytest.raises(halfwire.MismatchError, match="fp16.*bf16"):
            loss.backward()
        if wrapper == "fsdp":
            model.reshard()
        assert [p.grad for p in model.parameters()] == [None, None]

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_step_raises_known_failure_without_wait_at_step(pool):
    def run_rank(rank):
        model, hook = _make_hooked_model(rank, "ddp", wait_at_step=False)
        context = TrainingContext(rank, is_reference=False)
        context.backward(model, 0)
        _inject_failure(rank, hook, "mismatch")
        with pytest.raises(halfwire.MismatchError):
            context.backward(model, 1)
            hook.comm.wait()
        with pytest.raises(halfwire.MismatchError):
            make_sgd(model.parameters()).step()

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("cause", ["unused parameter", "exception"])
def test_step_raises_after_an_unfinished_ddp_reduction(pool, cause):
    def raise_error(*_):
        raise MemoryError

    def run_rank(rank):
        model = build_model(Net, rank.device)
        context = TrainingContext(rank, is_reference=False)
        ddp = DistributedDataParallel(model)
        compress_ddp(ddp, comm=rank.connect())
        if cause == "exception":
            model.middle.register_full_backward_pre_hook(raise_error)
            with pytest.raises(MemoryError):
                context.backward(ddp, 0)
        else:
            context.backward(lambda x: ddp(x, extra=False), 0)
        with pytest.raises(halfwire.HalfwireError, match="has not finished its reduction"):
            make_sgd(model.parameters()).step()
        unrelated = nn.Parameter(torch.ones(1))
        unrelated.grad = torch.ones(1)
        make_sgd([unrelated], lr=1.0).step()
        assert unrelated.item() == 0

    pool.run(run_rank)
