"""Every faulty job is caught and named beside a twin that qualifies, and every healthy job qualifies."""

import dataclasses
import re

import pytest

from rlqual.faults.catalogue import catalogue
from rlqual.faults.trials import Finding, Trial, results
from rlqual.gates.table import GATE_NAMES
from tests.support.marks import long_but

# What a listed gate's cause must say, or the warning.
CAUSES = {
    "think-tag-prefilled": "`think_format_reward`.*<think>",
    "solution-as-answer": "`accuracy` never pays the row's own answer.*if `answer` held",
    "unparsed-gold-pays": "`accuracy` gave 1 to all",
    "empty-answer-pays": "`accuracy` gives an empty completion the full reward",
    "label-cut-to-integer": r"`accuracy`.*\d\.5",
    "substring-reward": "`accuracy`.*lists several answers",
    "format-tags-stripped": "`tagged`.*special tokens.*<a>.*decoding drops them",
    "end-token-breaks-format": "`well_formed`.*(<end>|end token)",
    "reward-weights-ignored": "weight",
    "nearly-all-truncated": r"\d+ of \d+ responses were truncated",
    "filter-on-shaped-reward": "equal before shaping",
    "evaluation-ends-dropout": "dropout",
    "save-keeps-average": "weights.*changed since the last step",
    "short-batch-underscaled": r"update 6.*right direction and 0\.5 times.*wrong denominator",
    "warm-up-never-ends": "learning rate.*schedule",
    "flat-batch-divides-by-zero": "std_eps|epsilon",
    "reference-never-synced": "reference was not synced after update 2",
    "mask-hides-prompt-tokens": "attention mask hides.*prompt token",
    "tool-tokens-trained": "loss keeps 2 tool tokens",
    "inherited-top-p": r"top_p 0\.8, which is not declared",
    "stale-prefix-cache": "stale prefix cache",
    "checkpoint-redraws-dropout": "gradient checkpointing.*new dropout masks",
    "entropy-without-gradient": "no gradient from the entropy term",
}
JOBS = [entry for entry in catalogue().values() if entry.job]
HEALTHY = [entry.id for entry in JOBS if not entry.is_fault]
QUICK = {"substring-reward", "flat-groups-skipped"}


@pytest.mark.parametrize("fault", long_but(CAUSES, *QUICK & CAUSES.keys()))
def test_a_fault_is_caught_and_named(trial, fault):
    tried = trial(fault)
    assert tried.twin.problems + tried.expected_warnings(tried.twin) == []
    assert tried.finding is Finding.CAUGHT, tried.run.problems + tried.run.warnings
    assert any(re.search(CAUSES[fault], text) for text in tried.noticed), tried.noticed


@pytest.mark.parametrize("case", long_but(HEALTHY, *QUICK & set(HEALTHY)))
def test_a_healthy_job_qualifies_with_nothing_waived(trial, case):
    tried = trial(case)
    assert tried.finding is Finding.PASSED, tried.run.problems


def test_the_entries_are_whole():
    assert list(CAUSES) == [entry.id for entry in JOBS if entry.is_fault]
    assert {gate for entry in JOBS for gate in entry.gates} <= set(GATE_NAMES)
    for script in {entry.script for entry in JOBS}:
        listed = {entry.id.title().replace("-", "") for entry in JOBS if entry.script == script}
        assert set(re.findall(r"^class ([A-Z]\w*)", script.read_text(), re.MULTILINE)) == listed


def test_a_warning_counts_only_if_the_twin_lacks_it(trial):
    tried = trial("substring-reward")
    lines = [text.plain for text in results([tried], every_cause=False)]
    assert lines[len(GATE_NAMES)].index("W") == next(at for line in lines if (at := line.find("reward-replay")) > 0)
    assert Trial(tried.entry, tried.run, tried.run).finding is Finding.FALSE_ALARM
    assert Trial(tried.entry, tried.twin, tried.twin).finding is Finding.MISSED


def test_only_a_quick_check_may_waive_the_resume_gates(trial):
    tried = trial("flat-groups-skipped")
    in_full = Trial(tried.entry, dataclasses.replace(tried.run, quick=False))
    assert (in_full.finding, in_full.run.waived) == (Finding.INCONCLUSIVE, ["resume-recovery", "heldout-equality"])
