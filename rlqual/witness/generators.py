"""The global random generators of the devices that a model lies on. It may be split over several GPUs."""

import torch
from torch import Tensor, nn

RandomState = dict[torch.device, Tensor]


def devices_of(model: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(weight.device for weight in model.parameters()))


def read_generators(devices: list[torch.device]) -> RandomState:
    return {on: torch.cuda.get_rng_state(on) if on.type == "cuda" else torch.get_rng_state() for on in devices}


def set_generators(states: RandomState) -> None:
    for device, state in states.items():
        if device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
