"""Loading a user's own formulas, and what they are given."""

import dataclasses

import numpy as np
import pytest
import torch

from rlqual.errors import InputError, Unmeasured
from rlqual.evidence.declaration import DeclaredObjective
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.gates.replay.estimates import NamedEstimate
from rlqual.reference import estimator
from rlqual.reference.registry import adopt, load, using
from rlqual.reference.slopes import row_slopes

HEAD = "import numpy as np\nfrom rlqual.reference import estimator, loss\n"
SAMPLE = Trajectory.of([9], [1, 2], logprobs=[-0.5, -0.25])
LOGPROBS = {"logprobs": np.array([-1.0, -2.0]), "old_logprobs": np.array([-1.0, -3.0])}
ROW = Segment(1, 0, SAMPLE.tokens, SAMPLE.sampled, advantage=2.0, **LOGPROBS)
MINE = DeclaredObjective(name="mine")


def source(result, name="mine"):
    return f"{HEAD}@loss({name!r})\ndef function(tokens, objective):\n    return {result}\n"


def slopes_by(folder, text, row=ROW):
    (folder / "own.py").write_bytes(text.encode())
    with using(load(folder / "own.py")):
        return row_slopes(row, SAMPLE, MINE).reward.tolist()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def f(:\n", r"SyntaxError: .*own.py, line 1"),
        ("\n1 / 0\n", "ZeroDivisionError in line 2"),
        ("raise SystemExit(0)", "SystemExit in line 1"),
        ("\0\1", "cannot be loaded"),
        ("", "names no formula"),
        ("from rlqual.reference.token_loss import grpo", "names no formula"),
        (f"{HEAD}@loss\ndef mine(tokens, objective): ...", "`loss` takes a name"),
        (source(0, "grpo"), "`grpo` is taken by the objective `grpo` of rlqual"),
        (f"{HEAD}mine = estimator('group_relative')(len)", "`group_relative` is taken"),
        (f"{source(0)}again = loss('mine')(len)", "`mine` is taken by the objective `mine` of own.py"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, text, words):
    with pytest.raises(InputError, match=f"own.py: .*{words}"):
        slopes_by(tmp_path, text)


def test_a_file_from_windows_is_read(tmp_path):
    assert slopes_by(tmp_path, "\ufeff" + source("tokens.sampler").replace("\n", "\r\n")) == [-0.5, -0.25]


def test_advantages_may_vary_along_a_row(tmp_path):
    row = dataclasses.replace(ROW, token_advantages=np.array([2.0, -1.0]))
    assert slopes_by(tmp_path, source("tokens.advantages * tokens.old"), row) == [-2.0, 3.0]
    assert row_slopes(row, SAMPLE, DeclaredObjective()).reward.tolist() == [-2.0, np.e]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("1.0", r"of own.py returned the shape \(\), where \(2,\) is due"),
        ("'text'", "of own.py raised ValueError"),
        ("tokens.old * np.nan", "of own.py returned a value that is not finite"),
        ("np.negative(tokens.old, out=tokens.old)", "of own.py raised ValueError in line 5: .*read-only"),
        ("tokens.ref", "no reference's log-probabilities"),
    ],
)
def test_a_function_that_gives_no_slopes_leaves_them_unmeasured(tmp_path, result, words):
    with pytest.raises(Unmeasured, match=words):
        slopes_by(tmp_path, source(result))


def test_a_file_leaves_nothing_behind_and_prints_beside_the_json(tmp_path, capsys):
    assert slopes_by(tmp_path, source("print('called') or tokens.old") + "print('loaded')") == [-1.0, -3.0]
    assert capsys.readouterr() == ("", "loaded\ncalled\n")
    with pytest.raises(Unmeasured, match="no reference formula for the objective `mine`"):
        row_slopes(ROW, SAMPLE, MINE)


def test_a_script_refuses_a_file_that_changed_after_the_driver_read_it(tmp_path):
    (file := tmp_path / "own.py").write_text(source(0))
    digest = load(file).file.sha256
    file.write_text(source(1))
    with pytest.raises(InputError, match="changed after the check began"):
        adopt(file, digest)


def in_float32(name, rewards):
    """As a trainer would: rewards are [group, sample]."""
    rewards = torch.tensor(rewards, dtype=torch.float32)
    over = {"dim": 1, "keepdim": True} if name == "group" else {}
    return ((rewards - rewards.mean(**over)) / (rewards.std(**over) + 1e-6)).flatten().double().numpy()


@pytest.mark.parametrize("name", ["group", "batch"])
@pytest.mark.parametrize(("offset", "size"), [(0, 8), (0, 6), (100, 7)])
def test_an_own_estimator_is_allowed_float32_rounding_and_no_more(name, offset, size):
    def formula(rewards, groups, objective):
        parts = rewards.reshape(-1, size) if name == "group" else rewards[None]
        return ((parts - parts.mean(1, keepdims=True)) / (parts.std(1, ddof=1, keepdims=True) + 1e-6)).ravel()

    rewards = offset + np.random.default_rng(0).integers(0, 7, (64, size)) / 6
    rewards[:7] = offset + np.arange(7)[:, None] / 6  # groups of equal rewards
    plain = rewards.ravel().tolist(), np.repeat(np.arange(64), size).tolist(), "group_mean", "None", 1e-6
    estimate = NamedEstimate(*plain, formula=estimator(name)(formula), objective=MINE)
    assert estimate.gives(in_float32(name, rewards))
    assert not estimate.gives(in_float32(name, rewards) * 1.002)
