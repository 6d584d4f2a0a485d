"""The model as it is trained: loops, adapter and loop weights; its optimizer; its frozen reference; its export."""

import copy
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from rlqual.errors import InputError
from rlqual.models.forward import loop_count, unwrapped
from rlqual.models.pretrained import load_model, quietly
from rlqual.recipe.schema import Arm, Lora

LOOP_MIX_RATE = 10.0  # times the model's


def load_policy(arm: Arm, folder: Path) -> nn.Module:
    """On the CPU, with dropout off, and the same in every process."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(arm.training.seed)
        model: nn.Module = load_model(folder, loops=arm.model.loops, loop_layers=arm.model.loop_layers)
        if arm.model.lora is not None:
            model = _add_adapter(model, arm.model.lora)
    if arm.objective.name == "rltt" and arm.objective.loop_weights == "learned":
        unwrapped(model).loop_mix = nn.Parameter(torch.zeros(loop_count(model)))
    return model.eval()


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def copy_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    for name, weight in weights.items():
        parameters[name].copy_(weight)


def frozen_copy(model: nn.Module) -> nn.Module:
    """Tensors that are never trained, such as those under an adapter, are shared."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, shared).requires_grad_(False)


def export(model: nn.Module, folder: Path) -> None:
    """An ordinary transformers folder, with any adapter merged in."""
    merged: Any = model if unwrapped(model) is model else copy.deepcopy(model).merge_and_unload()  # type: ignore[operator]
    with quietly():
        merged.save_pretrained(folder, state_dict={k: v for k, v in merged.state_dict().items() if k != "loop_mix"})


def load_export(arm: Arm, folder: Path) -> nn.Module:
    model: nn.Module = load_model(folder, loops=arm.model.loops, loop_layers=arm.model.loop_layers)
    return model


def _add_adapter(model: Any, lora: Lora) -> Any:
    from peft import LoraConfig, PeftModel, get_peft_model

    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if lora.path and not (Path(lora.path) / name).is_file():
            raise InputError(f"model.lora.path: {lora.path} has no {name}. Name a folder that PEFT saved.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("error", ".*missing adapter keys")
            if lora.path:
                return PeftModel.from_pretrained(model, lora.path, is_trainable=True, torch_device="cpu")
            settings: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha}
            adapted = get_peft_model(model, LoraConfig(target_modules=list(lora.targets) or "all-linear", **settings))
    except Exception as error:  # a foreign adapter fails in PEFT, torch or safetensors
        key = "path" if lora.path else "targets"
        raise InputError(f"model.lora.{key}: does not fit this model: {' '.join(str(error).split())[:300]}") from error
    for target in lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in adapted.targeted_module_names):
            raise InputError(f"model.lora.targets: the model has no layer named `{target}`. Correct or remove it.")
    return adapted


def is_loop_mix(name: str) -> bool:
    return name.rpartition(".")[2] == "loop_mix"


def build_optimizer(model: nn.Module, arm: Arm) -> Optimizer:
    settings, weights = arm.optimizer, trainable(model)
    groups: list[dict[str, Any]] = [{"params": [weight for name, weight in weights.items() if not is_loop_mix(name)]}]
    if mix := [weight for name, weight in weights.items() if is_loop_mix(name)]:
        groups.append({"params": mix, "lr": LOOP_MIX_RATE * settings.lr, "weight_decay": 0.0})
    if settings.name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, weight_decay=settings.weight_decay)
    betas = float(settings.betas[0]), float(settings.betas[1])
    return torch.optim.AdamW(
        groups, lr=settings.lr, betas=betas, eps=settings.eps, weight_decay=settings.weight_decay, fused=True
    )


def build_scheduler(optimizer: Optimizer, arm: Arm) -> LRScheduler:
    schedule, warmup, updates = arm.optimizer.schedule, arm.optimizer.warmup_updates, arm.training.updates

    def factor(done: int) -> float:
        if done < warmup:
            return done / warmup
        progress = min(1.0, (done - warmup) / max(1, updates - warmup))
        return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]

    return LambdaLR(optimizer, factor)
