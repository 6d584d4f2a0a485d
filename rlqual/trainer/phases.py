"""One worker's way through a phase, with what it does to the held-out prompts."""

import dataclasses
import random
import shutil
from collections import defaultdict
from collections.abc import Callable

import torch
from safetensors import SafetensorError
from torch import nn

from rlqual.capture.digests import weights_sha256
from rlqual.capture.door import Capture
from rlqual.capture.replay_plan import ReplayRequest
from rlqual.errors import RlqualError
from rlqual.evidence.arrays import floats
from rlqual.evidence.records import Decode
from rlqual.rewards.shaping import parse_shaping
from rlqual.tensors.memory import release_freed_memory
from rlqual.trainer.checkpoints import checkpoint_path
from rlqual.trainer.devices import computing_on, global_random_state, seed_everything, set_global_random_state
from rlqual.trainer.job import Job
from rlqual.trainer.logprobs import Scoring
from rlqual.trainer.parts import Parts, load_parts
from rlqual.trainer.sampler import SamplerSettings
from rlqual.trainer.sampler_service import SamplerService, load_task
from rlqual.trainer.task import RecipeScorer, sampler_settings
from rlqual.trainer.team import Team, shard, share
from rlqual.trainer.updates import run_update
from rlqual.trainer.worker import Sampler, Worker


def run_phase(
    job: Job,
    *,
    rank: int = 0,
    device: str = "cpu",
    progress: Callable[[str], None] = lambda line: None,
    remote_sampler: Sampler | None = None,
) -> None:
    """With several workers, the caller has initialised the process group."""
    with computing_on(device, deterministic=job.arm.training.deterministic) as place:
        progress("loading the model")
        parts = load_parts(job.parts)
        worker = start_worker(job, parts, Team(rank, job.arm.workers.count), place, remote_sampler)
        _run(worker, parts, progress)


def start_worker(
    job: Job, parts: Parts, team: Team, device: torch.device, remote_sampler: Sampler | None = None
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
        sampler=remote_sampler or SamplerService(job, str(device), task=task, model=shared),
        sampler_has_own_weights=own_weights,
        data=parts.data_order([row.id for row in task.packet.train], arm.training.shuffle, arm.training.seed),
        generator=torch.Generator().manual_seed(arm.training.seed),
        last_update=job.last_update,
    )
    seed_everything(arm.training.seed + team.rank)
    inputs = task.inputs()
    if unsharded is not None:  # shards have no SHA-256 to compare with the driver's
        inputs = dataclasses.replace(inputs, hashes=inputs.hashes | {"weights": weights_sha256(unsharded)})
    scorer = RecipeScorer(task, parse_shaping(arm.shaping), arm.scoring.timeout_seconds)
    worker.capture = Capture(
        job.phase_folder,
        job.phase,
        job.declared,
        model,
        inputs=inputs,
        heldout={row.id: task.prompt_tokens[row.id] for row in task.packet.heldout},
        tokenizer=task.tokenizer,
        replay=ReplayRequest(job.snapshots) if job.snapshots else None,
        scorer=scorer if arm.training.replay else None,
    )
    return worker


def _run(worker: Worker, parts: Parts, progress: Callable[[str], None]) -> None:
    phase, capture = worker.job.phase, worker.capture
    evaluating = phase == "continuous" and "convergence" in worker.arm.require
    if phase == "resume":
        progress("restoring the checkpoint")
        parts.restore(worker, checkpoint_path(worker))
    report_ready(worker)
    release_freed_memory()
    if evaluating:
        progress("sampling held-out rewards before training")
        capture.evaluation("before", _evaluate(worker, parts))

    progress("training")
    while worker.updates_done < worker.last_update:
        progress(run_update(worker, parts))

    if phase == "split":
        progress("saving the checkpoint")
        release_freed_memory()
        parts.save(worker, checkpoint_path(worker))
        capture.checkpoint_saved()
    else:
        progress("decoding held-out prompts")
        capture.heldout(_decode_heldout(worker, parts))
        release_freed_memory()
    if phase == "resume":
        progress("exporting and reloading the model")
        _check_export(worker, parts)
    if evaluating:
        progress("sampling held-out rewards after training")
        capture.evaluation("after", _evaluate(worker, parts))
    # A faulty resume may find no update left to run, which is for the gates to say.
    capture.finish({"tokens_per_second": worker.tokens_trained / capture.seconds} if capture.seconds else None)


def report_ready(worker: Worker) -> None:
    """Settings are read back from the live loss and sampler. A remote sampler reports its own with each rollout."""
    settings = {f"objective.{key}": value for key, value in dataclasses.asdict(worker.objective).items()}
    if isinstance(worker.sampler, SamplerService):
        settings |= worker.sampler.in_use()
    settings["optimizer.clip_norm"] = worker.clip_norm
    worker.capture.ready(
        worker.updates_done,
        worker.optimizer,
        worker.scheduler,
        reference=worker.reference,
        settings=settings,
        state=worker.state,
    )


def _decode_heldout(worker: Worker, parts: Parts) -> list[Decode]:
    task, arm = worker.task, worker.arm
    ids = [task.packet.heldout[place].id for place in share(len(task.packet.heldout), worker.team)]
    greedy = SamplerSettings(arm.sampling.max_new_tokens, task.stop_tokens, greedy=True, dtype=arm.model.dtype)
    prompts = [task.prompt_tokens[prompt_id] for prompt_id in ids]
    generations = parts.generate_heldout(worker.whole_model(), prompts, [0] * len(ids), greedy)
    decodes = [
        Decode(name, done.prompt.tolist(), done.completion.tolist(), floats(done.logprobs).tolist())
        for name, done in zip(ids, generations, strict=True)
    ]
    return worker.team.gather(decodes)


def _evaluate(worker: Worker, parts: Parts) -> dict[str, list[float | None]]:
    """This worker's share of the unshaped rewards. The streams are the same every time, and are not training's."""
    task, seeds = worker.task, random.Random(f"evaluation {worker.arm.training.seed}")
    repeats = range(worker.arm.evaluation.samples_per_prompt)
    draws = [(row.id, seeds.getrandbits(53)) for row in task.packet.heldout for _ in repeats]
    own = [draws[place] for place in share(len(draws), worker.team)]
    settings = dataclasses.replace(sampler_settings(task), candidates=None)
    prompts = [task.prompt_tokens[prompt_id] for prompt_id, _ in own]
    generations = parts.generate_heldout(worker.whole_model(), prompts, [stream for _, stream in own], settings)
    completions = [task.completion(prompt_id, done) for (prompt_id, _), done in zip(own, generations, strict=True)]
    random_state = global_random_state(worker.device)
    scores = parts.score(task, completions)
    set_global_random_state(random_state, worker.device)  # a reward may draw, and the split phase does not evaluate
    rewards = defaultdict(list)
    for (prompt_id, _), reward in zip(own, scores, strict=True):
        rewards[prompt_id].append(reward)
    return dict(rewards)


def _check_export(worker: Worker, parts: Parts) -> None:
    """Exports the model and hands it, reloaded, to the recorder. The export is not kept."""
    model = worker.whole_model()
    if worker.team.rank != 0:
        worker.capture.export(None)
        return
    folder = worker.job.checkpoint_folder / "export"
    try:
        try:
            parts.export(model, folder)
        except (OSError, SafetensorError) as error:
            raise RlqualError(f"{folder}: cannot write the export ({error}). It needs free space.") from error
        worker.capture.export(parts.load_export(worker.arm, folder).to(worker.device))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
