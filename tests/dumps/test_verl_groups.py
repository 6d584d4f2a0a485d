import json
import uuid

import pytest

from rlqual.adapters.dumps.verl import read_responses
from rlqual.evidence.codec import to_json
from tests.dumps.imitations import audit

FLAT = [[1.0] * 4, [0.0] * 4, [1.0] * 4, [0.0] * 4]


def write(folder, groups, text=lambda group: "What does the image show?", truth=lambda group: "4", uids=True, more=()):
    rows = list(more)
    for group, scores in enumerate(groups):
        name = uuid.uuid4()
        for session, score in enumerate(scores):
            row = {"input": text(group), "output": f"{group} {session}", "gts": truth(group), "score": score}
            rows.append(row | ({"uid": f"{name}_{session}_0"} if uids else {}))
    folder.mkdir(exist_ok=True)
    (folder / "1.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "1.jsonl"


def counted(folder, **options):
    result = audit(folder, **options)["mixed-reward-groups"]
    return result.status, result.measured.get("groups"), result.measured.get("mixed")


def test_flat_groups_with_one_text_are_told_apart_by_uid(tmp_path):
    write(tmp_path, FLAT)
    assert counted(tmp_path) == ("fail", 4, 0)


def test_padding_rows_are_left_out(tmp_path):
    padding = [{"input": "", "output": "", "gts": "4", "score": 0.0, "uid": f"pad{'a' * 32}_{n}_0"} for n in range(2)]
    write(tmp_path, [[1.0, 0.0, 0.0, 1.0], *FLAT[:2]], text=str, more=padding)
    assert counted(tmp_path) == ("pass", 3, 1)


def test_only_a_sessions_last_output_counts(tmp_path):
    turns = [
        {"input": f"turn {turn}", "output": "", "score": float(turn == 10), "uid": f"a_b_{session}_{turn}"}
        for session in range(2)
        for turn in (10, 2)
    ]
    (dump,) = read_responses(write(tmp_path, [], more=turns), None)
    assert [(sample.group, sample.reward) for sample in dump.samples] == [(0, 1.0), (0, 1.0)]


def test_two_runs_read_alike_whatever_their_uids(tmp_path):
    one, other = (to_json(read_responses(write(tmp_path / name, FLAT), None)) for name in "ab")
    assert one == other


@pytest.mark.parametrize(("form", "options"), [({"truth": str}, {}), ({}, {"samples_per_prompt": 4})])
def test_without_uids_the_answers_or_the_size_tell_groups_apart(tmp_path, form, options):
    write(tmp_path, FLAT, uids=False, **form)
    assert counted(tmp_path, **options) == ("fail", 4, 0)


def test_groups_that_nothing_tells_apart_are_unmeasured(tmp_path):
    write(tmp_path, FLAT, uids=False)
    result = audit(tmp_path)["mixed-reward-groups"]
    assert (result.status, "--n-samples-per-prompt" in result.cause) == ("unmeasured", True)
