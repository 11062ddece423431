"""Tracks which parameters a wrapped optimizer averages and which stay local, and their names."""

import functools
import weakref
from itertools import chain
from operator import attrgetter, is_not, itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from .._compat import get_direct_parameter, get_member_dicts
from .._frameworks import check_modules
from .._names import Model, get_named_parameters, strip_wrapper_prefixes
from .._replicas import check_replicated, find_ignored_tensor_ids
from .state_dicts import LocalMasks, is_local_group

_trackers: "weakref.WeakSet[ParameterTracker]" = weakref.WeakSet()

# An empty container module is falsy.
_is_alive = functools.partial(is_not, None)


def _on_parameter_registration(module: nn.Module, name: str, new: Tensor | None) -> None:
    old = get_direct_parameter(module, name)
    if old is not None and new is not None and new is not old:
        for tracker in list(_trackers):
            tracker.replace_parameter(old, new)


@functools.cache
def _register_replacement_hook() -> None:
    register_module_parameter_registration_hook(_on_parameter_registration)


class ParameterTracker:
    """Tracks changes to an optimizer's parameter groups and to its model's parameters.

    It holds only weak references to the optimizer and to the modules, which may reference it.
    """

    def __init__(self, optimizer: Optimizer, model: Model) -> None:
        self.optimizer = weakref.ref(optimizer)
        # The ids of the optimizer's parameters, without the local ones.
        self.optimized_ids: set[int] = set()
        self.has_local_parameters = False
        self.averaged: dict[str, Tensor] = {}
        self._groups = optimizer.param_groups
        self._module = weakref.ref(model) if isinstance(model, nn.Module) else lambda: None
        self._submodules: list[weakref.ref[nn.Module]] = []
        self._model_parameters = get_named_parameters(model)
        # A parameter stays local even if swap_tensors removes the attribute that marked it.
        self._local_by_id: dict[int, Tensor] = {}
        if not isinstance(model, nn.Module):
            named_ids = set(map(id, self._model_parameters.values()))
            self._local_by_id = {id(p): p for p in self._list_optimized() if id(p) not in named_ids}
        # Module.to() replaces a buffer, so buffers are identified by name.
        self._local_buffer_names: set[str] = set()
        self._cached_ids: list[int] | None = None
        self._frozen: list[Tensor] = []
        _trackers.add(self)
        _register_replacement_hook()

    def _get_groups(self) -> list[dict[str, Any]]:
        self._groups = getattr(self.optimizer(), "param_groups", self._groups)
        return self._groups

    def _list_optimized(self) -> list[Tensor]:
        return list(chain.from_iterable(map(itemgetter("params"), self._get_groups())))

    def get_local_masks(self) -> LocalMasks:
        return [
            [id(p) in self._local_by_id for p in group["params"]] for group in self._get_groups()
        ]

    def replace_parameter(self, old: Tensor, new: Tensor) -> None:
        """Gives `new` the name or local status of `old`, as after load_state_dict(assign=True)."""
        if id(old) in self._local_by_id:
            self._local_by_id[id(new)] = new
            if not any(parameter is old for parameter in self._list_optimized()):
                del self._local_by_id[id(old)]
        if self._module() is not None:
            return  # `get_shared` reads the names from the module.
        for name, parameter in self._model_parameters.items():
            if parameter is old:
                self._model_parameters[name] = new
                self._cached_ids = None

    def get_shared(self) -> dict[str, Tensor]:
        """Returns the non-local parameters: the model's, then the optimizer's other ones."""
        if (module := self._module()) is not None:
            check_modules(module)
            self._model_parameters = get_named_parameters(module)
        parameters_by_id = {
            id(p): p for p in chain(self._model_parameters.values(), self._list_optimized())
        }
        ignored_ids = find_ignored_tensor_ids(parameters_by_id.values(), module)
        self._local_by_id |= {
            key: parameters_by_id[key] for key in ignored_ids & parameters_by_id.keys()
        }
        # Under torch.func.functional_call, a module temporarily holds non-leaf tensors.
        named = {
            n: p
            for n, p in self._model_parameters.items()
            if id(p) not in self._local_by_id and p.is_leaf
        }
        named_ids = set(map(id, named.values()))
        # Ranks may have different numbers of local parameters, so these indices skip them.
        masks = zip(self._get_groups(), self.get_local_masks(), strict=True)
        for group_index, group in enumerate(g for g, mask in masks if not is_local_group(mask)):
            shared = (p for p in group["params"] if id(p) not in self._local_by_id)
            for index, parameter in enumerate(shared):
                if id(parameter) not in named_ids:
                    named[f"param_groups.{group_index}.{index}"] = parameter
        for name, parameter in named.items():
            check_replicated(name, parameter)
        return named

    def list_names(self) -> list[str]:
        """Returns the names that a policy's pattern may match, including local ones."""
        return list(self.get_shared() | self._model_parameters)

    def get_shared_with_buffers(self) -> dict[str, Tensor]:
        named = self.get_shared()
        if (module := self._module()) is not None:
            ignored_ids = find_ignored_tensor_ids(module.buffers(), module)
            buffers = {
                strip_wrapper_prefixes(name): buffer for name, buffer in module.named_buffers()
            }
            self._local_buffer_names |= {n for n, b in buffers.items() if id(b) in ignored_ids}
            for name, buffer in buffers.items():
                if buffer.layout == torch.strided and name not in self._local_buffer_names:
                    named[name] = buffer
        return named

    def _list_ids(self) -> list[int]:
        """Returns the ids of the optimizer's parameters, and of each module's direct members.

        This runs in every step, so it has no Python loop.
        """
        modules = list(filter(_is_alive, map(weakref.ref.__call__, self._submodules)))
        containers = chain.from_iterable(map(get_member_dicts, modules))
        children = chain.from_iterable(map(methodcaller("values"), containers))
        return list(map(id, chain(self._list_optimized(), modules, children)))

    def refresh(self) -> bool:
        """Updates `optimized_ids` and `averaged`, and returns whether either has changed."""
        is_unfrozen = any(map(attrgetter("requires_grad"), self._frozen))
        if not is_unfrozen and self._list_ids() == self._cached_ids:
            return False
        named = self.get_shared()
        module = self._module()
        self._submodules = [] if module is None else list(map(weakref.ref, module.modules()))
        self._cached_ids = self._list_ids()
        all_optimized_ids = set(map(id, self._list_optimized()))
        optimized_ids = all_optimized_ids - self._local_by_id.keys()
        self.has_local_parameters = optimized_ids != all_optimized_ids
        # A parameter that is frozen again stays, because the ranks may refresh at different times.
        retained_ids = optimized_ids | set(map(id, self.averaged.values()))
        # Also average the model's other gradients: a clipped norm or a second optimizer reads them.
        averaged = {
            name: p
            for name, p in named.items()
            if p.requires_grad
            or (id(p) in retained_ids and (p.is_floating_point() or p.is_complex()))
        }
        self._frozen = [p for name, p in named.items() if name not in averaged]
        has_same_averaged = _list_names_and_ids(averaged) == _list_names_and_ids(self.averaged)
        has_changed = optimized_ids != self.optimized_ids or not has_same_averaged
        self.optimized_ids = optimized_ids
        self.averaged = averaged
        return has_changed


def _list_names_and_ids(parameters: dict[str, Tensor]) -> list[tuple[str, int]]:
    return [(name, id(parameter)) for name, parameter in parameters.items()]
