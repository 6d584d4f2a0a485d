"""Which framework a set of dotted keys belongs to."""

from collections.abc import Collection

SLIME_FAMILY = ("slime", "miles", "vime")

_VERL_KEYS = {"data.train_files", "trainer.total_epochs", "algorithm.adv_estimator", "trainer.default_local_dir"}
_NEMO_KEYS = {"grpo.num_prompts_per_step", "policy.model_name", "checkpointing.checkpoint_dir"}


def identify(keys: Collection[str]) -> str | None:
    sections = {key.partition(".")[0] for key in keys if "." in key}
    if "actor_rollout_ref" in sections:
        return "verl"
    if {"generator", "trainer"} <= sections:
        return "skyrl"
    if any(key in keys for key in _VERL_KEYS):
        return "verl"
    if any(key in keys for key in _NEMO_KEYS) or {"grpo", "policy"} <= sections:
        return "nemo-rl"
    if "rollout_batch_size" in keys or "n_samples_per_prompt" in keys:
        return slime_fork(keys)
    if "num_generations" in keys or "per_device_train_batch_size" in keys:
        return "trl"
    return None


def slime_fork(keys: Collection[str]) -> str:
    """The forks keep slime's table, and add flags that carry their own name or their engine's."""
    words = {word for key in keys for word in key.split("_")}
    if "miles" in words:
        return "miles"
    return "vime" if "vime" in words or ("vllm" in words and "sglang" not in words) else "slime"


def family(framework: str) -> str:
    """Frameworks of one family share their keys."""
    return "slime" if framework in SLIME_FAMILY else framework
