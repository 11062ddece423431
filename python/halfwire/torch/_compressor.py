"""The compression state that DistributedOptimizer and the DDP and FSDP hooks share."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core import Communicator, HalfwireError, Policy, Report, Work
from ._layout import make_sparse_like
from ._sparse_updates import register_sparse_step_hooks


def as_policy(compression: Any) -> Policy:
    if isinstance(compression, Mapping):
        return Policy.from_dict(compression)
    return compression if isinstance(compression, Policy) else Policy(compression)


def take_rounding_seed(comm: Communicator) -> int:
    """Returns one seed for all buckets of a reduction, so results do not depend on bucketing."""
    return comm._take_seed()


def warm_up(
    comm: Communicator,
    device: torch.device,
    formats: set[str],
    accumulate: str,
    may_sum_in_f32: bool,
) -> None:
    """Validates the arguments and connects the GPU, while no other collective is in flight.

    Set `may_sum_in_f32` if some sums may be in f32 regardless of `accumulate`: those need more
    memory.
    """
    zero = torch.zeros(1, dtype=torch.float32, device=device)
    tensors = {f"{name} warm-up tensor": zero.clone() for name in sorted(formats)}
    modes = [accumulate, "f32"] if may_sum_in_f32 else [accumulate]
    for mode in modes:
        comm.all_reduce(tensors, sorted(formats), accumulate=mode, tag="setup", _seed=0)
    comm.wait()


def _is_finite(tensor: Tensor) -> bool:
    """Unlike isfinite(), allocates no temporary of the tensor's size."""
    return not tensor.numel() or bool(torch.linalg.vector_norm(tensor, torch.inf).isfinite())


class Compressor:
    """Reduces one model's named gradients in the formats that its policy assigns to them."""

    def __init__(
        self,
        comm: Communicator,
        policy: Policy,
        accumulate: str,
        get_names: Callable[[], Iterable[str]],
    ) -> None:
        self.comm = comm
        self.policy = policy
        self.should_measure = True
        self.accumulate = accumulate
        self._get_names = get_names
        self._validated_revision: int | None = None
        self._report: Report | None = None
        self._measurements: list[tuple[Report, list[Tensor]]] = []
        self.validate_policy()

    def warm_up(self, parameters: dict[str, Tensor]) -> None:
        formats: dict[torch.device, set[str]] = {}
        for name, parameter in parameters.items():
            formats.setdefault(parameter.device, set()).add(self.policy.get(name))
        may_sum_in_f32 = any(
            p.requires_grad and p.dtype != torch.float32 for p in parameters.values()
        )
        for device, device_formats in formats.items():
            warm_up(self.comm, device, device_formats, self.accumulate, may_sum_in_f32)

    def validate_policy(self) -> None:
        """Raises ValueError if the policy has changed and has a pattern that matches no name.

        Call it before each reduction. A collective sees only one bucket's names, and would reject a
        new pattern that has not matched any name yet.
        """
        if self._validated_revision != self.policy._revision:
            self.policy._check(self._get_names())
            self._validated_revision = self.policy._revision

    def all_reduce_mean(
        self, gradients: dict[str, Tensor], seed: int, tag: str, divisor: int | None = None
    ) -> "Work[None]":
        """Starts the in-place allreduce. `divisor` defaults to the number of ranks."""
        op = "mean" if divisor is None else "sum"
        scale = 1.0 if divisor is None else 1 / divisor
        if self.should_measure:
            report = self.comm.measure(gradients, self.policy)
            self._measurements.append((report, list(gradients.values())))
        return self.comm.all_reduce(
            gradients, self.policy, op, self.accumulate, scale, tag=tag, async_op=True, _seed=seed
        )

    def all_reduce_sparse_mean(
        self, name: str, gradient: Tensor, seed: int, divisor: int | None = None
    ) -> Tensor:
        """Returns the mean of a sparse gradient, by gathering all ranks' indices and values."""
        if gradient.is_cuda:
            register_sparse_step_hooks()
        gradient = gradient.detach().coalesce()
        indices = self.comm.all_gather(gradient.indices().t().contiguous(), _seed=seed)
        values = self.comm.all_gather(gradient.values(), self.policy.get(name), _seed=seed)
        self.comm.wait()
        values /= divisor or self.comm.size
        return make_sparse_like(gradient, indices.t(), values).coalesce()

    def end_reduction(self) -> None:
        """Stores the report of a measured reduction. Call it after all means have been written.

        The errors of a reduction that overflowed, as GradScaler's first ones do, are meaningless,
        so the next reduction is then measured too.
        """
        measurements = self._measurements
        self._measurements = []
        if measurements and all(_is_finite(mean) for _, means in measurements for mean in means):
            self._report = functools.reduce(operator.add, (part for part, _ in measurements))
            self.should_measure = False

    def get_report(self) -> Report:
        if self._report is None:
            raise HalfwireError(
                "there is no report until finite, dense gradients have been reduced"
            )
        # Not the policy itself, which may have a new pattern that only unmeasured names match.
        formats = [self.policy.get(name) for name in self._report.to_dict()]
        return self._report._with_compression(formats)
