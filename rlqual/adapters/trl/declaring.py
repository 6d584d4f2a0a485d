"""What a script's GRPOConfig says that its trainer does, and what the live trainer holds under the same keys."""

import math
from typing import Any

import torch
import transformers
import trl
from torch import nn

from rlqual.adapters.trl.advice import advice_for
from rlqual.adapters.trl.limits import absent_gates
from rlqual.adapters.trl.optimizing import declared_optimizer
from rlqual.adapters.trl.planning import ShortRun, prompts_per_generation
from rlqual.capture.generate_tap import other_filters, token_list
from rlqual.capture.tensors import dtype_name
from rlqual.evidence.declaration import Declaration, DeclaredData, DeclaredModel, DeclaredObjective, DeclaredSampling

TESTED = {"TRL": "1.20", "transformers": "5.27"}
_CLIPPED = {"dapo": "token_mean", "grpo": "sample_mean", "bnpo": "microbatch_token_mean", "dr_grpo": "constant"}
# By `loss_type`. The others are losses of their own, which a user's reference gives under these names.
AGGREGATIONS = _CLIPPED | {"cispo": "token_mean", "vespo": "token_mean", "sapo": "sample_mean"}
_DEVIATIONS = {"group": "group_sample", "batch": "batch_sample", "none": "none"}
_STD_EPS = 1e-4


def declare(trainer: Any, run: ShortRun, prompt_ids: list[str] | None) -> Declaration:
    config, job = trainer.args, run.job
    updates_per_rollout = math.ceil(job.rollout_parts / job.update_parts)
    if job.rollout_parts % job.update_parts and job.update_parts % job.rollout_parts:
        updates_per_rollout += 1  # at most: a generation may begin inside one update and end inside another
    optimizer, read_off = declared_optimizer(trainer, job.updates, run.updates)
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
        optimizer=optimizer,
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
        moving_reference=bool(config.sync_ref_model),
    )


def _aggregation(loss_type: str, config: Any, run: ShortRun) -> str | None:
    if AGGREGATIONS.get(loss_type) == "token_mean" and run.job.update_parts % config.steps_per_generation:
        return "rollout_token_mean"  # dapo divides by the generation's tokens, scaled to the update's share of it
    return AGGREGATIONS.get(loss_type)
