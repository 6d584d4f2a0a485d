"""What the check cannot observe or replay in a TRL script, and the workarounds for TRL's own limits."""

import math
from typing import Any

from torch import nn

from rlqual.adapters.trl import fields
from rlqual.adapters.trl.objective import differs_by_release, has_pooled_kl
from rlqual.adapters.trl.releases import TESTED, has_old_losses, is_rloo
from rlqual.adapters.trl.short_run import ShortRun
from rlqual.capture.generate_tap import token_list
from rlqual.errors import RecorderError
from rlqual.evidence.declaration import DeclaredObjective
from rlqual.tensors.flat_parts import is_partitioned

_OBSERVED = ("_calculate_rewards", "_generate_and_score_completions", "_maybe_log_save_evaluate", "_load_rng_state")
_EPOCH = (
    "After a resume past the first epoch, TRL's sampler shuffles as it did in epoch 1. Set `shuffle_dataset=False` "
    "and shuffle the rows yourself, or train for one epoch over rows repeated and shuffled beforehand."
)
_DATA_SKIP = "`ignore_data_skip=True` starts the epoch again on every resume. Leave it False."
_MODEL_ONLY = "`save_only_model=True` leaves the optimizer, scheduler and RNG out of the checkpoint. Leave it False."
_SYNCED = (
    "With `sync_ref_model=True` the checkpoint holds no reference model, so a resume goes back to the initial one. "
    "Set it False, or save and load `trainer.ref_model` in a callback."
)
_PADDING = (
    "TRL pads prompts on the left and gives its loss's forward pass no position ids, which misplaces every token of a "
    "model with absolute positions, such as GPT-2. Use a model with rotary positions or prompts of one length, or pass "
    "position ids from a forward pre-hook."
)
_DROPOUT = (
    "`disable_dropout=True` misses rates that are no Dropout module. Set them to 0 in the model's config too, as with "
    "`model_init_kwargs={'attention_dropout': 0.0}`."
)
_PROMPT = (
    "Give TRL chat messages, not text that a template has already begun with a BOS, and let nothing add to or cut the "
    "prompt's ids."
)
_UNKNOWN_STOP = (
    "Generation stops on a token from `generation_kwargs` that TRL does not know as an end, so it trains on the "
    "padding after it. Put every stop token in `model.generation_config.eos_token_id` before building the trainer."
)
_RANDOM = (
    "Make it depend on its arguments alone (`trainer_state.global_step` gives the step), or declare it random with "
    "`rlqual check --random-reward`."
)
_ROUNDING = (
    "Load the weights in float32, with `model_init_kwargs={'dtype': 'float32'}` or `from_pretrained(dtype='float32')`, "
    "and keep `bf16=True`, so that the forward pass still runs in bfloat16. Or train a LoRA adapter, which is float32."
)
_RECAST = (
    "With `bf16=True` TRL casts a quantised model's adapter to bfloat16, and a resume loads it as float32. Once the "
    "trainer is built, cast each trainable parameter back: `p.data = p.data.float()`."
)
_RENAMED = (
    "transformers saves some multimodal models under their original tensor names, and its Trainer resumes without "
    "renaming them. Set `model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)`."
)
_UNSHARDED = "On a CPU, and in one process, accelerate turns FSDP and fp16 off in silence. Check on the job's devices."
NO_IMAGES = "the check cannot replay prompts with images. Check the script on rows of text."
_SYNC = "Let `vllm_generation.sync_weights` send every trained tensor, before each generation that follows an update."


def require_observable(trainer: Any) -> None:
    if missing := [name for name in _OBSERVED if not hasattr(trainer, name)]:
        tested = ", ".join(TESTED["TRL"])
        raise RecorderError(f"this is an untested version of TRL, whose trainer has no `{missing[0]}`. Use {tested}.")
    if trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        raise RecorderError("the check cannot follow TRL's sampling under FSDP 1. Set `fsdp_version: 2`.")
    if {"image", "images"} & set(trainer.train_dataset.column_names or ()):
        raise RecorderError(NO_IMAGES)


def is_single_turn(trainer: Any) -> bool:
    """Whether a completion is simply what the model drew for its row's prompt."""
    return not any(
        getattr(trainer, name, None) for name in ("tools", "rollout_func", "environments", "environment_factories")
    )


def absent_gates(trainer: Any, objective: DeclaredObjective) -> dict[str, str]:
    config, absent = trainer.args, {}
    # The gates tell a sampler's settings themselves, and still compare the trainer's values.
    asked = [name for name in fields.changed(config) if getattr(config, name) and name in fields.UNMEASURED]
    for name in (name for name in asked if fields.UNMEASURED[name] != "logprob-agreement"):
        absent[fields.UNMEASURED[name]] = f"there is no reference for {type(config).__name__}.{name}"
    old = has_old_losses()
    unreferenced = {
        "an entropy bonus under an entropy mask": objective.entropy_coef and objective.top_entropy_quantile < 1,
        "a router's auxiliary loss": getattr(trainer, "aux_loss_enabled", False),
        "this release's KL term under sequence-level ratios": old and has_pooled_kl(objective),
        "this loss in a release between 1.0 and 1.20, where it changed": old is None
        and differs_by_release(objective)
        and not is_rloo(trainer),
    }
    if used := [name for name, applies in unreferenced.items() if applies]:
        absent["gradient-replay"] = f"there is no reference formula for {' or '.join(used)}"
    models = (function for function in trainer.reward_funcs if isinstance(function, nn.Module))
    if any(is_partitioned(weight) for model in models for weight in model.parameters()):
        absent["reward-replay"] = "a reward model under ZeRO 3 cannot score again on each rank by itself"
    return absent


def advice_for(trainer: Any, run: ShortRun) -> dict[str, str]:
    """A known cause is named only where the configuration has it."""
    config = trainer.args
    advice = {"input-audit:prompt": _PROMPT, "reward-replay:random": _RANDOM}
    advice |= {"resume-recovery:dtype": _RECAST, "effective-config:model.sharding": _UNSHARDED}
    if hasattr(trainer.processing_class, "tokenizer") and not hasattr(trainer.model, "peft_config"):
        advice["resume-recovery:weights"] = _RENAMED
    if config.use_vllm:
        advice["sampler-weights"] = _SYNC
    if getattr(config, "max_prompt_length", None):
        advice["input-audit:prompt"] = f"{_PROMPT} `max_prompt_length` cuts longer prompts on the left."
    if any(weight.requires_grad and weight.element_size() < 4 for weight in trainer.model.parameters()):
        advice |= dict.fromkeys(("adam-state-change:rounding", "update-replay:rounding"), _ROUNDING)
    if not any("rotary" in type(module).__name__.lower() for module in trainer.model.modules()):
        advice["logprob-agreement:padding"] = _PADDING
    stops = token_list((config.generation_kwargs or {}).get("eos_token_id"))
    if set(stops) - set(getattr(trainer, "eos_token_ids", stops)):
        advice["token-ledger"] = _UNKNOWN_STOP
    if getattr(config, "disable_dropout", False):
        advice["effective-config:model.dropout"] = _DROPOUT

    causes = {
        "prompts": _EPOCH if run.kind.past_epoch and config.shuffle_dataset else "",
        "resampling": _inside_generation(run) if run.kind.inside_rollout else "",
        "optimizer": _MODEL_ONLY if config.save_only_model else "",
        "reference": _SYNCED if config.sync_ref_model else "",
    }
    if config.ignore_data_skip:
        causes["prompts"] = _DATA_SKIP
    for topic, cause in causes.items():
        others = [other for other in causes.values() if other and other != cause]
        if cause:
            advice[f"resume-recovery:{topic}"] = " Also: ".join([cause, *others])
    if order := causes["resampling"] or causes["prompts"]:
        advice |= dict.fromkeys(("data-ledger:restart", "data-ledger:order"), order)
    return advice


def _inside_generation(run: ShortRun) -> str:
    job = run.job
    step = job.rollout_parts // math.gcd(job.rollout_parts, job.update_parts)
    return (
        "A checkpoint inside a generation does not hold its completions, so TRL samples again on resume. Make "
        f"`save_steps` a multiple of {step}, so that save_steps * gradient_accumulation_steps is a multiple of "
        "steps_per_generation * num_iterations."
    )
