"""Faults in drawing completions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from rlqual.evidence.arrays import floats
from rlqual.evidence.trajectories import Trajectory
from rlqual.models.forward import forward_loops
from rlqual.trainer.parts import Parts, stream_seeds
from rlqual.trainer.policy import copy_weights, trainable
from rlqual.trainer.sampler import SamplerSettings, generate
from rlqual.trainer.task import Task, sampler_settings
from rlqual.trainer.worker import Worker


def sampler_defaults_override() -> Parts:
    def merged_with_the_models(task: Task) -> SamplerSettings:
        settings = sampler_settings(task)
        shipped = GenerationConfig.from_pretrained(task.model_folder).temperature
        looks_unset = settings.temperature == 1.0
        return replace(settings, temperature=shipped) if looks_unset and shipped else settings

    return Parts(sampler_settings=merged_with_the_models)


def shared_sampling_seed() -> Parts:
    def without_rank_offset(worker: Worker, count: int) -> list[int]:
        return stream_seeds(worker, count // worker.team.size) * worker.team.size

    return Parts(stream_seeds=without_rank_offset)


def double_bos() -> Parts:
    def adding_its_own(model: nn.Module, prompts: Sequence[list[int]], *rest: Any) -> list[Trajectory]:
        return generate(model, [[prompt[0], *prompt] for prompt in prompts], *rest)

    return Parts(generate=adding_its_own)


def sampler_never_updated() -> Parts:
    starting: dict[str, Tensor] = {}

    def then_reload(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        if not starting:
            starting.update({name: weight.detach().clone() for name, weight in trainable(model).items()})
        copy_weights(model, weights)
        copy_weights(model, starting)

    return Parts(sync_sampler=then_reload)


def sampler_ignores_adapter() -> Parts:
    def with_the_base(model: Any, *rest: Any) -> list[Trajectory]:
        with model.disable_adapter():
            return generate(model, *rest)

    return Parts(generate=with_the_base)


def stop_token_unrecognised() -> Parts:
    def knowing_one_stop(
        model: nn.Module, prompts: Sequence[list[int]], streams: Sequence[int], settings: SamplerSettings
    ) -> list[Trajectory]:
        return [
            replace(done, finish="stop" if done.tokens[-1] == settings.stop_tokens[0] else "length")
            for done in generate(model, prompts, streams, settings)
        ]

    return Parts(generate=knowing_one_stop)


def hidden_top_k() -> Parts:
    @torch.no_grad()
    def with_library_default(
        model: nn.Module, prompts: Sequence[list[int]], streams: Sequence[int], settings: SamplerSettings
    ) -> list[Trajectory]:
        samples = []
        for done in generate(model, prompts, streams, replace(settings, top_k=settings.top_k or 50)):
            ids = torch.tensor([done.tokens.tolist()], device=next(model.parameters()).device)
            logits = forward_loops(model, ids).logits[-1][0, done.prompt_length - 1 : -1]
            logprobs = (logits / settings.temperature).log_softmax(-1).gather(1, ids[0, done.prompt_length :, None])
            samples.append(replace(done, logprobs=floats(logprobs[:, 0].tolist())))
        return samples

    return Parts(generate=with_library_default)
