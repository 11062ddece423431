"""Runs a training loop on the ranks, and as an f32 single-process reference on all ranks' data."""

import contextlib

import pytest
import torch
from torch import nn

from halfwire.torch import DistributedOptimizer

WORLDS = ("gloo:2", "mpich:3", "nccl:2")
# One or two tensors per bucket, so that small models send many buckets.
BUCKET_MB = 1e-3
# Ten times fp16's error. A wrong divisor or a missing gradient is another 100 times larger.
TOLERANCE = 3e-3
# By format: the bound on a gradient's relative error, and the ratio of wire bytes to f32 bytes.
FORMATS = {
    "none": (1e-6, 1),
    "fp16": (6e-4, 0.5),
    "bf16": (4e-3, 0.5),
    "int8": (2e-2, 0.26),
    "fp8": (6e-2, 0.26),
    "int4": (0.4, 0.14),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 32)
        self.middle = nn.Linear(32, 32)
        self.extra = nn.Linear(32, 32)
        self.head = nn.Linear(32, 4)

    def forward(self, x, extra=True):
        x = self.middle(self.first(x).tanh()).tanh()
        return self.head(x + self.extra(x) if extra else x)


class SparseEmbeddingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32, sparse=True)
        self.head = nn.Linear(32, 4)

    def forward(self, x, embed=True):
        rows = (x.abs() * 10).long().clamp(max=49)
        return self.head(self.embed(rows).mean(1) if embed else x.repeat(1, 4))


class MixedDtypeNet(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.first = nn.Linear(8, 32, dtype=dtype)
        self.head = nn.Linear(32, 4)
        self.empty = nn.Parameter(torch.zeros(0))
        self.counter = nn.Parameter(torch.tensor(3), requires_grad=False)

    def forward(self, x):
        hidden = self.first(x.to(self.first.weight.dtype))
        return self.head(torch.real(hidden).float().tanh()) + self.empty.sum()


def make_sgd(parameters, **options):
    return torch.optim.SGD(parameters, **{"lr": 0.1, "momentum": 0.5, **options})


def build_model(build, device, seed=0):
    torch.manual_seed(seed)
    model = build()
    return model if getattr(model, "sets_own_devices", False) else model.to(device)


def make_batch(rank, step, device, shape=(8,)):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    x = torch.randn(6, *shape, generator=generator)
    return x.to(device), (torch.randn(6, 4, generator=generator) + 1).to(device)


class TrainingContext:
    """Selects a training loop's data, and wraps its optimizer.

    With `is_reference`, the loop runs on all ranks' data and the optimizer stays unwrapped.
    """

    def __init__(self, rank, is_reference, **options):
        self.is_reference = is_reference
        self.ranks = list(range(rank.size)) if is_reference else [rank.rank]
        self.size = rank.size
        self.device = rank.device
        self.comm = rank.comm
        self.init_torch = rank.init_torch
        self.connect = rank.connect
        self.options = {"bucket_mb": BUCKET_MB, **options}

    def wrap(self, optimizer, model):
        if not self.is_reference:
            return DistributedOptimizer(optimizer, model, comm=self.comm, **self.options)
        optimizer.no_sync = contextlib.nullcontext
        optimizer.synchronize = lambda: None
        return optimizer

    def compute_mean(self, get_value, skipped_ranks=()):
        """Returns this process's term of the mean of `get_value(rank)`, or None if it has none."""
        values = [get_value(rank) for rank in self.ranks if rank not in skipped_ranks]
        return sum(values) / len(self.ranks) if values else None

    def compute_loss(self, forward, step, skipped_ranks=(), shape=(8,)):
        """Returns the mean squared error of `forward(x)`, or of `forward[rank](x)`."""

        def compute_rank_loss(rank):
            x, y = make_batch(rank, step, self.device, shape)
            output = (forward[rank] if isinstance(forward, list) else forward)(x)
            return (output.float() - y).square().mean()

        return self.compute_mean(compute_rank_loss, skipped_ranks)

    def backward(self, forward, step, skipped_ranks=(), shape=(8,)):
        loss = self.compute_loss(forward, step, skipped_ranks, shape)
        if loss is not None:
            loss.backward()


def copy_weights(model):
    return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}


def compute_relative_error(value, expected):
    return float((value - expected).norm() / expected.norm())


def assert_same_update(initial, trained, expected, tolerance=TOLERANCE):
    assert trained.keys() == expected.keys()
    updated_count = 0
    for name, value in trained.items():
        update = expected[name] - initial.get(name, 0)
        if update.any():
            updated_count += 1
            error = compute_relative_error(value - initial.get(name, 0), update)
            assert error < tolerance, f"the update of {name} has a relative error of {error:.2g}"
        else:
            assert torch.equal(value, expected[name]), f"{name} should not have changed"
    assert updated_count


def assert_identical(results):
    for other in results[1:]:
        for name, value in results[0].items():
            assert torch.equal(value, other[name]), f"{name} differs between ranks"


def assert_raises_without_update(model, step, error, match=None):
    before = copy_weights(model)
    with pytest.raises(error, match=match):
        step()
    assert_identical([before, copy_weights(model)])


def make_scalars(device, **values):
    """Returns a module with one parameter of shape (1,) for each keyword."""
    tensors = {name: torch.tensor([float(value)], device=device) for name, value in values.items()}
    return nn.ParameterDict([(name, nn.Parameter(tensor)) for name, tensor in tensors.items()])


def assert_matches_single_process(pool, run_loop, build=Net, tolerance=TOLERANCE, **options):
    """Asserts that `run_loop(model, context)` gives all ranks the reference's update.

    Each rank starts from different weights, which wrapping must replace with rank 0's.
    """

    def run_rank(rank):
        reference = build_model(build, rank.device)
        initial = copy_weights(reference)
        run_loop(reference, TrainingContext(rank, is_reference=True))
        model = build_model(build, rank.device, seed=rank.rank)
        run_loop(model, TrainingContext(rank, is_reference=False, **options))
        assert_same_update(initial, copy_weights(model), copy_weights(reference), tolerance)
        return copy_weights(model)

    assert_identical(pool.run(run_rank))


def run_basic_loop(model, context, shape=(8,)):
    optimizer = context.wrap(make_sgd(model.parameters()), model)
    for step in range(3):
        optimizer.zero_grad()
        context.backward(model, step, shape=shape)
        optimizer.step()


def make_wrapped_model(rank, build=Net, make_optimizer=make_sgd, **options):
    """Returns a model, its wrapped optimizer and this rank's `TrainingContext`."""
    model = build_model(build, rank.device)
    context = TrainingContext(rank, is_reference=False, **options)
    return model, context.wrap(make_optimizer(model.parameters()), model), context


class TrafficCounter:
    """Counts the bytes that a communicator sends inside a `with` block."""

    def __init__(self, comm):
        self._comm = comm

    def __enter__(self):
        self._comm.wait()
        stats = self._comm.stats()
        self.wire_bytes = -stats.wire_bytes
        self.raw_bytes = -stats.raw_bytes
        return self

    def __exit__(self, error, *_):
        if error is None:
            self._comm.wait()
            stats = self._comm.stats()
            self.wire_bytes += stats.wire_bytes
            self.raw_bytes += stats.raw_bytes


def build_wide_model():
    """Returns a model whose gradients are much larger than the control traffic."""
    return nn.Sequential(
        nn.Linear(8, 384), nn.Tanh(), nn.Linear(384, 384), nn.Tanh(), nn.Linear(384, 4)
    )
