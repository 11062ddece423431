"""Under FSDP2, each parameter's shard is a separate tensor with its own name and format."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import build_model, compute_relative_error

import halfwire
from halfwire.torch import compress_fsdp
from harness import parametrize_worlds

# By name: a shape, of which some need padding, and the magnitude of the gradient.
PARAMETERS = {
    "large": ((7, 6), 1e4),
    "small": ((5, 2), 1e-2),
    "one_row": ((1, 10), 1e2),
    "last": ((12, 4), 1e-4),
}
INT8_TOLERANCE = 2e-2
HAS_CUSTOM_ALL_REDUCE = hasattr(FSDPModule, "set_custom_all_reduce")


def _make_gradient(name, rank_index, pass_index):
    shape, magnitude = PARAMETERS[name]
    generator = torch.Generator().manual_seed(1000 * pass_index + 10 * rank_index + len(name))
    return magnitude * (torch.randn(shape, generator=generator) + 2)


class MixedMagnitudeModel(nn.Module):
    """Adjacent parameters whose gradients differ by orders of magnitude."""

    def __init__(self):
        super().__init__()
        for name, (shape, _) in PARAMETERS.items():
            self.register_parameter(name, nn.Parameter(torch.ones(shape)))

    def forward(self, rank, pass_index=0, unused=()):
        used = ((name, p) for name, p in self.named_parameters() if name not in unused)
        return sum(
            (p * _make_gradient(name, rank.rank, pass_index).to(p.device)).sum() for name, p in used
        )


def _make_mesh(rank, hybrid=False):
    if hybrid:
        return init_device_mesh(rank.device, (2, 2), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(rank.device, (rank.size,))


def _compute_errors(rank, model, pass_count=1):
    """Returns the relative error of each gradient, by name."""
    errors = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            terms = (
                _make_gradient(name, r, i) for r in range(rank.size) for i in range(pass_count)
            )
            actual = parameter.grad.full_tensor().cpu()
            errors[name] = compute_relative_error(actual, sum(terms) / rank.size)
    return errors


def _close_created_communicators(rank, hook):
    for comm in (hook.comm, hook.replica_comm):
        if comm is not None and comm is not rank.comm:
            comm.close()


@parametrize_worlds("gloo:2", "gloo:3", "nccl:2")
def test_blocks_do_not_span_parameters(pool):
    def run_rank(rank):
        model = fully_shard(MixedMagnitudeModel().to(rank.device), mesh=_make_mesh(rank))
        compress_fsdp(model, "int8")
        model(rank).backward()
        errors = _compute_errors(rank, model)
        assert len(errors) == 4 and max(errors.values()) < INT8_TOLERANCE, errors

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_formats_are_unaffected_by_frozen_and_unused_parameters(pool):
    def run_rank(rank):
        model = MixedMagnitudeModel().to(rank.device)
        model.large.requires_grad_(False)
        fully_shard(model, mesh=_make_mesh(rank))
        compress_fsdp(model, halfwire.Policy("int8", {"one_row": "none"}))
        for unused in ("small", "last"):
            model.zero_grad()
            model(rank, unused=[unused]).backward()
            errors = _compute_errors(rank, model)
            assert errors.pop("one_row") < 1e-6
            assert errors.keys() == {"small", "last"} - {unused}
            assert all(1e-5 < error < INT8_TOLERANCE for error in errors.values()), errors

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_policy_applies_to_shards_along_dimension_1(pool):
    def run_rank(rank):
        model = MixedMagnitudeModel().to(rank.device)
        fully_shard(model, mesh=_make_mesh(rank), shard_placement_fn=lambda p: Shard(len(p) % 2))
        compress_fsdp(model, halfwire.Policy("int8", {"small": "none"}))
        model(rank).backward()
        errors = _compute_errors(rank, model)
        assert errors["small"] < 1e-6 and max(errors.values()) < INT8_TOLERANCE, errors

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "nccl:2")
def test_accumulation_does_not_compound_rounding(pool):
    def run_rank(rank):
        model = fully_shard(MixedMagnitudeModel().to(rank.device), mesh=_make_mesh(rank))
        compress_fsdp(model, "fp8")
        for index in range(32):
            model(rank, index).backward()
        assert max(_compute_errors(rank, model, 32).values()) < 0.02

    pool.run(run_rank)


@parametrize_worlds("gloo:4", "nccl:4")
@pytest.mark.parametrize("defers_all_reduce", [False, True])
def test_policy_applies_to_hybrid_sharding_with_accumulation(pool, defers_all_reduce):
    def run_rank(rank):
        model = fully_shard(
            MixedMagnitudeModel().to(rank.device), mesh=_make_mesh(rank, hybrid=True)
        )
        hook = compress_fsdp(model, halfwire.Policy("int8", {"one_row": "none", "large": "fp8"}))
        for index in range(16):
            model.set_requires_all_reduce(not defers_all_reduce or index % 4 == 3)
            model(rank, index).backward()
        errors = _compute_errors(rank, model, 16)
        assert errors.pop("one_row") < 1e-6
        assert all(1e-5 < error < 0.03 for error in errors.values()), errors
        assert (hook.replica_comm is not None) == HAS_CUSTOM_ALL_REDUCE
        _close_created_communicators(rank, hook)

    pool.run(run_rank, timeout=90)


@parametrize_worlds("gloo:4", "nccl:4")
def test_policy_applies_to_tensor_parallel_shards(pool):
    def build():
        return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 5))

    def run_rank(rank):
        mesh = init_device_mesh(rank.device, (2, 2), mesh_dim_names=("data", "tensor"))
        reference = build_model(build, rank.device)
        model = build_model(build, rank.device)
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
        hook = compress_fsdp(model, halfwire.Policy("int8", {"*.bias": "none"}))
        inputs = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0)).to(rank.device)
        reference(inputs).square().mean().backward()
        model(inputs[mesh["data"].get_local_rank()]).square().mean().backward()
        for name, expected in reference.named_parameters():
            error = compute_relative_error(
                model.get_parameter(name).grad.full_tensor(), expected.grad
            )
            assert error < 1e-5 if "bias" in name else 1e-4 < error < INT8_TOLERANCE, name
        _close_created_communicators(rank, hook)

    pool.run(run_rank, timeout=90)


@parametrize_worlds("gloo:4", "nccl:4")
def test_policy_applies_to_multiple_parameter_groups_in_one_module(pool):
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    if not hasattr(_fsdp_common, "ShardPlacementResult"):
        pytest.skip("this torch has one parameter group for each module")

    def run_rank(rank):
        model = MixedMagnitudeModel().to(rank.device)
        hybrid_mesh = _make_mesh(rank, hybrid=True)
        mesh_info = _fsdp_common.HSDPMeshInfo(hybrid_mesh, shard_mesh_dim=1, replicate_mesh_dim=0)

        def choose_placement(parameter):
            if parameter.shape in ((7, 6), (12, 4)):
                return _fsdp_common.ShardPlacementResult(Shard(0), mesh_info)

        fully_shard(model, mesh=_make_mesh(rank), shard_placement_fn=choose_placement)
        with pytest.raises(ValueError, match="several groups of ranks"):
            compress_fsdp(model, comm=rank.comm)
        hook = compress_fsdp(model, halfwire.Policy("int8", {"one_row": "none"}))
        model(rank).backward()
        errors = _compute_errors(rank, model)
        assert errors.pop("one_row") < 1e-6
        assert all(1e-5 < error < INT8_TOLERANCE for error in errors.values()), errors
        _close_created_communicators(rank, hook)

    pool.run(run_rank, timeout=90)


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("sharded_separately", [False, True])
def test_ranks_that_reduce_different_modules_of_equal_size_raise(pool, sharded_separately):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left = nn.Linear(4, 4)
            self.right = nn.Linear(4, 4)

        def forward(self, x):
            return self.left(x).sum(), self.right(x).sum()

    def run_rank(rank):
        model = Branches().to(rank.device)
        mesh = _make_mesh(rank)
        for module in [*(model.children() if sharded_separately else ()), model]:
            # Without resharding, backward has no all-gather that would differ between the ranks.
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        compress_fsdp(model, comm=rank.connect())
        losses = model(torch.ones(4, device=rank.device))
        with pytest.raises(halfwire.MismatchError, match="left|right"):
            losses[rank.rank].backward()

    pool.run(run_rank)
