"""Reads and sets the states of the devices' default generators, also under a transform."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import levels

States = dict[torch.device, Tensor]

_CPU = torch.device("cpu")


def _get_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def set_states(states: States) -> None:
    # The setters copy the state, and a transform would put that copy in a wrapper.
    with levels.outside():
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def default_states(tensors: Iterable[Tensor]) -> States:
    """Returns the states of the default generators of the CPU and of the tensors' devices."""
    devices = {_CPU, *(t.device for t in tensors if not t.is_meta)}
    return {device: _get_state(device) for device in devices}


def has_drawn(since: States) -> bool:
    """Whether any of the generators has left the given state."""
    with levels.outside():
        return not all(torch.equal(state, _get_state(device)) for device, state in since.items())
