"""The driver's side of an arm: what it checks before any worker starts, and what it expects of the workers."""

import dataclasses
from pathlib import Path

from torch import nn

from rlqual.capture.digests import weights_sha256
from rlqual.errors import InputError
from rlqual.evidence import declaration
from rlqual.evidence.records import Inputs, Plan, Waivers
from rlqual.models.folders import locate
from rlqual.models.forward import loop_count, unwrapped
from rlqual.packets import Packet
from rlqual.recipe.schema import Arm
from rlqual.rewards.shaping import parse_shaping
from rlqual.trainer.candidates import validate_score_centering
from rlqual.trainer.losses import loss_settings
from rlqual.trainer.policy import LOOP_MIX_RATE, is_loop_mix, load_policy, trainable
from rlqual.trainer.sampler_service import canonical
from rlqual.trainer.task import Task


def locate_model(arm: Arm) -> Path:
    return locate(arm.model.name, arm.model.revision)


def plan_arm(arm: Arm, packet: Packet, model_folder: Path) -> Plan:
    _check_centering(arm)
    task = Task(arm, packet, model_folder)
    model = load_policy(arm, model_folder)
    _check_loops(arm, model)
    _check_prompts(task, model)
    inputs = task.inputs()
    pins = {"weight_files": arm.model.sha256, "source": arm.training.source_sha256}
    return Plan(
        require=list(arm.require),
        declared=_declare(task, model),
        inputs=Inputs(inputs.hashes | {"weights": weights_sha256(model)}, inputs.prompt_tokens),
        pins={name: pin for name, pin in pins.items() if pin is not None},
        waivers=Waivers(list(arm.allow_unmeasured), arm.accept),
    )


def _check_centering(arm: Arm) -> None:
    sampling, objective = arm.sampling, arm.objective
    if objective.score_centering is not None:
        validate_score_centering(
            candidate_count=sampling.candidates,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            tis_clip=objective.tis_cap,
            mis_low=objective.mis_bounds[0],
            mis_high=objective.mis_bounds[1],
        )


def _check_loops(arm: Arm, model: nn.Module) -> None:
    if arm.objective.name != "rltt":
        return
    if loop_count(model) < 2:
        raise InputError("objective.name: `rltt` needs a looped model. Set model.loops to 2 or more, or use `grpo`.")
    if arm.objective.loop_weights == "exit_pdf" and unwrapped(model).config.model_type != "ouro":
        raise InputError(
            "objective.loop_weights: `exit_pdf` needs an exit gate, which only Ouro models have. "
            "Use uniform, progressive, last or learned."
        )


def _check_prompts(task: Task, model: nn.Module) -> None:
    config = unwrapped(model).config.get_text_config()
    limit, new = getattr(config, "max_position_embeddings", None), task.arm.sampling.max_new_tokens
    for prompt_id, tokens in task.prompt_tokens.items():
        if not tokens or max(tokens) >= config.vocab_size:
            found = f"token {max(tokens)}, and the model has {config.vocab_size}" if tokens else "no tokens"
            raise InputError(
                f"model.name: the tokenizer in {task.model_folder} gives prompt {prompt_id} {found}. "
                "Save the model's own tokenizer there."
            )
        if limit is not None and len(tokens) + new > limit > 0:
            raise InputError(
                f"sampling.max_new_tokens: prompt {prompt_id} has {len(tokens)} tokens, and {new} more pass the "
                f"model's limit of {limit}. Lower it, or freeze shorter prompts: a prompt is never cut."
            )


def _declare(task: Task, model: nn.Module) -> declaration.Declaration:
    arm, weights = task.arm, trainable(model)
    training, sampling, optimizer = arm.training, arm.sampling, arm.optimizer
    adam, mix = optimizer.name == "adamw", [name for name in weights if is_loop_mix(name)]
    return declaration.Declaration(
        updates=training.updates,
        split_after=training.split_after,
        trainer=declaration.BUILT_IN,
        deterministic=training.deterministic,
        model=declaration.DeclaredModel(
            dtype=arm.model.dtype,
            master_dtype="float32",
            loops=loop_count(model),
            trainable_parameters=sum(weight.numel() for weight in weights.values()),
        ),
        data=declaration.DeclaredData(
            prompt_ids=[row.id for row in task.packet.train],
            shuffle=training.shuffle,
            prompts_per_rollout=training.prompts_per_update * training.updates_per_rollout,
            updates_per_rollout=training.updates_per_rollout,
        ),
        sampling=declaration.DeclaredSampling(
            samples_per_prompt=sampling.samples_per_prompt,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_new_tokens=sampling.max_new_tokens,
            stop_tokens=list(task.stop_tokens),
            lag=sampling.lag,
            candidates=None if arm.objective.score_centering is None else sampling.candidates,
        ),
        reward=declaration.DeclaredReward(random=arm.scoring.random, shaping=canonical(parse_shaping(arm.shaping))),
        objective=declaration.DeclaredObjective(**dataclasses.asdict(loss_settings(arm))),
        optimizer=declaration.DeclaredOptimizer(
            name=optimizer.name,
            lr=optimizer.lr,
            betas=optimizer.betas if adam else None,
            eps=optimizer.eps if adam else None,
            weight_decay=optimizer.weight_decay,
            clip_norm=optimizer.clip_norm,
            schedule=optimizer.schedule,
            warmup_updates=optimizer.warmup_updates,
            undecayed=mix,
            lr_scale=dict.fromkeys(mix, LOOP_MIX_RATE),
        ),
        left_out=[] if training.replay else ["training.replay"],
    )
