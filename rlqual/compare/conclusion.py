"""What the table of differences shows, as a verdict and in words."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from rlqual.compare.runs import Run
from rlqual.compare.table import Group, Kind, Row

# Settings from which a trainer works out its counts of batches and steps.
_SHAPES_FACTS = re.compile(r"batch_size$|epochs$|_steps$|train_(?:files|data)$|max_prompt_length$|^prompts_per_step$")


class Verdict(StrEnum):
    CONTROLLED = "controlled"
    CONFOUNDED = "confounded"
    INCONCLUSIVE = "inconclusive"


@dataclass
class Pair:
    a: Run
    b: Run
    differences: list[str] = field(default_factory=list)  # keys that are not known to be equal
    fact_differences: list[str] = field(default_factory=list)
    intended: list[str] = field(default_factory=list)
    confounding: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        if self.confounding:
            return Verdict.CONFOUNDED
        complete = self.a.launch.whole and self.b.launch.whole and self.a.family == self.b.family
        return Verdict.CONTROLLED if complete and not self.unknown else Verdict.INCONCLUSIVE


@dataclass
class Conclusion:
    verdict: Verdict
    matched: list[Run]  # the most launches that differ only as intended
    confounded: list[Run]  # against those
    undecided: list[Run]
    sentences: list[str]


def pair(table: Sequence[Row], a: Run, b: Run) -> Pair:
    result = Pair(a, b)
    for row in table:
        one, other = row.cells.get(a), row.cells.get(b)
        if not one or not other:
            continue
        known = one.known and other.known
        if (known and one.identity == other.identity) or (row.kind is Kind.FACT and not known):
            continue
        (result.fact_differences if row.kind is Kind.FACT else result.differences).append(row.key)
        if row.group is Group.LABEL:
            continue
        if not known:
            result.unknown.append(row.key)
        elif row.group is Group.INTENDED:
            result.intended.append(row.key)
        else:
            result.confounding.append(row.key)
    return result


def excuse_derived_facts(table: Sequence[Row]) -> None:
    """A dataloader's length follows an intended batch size. It confounds only where that does not account for it."""
    causes = [row for row in table if row.group is Group.INTENDED and _SHAPES_FACTS.search(row.key)]
    for row in table:
        if row.kind is Kind.FACT and row.group is Group.CONFOUNDING:
            known = [(run, cell) for run, cell in row.cells.items() if cell.known]
            inputs = [tuple(c.cells[run].identity for c in causes if run in c.cells) for run, _ in known]
            if len(set(inputs)) == len({(given, cell.value) for given, (_, cell) in zip(inputs, known, strict=True)}):
                row.group = Group.INTENDED


def conclude(runs: Sequence[Run], table: Sequence[Row], intended: Sequence[str]) -> Conclusion:
    reference = _reference(runs, table)
    pairs = [pair(table, reference, run) for run in runs if run is not reference]
    controlled = [each for each in pairs if each.verdict is Verdict.CONTROLLED]
    confounded = [each for each in pairs if each.verdict is Verdict.CONFOUNDED]
    undecided = [each for each in pairs if each.verdict is Verdict.INCONCLUSIVE]
    matched = sorted([reference, *(each.b for each in controlled)], key=runs.index)
    distinct = [run for run in matched if not run.same_as]
    confounding = [row.key for row in table if row.group is Group.CONFOUNDING]
    sentences = []
    if len(distinct) > 1:
        varied = sorted({key for each in controlled for key in each.intended})
        how = f"only as intended, in {listed(varied)}" if varied else "in no setting but labels"
        sentences.append(f"{listed(run.id for run in distinct)} differ {how}.")
    against = "those" if len(distinct) > 1 else reference.id
    for keys, subject in _alike((tuple(each.confounding), each.b.id) for each in confounded):
        sentences.append(f"{subject} confounded against {against} by {listed(keys)}.")
    for reason, subject in _alike((_why_undecided(each), each.b.id) for each in undecided):
        sentences.append(f"{subject} not shown to match {against}: {reason}.")
    if elsewhere := sorted(set(confounding) - {key for each in pairs for key in each.confounding}):
        sentences.append(f"The other launches differ among themselves in {listed(elsewhere)}.")
    for run in runs:
        if run.same_as:
            sentences.append(f"{run.id} is the same launch as {run.same_as.id}: one run, not two that agree.")
    alone = sum(not run.same_as for run in runs) < 2
    if alone:
        sentences.append("There is only one launch, and nothing to compare it with.")
    elif intended and not any(row.group is Group.INTENDED and row.conflicting for row in table):
        sentences.append(f"No difference shows in {listed(intended)}, where one was intended.")
    verdict = Verdict.INCONCLUSIVE if alone or undecided else Verdict.CONTROLLED
    if confounding:
        verdict = Verdict.CONFOUNDED
    return Conclusion(verdict, matched, [each.b for each in confounded], [each.b for each in undecided], sentences)


def listed(names: Iterable[str], most: int = 8) -> str:
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _reference(runs: Sequence[Run], table: Sequence[Row]) -> Run:
    """The first of the largest set of whole configs that nothing confounds. Copies of a launch get no vote."""
    rows = [row for row in table if row.group is Group.CONFOUNDING]
    voters = [run for run in runs if run.launch.whole and not run.same_as]
    if not voters:
        return max(runs, key=lambda run: len(run.launch.config))
    marks = [tuple(row.cells[run].identity for row in rows if run in row.cells) for run in voters]
    return voters[marks.index(Counter(marks).most_common(1)[0][0])]


def _why_undecided(each: Pair) -> str:
    reasons = [f"{run.id} {_gap(run)}" for run in (each.a, each.b) if not run.launch.whole]
    if each.a.family != each.b.family and "unknown" not in (each.a.family, each.b.family):
        reasons.append("across frameworks only the settings with a common meaning can be compared")
    if each.unknown:
        reasons.append(f"unknown: {listed(each.unknown, 4)}")
    return "; ".join(reasons)


def _gap(run: Run) -> str:
    if run.launch.damage:
        return "is damaged"
    if run.launch.source == "command":
        return "shows only its command"
    return "shows only part of its config" if run.launch.config else "shows no config"


def _alike(items: Iterable[tuple[Sequence[str], str]]) -> list[tuple[Sequence[str], str]]:
    """Each finding once, with the launches that share it as a sentence's subject."""
    names: dict[Sequence[str], list[str]] = {}
    for what, name in items:
        names.setdefault(what, []).append(name)
    return [(what, f"{listed(ids)} {'is' if len(ids) == 1 else 'are'}") for what, ids in names.items()]
