"""One worker's way through a phase."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from rlqual.capture.door import Capture
from rlqual.rewards.shaping import parse_shaping
from rlqual.trainer.checkpoints import checkpoint_path
from rlqual.trainer.devices import computing_on, seed_everything
from rlqual.trainer.heldout import check_export, decode_heldout, evaluate
from rlqual.trainer.job import Job
from rlqual.trainer.logprobs import Scoring
from rlqual.trainer.orders import RemoteSampler
from rlqual.trainer.parts import Parts, load_parts
from rlqual.trainer.sampler_service import LocalSampler, SamplerService, load_task, sampling_in_use
from rlqual.trainer.sharding import shard
from rlqual.trainer.team import Team
from rlqual.trainer.updates import run_update
from rlqual.trainer.worker import Worker
from rlqual.witness.rewards import Rescorer


def run_phase(
    job: Job,
    *,
    rank: int = 0,
    device: str = "cpu",
    progress: Callable[[str], None] = lambda line: None,
    remote_sampler: RemoteSampler | None = None,
) -> None:
    """With several workers, the caller has initialised the process group."""
    with computing_on(device, deterministic=job.arm.training.deterministic) as place:
        progress("loading the model")
        parts = load_parts(job.parts)
        worker = start_worker(job, parts, Team(rank, job.arm.workers.count), place, remote_sampler)
        _run(worker, parts, progress)


def start_worker(
    job: Job, parts: Parts, team: Team, device: torch.device, remote_sampler: RemoteSampler | None = None
) -> Worker:
    """At the initial weights, in every phase."""
    arm = job.arm
    sharded = arm.workers.sharding == "fsdp2"

    def placed(model: nn.Module) -> nn.Module:
        return shard(model, team.size, device) if sharded else model.to(device)

    task = load_task(job, parts)
    objective = parts.loss_settings(arm)
    model = parts.load_policy(arm, task.model_folder)
    reference = placed(parts.build_reference(model)) if objective.kl_beta else None
    model = placed(model)
    unsharded = parts.load_policy(arm, task.model_folder).to(device) if sharded else None
    optimizer = parts.build_optimizer(model, arm)
    own_weights = arm.sampling.own_weights or arm.sampling.lag > 0 or sharded
    shared = unsharded if own_weights else model
    worker = Worker(
        job=job,
        team=team,
        device=device,
        task=task,
        objective=objective,
        scoring=Scoring(
            temperature=arm.sampling.temperature,
            dtype=arm.model.dtype,
            fast=arm.training.layout == "auto",
            every_loop=objective.name == "rltt",
            entropy=objective.entropy_coef != 0,
            renormalise=objective.score_centering is not None and job.declared.sampling.filtered,
        ),
        clip_norm=arm.optimizer.clip_norm,
        model=model,
        reference=reference,
        unsharded=unsharded,
        optimizer=optimizer,
        scheduler=parts.build_scheduler(optimizer, arm),
        sampler=remote_sampler or LocalSampler(SamplerService(job, str(device), task=task, model=shared)),
        sampler_has_own_weights=own_weights,
        data=parts.data_order([row.id for row in task.packet.train], arm.training.shuffle, arm.training.seed),
        generator=torch.Generator().manual_seed(arm.training.seed),
        last_update=arm.training.split_after if job.phase == "split" else arm.training.updates,
    )
    seed_everything(arm.training.seed + team.rank)
    worker.capture = Capture(
        job.phase_folder,
        job.phase,
        job.declared,
        model,
        inputs=task.inputs(),
        heldout={row.id: task.prompt_tokens[row.id] for row in task.packet.heldout},
        tokenizer=task.tokenizer,
        replay=arm.training.replay,
        rescore=Rescorer(
            task.tokenizer, task.reward, parse_shaping(arm.shaping), task.rows, arm.scoring.timeout_seconds
        ),
        witness_model=worker.whole_model if sharded else None,
    )
    return worker


def _run(worker: Worker, parts: Parts, progress: Callable[[str], None]) -> None:
    phase, capture = worker.job.phase, worker.capture
    evaluating = phase == "continuous" and "convergence" in worker.arm.require
    if phase == "resume":
        progress("restoring the checkpoint")
        parts.restore(worker, checkpoint_path(worker))
    report_ready(worker)
    if evaluating:
        progress("sampling held-out rewards before training")
        capture.evaluation("before", evaluate(worker, parts))

    progress("training")
    while worker.updates_done < worker.last_update:
        progress(run_update(worker, parts))

    if phase == "split":
        progress("saving the checkpoint")
        parts.save(worker, checkpoint_path(worker))
        capture.checkpoint_saved()
    else:
        progress("decoding held-out prompts")
        capture.heldout(decode_heldout(worker, parts))
    if phase == "resume":
        progress("exporting and reloading the model")
        check_export(worker, parts)
    if evaluating:
        progress("sampling held-out rewards after training")
        capture.evaluation("after", evaluate(worker, parts))
    # A faulty resume may find no update left to run, which is for the gates to say.
    capture.finish({"tokens_per_second": worker.tokens_trained / capture.seconds} if capture.seconds else None)


def report_ready(worker: Worker) -> None:
    """Settings are read back from the live loss and sampler. A remote sampler reports its own with each rollout."""
    settings = {f"objective.{key}": value for key, value in dataclasses.asdict(worker.objective).items()}
    if isinstance(worker.sampler, LocalSampler):
        settings |= sampling_in_use(worker.sampler.service.settings, worker.sampler.service.shaping)
    settings["optimizer.clip_norm"] = worker.clip_norm
    worker.capture.ready(
        worker.updates_done,
        worker.optimizer,
        worker.scheduler,
        reference=worker.reference,
        settings=settings,
        state=worker.state,
    )
