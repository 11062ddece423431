"""The hooks' choice of a communicator, and calling compress_ddp or compress_fsdp again."""

import copy
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import TrafficCounter, TrainingContext, build_model, build_wide_model, make_sgd

import halfwire
from halfwire.torch import DDPState, DistributedOptimizer, compress_ddp, compress_fsdp, ddp_hook
from harness import parametrize_worlds, run_job

COMPRESS = {"ddp": compress_ddp, "fsdp": compress_fsdp}
parametrize_wrapper = pytest.mark.parametrize("wrapper", COMPRESS)


def _wrap_model(rank, wrapper, group=None, build=build_wide_model):
    model = build_model(build, rank.device)
    group = group or dist.group.WORLD
    if wrapper == "ddp":
        return DistributedDataParallel(model, process_group=group)
    return fully_shard(model, mesh=DeviceMesh.from_group(group, rank.device))


def _measure_wire_ratio(rank, model, hook):
    model.zero_grad()
    with TrafficCounter(hook.comm) as traffic:
        TrainingContext(rank, is_reference=False).backward(model, 0)
    return traffic.wire_bytes / traffic.raw_bytes


@parametrize_worlds("gloo:2", "nccl:2")
@parametrize_wrapper
def test_hook_inherits_process_group_timeout(pool, wrapper):
    def run_rank(rank):
        def get_communicator(seconds, **options):
            group = dist.new_group(timeout=timedelta(seconds=seconds))
            model = _wrap_model(rank, wrapper, group, lambda: nn.Linear(2, 2))
            comm = COMPRESS[wrapper](model, **options).comm
            dist.destroy_process_group(group)
            return comm

        shorter_timeout = rank.comm.timeout - 1
        with get_communicator(shorter_timeout) as comm:
            assert comm.timeout == shorter_timeout
        assert get_communicator(shorter_timeout, comm=rank.comm) is rank.comm
        assert get_communicator(7200) is rank.comm, "an explicit, shorter timeout is kept"
        with halfwire.init() as default:
            assert get_communicator(1800) is default, "1800 s is torch's default"
            with get_communicator(7200) as comm:
                assert comm.timeout == 7200

    pool.run(run_rank, timeout=90)


@parametrize_worlds("gloo:2", "nccl:2")
def test_ddp_times_out_with_its_process_group(pool):
    def run_rank(rank):
        timeout = 4 if rank.device == "cpu" else 15  # NCCL's start-up must fit into it.
        group = dist.new_group(timeout=timedelta(seconds=timeout))
        ddp = _wrap_model(rank, "ddp", group, lambda: nn.Linear(8, 4))
        hook = compress_ddp(ddp)
        loss = TrainingContext(rank, is_reference=False).compute_loss(ddp, 0)
        if rank.rank == 0:
            start_time = time.monotonic()
            with pytest.raises(halfwire.CollectiveTimeout):
                loss.backward()
            assert timeout - 1 < time.monotonic() - start_time < timeout + 10
        rank.barrier()
        hook.comm.abort("the test has ended")
        hook.comm.close()
        dist.destroy_process_group(group)

    pool.run(run_rank, timeout=60)


def test_each_process_group_keeps_its_timeout():
    def run_rank():
        dist.init_process_group("gloo", timeout=timedelta(seconds=45))
        model = nn.Linear(2, 2)
        optimizer = DistributedOptimizer(make_sgd(model.parameters()), model)
        assert optimizer.comm.timeout == 45
        assert compress_ddp(DistributedDataParallel(nn.Linear(2, 2))).comm is optimizer.comm
        group = dist.new_group(timeout=timedelta(minutes=30))
        ddp = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
        assert compress_ddp(ddp).comm.timeout == 1800

    run_job(run_rank, "subprocess")


def test_single_rank_communicator_is_not_used_in_larger_job(tmp_path):
    def run_rank():
        from halfwire.torch._communicators import get_default_communicator

        variables = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stale_ddp = DistributedDataParallel(nn.Linear(2, 1))
        single_rank_comm = compress_ddp(stale_ddp).comm
        assert single_rank_comm.size == 1
        loss = stale_ddp(torch.ones(2))
        dist.destroy_process_group()

        os.environ.update(variables)
        with get_default_communicator() as comm:
            assert comm.size == 2
        rank = int(variables["RANK"])
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        ddp = DistributedDataParallel(nn.Linear(2, 1))
        with pytest.raises(ValueError, match="comm has 1 ranks"):
            compress_ddp(ddp, comm=single_rank_comm)
        assert compress_ddp(ddp).comm.size == 2
        with pytest.raises(halfwire.HalfwireError, match="the job now has 2 ranks"):
            loss.backward()

    run_job(run_rank, "subprocess")


@parametrize_worlds("gloo:2")
def test_replaced_process_group_raises_until_reconfigured(pool):
    def run_rank(rank):
        context = TrainingContext(rank, is_reference=False)
        ddp = _wrap_model(rank, "ddp")
        hook = compress_ddp(ddp)
        ddp._update_process_group(dist.new_subgroups(1)[0])
        with compress_ddp(ddp).comm:
            context.backward(ddp, 0)
            assert hook.comm.size == 1
            ddp._update_process_group(dist.group.WORLD)
            with pytest.raises(halfwire.HalfwireError, match="process group was replaced"):
                context.backward(ddp, 0)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("wrapper", ["ddp", "register_comm_hook", "fsdp"])
def test_second_call_reconfigures_the_hook(pool, wrapper):
    def run_rank(rank):
        kind = "fsdp" if wrapper == "fsdp" else "ddp"
        model = _wrap_model(rank, kind)
        compress = COMPRESS[kind]
        if wrapper == "register_comm_hook":
            hook = DDPState(model, "fp16")
            model.register_comm_hook(hook, ddp_hook)
        else:
            hook = compress(model, "fp16")
        assert _measure_wire_ratio(rank, model, hook) == pytest.approx(0.5, abs=0.02)

        assert compress(model, halfwire.Policy("int8").to_dict()) is hook
        assert hook.comm is rank.comm and hook.policy.default == "int8"
        assert _measure_wire_ratio(rank, model, hook) == pytest.approx(0.26, abs=0.02)

        with pytest.raises(ValueError, match="misspelled"):
            compress(model, halfwire.Policy("fp16", {"misspelled": "none"}))
        assert _measure_wire_ratio(rank, model, hook) == pytest.approx(0.26, abs=0.02)

        other = rank.connect()
        compress(model, "none", comm=other)
        assert hook.comm is other
        assert _measure_wire_ratio(rank, model, hook) == pytest.approx(1, abs=0.02)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@parametrize_wrapper
def test_repeated_calls_create_one_communicator(pool, wrapper):
    def run_rank(rank):
        group = dist.new_group(timeout=timedelta(seconds=rank.comm.timeout - 1))
        model = _wrap_model(rank, wrapper, group)
        with COMPRESS[wrapper](model).comm as comm:
            assert comm is not rank.comm
            assert COMPRESS[wrapper](model, "int8").comm is comm
            assert COMPRESS[wrapper](_wrap_model(rank, wrapper, group)).comm is comm
        hook = COMPRESS[wrapper](model)
        with hook.comm:
            assert _measure_wire_ratio(rank, model, hook) == pytest.approx(0.5, abs=0.02)
        dist.destroy_process_group(group)

    pool.run(run_rank, timeout=60)


@parametrize_worlds("gloo:2")
def test_copy_of_hooked_model_gets_separate_hook(pool):
    def run_rank(rank):
        ddp = _wrap_model(rank, "ddp")
        original_hook = compress_ddp(ddp)
        duplicate = copy.deepcopy(ddp)
        hook = compress_ddp(duplicate, "int8")
        assert original_hook.policy.default == "fp16"
        assert _measure_wire_ratio(rank, duplicate, hook) == pytest.approx(0.26, abs=0.02)

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_existing_hook_raises(pool):
    class CustomReduceScatter:
        pass

    def run_rank(rank):
        ddp = _wrap_model(rank, "ddp")
        ddp.register_comm_hook(None, allreduce_hook)
        with pytest.raises(ValueError, match="already has the communication hook 'allreduce_hook'"):
            compress_ddp(ddp)
        ddp = _wrap_model(rank, "ddp")
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        with pytest.raises(ValueError, match="FP16_COMPRESS"):
            compress_ddp(ddp)
        ddp = _wrap_model(rank, "ddp")
        compress_ddp(ddp)
        with pytest.raises(ValueError, match=r"call compress_ddp\(\) to update it"):
            DDPState(ddp)
        sharded = _wrap_model(rank, "fsdp")
        sharded.set_custom_reduce_scatter(CustomReduceScatter())
        with pytest.raises(ValueError, match="already has the custom collective CustomReduceSc"):
            compress_fsdp(sharded)

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
@parametrize_wrapper
def test_ranks_that_reduce_different_models_raise(pool, wrapper):
    def run_rank(rank):
        comm = rank.connect()
        context = TrainingContext(rank, is_reference=False)
        models = [_wrap_model(rank, wrapper, build=lambda: nn.Linear(8, 4)) for _ in range(2)]
        for model in models:
            COMPRESS[wrapper](model, comm=comm)
        losses = [context.compute_loss(model, 0) for model in models]
        with pytest.raises(halfwire.MismatchError, match="model"):
            losses[rank.rank].backward()

    pool.run(run_rank)
