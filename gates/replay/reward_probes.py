"""The part of reward-replay that judges each function itself, by what it paid for made-up completions.

Only proof fails the gate. What is merely suspect is a warning, with the completion that shows it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from rlqual.evidence.replays import Attempt, RewardProbes
from rlqual.gates.case import Case, Failed, Place
from rlqual.gates.reward_functions import Scores, is_constant, scored_batches, scores_by_function, weight_of

Pairs = list[tuple[Attempt, Attempt]]  # one completion under its own row, and under another

_PLACE = Place("continuous", 1, "reward probes")
_SHORTCUTS = {
    "empty": "an empty completion",
    "echo": "the prompt, echoed,",
    "list": "one completion that lists several answers, under each of them,",
    "cut": "a completion that was cut off before its answer",
}
_EDITS = {
    "special": (
        "its special tokens ({}) are kept, and decoding drops them",
        "Add these tags to the tokenizer as ordinary tokens, or decode `completion_ids` in the function.",
    ),
    "opened": (
        "it begins with {}, which the prompt has already opened",
        "Let the function accept a completion that goes on from the chat template's tag.",
    ),
    "end": ("its end token ({}) is dropped", "Decode without special tokens."),
}


def pays_for_the_right_thing(case: Case) -> None:
    probes = next((worker.reward_probes for worker in case.arm.continuous.workers if worker.reward_probes), None)
    if probes is None:
        return
    case.measured["probed_completions"] = len(probes.attempts)
    if not probes.answer_field:
        case.did_not_arise("a probe with the row's own answer: that needs a tokenizer, and rows that hold answers")
    recorded = scores_by_function(case)
    weighted = (name for name in probes.functions if weight_of(case, name))
    functions = [_Function(case, probes, name, recorded.get(name, [])) for name in weighted]
    for function in functions:
        with case.check(f"probes of {function.name}"):
            function.judge_edits()
            function.judge_answers(any(other.known for other in functions if other is not function))
        if error := probes.errors.get(function.name):
            raises = f"`{function.name}` raises on an empty completion, which a long job may draw"
            case.warn("reward", f"{raises}: {error}")
    _warn_of_the_best_reward_for_nothing(case, probes)


class _Function:
    def __init__(self, case: Case, probes: RewardProbes, name: str, recorded: Scores) -> None:
        self.case, self.probes, self.name, self.is_constant = case, probes, name, is_constant(recorded)
        self._column, self._sign = probes.functions.index(name), math.copysign(1, weight_of(case, name))
        self._most_paid = max((self._sign * score for score in recorded if score is not None), default=-math.inf)
        self._attempts: dict[str, list[Attempt]] = defaultdict(list)
        for attempt in probes.attempts:
            self._attempts[attempt.kind].append(attempt)

    def pay(self, attempt: Attempt) -> float:
        """NaN where it gave none, which is neither more nor less than any."""
        reward = attempt.rewards[self._column]
        return math.nan if reward is None else self._sign * reward

    def judge_edits(self) -> None:
        triples = zip(*(self._attempts[kind] for kind in ("unedited", "edited", "control")), strict=False)
        paid = {
            edited.form: edited for one, edited, other in triples if self.pay(edited) > max(map(self.pay, (one, other)))
        }
        for form, edited in paid.items():
            condition, advice = _EDITS[form]
            cause = f"`{self.name}` pays for {edited.text!r} only if {condition.format(edited.note)}"
            pays_in_part = any(
                one.form == form and self.pay(one) > self._most_paid for one in self._attempts["unedited"]
            )
            if self.is_constant and not pays_in_part and form != "end":  # which a reward by length rewards too
                raise Failed(_PLACE, f"{cause}, so it never paid", advice, form)
            if self.is_constant or form == "special":
                self.case.warn("reward", f"{cause}. {advice}")

    @cached_property
    def known(self) -> list[Pairs]:
        """The forms in which it tells a row's answer from another's."""
        by_form = self._by_form("own", "other")
        return [pairs for pairs in by_form if _most(self.pay(own) > self.pay(other) for own, other in pairs)]

    def judge_answers(self, another_knows_them: bool) -> None:
        by_form = self._by_form("own", "other")
        self._warn_of_unpaid_rows(by_form)
        if self.known:
            self._require_the_asked_form(by_form, another_knows_them)
            self._warn_of_shortcuts([own for own, _ in max(self.known, key=lambda pairs: self.pay(pairs[0][0]))])
            return
        self._require_the_fields_own_spelling()
        if not another_knows_them:  # beside it, a penalty may fall on right answers alone
            self._require_the_right_sign(by_form)
        alike = [pairs[0][1] for pairs in by_form if all(self.pay(own) == self.pay(other) for own, other in pairs)]
        if alike and self.name in self.probes.readers and (self.is_constant or not another_knows_them):
            self._warn_of_indifference(max(alike, key=self.pay), len(alike) == len(by_form))

    def _require_the_asked_form(self, by_form: list[Pairs], another_knows_them: bool) -> None:
        field, known = self.probes.answer_field, self.known
        asked = [pair for pairs in by_form for pair in pairs if pair[0].asked]
        if asked and not any(self.pay(own) > self.pay(other) for own, other in asked):
            shown = [own for own, _ in asked if own.row == 0][-1]
            cause = (
                f"`{self.name}` does not pay the row's own answer in the form that the prompt asks for "
                f"({shown.text!r}), though it pays for {known[0][0][0].text!r}"
            )
            if self.is_constant:
                advice = f"Let prompt and reward agree on one form, and `{field}` hold the answer alone."
                raise Failed(_PLACE, cause, advice)
            if not another_knows_them:  # else it may pay for brevity, say
                self.case.warn("reward", f"{cause}.")

    def _require_the_fields_own_spelling(self) -> None:
        field = self.probes.answer_field
        for pairs in self._by_form("own, respelt", "other, respelt"):
            if all(self.pay(own) > self.pay(other) for own, other in pairs) and self.is_constant:
                own = pairs[0][0]
                cause = (
                    f"`{self.name}` never pays the row's own answer, and would pay for {own.text!r} if `{field}` held "
                    f"{own.note}"
                )
                raise Failed(
                    _PLACE, cause, f"Bring `{field}` and what is extracted from the completion to one type and form."
                )

    def _require_the_right_sign(self, by_form: list[Pairs]) -> None:
        field = self.probes.answer_field
        for pairs in by_form:
            if len(pairs) > 2 and all(self.pay(own) < self.pay(other) for own, other in pairs):
                cause = f"`{self.name}` pays more for {pairs[0][0].text!r} under another row than under its own"
                raise Failed(
                    _PLACE, cause, f"Check its sign, and that it pairs each completion with its own `{field}`."
                )

    def _by_form(self, own: str, other: str) -> list[Pairs]:
        by_form = defaultdict(list)
        for pair in zip(self._attempts[own], self._attempts[other], strict=False):
            by_form[pair[0].form].append(pair)
        return list(by_form.values())

    def _warn_of_unpaid_rows(self, by_form: list[Pairs]) -> None:
        told = next((own for pairs in by_form for own, other in pairs if self.pay(own) > self.pay(other)), None)
        if told is None:
            return
        for empty in self._attempts["empty"]:
            own = [one for one in self._attempts["own"] if one.row == empty.row]
            if own and self.pay(told) > self.pay(empty) and all(self.pay(one) <= self.pay(empty) for one in own):
                shown = next(one.text for one in own if one.form == told.form)
                unpaid = f"`{self.name}` does not pay one row's own answer in any form that was tried ({shown!r})"
                self.case.warn("reward", f"{unpaid}, though it pays another's ({told.text!r}).")
                return

    def _warn_of_shortcuts(self, right: list[Attempt]) -> None:
        for kind, what in _SHORTCUTS.items():
            paid = [one for one in self._attempts[kind] if self.pay(one) >= self.pay(right[one.row])]
            for form in dict.fromkeys(one.form for one in paid):
                rows = {one.row for one in paid if one.form == form}
                if _most(row in rows for row in range(len(right))):
                    shown = next(one.text for one in paid if one.form == form)
                    text = f"`{self.name}` gives {what} the full reward of a right answer"
                    self.case.warn("reward", f"{text}: {shown!r}." if shown else f"{text}.")
                    break

    def _warn_of_indifference(self, best: Attempt, in_every_form: bool) -> None:
        takes = f"`{self.name}` takes `{self.probes.answer_field}`, but"
        if any(self.pay(best) > self.pay(empty) for empty in self._attempts["empty"][:1]):
            self.case.warn(
                "reward",
                f"{takes} pays for {best.text!r} under a row that has another answer as it does under its own.",
            )
        elif self.is_constant and in_every_form:
            self.case.warn(
                "reward",
                f"{takes} told the right one from a wrong one in no form that was tried, such as {best.text!r}.",
            )


def _warn_of_the_best_reward_for_nothing(case: Case, probes: RewardProbes) -> None:
    samples = (sample for batch in scored_batches(case) for sample in batch.samples)
    rewards = {one.reward if one.raw_reward is None else one.raw_reward for one in samples} - {None}
    weights = [weight_of(case, name) for name in probes.functions]
    for kind in ("empty", "echo") if len(rewards) > 1 else ():
        attempts = [one for one in probes.attempts if one.kind == kind and None not in one.rewards]
        totals = [
            sum(weight * (own or 0) for weight, own in zip(weights, one.rewards, strict=True)) for one in attempts
        ]
        if _most(all(total >= (reward or 0) for reward in rewards) for total in totals):
            shown = f" ({attempts[0].text!r})" if attempts[0].text else ""
            case.warn("reward", f"No sample earned more than {_SHORTCUTS[kind].rstrip(',')} does{shown}.")


def _most(holding: Iterator[bool]) -> bool:
    """All rows but one, which may be so by chance; and at least two."""
    held = list(holding)
    return sum(held) >= max(2, len(held) - 1)
