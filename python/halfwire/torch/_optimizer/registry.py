"""The wrapped optimizers on one communicator, and the assignment of gradients to them.

The garbage collector frees an optimizer at a different time on each rank. Its flags therefore stay
in the state exchange until that has informed all ranks, and only then are its gradients reassigned.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter, is_
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import Communicator
from .._compat import get_version, get_weak_key
from .._compressor import Compressor
from .gradient import Gradient
from .parameters import ParameterTracker

# The second comparison detects optimizer state that differs between ranks.
_FULL_CHECK_STEP_COUNT = 2

_registries: "weakref.WeakSet[OptimizerRegistry]" = weakref.WeakSet()

# The only owner of each parameter, by its weak key. Two would write its gradient concurrently.
_owners = WeakIdKeyDictionary()


class _Owner(NamedTuple):
    """The communicator that averages a parameter, and whether an optimizer on it updates it."""

    comm: Communicator
    is_optimized: bool


@dataclass(eq=False)
class OptimizerEntry:
    """One wrapped optimizer: its gradients by name, and the state of its current step."""

    optimizer_id: int
    parameters: ParameterTracker
    compressor: Compressor
    bucket_bytes: int
    gradients: dict[str, Gradient] = field(default_factory=dict)
    step_count: int = 0
    # The number of further steps that compare every bit of the ranks' weights.
    remaining_full_checks: int = 0
    # Whether this rank was already in step() during the latest reduction.
    reduced_in_step: bool = False
    # Whether it also had a local gradient then, which the script may have modified as if averaged.
    reduced_local_in_step: bool = False
    no_sync_depth: int = 0
    # As of the latest state exchange.
    any_rank_has_local_parameters: bool = False
    # Whether the ranks have combined GradScaler's overflow flags for the coming step.
    has_shared_overflow: bool = False
    # Set once restoring perturbed weights has left rounding differences between the ranks.
    compares_all_weights: bool = False

    def schedule_full_checks(self) -> None:
        self.remaining_full_checks = _FULL_CHECK_STEP_COUNT

    def end_step(self) -> None:
        self.step_count += 1
        self.remaining_full_checks = max(self.remaining_full_checks - 1, 0)
        self.reduced_in_step = False
        self.reduced_local_in_step = False
        self.has_shared_overflow = False
        for gradient in self.gradients.values():
            gradient.mark_local()
            gradient.version_after_step = get_version(gradient.parameter)

    def __str__(self) -> str:
        return f"optimizer {self.optimizer_id}, step {self.step_count}"


class OptimizerRegistry:
    """`gradients` holds the `Gradient` of every assigned parameter, by the parameter's id."""

    def __init__(self, comm: Communicator, create_gradient: Callable[[Tensor], Gradient]) -> None:
        self.gradients: dict[int, Gradient] = {}
        # By optimizer id, the number of `GradientFlags` that it has in a state exchange.
        self.flag_counts: dict[int, int] = {}
        self._entries: dict[int, OptimizerEntry] = {}
        self._comm = comm
        self._create_gradient = create_gradient
        _registries.add(self)

    def __contains__(self, entry: OptimizerEntry) -> bool:
        return entry.optimizer_id in self._entries

    def add(self, entry: OptimizerEntry) -> None:
        """Adds `entry`, and removes an earlier wrapper of the same optimizer."""
        for other in self.list_entries():
            if other.parameters.optimizer() is entry.parameters.optimizer():
                self.remove(other)
        self._entries[entry.optimizer_id] = entry
        self._register_parameters(entry)

    def remove(self, entry: OptimizerEntry) -> None:
        if self._entries.pop(entry.optimizer_id, None) is not None:
            self._release(entry.gradients)

    def unregister(self, optimizer_ids: list[int]) -> None:
        """Removes entries from the state exchange, once it has shown that a rank has freed them."""
        for optimizer_id in optimizer_ids:
            del self.flag_counts[optimizer_id]
            if (entry := self._entries.get(optimizer_id)) is not None:
                self.remove(entry)
        self._assign_gradients()

    def list_entries(self) -> list[OptimizerEntry]:
        return list(self._entries.values())

    def restore_hooks(self) -> None:
        gradients = list(self.gradients.values())
        parameter_dicts = map(attrgetter("parameter.__dict__"), gradients)
        if not all(map(is_, parameter_dicts, map(attrgetter("parameter_dict"), gradients))):
            for gradient in gradients:
                gradient.restore_hooks()

    def refresh_entries(self) -> list[OptimizerEntry]:
        """Returns the entries, after registering any change to their parameters."""
        for entry in self.list_entries():
            if entry.parameters.refresh():
                self._register_parameters(entry)
        return self.list_entries()

    def _register_parameters(self, entry: OptimizerEntry) -> None:
        self.flag_counts[entry.optimizer_id] = len(entry.parameters.averaged)
        entry.schedule_full_checks()
        self._take_ownership(entry.parameters)
        for registry in list(_registries):
            registry._assign_gradients()

    def _take_ownership(self, parameters: ParameterTracker) -> None:
        keys = [
            (get_weak_key(p), id(p) in parameters.optimized_ids)
            for p in parameters.averaged.values()
        ]
        previous = [_owners.get(key) for key, is_optimized in keys if is_optimized]
        # Also take over a replaced wrapper's parameters that no optimizer updates.
        replaced_comm_ids = {id(owner.comm) for owner in previous if owner and owner.is_optimized}
        for key, is_optimized in keys:
            owner = _owners.get(key)
            is_unowned = owner is None or owner.comm.closed
            if (
                is_optimized
                or is_unowned
                or (not owner.is_optimized and id(owner.comm) in replaced_comm_ids)
            ):
                _owners[key] = _Owner(self._comm, is_optimized)

    def _assign_gradients(self) -> None:
        """Gives each entry its optimizer's parameters, and its model's that are in no optimizer."""
        entries = self.list_entries()
        all_optimized_ids = set().union(*(entry.parameters.optimized_ids for entry in entries))
        for entry in entries:
            optimized_ids = entry.parameters.optimized_ids
            assigned = {}
            for name, parameter in entry.parameters.averaged.items():
                if _owners[get_weak_key(parameter)].comm is not self._comm:
                    if id(parameter) in optimized_ids:
                        self.remove(entry)
                elif id(parameter) in optimized_ids or id(parameter) not in all_optimized_ids:
                    assigned[name] = parameter
            if entry in self:
                previous = entry.gradients
                entry.gradients = {name: self._acquire(p) for name, p in assigned.items()}
                self._release(previous)
        for gradient in list(self.gradients.values()):
            gradient.no_sync_depth = 0
        for entry in self.list_entries():
            for gradient in entry.gradients.values():
                gradient.no_sync_depth += entry.no_sync_depth

    def _acquire(self, parameter: Tensor) -> Gradient:
        gradient = self.gradients.get(id(parameter)) or self._create_gradient(parameter)
        gradient.reference_count += 1
        self.gradients[id(parameter)] = gradient
        return gradient

    def _release(self, gradients: dict[str, Gradient]) -> None:
        for gradient in gradients.values():
            gradient.reference_count -= 1
            if not gradient.reference_count:
                gradient.remove_hooks()
                del self.gradients[id(gradient.parameter)]
