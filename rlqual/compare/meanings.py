"""Settings that mean the same in different frameworks, brought to one name and one unit."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rlqual.launchlogs import Origin, Setting


class _NotShown(Exception):
    """A key that the meaning needs is missing. It is unknown, not its default."""


class _Keys:
    """Reads settings, and remembers which."""

    def __init__(self, config: dict[str, Setting]) -> None:
        self.config = config
        self.used: dict[str, Setting] = {}

    def __call__(self, key: str) -> Any:
        setting = self.config.get(key)
        if setting is None or setting.origin is Origin.UNKNOWN:
            raise _NotShown
        self.used[key] = setting
        return setting.value

    def count(self, key: str) -> int:
        if type(value := self(key)) is not int or value <= 0:
            raise _NotShown
        return value

    def quotient(self, key: str, divisor: str) -> int:
        whole, left_over = divmod(self.count(key), self.count(divisor))
        if left_over:
            raise _NotShown
        return whole

    def on(self, key: str) -> bool:
        if not isinstance(value := self(key), bool):
            raise _NotShown
        return value


_Rule = Callable[[_Keys], Any]


def _product(*keys: str) -> _Rule:
    return lambda read: math.prod(map(read.count, keys))


def _switched(switch: str, key: str) -> _Rule:
    return lambda read: read(key) if read.on(switch) else 0


def _named(key: str, names: dict[Any, str]) -> _Rule:
    """A value without a counterpart keeps its key, so that it equals no other framework's."""
    return lambda read: names.get(str(read(key)), f"{key}={read(key)}")


def _trl_update(read: _Keys) -> int:
    # The process count is not saved, but a generation batch is `steps_per_generation` micro-batches of them all.
    return read.quotient("generation_batch_size", "steps_per_generation") * read.count("gradient_accumulation_steps")


def _nemo_rate(read: _Keys) -> Any:
    megatron = "policy.megatron_cfg.enabled" in read.config and read.on("policy.megatron_cfg.enabled")
    return read("policy.megatron_cfg.optimizer.lr" if megatron else "policy.optimizer.kwargs.lr")


def _nemo_kl(in_reward: bool) -> _Rule:
    def rule(read: _Keys) -> Any:
        penalty = read("loss_fn.reference_policy_kl_penalty")
        return penalty if penalty == 0 or read.on("loss_fn.use_kl_in_reward") == in_reward else 0

    return rule


def _slime_seed(read: _Keys) -> Any:
    seed, rollout_seed = read("seed"), read("rollout_seed")
    return seed if seed == rollout_seed else [seed, rollout_seed]


def _own_prompts(read: _Keys) -> int:
    reuse = read.count("training.updates_per_rollout") if "training.updates_per_rollout" in read.config else 1
    return read.count("training.prompts_per_update") * reuse


_TOKENS, _SAMPLES, _CONSTANT = "mean over tokens", "mean of sample means", "sum over a constant"
_MICRO = "mean over each micro-batch's tokens"
_BY_FLAG = {"True": _TOKENS, "False": _SAMPLES}
_ACTOR, _ROLLOUT, _ALGORITHM = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "trainer.algorithm"

_RULES: dict[str, dict[str, str | _Rule]] = {
    "skyrl": {
        "prompts_per_step": "trainer.train_batch_size",
        "samples_per_prompt": "generator.n_samples_per_prompt",
        "samples_per_update": _product("trainer.policy_mini_batch_size", "generator.n_samples_per_prompt"),
        "learning_rate": "trainer.policy.optimizer_config.lr",
        "aggregation": _named(
            f"{_ALGORITHM}.loss_reduction",
            {"token_mean": _TOKENS, "sequence_mean": _SAMPLES, "seq_mean_token_sum_norm": _CONSTANT},
        ),
        "kl_in_loss": _switched(f"{_ALGORITHM}.use_kl_loss", f"{_ALGORITHM}.kl_loss_coef"),
        "kl_in_reward": _switched(f"{_ALGORITHM}.use_kl_in_reward", f"{_ALGORITHM}.kl_loss_coef"),
        "temperature": "generator.sampling_params.temperature",
        "response_tokens": "generator.sampling_params.max_generate_length",
        "seed": "trainer.seed",
    },
    "verl": {
        "prompts_per_step": "data.train_batch_size",
        "samples_per_prompt": f"{_ROLLOUT}.n",
        "samples_per_update": _product(f"{_ACTOR}.ppo_mini_batch_size", f"{_ROLLOUT}.n"),
        "learning_rate": f"{_ACTOR}.optim.lr",
        "aggregation": _named(
            f"{_ACTOR}.loss_agg_mode",
            {"token-mean": _TOKENS, "seq-mean-token-mean": _SAMPLES, "seq-mean-token-sum-norm": _CONSTANT},
        ),
        "kl_in_loss": _switched(f"{_ACTOR}.use_kl_loss", f"{_ACTOR}.kl_loss_coef"),
        "kl_in_reward": _switched("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef"),
        "temperature": f"{_ROLLOUT}.temperature",
        "response_tokens": "data.max_response_length",
        "seed": "data.seed",
    },
    "slime": {
        "prompts_per_step": "rollout_batch_size",
        "samples_per_prompt": "n_samples_per_prompt",
        "samples_per_update": "global_batch_size",
        "learning_rate": "lr",
        "aggregation": _named("calculate_per_token_loss", _BY_FLAG),
        "kl_in_loss": _switched("use_kl_loss", "kl_loss_coef"),
        "kl_in_reward": "kl_coef",
        "temperature": "rollout_temperature",
        "response_tokens": "rollout_max_response_len",
        "seed": _slime_seed,
    },
    "nemo-rl": {
        "prompts_per_step": "grpo.num_prompts_per_step",
        "samples_per_prompt": "grpo.num_generations_per_prompt",
        "samples_per_update": "policy.train_global_batch_size",
        "learning_rate": _nemo_rate,
        "aggregation": _named("loss_fn.token_level_loss", _BY_FLAG),
        "kl_in_loss": _nemo_kl(in_reward=False),
        "kl_in_reward": _nemo_kl(in_reward=True),
        "temperature": "policy.generation.temperature",
        "response_tokens": "policy.generation.max_new_tokens",
        "seed": "grpo.seed",
    },
    "trl": {
        "prompts_per_step": lambda read: read.quotient("generation_batch_size", "num_generations"),
        "samples_per_prompt": "num_generations",
        "samples_per_update": _trl_update,
        "learning_rate": "learning_rate",
        "aggregation": _named("loss_type", {"dapo": _TOKENS, "bnpo": _MICRO, "grpo": _SAMPLES, "dr_grpo": _CONSTANT}),
        "kl_in_loss": "beta",
        "kl_in_reward": lambda read: read("loss_type") and 0,  # GRPO has none; RLOO has no `loss_type`
        "temperature": "temperature",
        "response_tokens": "max_completion_length",
        "seed": "seed",
    },
    "rlqual": {
        "prompts_per_step": _own_prompts,
        "samples_per_prompt": "sampling.samples_per_prompt",
        "samples_per_update": _product("training.prompts_per_update", "sampling.samples_per_prompt"),
        "learning_rate": "optimizer.lr",
        "aggregation": _named(
            "objective.aggregation",
            {"token_mean": _TOKENS, "sample_mean": _SAMPLES, "constant": _CONSTANT, "microbatch_token_mean": _MICRO},
        ),
        "kl_in_loss": "objective.kl_beta",
        "kl_in_reward": lambda read: read("objective.name") and 0,  # none of our objectives has it
        "temperature": "sampling.temperature",
        "response_tokens": "sampling.max_new_tokens",
        "seed": "training.seed",
    },
}

MEANINGS = tuple(_RULES["verl"])


class Meant(NamedTuple):
    value: Any
    settings: dict[str, Setting]  # what it was worked out from


def meanings(family: str, config: dict[str, Setting]) -> dict[str, Meant]:
    """Those that the config shows."""
    found = {}
    for name, rule in _RULES.get(family, {}).items():
        read = _Keys(config)
        with suppress(_NotShown):
            found[name] = Meant(read(rule) if isinstance(rule, str) else rule(read), read.used)
    return found
