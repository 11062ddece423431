"""Separates the optimizer state of local parameters from the state that is broadcast."""

from typing import Any, TypeAlias

StateDict: TypeAlias = dict[str, Any]
# For each parameter group, whether each of its parameters is local.
LocalMasks: TypeAlias = list[list[bool]]

_PER_PARAMETER_FIELDS = ("params", "param_names")


def is_local_group(mask: list[bool]) -> bool:
    return bool(mask) and all(mask)


def remove_local_state(state_dict: StateDict, masks: LocalMasks) -> StateDict:
    """Returns `state_dict` without local parameters, and without groups that have only those."""
    if not any(map(any, masks)):
        return state_dict
    state = dict(state_dict["state"])
    groups = []
    for group, mask in zip(state_dict["param_groups"], masks, strict=True):
        for key, is_local in zip(group["params"], mask, strict=True):
            if is_local:
                state.pop(key, None)
        if not is_local_group(mask):
            filtered = {
                field: [
                    item for item, is_local in zip(group[field], mask, strict=True) if not is_local
                ]
                for field in _PER_PARAMETER_FIELDS
                if field in group
            }
            groups.append(group | filtered)
    return state_dict | {"state": state, "param_groups": groups}


def merge_local_state(
    root_state: StateDict, current_state: StateDict, masks: LocalMasks
) -> StateDict:
    """Returns `root_state`, from `remove_local_state`, plus `current_state`'s local entries."""
    if not any(map(any, masks)):
        return root_state
    root_counts = [len(group["params"]) for group in root_state["param_groups"]]
    current_counts = [mask.count(False) for mask in masks if not is_local_group(mask)]
    if root_counts != current_counts:
        raise ValueError(
            f"broadcast_state: the root's parameter groups have {root_counts} averaged "
            f"parameters, but this rank's have {current_counts}"
        )
    root_keys = {key for group in root_state["param_groups"] for key in group["params"]}
    state = {key: value for key, value in root_state["state"].items() if key not in root_keys}
    groups = []
    root_groups = iter(root_state["param_groups"])
    for current_group, mask in zip(current_state["param_groups"], masks, strict=True):
        root_group = current_group if is_local_group(mask) else next(root_groups)
        shared_keys = iter(root_group["params"])
        for key, is_local in zip(current_group["params"], mask, strict=True):
            source = current_state if is_local else root_state
            source_key = key if is_local else next(shared_keys)
            if source_key in source["state"]:
                state[key] = source["state"][source_key]
        current_fields = {
            field: current_group[field] for field in _PER_PARAMETER_FIELDS if field in current_group
        }
        options = {
            field: value
            for field, value in root_group.items()
            if field not in _PER_PARAMETER_FIELDS
        }
        groups.append(options | current_fields)
    return root_state | {"state": state, "param_groups": groups}
