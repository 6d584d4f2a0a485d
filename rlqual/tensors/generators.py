"""torch's global generators, of the devices that a model lies on."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def devices_of(model: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(weight.device for weight in model.parameters()))


def read_generators(devices: Sequence[torch.device]) -> list[Tensor]:
    return [torch.cuda.get_rng_state(on) if on.type == "cuda" else torch.get_rng_state() for on in devices]


def set_generators(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    for device, state in zip(devices, states, strict=True):
        if device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)


def generators_sha256(devices: Sequence[torch.device]) -> str:
    return hashlib.sha256(torch.cat(read_generators(devices)).numpy().tobytes()).hexdigest()
