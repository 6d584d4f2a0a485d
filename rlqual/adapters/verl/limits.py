"""What the check cannot see of a verl job, the settings that verl itself passes over, and the workarounds."""

from typing import Any

from omegaconf import OmegaConf

from rlqual.adapters.verl.objective import declared_objective

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_UNSEEDED = f"verl draws a new LoRA adapter at each launch. Set {ACTOR}.fsdp_config.full_determinism=True."
_UNMERGED = "an engine shows a LoRA adapter only if it is merged: actor_rollout_ref.model.lora.merge=True"
_OLD_REWARD_KEYS = {
    "custom_reward_function.path": "custom_reward_function.path",
    "custom_reward_function.name": "custom_reward_function.name",
    "reward_model.reward_manager": "reward_manager.name",
    "reward_model.reward_loop_module_path": "reward_manager.module.path",
    "reward_model.reward_kwargs": "reward_kwargs",
    "reward_model.enable": "reward_model.enable",
    "reward_model.model.path": "reward_model.model_path",
    "sandbox_fusion.url": "sandbox_fusion.url",
}
_ROUNDING = f"Keep the weights in float32: {ACTOR}.fsdp_config.model_dtype=fp32. The forward pass stays in bfloat16."
_PADDED_WIDTH = f"Without {ACTOR}.loss_scale_factor, verl divides by each micro-batch's longest response. Set it."
_NO_LOGPROBS = f"verl skips the rollout correction unless {ROLLOUT}.calculate_log_probs=True. Set it."
_CONTENTS = f"List model, optimizer and extra in {ACTOR}.checkpoint.save_contents and load_contents."
_RECORDED_BY_THE_WORKERS = (
    *("finite-gradients", "adam-state-change", "resume-recovery", "heldout-equality"),
    *("sampler-weights", "gradient-replay", "update-replay"),
)


def why_unread(config: Any) -> str:
    """Why the check cannot look into the training workers; empty if it can."""
    actor = config.actor_rollout_ref.actor
    if actor.strategy not in ("fsdp", "fsdp2"):
        return f"the check reads the weights and gradients of FSDP alone, and this job has `{actor.strategy}`"
    if max(actor.ulysses_sequence_parallel_size, actor.fsdp_config.ulysses_sequence_parallel_size) > 1:
        return "the check cannot follow a row that is split over workers. Check with ulysses_sequence_parallel_size=1"
    if config.actor_rollout_ref.model.use_fused_kernels:
        return "a model with fused kernels gives no logits. Check with actor_rollout_ref.model.use_fused_kernels=False"
    return ""


def has_unmerged_adapter(config: Any) -> bool:
    model = config.actor_rollout_ref.model
    return bool(model.lora_rank or model.get("lora_adapter_path")) and not model.lora.get("merge")


def unsaved(config: Any) -> dict[str, str]:
    reasons = {"noise": why_unread(config), "engine": _UNMERGED * has_unmerged_adapter(config)}
    return {evidence: reason for evidence, reason in reasons.items() if reason}


def unseen(config: Any) -> dict[str, str]:
    algorithm = config.algorithm
    if algorithm.adv_estimator == "gae":
        return {"resume-recovery": "the critic's weights and optimizer are not read"}
    if algorithm.use_kl_in_reward and algorithm.kl_ctrl.type != "fixed":
        return {"resume-recovery": "an adaptive KL coefficient is not read, and verl does not save it"}
    return {}


def ignored(config: Any) -> dict[str, str]:
    """Hydra still accepts these keys of older scripts."""
    actor, found = config.actor_rollout_ref.actor, {}
    for old, new in _OLD_REWARD_KEYS.items():
        if OmegaConf.select(config, old) not in (None, OmegaConf.select(config.reward, new)):
            found[old] = f"reward.{new}"
    if actor.get("grad_clip", 1.0) not in (1.0, actor.optim.clip_grad):
        found[f"{ACTOR}.grad_clip"] = f"{ACTOR}.optim.clip_grad"
    is_vanilla = actor.policy_loss.loss_mode == "vanilla"
    if is_vanilla and actor.clip_ratio != 0.2 == actor.clip_ratio_low == actor.clip_ratio_high:
        found[f"{ACTOR}.clip_ratio"] = "clip_ratio_low and clip_ratio_high"
    return found


def absent_gates(config: Any) -> dict[str, str]:
    algorithm, absent = config.algorithm, {}
    correction = algorithm.get("rollout_correction") or {}
    if algorithm.adv_estimator == "gae":
        absent["advantage-replay"] = "there is no reference for a critic, or for advantages that follow from its values"
    if algorithm.use_kl_in_reward and algorithm.kl_ctrl.type != "fixed":
        absent["advantage-replay"] = "there is no reference for an adaptive KL coefficient"
    for key in ("rollout_rs", "rollout_is_batch_normalize", "bypass_mode"):
        if correction.get(key):
            absent["gradient-replay"] = f"there is no reference for algorithm.rollout_correction.{key}"
    if correction.get("rollout_rs"):
        absent |= dict.fromkeys(("token-ledger", "data-ledger"), "rejection sampling masks tokens by a rule of its own")
    if (config.get("distillation") or {}).get("enabled"):
        absent["gradient-replay"] = "there is no reference for a distillation loss"
    return absent | dict.fromkeys(_RECORDED_BY_THE_WORKERS if why_unread(config) else (), why_unread(config))


def advice_for(config: Any) -> dict[str, str]:
    actor = config.actor_rollout_ref.actor
    advice = dict.fromkeys(("adam-state-change:rounding", "update-replay:rounding"), _ROUNDING)
    advice |= {f"resume-recovery:{topic}": _CONTENTS for topic in ("weights", "optimizer", "scheduler")}
    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and not actor.loss_scale_factor:
        advice["gradient-replay"] = _PADDED_WIDTH
    if declared_objective(config).importance != "none" and not config.actor_rollout_ref.rollout.calculate_log_probs:
        advice["gradient-replay"] = _NO_LOGPROBS
    if config.actor_rollout_ref.model.lora_rank:
        advice["input-audit:weights"] = _UNSEEDED
    return advice
