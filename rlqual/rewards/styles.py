"""What a reward is given, and how: once a batch as in TRL, or once a completion as in verl."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rlqual.errors import InputError

_TRL_NAMES = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"})
_VERL_NAMES = frozenset({"data_source", "solution_str", "ground_truth", "extra_info"})
_SIGNATURES = (
    "Write it as for TRL, `f(prompts, completions, completion_ids, **row_fields)`, "
    "or as for verl, `compute_score(data_source, solution_str, ground_truth, extra_info)`."
)


@dataclass(frozen=True)
class Completion:
    """One sampled response, with the prompt and the other fields of its row."""

    prompt: str | list[dict[str, str]]
    text: str
    token_ids: list[int]
    fields: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False


class Style:
    """Reads a function's signature, and builds the keyword arguments of its calls."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise InputError(f"reward {name}: its signature cannot be read. {_SIGNATURES}") from None
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._names = {each.name for each in named}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        required = {each.name for each in named if each.default is each.empty}
        self.per_completion = "solution_str" in self._names
        if not self.per_completion and not self._names & {"completions", "completion_ids"} and not self._takes_any:
            raise InputError(f"reward {name}: it takes neither `completions` nor `solution_str`. {_SIGNATURES}")
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise InputError(f"reward {name}: arguments are passed by name, so none can be positional-only.")
        fields = required - (_VERL_NAMES if self.per_completion else _TRL_NAMES)
        if self.per_completion and "ground_truth" in required:
            fields.add("answer")
        self.required_fields = frozenset(fields)

    def calls(self, completions: Sequence[Completion]) -> list[dict[str, Any]]:
        """Copies, so that a function which edits its arguments cannot change the packet or the evidence."""
        offers = map(self._as_for_verl, completions) if self.per_completion else [self._as_for_trl(completions)]
        return [
            {name: copy.deepcopy(value) for name, value in offer.items() if self._takes_any or name in self._names}
            for offer in offers
        ]

    def _as_for_verl(self, completion: Completion) -> dict[str, Any]:
        fields = completion.fields
        return {name: fields[name] for name in self._names & fields.keys()} | {
            "data_source": fields.get("data_source"),
            "solution_str": completion.text,
            "ground_truth": fields.get("answer"),
            "extra_info": fields.get("extra_info") or fields,
        }

    def _as_for_trl(self, completions: Sequence[Completion]) -> dict[str, Any]:
        columns = sorted({name for completion in completions for name in completion.fields})
        return {name: [completion.fields.get(name) for completion in completions] for name in columns} | {
            "prompts": [completion.prompt for completion in completions],
            "completions": [
                each.text if isinstance(each.prompt, str) else [{"role": "assistant", "content": each.text}]
                for each in completions
            ],
            "completion_ids": [list(completion.token_ids) for completion in completions],
            "trainer_state": SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
            "log_extra": _discard,
            "log_metric": _discard,
        }


def _discard(*arguments: object, **keywords: object) -> None:
    """Stands where TRL passes its logging callbacks."""
