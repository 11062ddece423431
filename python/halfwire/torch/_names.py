"""Parameter names without the prefixes that DDP, torch.compile and checkpointing add."""

from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._compat import WRAPPER_PREFIXES, unwrap_compiled

Model: TypeAlias = nn.Module | Iterable[tuple[str, Tensor]]


def strip_wrapper_prefixes(name: str) -> str:
    for prefix in WRAPPER_PREFIXES:
        name = name.replace(prefix, "")
    return name


def get_named_parameters(model: Model) -> dict[str, Tensor]:
    """Returns the parameters by name. A tied parameter appears once, under its first name."""
    if isinstance(model, nn.Module):
        module = unwrap_compiled(model)
        if isinstance(module, DistributedDataParallel):
            module = module.module
        return {
            strip_wrapper_prefixes(name): parameter for name, parameter in module.named_parameters()
        }

    requirement = "model must be a torch.nn.Module or its named_parameters()"
    if not isinstance(model, Iterable):
        raise TypeError(f"{requirement}, not {type(model).__name__}")
    named: dict[str, Tensor] = {}
    seen_ids = set()
    for item in model:
        match item:
            case (str() as name, Tensor() as parameter):
                if id(parameter) in seen_ids:
                    continue
                seen_ids.add(id(parameter))
                if named.setdefault(strip_wrapper_prefixes(name), parameter) is not parameter:
                    raise ValueError(f"two parameters are named {name!r}: give each its own name")
            case _:
                raise TypeError(f"{requirement}, but it yields {type(item).__name__}")
    if not named:
        raise ValueError("model yields no parameters: was the iterator already used?")
    return named
