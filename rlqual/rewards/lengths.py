"""Lengths of a response, counted on the token ids that the policy generated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Lengths:
    reasoning: int
    answer: int
    generated: int

    @property
    def total(self) -> int:
        """Less than `generated` by the tokens that end the reasoning."""
        return self.reasoning + self.answer


def count_lengths(turns: Iterable[Sequence[int]], reasoning_end_token_id: int | None) -> Lengths:
    """`turns` are the policy's own turns: no prompt, history or tool output. Unfinished reasoning counts in full."""
    reasoning = answer = generated = 0
    for turn in turns:
        generated += len(turn)
        end = turn.index(reasoning_end_token_id) if reasoning_end_token_id in turn else len(turn)
        reasoning += end
        answer += len(turn[end + 1 :])
    return Lengths(reasoning, answer, generated)
