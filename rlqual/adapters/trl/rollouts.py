"""One generation on its way through TRL's trainer, and the batches that are made of it."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.adapters.trl.limits import NO_IMAGES, is_single_turn
from rlqual.adapters.trl.rewards import Rewards
from rlqual.capture.door import Capture
from rlqual.capture.generate_tap import Generated
from rlqual.capture.ledger import as_segment, pair_up
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.prompts import name_of, undisturbed_generators
from rlqual.capture.turns import follow_turns, with_string_stops, without_doubled_start
from rlqual.errors import RecorderError
from rlqual.evidence.arrays import floats, integers
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.trajectories import Segment, Trajectory, begin_alike
from rlqual.tensors.ranks import from_every_rank

# RLOO keeps one sum for each row. Under these keys the tokens' own values travel with its batch.
_OLD, _REFERENCE = "rlqual_old_logps", "rlqual_ref_logps"
_OWN_PROMPTS = "`rollout_func` builds its own prompts, so they are held to what the sampler got, and not to their rows."


@dataclass
class RolloutTrace:
    """What the hooks saw of one process's share of a generation. The lists are [completion]."""

    names: list[str]  # of the prompts, as the data loader gave them
    generated: Generated = field(default_factory=Generated)
    prompt_tokens: list[list[int]] | None = None  # as `_generate` returned them, which TRL 0.19 lacks
    scored: list[Tensor] = field(default_factory=list)  # RLOO's old log-probabilities, and then the reference's
    rows: list[dict[str, Any]] = field(default_factory=list)  # from here on, as the reward functions got them
    completions: list[Any] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    rewards: Tensor | None = None  # [completion of any process, function]
    scorings: int = 0  # the lists are of the last
    flattened: bool = False

    def before_scoring(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> None:
        self.scorings += 1
        self.rows = copy.deepcopy([{**row, "prompt": prompt} for row, prompt in zip(inputs, prompts, strict=True)])
        self.completions = copy.deepcopy(completions)
        self.tokens = [[int(token) for token in tokens] for tokens in completion_ids_list]

    def keep_environments(self, environments: list[Any]) -> bool:
        """Rewards read them, and the next generation resets them. False if they cannot be copied."""
        try:
            copies = copy.deepcopy(environments)
        except Exception:  # the user's objects, which may hold a socket or a lock
            return False
        for row, environment in zip(self.rows, copies, strict=True):
            row["environments"] = environment
        return True


def micro_batch(batch: dict[str, Any], logprobs: Tensor | None = None, entropies: Tensor | None = None) -> MicroBatch:
    """Of a whole generation, or of the part that the loss gets."""
    loss_mask, advantages = batch["completion_mask"] * batch.get("tool_mask", 1), batch["advantages"]
    if advantages.numel() == len(loss_mask):
        advantages = advantages.flatten()
    return MicroBatch(
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
        loss_mask,
        logprobs,
        attention_mask=torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
        advantages=advantages,
        old_logprobs=batch.get(_OLD, batch.get("old_per_token_logps")),
        ref_logprobs=batch.get(_REFERENCE, batch.get("ref_per_token_logps")),
        entropies=entropies,
    )


def record(
    capture: Capture,
    trace: RolloutTrace,
    batch: dict[str, Any],
    rewards: Rewards,
    trainer: Any,
    encode: Callable[..., list[int]],
) -> None:
    """`batch` is what the generation came to. A subclass may have reordered or changed its rows."""
    if "pixel_values" in batch:  # from a message, a tool or an environment
        raise RecorderError(NO_IMAGES)
    if getattr(trainer, "rollout_func", None) and trace.generated.report:
        capture.start.take_stops(trace.generated.report.calls)
    declared, index = capture.declared, capture.ledger.last_rollout + 1
    samples, segments = _samples(capture.rank, trace, batch, trainer.args, rewards), micro_batch(batch).segments()
    if is_single_turn(trainer) and not trainer.args.use_vllm:
        drawn = trace.generated.as_drawn(samples, declared.sampling)
        samples = [replace(one, second_hand=one.second_hand or not trace.generated.drawn) for one in drawn]
    else:
        samples = _by_turns(samples, segments, batch, trace.generated, declared)
    samples = [_finished(sample, declared, rewards.tokenizer) for sample in samples]

    pairs = _paired(segments, samples, declared)
    if trace.scorings > 1 and not all(is_same for _, is_same in pairs):
        raise RecorderError(
            "the trainer puts one batch together from several generations, as dynamic sampling does, which the check "
            "cannot follow. Record such a trainer with rlqual.recorder."
        )
    if "old_logps" in batch:
        samples = _with_token_scores(samples, trace.scored, batch, [at for at, _ in pairs], declared)
    made = {at: replace(one, rollout=index, sample=at) for (at, _), one in zip(pairs, segments, strict=True)}
    samples = [_with_advantage(sample, made.get(sample.id)) for sample in samples]

    rows = {sample.prompt_id: row["prompt"] for sample, row in zip(samples, trace.rows, strict=True)}
    if not is_single_turn(trainer):
        samples, rows = _with_encoded_prompts(capture, samples, trace.rows, trainer, encode), {}
    capture.rollout(samples, trace.generated.report, rows=rows, index=index, flattened=trace.flattened)
    capture.ledger.expected |= {(index, number): segment for number, segment in made.items()}
    ids = [sample.id for sample in samples]
    rewards.keep(index, dict(zip(ids, trace.rows, strict=True)), dict(zip(ids, trace.completions, strict=True)))


def _paired(segments: list[Segment], samples: list[Trajectory], declared: Declaration) -> list[tuple[int, bool]]:
    return pair_up(segments, [as_segment(one, 0, one.id, declared.objective.mask_truncated) for one in samples])


def _finished(sample: Trajectory, declared: Declaration, tokenizer: Any) -> Trajectory:
    sample = with_string_stops(sample, declared.sampling.stop_strings, tokenizer)
    sample = sample if declared.objective.renormalised else replace(sample, candidate_ids=None)
    is_stopped = declared.sampling.stops_at(sample, sample.prompt_length, len(sample.tokens))
    return replace(sample, finish="stop" if is_stopped else "length")


def _by_turns(
    samples: list[Trajectory], segments: list[Segment], batch: dict[str, Any], seen: Generated, declared: Declaration
) -> list[Trajectory]:
    """The batch's log-probabilities are judged if the loss reads them, or if the draws were not seen."""
    row_of = {at: row for row, (at, _) in enumerate(_paired(segments, samples, declared))}
    claimed = []
    for sample in samples:
        segment = segments[row_of[sample.id]] if sample.id in row_of else None
        if segment and begin_alike(segment.tokens, sample.tokens) and len(segment.trained):
            sample = replace(sample, sampled=np.intersect1d(sample.sampled, segment.trained))
        claimed.append(sample)
    objective, given = declared.objective, batch.get("sampling_per_token_logps")
    is_read = objective.importance != "none" or objective.off_policy_threshold is not None
    followed = follow_turns(claimed, seen.drawn)
    for at, (sample, own) in enumerate(zip(followed, claimed, strict=True)):
        is_due = given is not None and sample.id in row_of and (is_read or sample.logprobs is None)
        if is_due and np.array_equal(sample.tokens, own.tokens) and len(given[0]) >= len(sample.completion):  # type: ignore[index]
            values = floats(given[row_of[sample.id]].tolist())  # type: ignore[index]
            followed[at] = replace(sample, logprobs=values[sample.sampled - sample.prompt_length])
    return followed


def _with_token_scores(
    samples: list[Trajectory], scored: list[Tensor], batch: dict[str, Any], ids: list[int], declared: Declaration
) -> list[Trajectory]:
    """`scored` is in the order of the samples, and `ids` in that of the batch."""
    if not scored or scored[0].shape != batch["completion_mask"].shape:
        return samples
    places = [at - samples[0].id for at in ids]
    batch |= {key: values[places] for key, values in zip((_OLD, _REFERENCE), scored, strict=False)}
    if len(scored) < 2:
        return samples
    gaps, masked = floats((scored[0] - scored[1]).tolist()), declared.objective.mask_truncated
    counted = (as_segment(one, 0, one.id, masked).trained - one.prompt_length for one in samples)
    return [replace(one, reference_gaps=own[kept]) for one, own, kept in zip(samples, gaps, counted, strict=True)]


def _with_encoded_prompts(
    capture: Capture,
    samples: list[Trajectory],
    rows: list[dict[str, Any]],
    trainer: Any,
    encode: Callable[..., list[int]],
) -> list[Trajectory]:
    """An environment may add to a row's prompt, and otherwise each time."""
    with undisturbed_generators():
        encoded = [encode(row["prompt"], row.get("environment")) for row in rows]
    if getattr(trainer, "rollout_func", None):
        given = [sample.prompt.tolist() for sample in samples]
        if given != encoded and _OWN_PROMPTS not in capture.declared.notes:
            capture.start.add_notes([_OWN_PROMPTS])
        encoded = [without_doubled_start(*pair, trainer.processing_class) for pair in zip(given, encoded, strict=True)]
    return [replace(sample, encoded_prompt=integers(own)) for sample, own in zip(samples, encoded, strict=True)]


def _with_advantage(sample: Trajectory, segment: Segment | None) -> Trajectory:
    if segment is None:
        return sample
    if segment.token_advantages is None:
        return replace(sample, advantage=segment.advantage)
    if np.array_equal(segment.trained, sample.sampled):
        return replace(sample, advantage=segment.advantage, token_advantages=segment.token_advantages)
    return sample


def _samples(rank: int, trace: RolloutTrace, batch: dict[str, Any], config: Any, rewards: Rewards) -> list[Trajectory]:
    count, prompts = len(trace.tokens), trace.prompt_tokens
    if prompts is None:
        prompts = [
            ids[kept.bool()].tolist() for ids, kept in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        ]
    if trace.rewards is None or len(prompts) != count:
        raise RecorderError(
            "the trainer made a batch without one generation and one `_calculate_rewards` over the same rows, so the "
            "check cannot follow it. Record such a trainer with rlqual.recorder."
        )
    first = sum(from_every_rank(count)[:rank])
    totals = rewards.totals(trace.rewards)[first : first + count]
    by_function = [[None if math.isnan(own) else own for own in row] for row in trace.rewards[first:].tolist()]
    given, is_clipped = set(trace.names), getattr(config, "reward_clip_range", None)
    names = [name_of(row["prompt"]) for row in trace.rows]
    if len(trace.names) == count:  # a prompt that a subclass rewrote keeps its row's name
        names = [name if name in given else own for name, own in zip(names, trace.names, strict=True)]
    return [
        Trajectory.of(
            prompts[at],
            trace.tokens[at],
            id=first + at,
            group=(first + at) // config.num_generations,
            prompt_id=names[at],
            reward=totals[at][1],
            raw_reward=totals[at][0] if is_clipped else None,
            rewards=dict(zip(rewards.functions, by_function[at], strict=False)),
        )
        for at in range(count)
    ]
