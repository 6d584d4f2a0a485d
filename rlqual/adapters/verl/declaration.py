"""What a verl job's resolved configuration says that it does, and the short run that stands for it."""

import hashlib
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig, GenerationConfig

from rlqual.adapters.verl import limits
from rlqual.adapters.verl.limits import ACTOR, ROLLOUT
from rlqual.adapters.verl.objective import declared_objective, declared_optimizer, warmup_steps
from rlqual.capture import splits
from rlqual.capture.generate_tap import token_list
from rlqual.capture.session import Options
from rlqual.evidence import declaration as events
from rlqual.evidence.declaration import Declaration, DeclaredData, DeclaredModel, DeclaredReward, DeclaredSampling
from rlqual.redaction import redact_settings

TESTED = "0.9.1"
_NAMES = {
    "data.passes": f"{ACTOR}.ppo_epochs",
    "model.dropout": "actor_rollout_ref.model.override_config",
    "model.dtype": f"{ACTOR}.fsdp_config.mixed_precision",
    "objective.aggregation": f"{ACTOR}.loss_agg_mode",
    "objective.clip_high": f"{ACTOR}.clip_ratio_high",
    "objective.clip_low": f"{ACTOR}.clip_ratio_low",
    "objective.dual_clip": f"{ACTOR}.clip_ratio_c",
    "objective.entropy_coef": f"{ACTOR}.entropy_coeff",
    "objective.kl_beta": f"{ACTOR}.kl_loss_coef",
    "objective.kl_estimator": f"{ACTOR}.kl_loss_type",
    "objective.name": f"{ACTOR}.policy_loss.loss_mode",
    "optimizer.betas": f"{ACTOR}.optim.betas",
    "optimizer.clip_norm": f"{ACTOR}.optim.clip_grad",
    "optimizer.lr": f"{ACTOR}.optim.lr",
    "optimizer.name": f"{ACTOR}.optim.optimizer",
    "optimizer.weight_decay": f"{ACTOR}.optim.weight_decay",
    "sampling.max_new_tokens": "data.max_response_length",
    "sampling.samples_per_prompt": f"{ROLLOUT}.n",
    "sampling.temperature": f"{ROLLOUT}.temperature",
    "sampling.top_k": f"{ROLLOUT}.top_k",
    "sampling.top_p": f"{ROLLOUT}.top_p",
}
# Where the job writes and logs. The check sets these itself, and a launch may choose others.
_PLACES = (
    *("ray_kwargs.", "trainer.default_", "trainer.resume_", "trainer.logger", "trainer.project_name"),
    *("trainer.experiment_name", "trainer.rollout_data_dir", "trainer.validation_data_dir", f"{ROLLOUT}.trace."),
)
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Rows:
    """The prompts of a data set, as chat messages."""

    prompts: list[Any]
    names: list[str]


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, without secrets and places."""
    flat = {key: value for key, value in _flattened(config) if not key.startswith(_PLACES)}
    return dict(json.loads(json.dumps(redact_settings(flat), default=str)))


def sha256_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def declare(trainer: Any, shown: dict[str, Any], rows: Rows, options: Options) -> Declaration:
    """`shown` is the configuration as the user gave it, before the check changed where it writes."""
    config, data, unread = trainer.config, trainer.config.data, limits.why_unread(trainer.config)
    actor, filtered = config.actor_rollout_ref.actor, config.algorithm.get("filter_groups") or {}
    passes = 1 if unread else actor.ppo_epochs
    each = 1 if unread else -(-data.train_batch_size // actor.ppo_mini_batch_size) * passes
    job, steps, split_after = _plan(trainer, shown, options)
    takes_single_rows = data.get("gen_batch_size") == 1
    version = importlib.metadata.version("verl")
    notes = [note.replace("update", "step") for note in splits.describe(job, job, steps, split_after)]
    notes += [f"Each step is {each} updates, and the gates count updates."] * (each > 1)
    notes += [f"verl {version} is an untested version: the check is tested with {TESTED}."] * (version != TESTED)
    precision = (actor.get("fsdp_config", {}).get("mixed_precision") or {}).get("param_dtype", "bf16")
    return Declaration(
        updates=steps * each,
        split_after=split_after * each,
        trainer=f"verl {version} {type(trainer).__name__}",
        model=DeclaredModel(dtype=None if unread else _DTYPES.get(precision, precision)),
        data=DeclaredData(
            prompt_ids=rows.names,
            shuffle=bool(data.shuffle),
            epoch_end="wrap" if takes_single_rows else "drop",
            prompts_per_rollout=None if filtered.get("enable") else data.train_batch_size,
            updates_per_rollout=each,
            passes=passes,
            drops_flat_groups=bool(filtered.get("enable")),
            filter_on="reward" if filtered.get("metric", "reward") == "reward" else "raw_reward",
            rows_in_any_order=True,
        ),
        sampling=_sampling(trainer),
        reward=DeclaredReward(model_dtype="bfloat16" if config.reward.reward_model.enable else None),
        objective=declared_objective(config),
        optimizer=declared_optimizer(actor.optim, trainer.total_training_steps, steps, each),
        events={name: [at * each for at in after] for name, after in _events(trainer, job, split_after).items()},
        notes=notes,
        absent=limits.absent_gates(config),
        unseen=limits.unseen(config),
        ignored=limits.ignored(config),
        advice=limits.advice_for(config),
        names=_NAMES,
        config=shown,
        unsaved=limits.unsaved(config),
    )


def _plan(trainer: Any, shown: dict[str, Any], options: Options) -> tuple[splits.Schedule, int, int]:
    """In verl's steps."""
    total = min(trainer.total_training_steps, trainer.steps_per_epoch * trainer.config.trainer.total_epochs)
    every = shown["trainer.save_freq"]
    job = splits.Schedule(total, range(every, total, every) if every > 0 else range(0), trainer.steps_per_epoch, 1, 1)
    splits.require_room(job, options)
    wanted = job.hardest() if job.epoch_updates <= splits.SHORT_EPOCH else splits.Kind()
    return job, *splits.settle(job, options, options.split_after or job.split_like(wanted))


def _events(trainer: Any, job: splits.Schedule, split_after: int) -> dict[str, list[int]]:
    warmup = warmup_steps(trainer.config.actor_rollout_ref.actor.optim, trainer.total_training_steps)
    firsts = {events.EVALUATION: trainer.config.trainer.test_freq, events.WARMUP_END: warmup}
    found = {name: [first] for name, first in firsts.items() if 0 < first < job.updates}
    found |= {events.SAVE: [split_after]} if job.checkpoints else {}
    return splits.epoch_events(job, job, ends_short=False) | found | {events.NO_SIGNAL: []}


def _sampling(trainer: Any) -> DeclaredSampling:
    rollout, model = trainer.config.actor_rollout_ref.rollout, trainer.config.actor_rollout_ref.model
    stops = token_list(trainer.tokenizer.eos_token_id)
    for stored in (GenerationConfig, AutoConfig):
        with suppress(OSError, ValueError, AttributeError):
            stops += token_list(stored.from_pretrained(model.path, local_files_only=True).eos_token_id)
            break
    is_read = bool((trainer.config.algorithm.get("rollout_correction") or {}).get("rollout_is"))
    return DeclaredSampling(
        samples_per_prompt=rollout.n,
        temperature=float(rollout.temperature),
        top_p=float(rollout.top_p),
        top_k=max(0, rollout.top_k),
        max_new_tokens=rollout.response_length,
        stop_tokens=[] if rollout.ignore_eos else sorted(set(stops)),
        max_context=min(rollout.max_model_len or 2**31, rollout.prompt_length + rollout.response_length),
        raw_logprobs=rollout.name == "vllm" and rollout.logprobs_mode == "raw_logprobs" and not is_read,
        logprobs_before_filter=rollout.name == "sglang",
    )


def with_notes(declared: Declaration, *notes: str) -> Declaration:
    return replace(declared, notes=[*declared.notes, *notes])


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
