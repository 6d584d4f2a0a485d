"""What a script's GRPOConfig says that its trainer does, and what the live trainer holds under the same keys."""

import dataclasses
import functools
import math
from typing import Any

import torch
import transformers
import trl
from torch import nn
from transformers import get_scheduler

from rlqual.adapters.trl.events import BY_METRIC
from rlqual.adapters.trl.limits import absent_gates, advice_for
from rlqual.adapters.trl.rollouts import reward_names
from rlqual.adapters.trl.short_run import ShortRun, prompts_per_generation
from rlqual.capture.generate_tap import other_filters, token_list
from rlqual.capture.wrappers import stepped_tensors, unwrap_optimizer
from rlqual.evidence.declaration import (
    Declaration,
    DeclaredData,
    DeclaredModel,
    DeclaredObjective,
    DeclaredOptimizer,
    DeclaredReward,
    DeclaredSampling,
)
from rlqual.tensors.shards import dtype_name

TESTED = {"TRL": "1.20", "transformers": "5.27"}
_CLIPPED = {"dapo": "token_mean", "grpo": "sample_mean", "bnpo": "microbatch_token_mean", "dr_grpo": "constant"}
# By `loss_type`. The others are losses of their own, which a user's reference gives under these names.
AGGREGATIONS = _CLIPPED | {"cispo": "token_mean", "vespo": "token_mean", "sapo": "sample_mean"}
_DEVIATIONS = {"group": "group_sample", "batch": "batch_sample", "none": "none"}
_STD_EPS = 1e-4
_NAMES = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "sgd": "sgd"}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
_SETTINGS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_epsilon",), "weight_decay": ("weight_decay",)}


def declare(trainer: Any, run: ShortRun, prompt_ids: list[str] | None) -> Declaration:
    config, job = trainer.args, run.job
    updates_per_rollout = math.ceil(job.rollout_parts / job.update_parts)
    if job.rollout_parts % job.update_parts and job.update_parts % job.rollout_parts:
        updates_per_rollout += 1  # at most: a generation may begin inside one update and end inside another
    skipped = run.events.skipped_steps
    optimizer, read_off = declared_optimizer(trainer, job.updates, run.updates + (skipped[1] if skipped else 0))
    weights = config.reward_weights or [1.0] * len(trainer.reward_funcs)
    return Declaration(
        updates=run.updates,
        split_after=run.split_after,
        trainer=f"TRL {trl.__version__} {type(trainer).__name__}",
        model=DeclaredModel(dtype=_forward_dtype(trainer), dropout=_has_dropout(trainer.model, config)),
        data=DeclaredData(
            prompt_ids=prompt_ids,
            shuffle=bool(config.shuffle_dataset),
            epoch_end="drop",
            prompts_per_rollout=prompts_per_generation(config),
            updates_per_rollout=updates_per_rollout,
            passes=config.num_iterations,
        ),
        sampling=_sampling(trainer),
        objective=_objective(config, run),
        reward=DeclaredReward(weights=dict(zip(reward_names(trainer), map(float, weights), strict=False))),
        optimizer=dataclasses.replace(optimizer, skipped_steps=skipped),
        events=run.events.after,
        notes=[*_untested_versions(), *run.notes],
        inferred=read_off,
        absent=absent_gates(trainer, AGGREGATIONS, whole_generations=job.rollout_parts % job.update_parts == 0),
        advice=advice_for(trainer, run),
    )


def live_settings(trainer: Any, run: ShortRun) -> dict[str, Any]:
    """The trainer copies these as it is built, and its loss reads the copies."""
    return {
        "sampling.samples_per_prompt": trainer.num_generations,
        "data.passes": trainer.num_iterations,
        "objective.aggregation": _aggregation(trainer.loss_type, trainer.args, run),
        "objective.std": _DEVIATIONS.get(trainer.scale_rewards),
        "objective.clip_low": trainer.epsilon_low,
        "objective.clip_high": trainer.epsilon_high,
        "objective.kl_beta": trainer.beta,
        "objective.mask_truncated": trainer.mask_truncated_completions,
    }


def _untested_versions() -> list[str]:
    found = {"TRL": trl.__version__, "transformers": transformers.__version__}
    return [
        f"{name} {version} is an untested version: the check is tested with {TESTED[name]}, and judges by its formulas."
        for name, version in found.items()
        if version.split(".")[:2] != TESTED[name].split(".")
    ]


def _forward_dtype(trainer: Any) -> str:
    if trainer.args.bf16 or trainer.accelerator.mixed_precision == "bf16":
        return dtype_name(torch.bfloat16)
    return dtype_name(trainer.model.get_input_embeddings().weight.dtype)


def _has_dropout(model: nn.Module, config: Any) -> bool:
    if config.neftune_noise_alpha:
        return True
    rates = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    rates += [
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or "jitter" in name)
    ]
    return not getattr(config, "disable_dropout", False) and any(rates)


def _sampling(trainer: Any) -> DeclaredSampling:
    config, stored = trainer.args, trainer.model.generation_config
    asked = {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "min_p": config.min_p,
        "repetition_penalty": config.repetition_penalty,
        "neftune_noise_alpha": config.neftune_noise_alpha,
        "max_new_tokens": config.max_completion_length,
        "eos_token_id": [*token_list(tokenizer_of(trainer).eos_token_id), *token_list(stored.eos_token_id)],
    } | (config.generation_kwargs or {})
    # What the script leaves open, the model's own generation config decides.
    settings = vars(stored) | {name: value for name, value in asked.items() if value is not None}
    top_k = settings.get("top_k")
    return DeclaredSampling(
        samples_per_prompt=config.num_generations,
        temperature=float(settings["temperature"]),
        top_p=float(settings.get("top_p") or 1.0),
        top_k=50 if top_k is None else max(0, top_k),  # transformers' own default
        max_new_tokens=settings.get("max_new_tokens"),
        stop_tokens=sorted(set(token_list(settings["eos_token_id"]))),
        other_filters=other_filters(settings),
    )


def tokenizer_of(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _objective(config: Any, run: ShortRun) -> DeclaredObjective:
    summed_first = getattr(config, "multi_objective_aggregation", "sum_then_normalize") == "sum_then_normalize"
    return DeclaredObjective(
        name="grpo" if config.loss_type in _CLIPPED else config.loss_type,
        aggregation=_aggregation(config.loss_type, config, run),
        constant_length=config.max_completion_length,
        mask_truncated=bool(config.mask_truncated_completions),
        std=_DEVIATIONS.get(config.scale_rewards) if summed_first else None,
        std_eps=_STD_EPS,
        clip_low=float(config.epsilon),
        clip_high=float(config.epsilon if config.epsilon_high is None else config.epsilon_high),
        dual_clip=config.delta,
        kl_beta=float(config.beta),
        kl_times_ratio=bool(getattr(config, "use_bias_correction_kl", False)),
        reference_sync_every=(run.events.sync_steps or config.ref_model_sync_steps) if config.sync_ref_model else None,
        reference_mix=float(config.ref_model_mixup_alpha),
        entropy_coef=float(getattr(config, "entropy_coef", 0.0)),
        entropy_aggregation="microbatch_token_mean",
    )


def _aggregation(loss_type: str, config: Any, run: ShortRun) -> str | None:
    if AGGREGATIONS.get(loss_type) == "token_mean" and run.job.update_parts % config.steps_per_generation:
        return "rollout_token_mean"  # dapo divides by the generation's tokens, scaled to the update's share of it
    return AGGREGATIONS.get(loss_type)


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
    elif declared.name != "adamw":  # other optimizers read other settings
        declared = dataclasses.replace(declared, betas=None, eps=None)

    kind, rate = config.lr_scheduler_type.value, declared.lr
    warmup = 0 if kind == "constant" else config.get_warmup_steps(job_updates)
    if rate is None or (trainer.lr_scheduler is None and kind in BY_METRIC):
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
