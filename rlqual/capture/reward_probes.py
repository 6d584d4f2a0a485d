"""Scores made-up completions under a few real rows. Each function gets at most six batches."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import nn

from rlqual.capture import answers
from rlqual.capture.answers import SLOT
from rlqual.capture.rewards import Candidate, Scorer, Scores, is_the_rewards_error
from rlqual.evidence.replays import Attempt, RewardProbes
from rlqual.evidence.trajectories import Trajectory
from rlqual.redaction import redact

ROWS = 4
SPECIAL_SAMPLES, EDITED_SAMPLES = 64, 8
_SHOWN = 300  # characters of a completion

Probe = tuple[Attempt, Candidate]
Edit = tuple[Candidate, Candidate, Candidate, str]  # unedited, edited, control; and what the edit concerns


def probe_rewards(scorer: Scorer, rollouts: Mapping[int, Sequence[Trajectory]], stops: list[int]) -> RewardProbes:
    drawn = [Candidate.of(index, sample) for index, samples in rollouts.items() for sample in samples]
    maker = _Maker(scorer, drawn, stops)
    # What a model makes of a made-up text proves nothing about it.
    functions = {name: own for name, own in scorer.functions.items() if not isinstance(own, nn.Module)}
    attempts: list[Attempt] = []
    errors: dict[str, str] = {}
    calls = maker.answers(), maker.other_spellings(), maker.empty(), maker.shortcuts(), maker.edits()
    for probes in filter(None, map(list, calls if functions else ())):
        columns: list[Scores] = []
        for name in functions:
            try:
                columns.append(scorer.score(name, [candidate for _, candidate in probes]))
            except Exception as error:  # the user's code, on a completion that it may never have met
                if not is_the_rewards_error(error):
                    raise
                columns.append([None] * len(probes))
                if probes[0][0].kind == "empty":
                    with suppress(Exception):  # then it only refuses a batch of this size
                        scorer.score(name, drawn[: len(probes)])
                        errors[name] = redact(f"{type(error).__name__}: {error}")[:_SHOWN]
        attempts += [replace(one, rewards=list(own)) for (one, _), *own in zip(probes, *columns, strict=True)]
    readers = [name for name, function in functions.items() if _names(function, maker.field)]
    return RewardProbes(list(functions), attempts, maker.field, readers, errors)


class _Maker:
    def __init__(self, scorer: Scorer, drawn: list[Candidate], stops: list[int]) -> None:
        self._tokenizer, self._drawn, self._stops = scorer.tokenizer, drawn, stops
        by_prompt = {one.sample.prompt_id: one for one in drawn}.values()
        rows = [(one, scorer.row(one.rollout, one.sample)) for one in by_prompt]
        answered = {found[2]: (one, row, found) for one, row in rows if (found := answers.answer_of(row))}
        self._answered = list(answered.values())[:ROWS] if len(answered) > 1 and self._tokenizer else []
        self._rows = [(one, row) for one, row, _ in self._answered] or rows[:ROWS]
        self.field = self._answered[0][2][0] if self._answered else ""
        self._finals = [final for _, _, (_, _, final) in self._answered]
        self._forms = answers.forms_for([self._prompt(*row) for row in self._rows]) if self._tokenizer and rows else {}

    def answers(self) -> Iterator[Probe]:
        """Each text is scored under its own row, and under the next."""
        for at, (_, _, (_, value, final)) in enumerate(self._answered):
            texts = {form: form.replace(SLOT, final) for form in self._forms} | {"": str(value)}
            for form, text in texts.items():
                yield self._probe("own", at, text, form)
                yield self._probe("other", at, text, form, under=at + 1)

    def other_spellings(self) -> Iterator[Probe]:
        """As `answers`, had the field held only the final answer, as text or as a number."""
        spellings = [answers.other_spellings(value, final) for _, _, (_, value, final) in self._answered]
        values = [value for _, _, (_, value, _) in self._answered]
        which = next((at for at in (0, 1) if [own[at] for own in spellings] != values), None)
        for at, final in enumerate(self._finals if which is not None else []):
            for form in self._forms:
                for kind, under in (("own, respelt", at), ("other, respelt", (at + 1) % len(values))):
                    attempt, candidate = self._probe(kind, at, form.replace(SLOT, final), form, under)
                    spelling = spellings[under][which or 0]
                    yield replace(attempt, note=repr(spelling)), replace(candidate, changes={self.field: spelling})

    def empty(self) -> Iterator[Probe]:
        for at, (one, _) in enumerate(self._rows if self._stops or self._tokenizer else []):
            yield Attempt("empty", at, ""), replace(one, tokens=self._stops[:1], text="", truncated=False)

    def shortcuts(self) -> Iterator[Probe]:
        for at, (one, row) in enumerate(self._rows):
            if self._tokenizer:
                yield self._probe("echo", at, self._prompt(one, row))
            else:
                echo = one.sample.prompt.tolist()
                yield Attempt("echo", at, str(echo)[:_SHOWN]), replace(one, tokens=echo + self._stops[:1])
        for at, final in enumerate(self._finals):
            for form in self._forms:
                yield self._probe("list", at, form.replace(SLOT, " or ".join(self._finals)), form)
            if any(self._forms.values()):
                attempt, candidate = self._probe("cut", at, f"It could be {final}, but first I have to check whether")
                yield (
                    attempt,
                    replace(candidate, tokens=candidate.tokens[: -1 if self._stops else None], truncated=True),
                )

    def edits(self) -> Iterator[Probe]:
        """Completions as they are, with one edit, and with another edit of the same size."""
        if self._tokenizer and self._rows:
            edits = {"special": self._with_special_tokens(), "opened": self._reopened(), "end": self._without_end()}
            for form, found in edits.items():
                for at, (one, edited, control, note) in enumerate(found):
                    yield Attempt("unedited", at, "", form), one
                    yield Attempt("edited", at, redact(edited.text or "")[:_SHOWN], form, note=note), edited
                    yield Attempt("control", at, "", form), control

    def _reopened(self) -> Iterator[Edit]:
        """With the tag that a chat template has opened for it."""
        one, decode = self._rows[0][0], self._tokenizer.decode
        if opened := re.search(r"<(\w{1,30})>\s*\Z", decode(one.sample.prompt.tolist())):
            made = f"{answers.REASONING}\n</{opened[1]}>\n\n<answer>\n{[*self._finals, '1'][0]}\n</answer>"
            drawn = (decode(own.tokens, skip_special_tokens=True) for own in self._drawn[:EDITED_SAMPLES])
            for text in (*drawn, made, made.replace("\n\n", "\n")):
                starts = "", opened[0], "x" * len(opened[0])
                as_it_is, edited, control = (self._with_text(one, start + text) for start in starts)
                yield as_it_is, edited, control, opened[0].strip()

    def _without_end(self) -> Iterator[Edit]:
        ended = (one for one in self._drawn if len(one.tokens) > 1 and one.tokens[-1] in self._stops)
        for one in islice(ended, EDITED_SAMPLES):
            text, end = (self._tokenizer.decode(part) for part in (one.tokens[:-1], one.tokens[-1:]))
            if text == self._tokenizer.decode(one.tokens[:-1], skip_special_tokens=True):
                yield one, replace(one, tokens=one.tokens[:-1], text=text), replace(one, tokens=one.tokens[1:]), end

    def _with_special_tokens(self) -> Iterator[Edit]:
        tokenizer = self._tokenizer
        added = {
            at: str(token) for at, token in getattr(tokenizer, "added_tokens_decoder", {}).items() if token.special
        }
        framing = {*self._stops, *(getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))}
        special = {at: text for at, text in added.items() if at not in framing}
        pairs = answers.paired_tags(" ".join(special.values()))[:4]
        forms = [form for form, asked in self._forms.items() if asked] + [answers.tagged(pairs, SLOT)]
        made = (
            tokenizer.encode(form.replace(SLOT, [*self._finals, "1"][0]), add_special_tokens=False) for form in forms
        )
        candidates = [replace(self._rows[0][0], tokens=tokens + self._stops[:1], truncated=False) for tokens in made]
        holding = [one for one in (*self._drawn, *candidates) if special.keys() & set(one.tokens)]
        for one in holding[-SPECIAL_SAMPLES:]:
            kept = tokenizer.decode([token for token in one.tokens if token not in framing], skip_special_tokens=False)
            names = sorted({special[token] for token in one.tokens if token in special})
            filled = re.sub("|".join(map(re.escape, names)), lambda found: "x" * len(found[0]), kept)
            yield one, self._with_text(one, kept), self._with_text(one, filled), " ".join(names)

    def _prompt(self, one: Candidate, row: Any) -> str:
        return answers.prompt_text(row) or self._tokenizer.decode(one.sample.prompt.tolist(), skip_special_tokens=True)

    def _probe(self, kind: str, at: int, text: str, form: str = "", under: int | None = None) -> Probe:
        one, _ = self._rows[(at if under is None else under) % len(self._rows)]
        attempt = Attempt(kind, at, redact(text)[:_SHOWN], form.replace(SLOT, "ANSWER"), self._forms.get(form, False))
        return attempt, self._with_text(one, text)

    def _with_text(self, one: Candidate, text: str) -> Candidate:
        """Its tokens keep that text, even for a function that decodes them without special tokens."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return replace(one, tokens=[*tokens, *self._stops[:1]], text=text, truncated=False)


def _names(function: Any, field: str) -> bool:
    with suppress(TypeError, ValueError):
        return bool(field) and not {field, "ground_truth"}.isdisjoint(inspect.signature(function).parameters)
    return False
