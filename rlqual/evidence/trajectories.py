"""A trajectory as the sampler drew it, and as the loss saw it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlqual.evidence.arrays import Floats, Integers, floats, integers

FINISH_REASONS = ("stop", "length", "abort")


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One sample, flat: its prompt, and a completion of one or more sampled spans with tool results between them."""

    tokens: Integers  # with the end token
    prompt_length: int
    sampled: Integers  # the positions in `tokens` that the policy drew; the other per-token arrays follow it
    logprobs: Floats | None = None  # the sampler's, after temperature and filter
    finish: str = "stop"
    id: int = 0  # unique within its rollout, over all workers
    group: int = 0  # likewise; groups are numbered in the order that their prompts were drawn
    prompt_id: str = ""
    reward: float | None = None  # after shaping; None is unscored
    raw_reward: float | None = None  # before shaping
    rewards: dict[str, float | None] | None = None  # by function, before their weights
    advantage: float | None = None  # where it varies along the tokens, the largest in size
    token_advantages: Floats | None = None  # only where it varies
    stream: int | None = None  # the seed of its random stream
    epoch: int | None = None
    episode: int | None = None  # samples that share one are parts of a single attempt
    text: str | None = None  # of the completion
    prompt_text: str | None = None
    candidate_ids: Integers | None = None  # [sampled, candidate]: the likeliest, or a filter's support; -1 is unused
    candidate_logprobs: Floats | None = None  # -inf in unused slots
    second_hand: bool = False  # the draw itself was not seen, so the tokens are the trainer's own copy
    error: str = ""  # that its reward raised, whereupon the trainer dropped it
    is_spare: bool = False  # dynamic sampling left it out of the batch, as flat or as one too many
    string_stops: Integers | None = None  # the positions in `tokens` at which a span's text first holds a stop string
    encoded_prompt: Integers | None = None  # by other means than the trainer's, where its row alone does not tell it
    reference_gaps: Floats | None = None  # its log-probabilities less the KL reference's, for a KL in the reward

    @classmethod
    def of(cls, prompt: Any, completion: Any, mask: Any = None, logprobs: Any = None, **fields: Any) -> "Trajectory":
        """`mask` is true where the policy drew the completion's token. It and `logprobs` follow the completion."""
        drawn = np.arange(len(completion)) if mask is None else np.flatnonzero(mask)
        tokens = np.concatenate([integers(prompt), integers(completion)])
        own = None if logprobs is None else floats(logprobs)[drawn]
        return cls(tokens, len(prompt), integers(drawn + len(prompt)), own, **fields)

    @property
    def prompt(self) -> Integers:
        return self.tokens[: self.prompt_length]

    @property
    def completion(self) -> Integers:
        return self.tokens[self.prompt_length :]

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each run of sampled tokens starts and ends in `tokens`."""
        runs = np.split(self.sampled, np.flatnonzero(np.diff(self.sampled) != 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


@dataclass(frozen=True, eq=False)
class Segment:
    """The stretch of a micro-batch's row that holds one trajectory. A packed row has several."""

    rollout: int
    sample: int  # the trajectory's id
    tokens: Integers  # without the padding that the attention mask hides
    trained: Integers  # the positions in `tokens` that the loss keeps as targets; the other per-token arrays follow it
    micro_batch: int = 0  # within this worker and update
    row: int = 0
    column: int = 0  # at which it starts
    packed_after: int = 0  # the trajectories before it in its row
    unattended: Integers | None = None  # positions in `tokens` that the attention mask hides all the same
    advantage: float | None = None  # as in `Trajectory`
    token_advantages: Floats | None = None
    logprobs: Floats | None = None  # of the last loop
    old_logprobs: Floats | None = None
    ref_logprobs: Floats | None = None
    slopes: Floats | None = None  # [loop, trained]: d loss / d logprob, as the backward pass had it
    entropies: Floats | None = None  # only for an entropy mask
    entropy_cutoff: float | None = None  # not recorded, but worked out over all workers

    def offsets_in(self, sample: Trajectory | None) -> Integers | None:
        """Each trained token's place among the sampled ones; None unless it is that sample, and all were sampled."""
        if sample is None or not begin_alike(self.tokens, sample.tokens):
            return None
        if np.array_equal(self.trained, sample.sampled):
            return np.arange(len(self.trained))
        return np.searchsorted(sample.sampled, self.trained) if np.isin(self.trained, sample.sampled).all() else None

    def advantages(self, sample: Trajectory | None) -> Floats | None:  # [trained], in float64
        """Those that reached the loss, or else its sample's."""
        if self.token_advantages is not None:
            return self.token_advantages.astype(float)
        if self.advantage is not None:
            return np.full(len(self.trained), self.advantage)
        if sample is None or sample.advantage is None:
            return None
        if sample.token_advantages is None:
            return np.full(len(self.trained), sample.advantage)
        offsets = self.offsets_in(sample)
        return None if offsets is None else sample.token_advantages[offsets].astype(float)


def begin_alike(tokens: Integers, others: Integers) -> bool:
    """A row may be padded on the right, or trimmed where it is masked."""
    return bool(np.array_equal(tokens[: len(others)], others[: len(tokens)]))


def shared_start(tokens: Integers, others: Integers) -> int:
    return int(np.argmin(np.append(tokens[: len(others)] == others[: len(tokens)], False)))


def advantage_fields(values: Any) -> dict[str, Any]:
    """From None, one number or one for each token, the fields `advantage` and `token_advantages`."""
    if values is None or not np.size(values):
        return {"advantage": None, "token_advantages": None}
    each = np.ravel(values)
    varies = each.min() < each.max()
    return {"advantage": float(each[np.argmax(abs(each))]), "token_advantages": floats(each) if varies else None}
