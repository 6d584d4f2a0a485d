"""The loss and the advantages that a configuration asks for, and the live trainer's copy of those settings."""

import math
from dataclasses import replace
from typing import Any

from rlqual.adapters.trl.releases import has_old_losses, is_rloo, own_loss_of
from rlqual.adapters.trl.short_run import ShortRun
from rlqual.evidence.declaration import DeclaredObjective

# By `loss_type`: the token loss, and its aggregation.
LOSS_TYPES = {
    "dapo": ("grpo", "token_mean"),
    "grpo": ("grpo", "sample_mean"),
    "bnpo": ("grpo", "microbatch_token_mean"),
    "dr_grpo": ("grpo", "constant"),
    "luspo": ("grpo", "sample_sum"),
    "cispo": ("cispo", "token_mean"),
    "vespo": ("vespo", "token_mean"),
    "sapo": ("sapo", "sample_mean"),
}
GMPO = "gmpo.GMPOTrainer"
_DEVIATIONS = {"group": "group_sample", "batch": "batch_sample", "none": "none", True: "group_sample", False: "none"}
_STD_EPS = 1e-4


def declared_objective(trainer: Any, run: ShortRun) -> DeclaredObjective:
    config = trainer.args
    shared = DeclaredObjective(
        constant_length=config.max_completion_length,
        mask_truncated=bool(config.mask_truncated_completions),
        std_eps=_STD_EPS,
        clip_low=float(config.epsilon),
        clip_high=float(config.epsilon if config.epsilon_high is None else config.epsilon_high),
        reference_sync_every=(run.events.sync_steps or config.ref_model_sync_steps) if config.sync_ref_model else None,
        reference_mix=float(config.ref_model_mixup_alpha),
    )
    if is_rloo(trainer):
        std = "batch_advantages" if config.normalize_advantages else "none"
        estimated = replace(shared, baseline="leave_one_out", std=std, kl_in_reward=float(config.beta))
        return replace(estimated, aggregation="sample_sum", ratio_level="sequence_sum")
    each = getattr(config, "multi_objective_aggregation", "") == "normalize_then_sum"
    shared = replace(
        shared,
        std="batch_sample" if each else _DEVIATIONS.get(config.scale_rewards),
        normalize_each_reward=each,
        kl_beta=float(config.beta),
        top_entropy_quantile=float(getattr(config, "top_entropy_quantile", 1.0)),
        renormalised=bool(getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False)),
    )
    if subclass := own_loss_of(trainer):
        return replace(shared, name="gmpo" if subclass == GMPO else subclass, aggregation="sample_mean")
    has_logprobs = config.use_vllm or getattr(trainer, "rollout_func", None)
    objective = replace(
        shared,
        name=LOSS_TYPES.get(config.loss_type, (config.loss_type,))[0],
        aggregation=_aggregation(config.loss_type, config, run),
        dual_clip=config.delta,
        ratio_level=getattr(config, "importance_sampling_level", "token"),
        off_policy_threshold=getattr(config, "off_policy_mask_threshold", None),
        off_policy_from="sampler" if has_logprobs else "old",
        kl_times_ratio=bool(getattr(config, "use_bias_correction_kl", False)),
        entropy_coef=float(getattr(config, "entropy_coef", 0.0)),
        entropy_aggregation="microbatch_token_mean",
    )
    if config.loss_type == "sapo":
        objective = replace(objective, sapo_temperatures=(config.sapo_temperature_pos, config.sapo_temperature_neg))
    if config.loss_type == "vespo":
        shapes = config.vespo_k_pos, config.vespo_lambda_pos, config.vespo_k_neg, config.vespo_lambda_neg
        objective = replace(objective, vespo_shapes=shapes)
    return _with_importance(objective, config)


def live_objective(trainer: Any, run: ShortRun, declared: DeclaredObjective) -> dict[str, Any]:
    """The trainer copies these as it is built, and its loss reads the copies."""
    live = {
        "clip_low": trainer.epsilon_low,
        "clip_high": trainer.epsilon_high,
        "kl_in_reward" if is_rloo(trainer) else "kl_beta": trainer.beta,
        "mask_truncated": trainer.mask_truncated_completions,
    }
    if not (is_rloo(trainer) or declared.normalize_each_reward):
        live["std"] = _DEVIATIONS.get(trainer.scale_rewards)
    if not (is_rloo(trainer) or own_loss_of(trainer)):
        live["aggregation"] = _aggregation(trainer.loss_type, trainer.args, run)
        live["ratio_level"] = getattr(trainer, "importance_sampling_level", "token")
        live["top_entropy_quantile"] = getattr(trainer, "top_entropy_quantile", 1.0)
    return {f"objective.{key}": value for key, value in live.items()}


def differs_by_release(objective: DeclaredObjective) -> bool:
    """Whether the loss is one that has changed since TRL 1.0."""
    by_generation = objective.aggregation == "generation_token_mean"
    masks_rows = objective.aggregation == "token_mean" and objective.mask_truncated
    return by_generation or masks_rows or objective.aggregation == "sample_sum" or has_pooled_kl(objective)


def has_pooled_kl(objective: DeclaredObjective) -> bool:
    """Up to TRL 1.0, such a KL term is multiplied by the sequence's ratio, and not by the token's."""
    return bool(objective.kl_beta) and objective.kl_times_ratio and objective.ratio_level != "token"


def _aggregation(loss_type: str, config: Any, run: ShortRun) -> str | None:
    aggregation, job = LOSS_TYPES.get(loss_type, (None, None))[1], run.job
    is_one_generation = not (job.update_parts % config.steps_per_generation or job.rollout_parts % job.update_parts)
    if aggregation != "token_mean":
        return aggregation
    if has_old_losses():
        is_plain = is_one_generation and job.update_parts == config.steps_per_generation
        return aggregation if is_plain and not config.mask_truncated_completions else "generation_sampled_tokens"
    return aggregation if is_one_generation else "generation_token_mean"


def _with_importance(objective: DeclaredObjective, config: Any) -> DeclaredObjective:
    if not (config.use_vllm and getattr(config, "vllm_importance_sampling_correction", False)):
        return objective
    has_bounds = hasattr(config, "vllm_importance_sampling_clip_max")
    high = config.vllm_importance_sampling_clip_max if has_bounds else config.vllm_importance_sampling_cap
    return replace(
        objective,
        importance=getattr(config, "vllm_importance_sampling_mode", "token_truncate"),
        importance_low=float(getattr(config, "vllm_importance_sampling_clip_min", None) or 0.0),
        importance_high=math.inf if high is None else float(high),
    )
