"""What a script's configuration says that its trainer does, and what the live trainer holds under the same keys."""

import dataclasses
import hashlib
import inspect
import json
import math
import os
from contextlib import suppress
from typing import Any

import trl
from torch import nn

from rlqual.adapters.trl import fields
from rlqual.adapters.trl.limits import absent_gates, advice_for
from rlqual.adapters.trl.objective import declared_objective, live_objective
from rlqual.adapters.trl.optimizer import declared_optimizer, deepspeed_config
from rlqual.adapters.trl.releases import untested_versions
from rlqual.adapters.trl.rewards import reward_names, reward_weights
from rlqual.adapters.trl.sampling import declared_sampling
from rlqual.adapters.trl.short_run import ShortRun, prompts_per_generation
from rlqual.adapters.vllm import HOW_TO_SHOW
from rlqual.capture.architecture import has_dropout
from rlqual.capture.heldout import narrowest_dtype
from rlqual.evidence.declaration import Declaration, DeclaredData, DeclaredModel, DeclaredReward
from rlqual.redaction import redact, redact_settings
from rlqual.tensors.shards import dtype_name

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


def declare(trainer: Any, run: ShortRun, prompt_ids: list[str] | None) -> Declaration:
    config, job = trainer.args, run.job
    updates_per_rollout = math.ceil(job.rollout_parts / job.update_parts)
    if job.rollout_parts % job.update_parts and job.update_parts % job.rollout_parts:
        updates_per_rollout += 1  # at most: a generation may begin inside one update and end inside another
    skipped = run.events.skipped_steps
    optimizer, read_off = declared_optimizer(trainer, job.updates, run.updates + (skipped[1] if skipped else 0))
    objective, kind = declared_objective(trainer, run), type(config).__name__
    unknown = [f"The check does not know what {kind}.{name} does." for name in fields.unclassed(config)]
    return Declaration(
        updates=run.updates,
        split_after=run.split_after,
        trainer=f"TRL {trl.__version__} {type(trainer).__name__}",
        model=DeclaredModel(
            dtype=_mixed_precision(trainer) or dtype_name(trainer.model.get_input_embeddings().weight.dtype),
            dropout=bool(config.neftune_noise_alpha) or (has_dropout(trainer.model) and not config.disable_dropout),
            sharding=_sharding(trainer),
        ),
        data=DeclaredData(
            prompt_ids=prompt_ids,
            shuffle=bool(config.shuffle_dataset),
            epoch_end="drop",
            prompts_per_rollout=prompts_per_generation(config),
            updates_per_rollout=updates_per_rollout,
            passes=config.num_iterations,
        ),
        sampling=declared_sampling(trainer),
        objective=objective,
        reward=_reward(trainer),
        optimizer=dataclasses.replace(optimizer, skipped_steps=skipped),
        events=run.events.after,
        notes=[*untested_versions(), *unknown, *run.notes],
        inferred=read_off,
        absent=absent_gates(trainer, objective),
        advice=advice_for(trainer, run),
        names={key: f"{kind}.{name}" for key, name in fields.FIELD_OF.items()},
        config=_as_the_script_has_it(trainer),
        unsaved={"engine": HOW_TO_SHOW} if config.use_vllm and config.vllm_mode == "server" else {},
    )


def live_settings(trainer: Any, run: ShortRun, declared: Declaration) -> dict[str, Any]:
    counts = {"sampling.samples_per_prompt": trainer.num_generations, "data.passes": trainer.num_iterations}
    return counts | live_objective(trainer, run, declared.objective)


def _mixed_precision(trainer: Any) -> str | None:
    asked = (name for name in _PRECISIONS if getattr(trainer.args, name) or trainer.accelerator.mixed_precision == name)
    return _PRECISIONS.get(next(asked, ""))


def _sharding(trainer: Any) -> str | None:
    """None where nothing is asked for, or there is nothing to shard over."""
    if stage := deepspeed_config(trainer).get("zero_optimization", {}).get("stage"):
        return f"zero{stage}"
    asks = trainer.args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return "fsdp2" if asks and trainer.args.world_size > 1 else None


def _reward(trainer: Any) -> DeclaredReward:
    dtypes = [narrowest_dtype(own) for own in trainer.reward_funcs if isinstance(own, nn.Module)]
    narrow = next((dtype for dtype in dtypes if dtype != "float32"), _mixed_precision(trainer) or "float32")
    weights = dict(zip(reward_names(trainer), reward_weights(trainer), strict=False))
    return DeclaredReward(weights=weights, model_dtype=narrow if dtypes else None)


def _as_the_script_has_it(trainer: Any) -> dict[str, Any]:
    config, shown = trainer.args, fields.REPLAYED | fields.UNMEASURED.keys()
    settings = {f"{type(config).__name__}.{key}": own for key, own in config.to_dict().items() if key in shown}
    settings |= {
        "trainer": type(trainer).__name__,
        "model": trainer.model.config.name_or_path,
        "reward_funcs": list(map(_described, trainer.reward_func_names, trainer.reward_funcs)),
        "tools": [_described(tool.__name__, tool) for tool in getattr(trainer, "tools", None) or []],
    }
    if rollout := getattr(trainer, "rollout_func", None):
        settings["rollout_func"] = _described(getattr(rollout, "__name__", type(rollout).__name__), rollout)
    for adapter in list(getattr(trainer.model, "peft_config", {}).values())[:1]:
        settings |= {f"peft_config.{key}": value for key, value in adapter.to_dict().items()}
    plain = json.loads(
        json.dumps(settings, default=lambda own: sorted(own) if isinstance(own, set) else type(own).__name__)
    )
    return dict(json.loads(json.dumps(redact_settings(plain))))


def _described(name: str, function: Any) -> str:
    """With a digest of its source and of the plain values bound to it, as one name may stand for several functions."""
    inner = getattr(function, "func", function)
    with suppress(OSError, TypeError, ValueError):
        source = inspect.getsource(inner if inspect.isroutine(inner) else type(inner))
        bound = getattr(function, "keywords", {}) | dict(enumerate(getattr(function, "args", ())))
        bound.update(inspect.getclosurevars(inner).nonlocals if inspect.isroutine(inner) else vars(inner))
        plain = {str(key): value for key, value in bound.items() if isinstance(value, str | int | float)}
        text = redact(source) + repr(redact_settings(plain))
        return f"{name} ({hashlib.sha256(text.encode()).hexdigest()[:8]})"
    return name
