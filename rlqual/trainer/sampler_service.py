"""The service that samples and scores a worker's share of a rollout, beside the learner or in a process of its own."""

import json
from dataclasses import replace
from typing import Any

from torch import nn

from rlqual.capture.sampler import watch_sampler
from rlqual.models.folders import locate
from rlqual.packets import load_packet
from rlqual.rewards.shaping import Shaping
from rlqual.trainer.devices import computing_on
from rlqual.trainer.job import Job
from rlqual.trainer.parts import Parts, load_parts
from rlqual.trainer.task import Task
from rlqual.trainer.worker import Reply, Request


class SamplerService:
    """In the learner's process it is a Sampler too: it answers at once, so the handle is the reply."""

    def __init__(self, job: Job, device: str, *, task: Task | None = None, model: nn.Module | None = None) -> None:
        """Loads its own task and weights unless it is given the learner's."""
        self.parts = load_parts(job.parts)
        self.task = task or load_task(job, self.parts)
        self.settings = self.parts.sampler_settings(self.task)
        self.shaping = self.parts.parse_shaping(job.arm.shaping)
        self._device = device
        with computing_on(device, deterministic=job.arm.training.deterministic) as place:
            self.model = self.parts.load_policy(job.arm, self.task.model_folder).to(place) if model is None else model

    def submit(self, request: Request) -> Reply:
        draws, task = request.draws, self.task
        with computing_on(self._device, deterministic=task.arm.training.deterministic):
            if request.weights is not None:
                self.parts.sync_sampler(self.model, request.weights)
            prompts = [task.prompt_tokens[draw.prompt_id] for draw in draws]
            with watch_sampler(self.model) as report:
                drawn = self.parts.generate(self.model, prompts, [draw.stream for draw in draws], self.settings)
                report.settings.update(self.in_use())
        completions = [task.completion(draw.prompt_id, sample) for draw, sample in zip(draws, drawn, strict=True)]
        scored = zip(draws, drawn, completions, self.parts.score(task, completions), strict=True)
        samples = [
            replace(sample, **vars(draw), reward=self.shaping.apply(reward, completion), raw_reward=reward)
            for draw, sample, completion, reward in scored
        ]
        return Reply(samples, report)

    def result(self, handle: Reply) -> Reply:
        return handle

    def in_use(self) -> dict[str, Any]:
        names = ("temperature", "top_p", "top_k", "max_new_tokens", "stop_tokens", "candidates")
        values = vars(self.settings) | {"stop_tokens": list(self.settings.stop_tokens)}
        return {f"sampling.{name}": values[name] for name in names} | {"reward.shaping": canonical(self.shaping)}


def load_task(job: Job, parts: Parts) -> Task:
    """On a node that lacks the driver's model folder, the model is fetched by name; its digest shows if it differs."""
    model = job.arm.model
    folder = job.model_folder if job.model_folder.is_dir() else locate(model.name, model.revision)
    return Task(job.arm, load_packet(job.packet_folder), folder, parts.encode_prompt)


def canonical(shaping: Shaping) -> str:
    return json.dumps(shaping.to_dict(), sort_keys=True)
