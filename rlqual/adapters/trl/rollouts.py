"""Follows one generation through TRL's trainer, and turns it into samples."""

import copy
import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlqual.adapters.trl.rewards import Rewards, total_rewards
from rlqual.capture.generate_tap import Generated
from rlqual.capture.ledger import Line, assign, lines_of
from rlqual.capture.prompts import name_of
from rlqual.capture.script_phase import CheckedPhase
from rlqual.capture.tensors import from_every_rank
from rlqual.errors import RecorderError
from rlqual.evidence.records import Sample


@dataclass
class Generation:
    """One process's share. The lists are [completion]."""

    names: list[str]  # of the prompts, as the data loader gave them
    generated: Generated = field(default_factory=Generated)
    prompt_tokens: list[list[int]] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)  # from here on, as the reward functions got them
    completions: list[Any] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    rewards: Tensor | None = None  # [completion of any process, function]
    scorings: int = 0  # the lists are of the last

    def before_scoring(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> None:
        self.scorings += 1
        self.rows = copy.deepcopy([{**row, "prompt": prompt} for row, prompt in zip(inputs, prompts, strict=True)])
        self.completions = copy.deepcopy(completions)
        self.tokens = [[int(token) for token in tokens] for tokens in completion_ids_list]


def batch_tensors(batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, list[float] | None]:
    """Token ids, attention mask, loss mask and advantages, of a generation or a micro-batch."""
    input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    attention_mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
    advantages = batch["advantages"]
    per_row = advantages.flatten().tolist() if advantages.numel() == len(input_ids) else None
    return input_ids, attention_mask, batch["completion_mask"] * batch.get("tool_mask", 1), per_row


def record(
    phase: CheckedPhase, generation: Generation, batch: dict[str, Any], rewards: Rewards, trainer: Any, tokenizer: Any
) -> None:
    """`batch` is what the generation came to. A subclass may have reordered or changed its rows."""
    samples = _samples(phase, generation, trainer.args)
    stops = phase.declared.sampling.stop_tokens or []
    samples = [
        dataclasses.replace(
            sample,
            finish="stop" if sample.tokens and sample.tokens[-1] in stops else "length",
            text=tokenizer.decode(sample.tokens, skip_special_tokens=True),
            pieces=tokenizer.batch_decode([[token] for token in sample.tokens]),
            second_hand=sample.second_hand or not generation.generated.drawn,
            prompt_text=tokenizer.decode(sample.prompt_tokens),
        )
        for sample in generation.generated.as_drawn(samples)
    ]
    lines = lines_of(*batch_tensors(batch))
    known = {sample.id: Line.of(sample, phase.declared.objective.mask_truncated) for sample in samples}
    if generation.scorings > 1 and not all(any(line.begins_like(own) for own in known.values()) for line in lines):
        raise RecorderError(
            "the trainer puts one batch together from several generations, as dynamic sampling does, which the check "
            "cannot follow. Record such a trainer with rlqual.recorder."
        )
    line_of = dict(zip(assign(lines, known, Counter(), in_order=True), lines, strict=True))
    samples = [dataclasses.replace(s, advantage=line_of[s.id].advantage) if s.id in line_of else s for s in samples]

    rows = {sample.prompt_id: row["prompt"] for sample, row in zip(samples, generation.rows, strict=True)}
    phase.rollout(samples, rows, generation.generated.report)
    phase.lines = {(phase.rollouts, sample): line for sample, line in line_of.items()}
    ids = [sample.id for sample in samples]
    rewards.keep(
        phase.rollouts,
        dict(zip(ids, generation.rows, strict=True)),
        dict(zip(ids, generation.completions, strict=True)),
    )


def _samples(phase: CheckedPhase, generation: Generation, config: Any) -> list[Sample]:
    count = len(generation.tokens)
    if generation.rewards is None or len(generation.prompt_tokens) != count:
        raise RecorderError(
            "the trainer made a batch without one `_generate` and one `_calculate_rewards` over the same rows, so the "
            "check cannot follow it. Record such a trainer with rlqual.recorder."
        )
    first = sum(from_every_rank(count)[: phase.rank])
    totals = total_rewards(generation.rewards, config.reward_weights)[first : first + count]
    given = set(generation.names)
    names = [name_of(row["prompt"]) for row in generation.rows]
    if len(generation.names) == count:  # a prompt that a subclass rewrote keeps its row's name
        names = [name if name in given else own for name, own in zip(names, generation.names, strict=True)]
    return [
        Sample(
            id=first + at,
            group=(first + at) // config.num_generations,
            prompt_id=names[at],
            prompt_tokens=generation.prompt_tokens[at],
            tokens=generation.tokens[at],
            reward=totals[at],
        )
        for at in range(count)
    ]
