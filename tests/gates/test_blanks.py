"""Evidence that is left out either costs no comparison, or changes the status of the gate that loses it."""

import copy
import dataclasses
import random
import typing
from collections.abc import Mapping

import numpy as np
import pytest

from rlqual.evidence import read_run
from rlqual.evidence.declaration import Declaration
from rlqual.gates.judgement import judge_arm
from rlqual.gates.result import Status
from tests.support.stored import stored_run

# Counts of comparisons, beside `coverage`.
COUNTS = ("settings", "probes", "tokens", "on_policy_tokens", "old_tokens", "reference_tokens", "replica_comparisons")
REQUIRED = ("workers", "rollouts", "trajectories", "updates", "segments")


def optional_fields(value, path=()):
    """The path to every field that holds something, and may be None or empty; and to each record kept by index."""
    if isinstance(value, Declaration):  # what a user leaves out is tried on real loops
        return
    if dataclasses.is_dataclass(value):
        hints = typing.get_type_hints(type(value))
        for field in dataclasses.fields(value):
            held = getattr(value, field.name)
            if held is not None and type(None) in typing.get_args(hints[field.name]):
                yield (*path, field.name), None
            elif field.default_factory in (dict, list) and held and field.name not in REQUIRED:
                yield (*path, field.name), field.default_factory()
            yield from optional_fields(held, (*path, field.name))
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if dataclasses.is_dataclass(item) or isinstance(item, list):
                yield from optional_fields(item, (*path, key))


def changed(value, path, change):
    if not path:
        return change(value)
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{path[0]: changed(getattr(value, path[0]), path[1:], change)})
    other = copy.copy(value)
    other[path[0]] = changed(value[path[0]], path[1:], change)
    return other


def spoiled(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return type(value)(3 * value + 5)
    if isinstance(value, np.ndarray):
        return 3 * value + 5
    if isinstance(value, str):
        return f"{value}x"
    if isinstance(value, list | tuple):
        return type(value)(map(spoiled, value))
    if isinstance(value, dict):
        return {key: spoiled(item) for key, item in value.items()}
    return value


def comparisons(result):
    coverage = {what: counts["compared"] for what, counts in result.measured.get("coverage", {}).items()}
    return coverage | {name: result.measured[name] for name in COUNTS if name in result.measured}


def by_kind(arm):
    kinds = {}
    for path, blank in optional_fields(arm):
        kinds.setdefault(tuple(step for step in path[1:] if isinstance(step, str)), []).append((path, blank))
    return kinds


def check_blanks(arm, draw, each):
    """Two replays of a comparison: the gate counts it, or it notices when the field is spoiled."""
    healthy, hollow = {result.gate: result for result in judge_arm(arm)}, []
    kinds = by_kind(arm)
    assert len(kinds) > 40
    for places in kinds.values():
        for path, blank in draw.sample(places, min(each, len(places))):
            results = judge_arm(changed(arm, path, lambda _, blank=blank: blank))
            assert not any(result.own_error for result in results), path
            passing = [r for r in results if r.status is Status.PASS and healthy[r.gate].status is Status.PASS]
            lost = [
                result.gate
                for result in passing
                if any(
                    comparisons(result).get(what, 0) < count
                    for what, count in comparisons(healthy[result.gate]).items()
                )
            ]
            stands_in = path[-1] == "advantage" and "segments" in path  # the row's slopes show it all the same
            if not stands_in and all(result.status is healthy[result.gate].status for result in results):
                lost += [r.gate for r in judge_arm(changed(arm, path, spoiled)) if r.status is Status.FAIL]
            hollow += [(path, lost)] if lost else []
    assert hollow == []


def test_no_blank_field_makes_a_pass_hollow(arm):
    check_blanks(arm, random.Random(0), each=1)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["two-ranks", "bfloat16"])
def test_no_blank_field_makes_a_stored_pass_hollow(kind):
    check_blanks(read_run(stored_run(kind)).arms[0], random.Random(1), each=3)
