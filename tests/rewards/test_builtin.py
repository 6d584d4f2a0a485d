import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.errors import InputError
from rlqual.rewards import Completion, last_number, load_reward

GSM8K = os.environ.get("RLQUAL_GSM8K", "")
SOLUTIONS = Path(GSM8K).parent / "solutions.jsonl"


def completions(*pairs):
    return [Completion("p", text, [1], {"answer": answer}, False) for text, answer in pairs]


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or rather 8", "7", 0),
        ("17", "7", 0),
        ("0.7", "7", 0),
        ("no digits", "7", 0),
        ("", "0", 0),
        ("7.0", 7, 1),
        ("about .5", 0.5, 1),
        ("so...5", 5, 1),
        ("$1,234.50", "1234.5", 1),
        ("1{,}000", "1,000", 1),
        ("1,2,3", "3", 1),
        ("it is -7", "7", 0),
        ("it is \u22127", "-7", 1),
        ("a loss of -$7", "-7", 1),
        ("9-4", "4", 1),
        ("18", "9 * 2 = 18 in 1 day\n#### 18", 1),
        ("18", "She makes $<<9*2=18>>18 a day.\nA: 18", 1),
        ("18", "The total is $\\boxed{18}$.", 1),
        ("18", "18 dollars", 1),
        ("0.00001", 1e-05, 1),
        ("9007199254740993", "9007199254740992", 0),
        ("9" * 5000, "9", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_last_number(text, answer, expected):
    assert last_number(text, answer) == expected


@pytest.mark.parametrize(
    "answer", ["", None, True, [1, 2], "yes", "1/2", "\\frac{1}{2}", "2\\sqrt{3}", "2,5", "1 234", "(5)", "#DIV/0!"]
)
def test_an_answer_that_would_be_misread_is_refused_before_any_sampling(answer):
    with pytest.raises(InputError, match="does not end with a number"):
        load_reward("last-number", Path()).check_row({"answer": answer})


@settings(derandomize=True, deadline=None)
@given(st.text(), st.integers(-(10**12), 10**12))
def test_only_the_final_number_counts(before, number):
    assert last_number(f"{before} so {number:,}.", number) == 1
    assert last_number(f"{number} {before} so {number + 1}.", str(number)) == 0


@pytest.mark.skipif(not (GSM8K and SOLUTIONS.exists()), reason="needs solutions.jsonl beside RLQUAL_GSM8K's file")
def test_last_number_agrees_with_the_gsm8k_labels():
    problems = [json.loads(line) for line in SOLUTIONS.read_text("utf-8").splitlines()]
    labelled = [(each, row["ground_truth"]) for row in problems for each in row.values() if isinstance(each, dict)]
    assert len(labelled) == 800
    assert [each for each, truth in labelled if last_number(each["solution"], truth) != each["is_correct"]] == []


def test_letter_share_needs_no_answer():
    reward = load_reward("letter-share", Path())
    assert reward.required_fields == set()
    assert reward.score([Completion("p", text, [], {}, False) for text in ("", "abc", "aB1é")]) == [0, 1, 0.25]


def test_math_scores_alike_on_and_off_the_main_thread():
    reward = load_reward("math", Path())
    batch = completions(
        ("It is $\\boxed{0.5}$", "\\frac{1}{2}"),
        ("It is $\\boxed{2}$", "\\frac{1}{2}"),
        ("The answer is 1000.", "10 * 100\n#### 1,000"),
        ("$\\sqrt{12}$", "So we get $\\boxed{2\\sqrt{3}}$."),
        ("The answer is 3", "2\\sqrt{3}"),
        ("", 4),
    )
    assert reward.score(batch, timeout=120) == [1, 0, 1, 1, 0, 0]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reward.score, batch, 120).result() == [1, 0, 1, 1, 0, 0]


def test_built_in_rewards_have_different_digests():
    assert len({load_reward(name, Path()).sha256 for name in ("last-number", "math", "letter-share")}) == 3
