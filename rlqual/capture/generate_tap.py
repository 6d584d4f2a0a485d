"""Watches calls of transformers' `generate`: the model, the settings in force, and each token's probability."""

import copy
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.capture.ledger import as_segment, pair_up
from rlqual.capture.sampler import watch_sampler
from rlqual.errors import theirs
from rlqual.evidence.arrays import floats
from rlqual.evidence.declaration import DeclaredSampling
from rlqual.evidence.records import SamplerReport
from rlqual.evidence.trajectories import Trajectory

# Settings that reshape the distribution in ways that have no reference, with the value that turns each off.
_OTHER_FILTERS: dict[str, object] = {
    "neftune_noise_alpha": 0,  # its noise grows as a pass gets shorter, so a cached step has far more than a replay
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "typical_p": 1.0,
    "guidance_scale": 1.0,
    "num_beams": 1,
    "min_p": 0.0,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


@dataclass
class Generated:
    report: SamplerReport | None = None
    drawn: list[Trajectory] = field(default_factory=list)

    def note(self, report: SamplerReport) -> None:
        """Of further calls, only those that differ are kept."""
        for call in (replace(report, later=[]), *report.later):
            if self.report is None:
                self.report = call
            elif all((call.fingerprints, call.settings) != (c.fingerprints, c.settings) for c in self.report.calls):
                self.report.later.append(call)

    def as_drawn(self, samples: Sequence[Trajectory], sampling: DeclaredSampling) -> list[Trajectory]:
        """The samples with the tokens that `generate` really took and gave, whatever was made of them since."""
        if not self.drawn:
            return list(samples)
        by_prompt = defaultdict(list)
        for drawn in self.drawn:
            by_prompt[drawn.prompt.tobytes()].append(drawn)
        found = [_seen_in(by_prompt, sample, sampling) for sample in samples]
        is_one_turn = all(len(sample.sampled) == len(sample.completion) for sample in samples)
        if not any(sample.second_hand for sample in found) or not is_one_turn or len(self.drawn) != len(samples):
            return found
        # One call for each sample, so one that was not found was changed on its way.
        ours, theirs = ([as_segment(one, 0, at) for at, one in enumerate(side)] for side in (samples, self.drawn))
        origins = (self.drawn[at] for at, _ in pair_up(ours, theirs))
        return [
            _as(sample, origin) if sample.second_hand else sample for sample, origin in zip(found, origins, strict=True)
        ]


def _seen_in(by_prompt: dict[bytes, list[Trajectory]], sample: Trajectory, sampling: DeclaredSampling) -> Trajectory:
    """Each of its spans must be what one call drew after all the tokens before it, up to a stop."""
    logprobs = [floats([])]
    for start, end in sample.spans:
        span, calls = sample.tokens[start:end], by_prompt[sample.tokens[:start].tobytes()]
        cut = len(span) if sampling.is_stopped(span) else None
        drawn = next((drawn for drawn in calls if np.array_equal(drawn.completion[:cut], span)), None)
        if drawn is None or drawn.logprobs is None:
            return replace(sample, second_hand=True)
        calls.remove(drawn)
        calls.append(drawn)  # equal draws are taken in turn
        logprobs.append(drawn.logprobs[:cut])
    # Log-probabilities that the loop passed are those that its loss reads, so those are judged.
    own = np.concatenate(logprobs) if sample.logprobs is None else sample.logprobs
    return replace(sample, logprobs=own, second_hand=not sample.spans)


def _as(sample: Trajectory, drawn: Trajectory) -> Trajectory:
    is_same = np.array_equal(sample.completion, drawn.completion)
    return replace(
        sample,
        tokens=drawn.tokens,
        prompt_length=drawn.prompt_length,
        sampled=drawn.sampled,
        logprobs=sample.logprobs if is_same and sample.logprobs is not None else drawn.logprobs,
        token_advantages=sample.token_advantages if is_same else None,
        second_hand=False,
    )


def other_filters(settings: dict[str, Any]) -> list[str]:
    return [name for name, off in _OTHER_FILTERS.items() if settings.get(name) not in (None, off)]


def token_list(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


@contextmanager
def watch_generate(policy: nn.Module) -> Iterator[Generated]:
    """Sees any model that generates, a stale copy too. Its tensors are named as they are in `policy`."""
    generated = Generated()
    module = sys.modules.get("transformers.generation.utils")
    if module is None or not hasattr(module.GenerationMixin, "_get_logits_processor"):
        yield generated
        return
    mixin = module.GenerationMixin
    generate, get_processors = mixin.generate, mixin._get_logits_processor
    batching = getattr(module, "ContinuousMixin", None)
    generate_batch: Any = getattr(batching, "generate_batch", None)
    prefix = next((f"{name}." for name, part in policy.named_modules() if name and isinstance(part, mixin)), "")
    prefix = "" if isinstance(policy, mixin) else prefix
    taps: list[_Tap] = []
    running: list[nn.Module] = []

    @functools.wraps(get_processors)
    def tapped_processors(model: Any, generation_config: Any, *arguments: Any, **keywords: Any) -> Any:
        processors = theirs(get_processors, model, generation_config, *arguments, **keywords)
        if not running:  # continuous batching asks too, and calls them with other arguments
            return processors
        neftune = max(vars(module).get("neftune_noise_alpha") or 0 for module in model.modules())
        mask = (keywords.get("model_kwargs") or {}).get("attention_mask")
        taps.append(_Tap(generation_config, mask, neftune))
        return type(processors)([*processors, taps[-1]])

    def note(report: SamplerReport) -> None:
        fingerprints = {prefix + name: mark for name, mark in report.fingerprints.items()}
        generated.note(SamplerReport(fingerprints, [prefix + name for name in report.ran], report.settings))

    @functools.wraps(generate)
    def watched_generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
        return watched(model, functools.partial(generate, model), *arguments, **keywords)

    def watched(model: Any, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if model in running:
            return theirs(method, *arguments, **keywords)
        taps.clear()
        with watch_sampler(model) as report, ExitStack() as call:
            running.append(model)
            call.callback(running.pop)
            output = theirs(method, *arguments, **keywords)
        if len(taps) == 1:
            report.settings.update(taps[0].settings())
            generated.drawn += taps[0].drawn(getattr(output, "sequences", output))
        note(report)
        return output

    def watched_batch(model: Any, *arguments: Any, **keywords: Any) -> Any:
        call = theirs(inspect.signature(generate_batch).bind, model, *arguments, **keywords)
        if batching_config := copy.copy(call.arguments.get("continuous_batching_config")):
            batching_config.return_logprobs = True  # which changes no draw
            call.arguments["continuous_batching_config"] = batching_config
        with watch_sampler(model) as report:
            outputs = theirs(generate_batch, *call.args, **call.kwargs)
        report.settings.update(_settings(call.arguments.get("generation_config") or model.generation_config))
        for one in outputs.values():
            logprobs = one.logprobs if len(one.logprobs) == len(one.generated_tokens) else None
            generated.drawn.append(Trajectory.of(one.prompt_ids, one.generated_tokens, logprobs=logprobs))
        note(report)
        return outputs

    watchers: list[Any] = [(mixin, "generate", watched_generate), (mixin, "_get_logits_processor", tapped_processors)]
    if generate_batch:
        watchers.append((batching, "generate_batch", watched_batch))
    if isinstance(policy, mixin) and "generate" in vars(policy):  # FSDP2 binds the class's method, to gather first
        watchers.append((policy, "generate", functools.partial(watched, policy, policy.generate)))
    with ExitStack() as undo:
        for owner, name, watcher in watchers:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, watcher)
        yield generated


def _settings(config: Any, neftune: float = 0.0) -> dict[str, Any]:
    settings = {
        "sampling.temperature": float(config.temperature or 1.0) if config.do_sample else 0.0,
        "sampling.top_p": float(config.top_p or 1.0),
        "sampling.top_k": max(0, config.top_k or 0),
        "sampling.max_new_tokens": config.max_new_tokens,
        "sampling.stop_tokens": token_list(config.eos_token_id),
        "sampling.suppressed_tokens": sorted(token_list(config.suppress_tokens)),
        "sampling.other_filters": other_filters(vars(config) | {"neftune_noise_alpha": neftune}),
    }
    return {key: value for key, value in settings.items() if value is not None}


class _Tap:
    """The last logits processor. It changes nothing, and learns each draw from the next step's input."""

    def __init__(self, config: Any, attention_mask: Tensor | None, neftune: float) -> None:
        self._config, self._neftune = config, neftune
        self._mask = attention_mask.clone() if isinstance(attention_mask, Tensor) else None
        self._prompt_width = 0
        self._distribution: Tensor | None = None  # [row, vocabulary]
        self._logprobs: list[Tensor] = []  # each [row, 1]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._distribution is None:
            self._prompt_width = input_ids.shape[1]
        elif len(self._distribution) == len(input_ids):
            self._logprobs.append(self._distribution.gather(1, input_ids[:, -1:]))
        self._distribution = scores.float().log_softmax(-1)
        return scores

    def settings(self) -> dict[str, Any]:
        return _settings(self._config, self._neftune)

    def drawn(self, sequences: Tensor) -> list[Trajectory]:
        if self._distribution is None or (self._config.num_beams or 1) > 1 or not self._prompt_width:
            return []
        prompts, completions = sequences[:, : self._prompt_width].cpu(), sequences[:, self._prompt_width :]
        logprobs = torch.cat([*self._logprobs, self._distribution.gather(1, sequences[:, -1:])], 1).tolist()
        mask = torch.ones_like(prompts) if self._mask is None else self._mask.cpu()
        mask = mask.repeat_interleave(len(prompts) // len(mask), 0).bool()
        if mask.shape != prompts.shape or len(logprobs[0]) < completions.shape[1]:
            return []
        stops, drawn = token_list(self._config.eos_token_id), []
        for row, tokens in enumerate(completions.tolist()):
            end = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
            drawn.append(Trajectory.of(prompts[row][mask[row]].tolist(), tokens[:end], logprobs=logprobs[row]))
        return drawn
