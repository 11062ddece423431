"""FSDP1, DeepSpeed, and a process group that is created too late, raise errors that name them."""

import sys
import types
from functools import partial

import pytest
import torch.distributed as dist
from torch import nn
from training import (
    Net,
    TrainingContext,
    assert_raises_without_update,
    build_model,
    make_scalars,
    make_sgd,
    run_basic_loop,
)

import halfwire
from halfwire.torch import DistributedOptimizer, check_in_sync
from harness import parametrize_worlds, run_job
from harness.jobs import find_free_port

# The parts of DeepSpeed's engine that the wrapper can observe.
ENGINE_SOURCE = """
from torch import nn

class DeepSpeedEngine(nn.Module):
    def __init__(self, model):
        super().__init__()
        self._modules["module"] = model

    def backward(self, loss):
        loss.backward()

class PipelineEngine(DeepSpeedEngine):
    pass

class FP16_Optimizer:
    pass
"""


def import_mock_deepspeed(patch):
    module = types.ModuleType("deepspeed.runtime.engine")
    exec(ENGINE_SOURCE, vars(module))
    patch.setitem(sys.modules, "deepspeed", module)
    return module


def shard_with_fsdp1(module, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    device = next(module.parameters()).device
    return FullyShardedDataParallel(module, device_id=device, use_orig_params=use_orig_params)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_rejected_before_its_shards_change(pool, use_orig_params):
    def run_rank(rank):
        sharded = shard_with_fsdp1(build_model(Net, rank.device), use_orig_params)
        for model in (
            sharded,
            nn.Sequential(sharded),
            sharded.module,
            [*sharded.named_parameters()],
        ):
            for call in (
                partial(DistributedOptimizer, make_sgd(sharded.parameters()), model),
                partial(check_in_sync, model),
            ):
                assert_raises_without_update(sharded, call, TypeError, "FSDP1")

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_applied_after_wrapping_is_rejected(pool, use_orig_params):
    def run_rank(rank):
        model = build_model(Net, rank.device)
        optimizer = DistributedOptimizer(make_sgd(model.parameters()), model, comm=rank.comm)
        for _ in range(3):
            optimizer.step()
        sharded = shard_with_fsdp1(model, use_orig_params)
        TrainingContext(rank, is_reference=False).backward(sharded, 0)
        assert_raises_without_update(sharded, optimizer.step, TypeError, "FSDP1")

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("engine_class", ["DeepSpeedEngine", "PipelineEngine"])
def test_deepspeed_is_rejected_before_any_broadcast(pool, engine_class):
    def run_rank(rank):
        model = build_model(Net, rank.device, seed=rank.rank)
        inner = make_sgd(model.parameters())

        def assert_rejected(*arguments):
            wrap = partial(DistributedOptimizer, *arguments)
            assert_raises_without_update(model, wrap, TypeError, "managed by DeepSpeed")

        with pytest.MonkeyPatch.context() as patch:
            deepspeed = import_mock_deepspeed(patch)
            assert_rejected(deepspeed.FP16_Optimizer(), model)
            model.head.bias.ds_id = 0
            assert_rejected(inner, model.named_parameters())
            del model.head.bias.ds_id
            engine = getattr(deepspeed, engine_class)(model)
            assert_rejected(inner, engine)
            assert_rejected(inner, nn.Sequential(engine))
            assert_rejected(inner, engine.named_parameters())
            assert_rejected(inner, model)
            del engine
            run_basic_loop(model, TrainingContext(rank, is_reference=False))

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("earlier_step_count", [0, 3])
def test_deepspeed_applied_after_wrapping_is_rejected(pool, earlier_step_count):
    def run_rank(rank):
        model = build_model(Net, rank.device)
        context = TrainingContext(rank, is_reference=False)
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(earlier_step_count):
            context.backward(model, step)
            optimizer.step()
        optimizer.zero_grad()
        with pytest.MonkeyPatch.context() as patch:
            engine_class = import_mock_deepspeed(patch).DeepSpeedEngine
            unrelated = build_model(Net, rank.device)
            engine_class(unrelated).backward(context.compute_loss(unrelated, 0))
            with pytest.raises(TypeError, match="'first.weight' is managed by DeepSpeed"):
                engine_class(model).backward(context.compute_loss(model, 0))
        assert model.head.weight.grad is None

    pool.run(run_rank)


def test_joining_a_process_group_after_wrapping_raises():
    address = f"tcp://127.0.0.1:{find_free_port()}"

    def run_rank():
        import os

        # As under torch.multiprocessing.spawn, only the script knows its rank.
        rank = int(os.environ["RANK"])
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        model = make_scalars("cpu", weight=0, unoptimized=0)
        inner = make_sgd([model.weight], lr=1.0)
        single_rank_comm = halfwire.init()
        optimizer = DistributedOptimizer(inner, model)
        dist.init_process_group("gloo", address, rank=rank, world_size=2)

        match = "has 1 rank, but torch.distributed's process group now has 2"
        for call in (
            model.weight.sum().backward,
            optimizer.synchronize,
            optimizer.step,
            inner.step,
        ):
            assert_raises_without_update(model, call, halfwire.HalfwireError, match)
        with pytest.raises(halfwire.HalfwireError, match=match):
            DistributedOptimizer(inner, model, comm=single_rank_comm).step()

        optimizer = DistributedOptimizer(inner, model)
        ((model.weight + model.unoptimized) * rank).backward()
        optimizer.step()
        assert (model.weight.item(), model.unoptimized.grad.item()) == (-0.5, 0.5)

    run_job(run_rank, "subprocess", 2)


def test_joining_an_mpi_world_after_wrapping_raises():
    def run_rank():
        import os

        launcher_variables = {name: os.environ.pop(name) for name in ("PMI_SIZE", "PMI_RANK")}
        model = make_scalars("cpu", weight=0)
        optimizer = DistributedOptimizer(make_sgd(model.parameters()), model)
        os.environ.update(launcher_variables)
        from mpi4py import MPI

        assert (optimizer.comm.size, MPI.COMM_WORLD.size) == (1, 2)
        with pytest.raises(halfwire.HalfwireError, match="MPI.COMM_WORLD now has 2"):
            optimizer.step()

    run_job(run_rank, "mpich", 2)


@parametrize_worlds("gloo:2", "mpich:3", "nccl:2")
def test_single_rank_subgroup_trains_independently(pool):
    def run_rank(rank):
        if rank.transport == "mpich":
            from mpi4py.MPI import COMM_SELF as group
        else:
            group = [dist.new_group([index]) for index in range(rank.size)][rank.rank]
        model = make_scalars(rank.device, weight=0)
        comm = rank.connect(group=group, gpu_operations="auto")
        optimizer = DistributedOptimizer(make_sgd(model.parameters(), lr=1.0), model, "none", comm)
        (model.weight * rank.rank).backward()
        optimizer.step()
        assert model.weight.item() == -rank.rank

    pool.run(run_rank)
