"""The optimizer and the schedule that a script's configuration asks for."""

import dataclasses
import functools
from typing import Any

import torch
from transformers import get_scheduler

from rlqual.adapters.trl.events import BY_METRIC
from rlqual.capture.wrappers import stepped_tensors, unwrap_optimizer
from rlqual.evidence.declaration import DeclaredOptimizer

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
_NAMES = {**dict.fromkeys(_ADAMW, "adamw"), "sgd": "sgd"}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
_SETTINGS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_epsilon",), "weight_decay": ("weight_decay",)}


def deepspeed_config(trainer: Any) -> dict[str, Any]:
    return dict(trainer.accelerator.state.deepspeed_plugin.deepspeed_config) if trainer.is_deepspeed_enabled else {}


def has_own_scheduler(trainer: Any) -> bool:
    return trainer.lr_scheduler is not None or "scheduler" in deepspeed_config(trainer)


def declared_optimizer(trainer: Any, job_updates: int, updates: int) -> tuple[DeclaredOptimizer, list[str]]:
    """With the keys that only the live optimizer could tell."""
    config = trainer.args
    read_off: list[str] = []
    decayed = set(trainer.get_decay_parameter_names(trainer.model))
    declared = DeclaredOptimizer(
        name=_NAMES.get(config.optim.value),
        lr=float(config.learning_rate),
        betas=(float(config.adam_beta1), float(config.adam_beta2)),
        eps=float(config.adam_epsilon),
        weight_decay=float(config.weight_decay),
        clip_norm=float(config.max_grad_norm) if config.max_grad_norm and config.max_grad_norm > 0 else None,
        schedule=None,
        schedule_updates=job_updates,
        undecayed=[name for name, _ in trainer.model.named_parameters() if name not in decayed],
    )
    if trainer.optimizer is not None:
        declared = _as_handed_over(declared, config, trainer.model, unwrap_optimizer(trainer.optimizer))
        read_off = [f"optimizer.{key}" for key, names in _SETTINGS.items() if not _asks(config, *names)]
    elif trainer.optimizer_cls_and_kwargs is not None:
        given = trainer.optimizer_cls_and_kwargs[1]
        own = {name: given.get(name) for name in ("lr", "betas", "eps")}
        declared = dataclasses.replace(declared, name=None, **own)
    elif "optimizer" in deepspeed_config(trainer):  # DeepSpeed builds it, with one group
        declared = dataclasses.replace(declared, name=None, undecayed=[])
    elif declared.name != "adamw":  # other optimizers read other settings
        declared = dataclasses.replace(declared, betas=None, eps=None)

    kind, rate = config.lr_scheduler_type.value, declared.lr
    warmup = 0 if kind == "constant" else config.get_warmup_steps(job_updates)
    if rate is None or "scheduler" in deepspeed_config(trainer) or (trainer.lr_scheduler is None and kind in BY_METRIC):
        return declared, read_off
    if trainer.lr_scheduler is not None:
        declared = dataclasses.replace(declared, rates=_own_rates(trainer.lr_scheduler, rate, updates))
    elif kind in _SCHEDULES and not config.lr_scheduler_kwargs:
        declared = dataclasses.replace(declared, schedule=_SCHEDULES[kind], warmup_updates=warmup)
    else:
        declared = dataclasses.replace(declared, rates=_rates(config, rate, warmup, job_updates, updates))
    return declared, read_off


def _asks(config: Any, *names: str) -> bool:
    defaults = {key.name: key.default for key in dataclasses.fields(config)}
    return any(getattr(config, name) != defaults[name] for name in names)


def _as_handed_over(declared: DeclaredOptimizer, config: Any, model: Any, optimizer: Any) -> DeclaredOptimizer:
    """An optimizer that the script built is its configuration, except where its GRPOConfig asks for something else."""
    asks = functools.partial(_asks, config)
    groups = {name: group for name, (_, group) in stepped_tensors(dict(model.named_parameters()), optimizer).items()}

    def shared(values: list[Any]) -> Any:
        return values[0] if values and all(value == values[0] for value in values) else None

    rates = {name: float(group.get("initial_lr", group["lr"])) for name, group in groups.items()}
    lr = declared.lr if asks("learning_rate") and len(set(rates.values())) == 1 else max(rates.values(), default=0.0)
    decays = {name: float(group.get("weight_decay", 0.0)) for name, group in groups.items()}
    decay = shared([value for value in decays.values() if value] or [0.0])
    return dataclasses.replace(
        declared,
        name=None,
        lr=lr,
        lr_scale={name: rate / lr for name, rate in rates.items()} if lr and len(set(rates.values())) > 1 else {},
        betas=declared.betas if asks("adam_beta1", "adam_beta2") else shared([g.get("betas") for g in groups.values()]),
        eps=declared.eps if asks("adam_epsilon") else shared([group.get("eps") for group in groups.values()]),
        weight_decay=declared.weight_decay if asks("weight_decay") else decay,
        undecayed=[name for name, value in decays.items() if not value and decay != 0],
    )


def _own_rates(scheduler: Any, lr: float, updates: int) -> list[float] | None:
    """Of a scheduler that the script built, if it states its factor for each step, as those of transformers do."""
    factors = [[factor(done) for done in range(updates)] for factor in getattr(scheduler, "lr_lambdas", [])]
    alike = isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR) and all(own == factors[0] for own in factors)
    return [float(lr * factor) for factor in factors[0]] if alike else None


def _rates(config: Any, lr: float, warmup: int, job_updates: int, updates: int) -> list[float]:
    """From a scheduler of the declared kind that nothing else steps."""
    idle = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler = get_scheduler(config.lr_scheduler_type, idle, warmup, job_updates, config.lr_scheduler_kwargs)
    return [float(lr * scheduler.lr_lambdas[0](done)) for done in range(updates)]
