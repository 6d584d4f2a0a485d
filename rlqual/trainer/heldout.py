"""What is done with the held-out prompts: greedy decoding, sampled rewards, and scoring the export."""

import dataclasses
import random
import shutil
from collections import defaultdict

from safetensors import SafetensorError

from rlqual.errors import RlqualError
from rlqual.evidence.arrays import floats
from rlqual.evidence.records import Decode
from rlqual.trainer.devices import global_random_state, set_global_random_state
from rlqual.trainer.parts import Parts
from rlqual.trainer.sampler import SamplerSettings
from rlqual.trainer.task import sampler_settings
from rlqual.trainer.team import share
from rlqual.trainer.worker import Worker


def decode_heldout(worker: Worker, parts: Parts) -> list[Decode]:
    task = worker.task
    ids = [task.packet.heldout[place].id for place in share(len(task.packet.heldout), worker.team)]
    greedy = SamplerSettings(
        worker.arm.sampling.max_new_tokens, task.stop_tokens, greedy=True, dtype=worker.arm.model.dtype
    )
    prompts = [task.prompt_tokens[prompt_id] for prompt_id in ids]
    generations = parts.generate_heldout(worker.whole_model(), prompts, [0] * len(ids), greedy)
    decodes = [
        Decode(name, done.prompt.tolist(), done.completion.tolist(), floats(done.logprobs).tolist())
        for name, done in zip(ids, generations, strict=True)
    ]
    return worker.team.gather(decodes)


def evaluate(worker: Worker, parts: Parts) -> dict[str, list[float | None]]:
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


def check_export(worker: Worker, parts: Parts) -> None:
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
