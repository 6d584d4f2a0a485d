"""One step's samples, from what the agent loops left and from the batch that goes to the update."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlqual.adapters.verl import taps
from rlqual.adapters.verl.taps import Episode
from rlqual.adapters.vllm.sampling import draw, sampling_settings
from rlqual.capture.prompts import name_of
from rlqual.capture.turns import follow_turns, with_string_stops, without_doubled_start
from rlqual.errors import RecorderError
from rlqual.evidence.arrays import floats, integers
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.trajectories import Segment, Trajectory, advantage_fields
from rlqual.redaction import redact

FIELDS = ["input_ids", "response_mask", "rm_scores", "advantages", "old_log_probs", "ref_log_prob"]
_NOT_BY_A_WORKER = "the agent loop or a colocated model gives the reward, which cannot be asked again"
Row = Mapping[str, Any]  # of the batch: NumPy arrays by field


@dataclass(frozen=True)
class Prompt:
    uid: str
    messages: Any
    is_single_turn: bool


@dataclass
class StepSamples:
    samples: list[Trajectory] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)  # by sample: the name of what it left
    segments: list[Segment] = field(default_factory=list)  # the batch's rows
    settings: list[dict[str, Any]] = field(default_factory=list)  # that the engine was asked for
    notes: list[str] = field(default_factory=list)
    unscored: str = ""  # why the rewards cannot be scored again


class Assembler:
    def __init__(self, declared: Declaration, tokenizer: Any, encode: Callable[[Any], list[int]], metric: str) -> None:
        self._declared, self._tokenizer, self._encode, self._metric = declared, tokenizer, encode, metric

    def step(self, index: int, prompts: list[Prompt], rows: Mapping[str, Row]) -> StepSamples:
        """`rows` go by verl's keys. Within a group the samples are sorted, as chance numbers them."""
        step = StepSamples()
        for group, prompt in enumerate(prompts):
            encoded, found = self._encode(prompt.messages), []
            for key, episode in self._episodes(prompt, step):
                sample = self._sample(episode, rows.get(f"{key}_0"), encoded, prompt.is_single_turn)
                found.append((replace(sample, group=group, prompt_id=name_of(prompt.messages)), key))
            for sample, key in sorted(found, key=lambda pair: (pair[0].tokens.tolist(), pair[0].reward or 0)):
                step.keys[len(step.samples)] = key
                step.unscored = step.unscored if taps.has(f"scored-{key}") else _NOT_BY_A_WORKER
                if row := rows.get(f"{key}_0"):
                    step.segments.append(_segment(index, len(step.samples), row))
                step.samples.append(replace(sample, id=len(step.samples)))
        return step

    def _episodes(self, prompt: Prompt, step: StepSamples) -> Iterator[tuple[str, Episode]]:
        for session in range(self._declared.sampling.samples_per_prompt or 1):
            if (episode := taps.collect(f"episode-{prompt.uid}_{session}")) is None:
                raise RecorderError(
                    "a sample came by other means than verl's AgentLoopWorker, which the check follows."
                )
            if len(episode.outputs) > 1:
                raise RecorderError("the agent loop makes several rows of one episode, which the check cannot follow.")
            for call in episode.calls:
                asked = sampling_settings(call.parameters.get)
                known = {
                    f"sampling.{key}": asked[key] for key in ("temperature", "top_p", "top_k", "min_p", "other_filters")
                }
                step.settings += [known] * (known not in step.settings)
            if episode.outputs:
                yield f"{prompt.uid}_{session}", episode
            else:
                step.notes.append(f"An agent loop gave no sample, and verl went on: {redact(episode.error)[:300]}")

    def _sample(self, episode: Episode, row: Row | None, encoded: list[int], is_single_turn: bool) -> Trajectory:
        drawn = [draw(call.prompt, call.tokens, call.logprobs, None) for call in episode.calls]
        (sample,) = follow_turns([Trajectory.of(*episode.outputs[0])], drawn)
        strings = [text for call in episode.calls for text in sampling_settings(call.parameters.get)["stop_strings"]]
        sample = with_string_stops(sample, strings, self._tokenizer)
        is_stopped = self._declared.sampling.stops_at(sample, sample.prompt_length, len(sample.tokens))
        due = encoded if is_single_turn else without_doubled_start(sample.prompt.tolist(), encoded, self._tokenizer)
        raw = episode.extras.get(self._metric) if self._declared.data.filter_on == "raw_reward" else None
        sample = replace(
            sample,
            finish="stop" if is_stopped else "length",
            encoded_prompt=integers(due),
            raw_reward=None if raw is None else float(raw),
        )
        if row is None:
            reward = None if episode.error or episode.reward is None else float(np.float32(episode.reward))
            error, is_spare = redact(episode.error)[:300], self._declared.data.drops_flat_groups
            return replace(sample, reward=reward, reference_gaps=floats([]), error=error, is_spare=is_spare)
        kept = row["response_mask"].astype(bool)
        if self._declared.objective.kl_in_reward and "ref_log_prob" in row:
            sample = replace(sample, reference_gaps=floats(row["old_log_probs"] - row["ref_log_prob"])[kept])
        advantages = advantage_fields(row["advantages"][kept])
        if kept.sum() != len(sample.sampled):
            advantages["token_advantages"] = None
        return replace(sample, reward=float(row["rm_scores"].sum()), **advantages)


def _segment(rollout: int, sample: int, row: Row) -> Segment:
    """The pass that gave the old log-probabilities stands for the trainer's."""
    kept = np.flatnonzero(row["response_mask"])
    trained = integers(kept + len(row["input_ids"]) - len(row["response_mask"]))
    values = {"logprobs": floats(row["old_log_probs"][kept]), **advantage_fields(row["advantages"][kept])}
    return Segment(rollout, sample, integers(row["input_ids"]), trained, row=sample, **values)
