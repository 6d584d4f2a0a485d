"""What the check cannot observe or replay in a TRL script."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rlqual.errors import RecorderError

_OBSERVED = (
    "_generate",
    "_calculate_rewards",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
    "_maybe_log_save_evaluate",
    "_load_rng_state",
)


def require_observable(trainer: Any) -> None:
    if missing := [name for name in _OBSERVED if not hasattr(trainer, name)]:
        raise RecorderError(f"this is an untested version of TRL, whose trainer has no `{missing[0]}`. Use TRL 1.20.")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise RecorderError("the check cannot read a model that DeepSpeed or FSDP shards. Check it under plain DDP.")
    if trainer.accelerator.scaler is not None:
        raise RecorderError("the check cannot follow fp16 loss scaling, which skips updates. Use `bf16=True`.")
    if has_images(trainer):
        raise RecorderError("the check cannot replay prompts with images. Check the script on rows of text.")


def has_images(trainer: Any) -> bool:
    return bool({"image", "images"} & set(trainer.train_dataset.column_names or ()))


def is_single_turn(trainer: Any) -> bool:
    """Whether a completion is simply what the model drew for its row's prompt."""
    return not any(getattr(trainer, name, None) for name in ("tools", "environment_factories", "rollout_func"))


def absent_gates(trainer: Any, aggregations: Mapping[str, str], whole_generations: bool) -> dict[str, str]:
    config, absent = trainer.args, {}
    straddles = aggregations.get(config.loss_type) == "token_mean" and not whole_generations
    unreferenced = {
        f"`loss_type={config.loss_type!r}`": config.loss_type not in aggregations,
        f"{config.loss_type} with several generations in one update": straddles,
        "`importance_sampling_level='sequence'`": getattr(config, "importance_sampling_level", "token") != "token",
        "`top_entropy_quantile`": getattr(config, "top_entropy_quantile", 1.0) < 1,
        "`off_policy_mask_threshold`": getattr(config, "off_policy_mask_threshold", None) is not None,
        "TRL's entropy bonus": getattr(config, "entropy_coef", 0) or getattr(config, "use_adaptive_entropy", False),
        "a router's auxiliary loss": getattr(trainer, "aux_loss_enabled", False),
        "vLLM's importance correction": config.use_vllm and config.vllm_importance_sampling_correction,
    }
    if used := [name for name, applies in unreferenced.items() if applies]:
        absent["gradient-replay"] = f"there is no reference formula for {' or '.join(used)}"
    if getattr(config, "multi_objective_aggregation", "sum_then_normalize") != "sum_then_normalize":
        absent["advantage-replay"] = f"there is no reference formula for `{config.multi_objective_aggregation}`"
    if any(isinstance(function, nn.Module) for function in trainer.reward_funcs):
        absent["reward-replay"] = "a reward model's scores depend on how rows are padded, so they are not replayed"
    if config.use_vllm:
        absent["sampler-weights"] = "the weights inside vLLM cannot be read"
    if not is_single_turn(trainer):
        reason = "tools, environments and `rollout_func` put tokens into a completion that the model did not draw"
        absent |= dict.fromkeys(("token-ledger", "reward-replay", "logprob-agreement", "gradient-replay"), reason)
    return absent
