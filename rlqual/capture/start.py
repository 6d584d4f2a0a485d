"""A worker's first record, which grows as the run shows what was not declared and which rows come up."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlqual.evidence.codec import write_record
from rlqual.evidence.declaration import Declaration, with_inferred
from rlqual.evidence.records import Inputs, SamplerReport, Start
from rlqual.tensors.ranks import from_every_rank

MAX_SAVED_ROWS = 100_000  # of a larger data set, the later rows are saved only as they come up


class StartRecord:
    def __init__(self, path: Path, declared: Declaration, inputs: Inputs) -> None:
        self._path, self._inputs, self.declared = path, inputs, declared
        self._facts: dict[str, Any] = {}
        rows = declared.data.prompt_ids
        self._later_rows = Counter(rows[MAX_SAVED_ROWS:] if rows else [])
        self._set_rows(rows and rows[:MAX_SAVED_ROWS])

    def save(self, **facts: Any) -> None:
        self._facts |= facts
        write_record(self._path, Start(declared=self.declared, inputs=self._inputs, **self._facts))

    def is_open(self, key: str) -> bool:
        return self.declared.omits(key) and key not in self.declared.inferred

    def infer(self, settings: Mapping[str, Any]) -> None:
        """Takes, of the settings that the run shows, those that were not declared."""
        if new := {key: value for key, value in settings.items() if self.is_open(key)}:
            self.declared = with_inferred(self.declared, new)
            self.save()

    def add_notes(self, notes: Sequence[str]) -> None:
        self.declared = replace(self.declared, notes=[*self.declared.notes, *notes])
        self.save()

    def add_absent(self, gate: str, reason: str) -> None:
        self.declared = replace(self.declared, absent={gate: reason} | self.declared.absent)
        self.save()

    def take_stops(self, calls: Sequence[SamplerReport]) -> None:
        """Where the job's own code chooses them: those that all its calls have."""
        stops: dict[str, Any] = {}
        for key in ("stop_tokens", "stop_strings"):
            if used := [call.settings[f"sampling.{key}"] for call in calls if f"sampling.{key}" in call.settings]:
                stops[key] = [stop for stop in used[0] if all(stop in own for own in used)]
        if (sampling := replace(self.declared.sampling, **stops)) != self.declared.sampling:
            self.declared = replace(self.declared, sampling=sampling)
            self.save()

    def add_prompts(self, prompt_tokens: Mapping[str, list[int]]) -> None:
        """Of a script's data set, only the prompts that come up are encoded."""
        self._inputs = replace(self._inputs, prompt_tokens={**prompt_tokens, **self._inputs.prompt_tokens})
        self.save()

    def add_rows(self, drawn: Iterable[str]) -> None:
        if self._later_rows:
            everyone = sorted(set().union(*from_every_rank(set(drawn))))
            later = [prompt for prompt in everyone for _ in range(self._later_rows.pop(prompt, 0))]
            self._set_rows([*(self.declared.data.prompt_ids or []), *later])
            self.save()

    def _set_rows(self, rows: list[str] | None) -> None:
        self.declared = replace(self.declared, data=replace(self.declared.data, prompt_ids=rows))
