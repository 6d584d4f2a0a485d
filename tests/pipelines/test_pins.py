import hashlib
import shutil
from importlib import metadata

import pytest

from rlqual.packets import freeze
from rlqual.pipelines.differences import Differences
from rlqual.pipelines.qualify import qualify
from rlqual.pipelines.recipe_pins import compare_recipe
from rlqual.receipts import verify
from rlqual.recipe.loading import load_recipe
from rlqual.rewards import load_reward
from tests.support.runs import model_folder, shared_key, shared_launcher

RECIPE = """\
model: {name: ./model}
packet: ./packet
reward: score.py:score
sampling: {samples_per_prompt: 4, max_new_tokens: 8}
training: {updates: 2, replay: false}
optimizer: {lr: 1e-3}
"""
REWARD = """\
import json, os, pathlib, sys
here = pathlib.Path(__file__).parent
def score(solution_str):
    sys.path.append(str(here / "lib"))
    from lengths import measure
    scale = json.loads((here / "scale.json").read_text())["scale"]
    return measure(solution_str) * scale * int(os.environ.get("REWARD_SIGN", 1))
other = score
import judge
API_KEY = "4821"
"""


def make_packet(project, first):
    (project / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(first, first + 20))
    )
    shutil.rmtree(project / "packet", ignore_errors=True)
    freeze(project / "rows.csv", project / "packet")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(model_folder(), project / "model")
    make_packet(project, 0)
    (project / "score.py").write_text(REWARD)
    (project / "judge.py").write_text('PASSWORD = "4821"\n')
    (project / "lib").mkdir()
    (project / "lib" / "lengths.py").write_text("measure = len\n")
    (project / "scale.json").write_text('{"scale": 1}')
    (project / "recipe.yaml").write_text(RECIPE)
    recipe = load_recipe(str(project / "recipe.yaml"))
    folder, _ = qualify(recipe, tmp_path_factory.mktemp("run"), launcher=shared_launcher(), key=shared_key())
    return project, verify(folder.path, [shared_key().public_path]).predicate, folder.path


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "moved")


def changes(original, moved, *overrides):
    compare_recipe(original[2], original[1], str(moved / "recipe.yaml"), overrides, found := Differences())
    return found.changes


@pytest.mark.parametrize(("old", "new"), [("score.py", "score.py"), ("judge.py", "judge.py"), ("score.py", "copy.py")])
def test_a_key_in_the_reward_cannot_be_guessed_from_its_digest_and_is_still_compared(original, moved, old, new):
    (moved / new).write_text((moved / old).read_text().replace("4821", "4822"))
    reward = "copy.py:score" if new == "copy.py" else "score.py:score"
    assert [load_reward(reward, moved).sha256] == [arm["reward"] for arm in original[1]["digests"].values()]
    assert changes(original, moved, f"reward={reward}") == [f"{moved / new} changed"]
    assert hashlib.sha256((original[0] / old).read_bytes()).hexdigest() not in "".join(
        file.read_text() for file in original[2].rglob("*.json")
    )


def test_a_moved_project_still_matches(original, moved):
    assert changes(original, moved) == []


@pytest.mark.parametrize(
    ("override", "change"),
    [
        ("optimizer.lr=0.002", "optimizer.lr is 0.002, and was qualified as 0.001"),
        ("reward=score.py:other", "reward is the function other"),
        ("shaping.stop_properly_penalty_coef=0", "shaping.stop_properly_penalty_coef is 0"),
        ("packet=sums", "the packet changed"),
        ("arms={grpo: {}, more: {}}", "arm more is not in the receipt"),
    ],
)
def test_a_changed_key_is_named(original, moved, override, change):
    (found,) = changes(original, moved, override)
    assert change in found


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("model/model.safetensors", "the weights"),
        ("model/config.json", "model/config.json"),
        ("model/chat_template.jinja", "model/chat_template.jinja"),
        ("score.py", "the reward"),
        ("lib/lengths.py", "lib/lengths.py"),
        ("scale.json", "scale.json"),
    ],
)
def test_a_changed_file_is_named(original, moved, file, named):
    (moved / file).write_bytes((moved / file).read_bytes() + b"\n")
    (found,) = (change for change in changes(original, moved) if not change.endswith("score.py changed"))
    assert f"{named} changed" in found


def test_a_packet_frozen_again_from_other_rows(original, moved):
    make_packet(moved, 1)
    (found,) = changes(original, moved)
    assert "the packet changed" in found


def test_another_release_and_a_script(original, moved):
    predicate = original[1]
    older = {**predicate, "digests": {"grpo": {**predicate["digests"]["grpo"], "source": "0" * 64}}}
    assert "rlqual's source changed" in changes((None, older, original[2]), moved)[0]
    assert "for a script" in changes((None, {**predicate, "recipe": None}, None), moved)[0]


def test_a_variable_that_the_reward_reads_counts_and_no_other(original, moved, monkeypatch):
    monkeypatch.setenv("TERM_PROGRAM", "another")
    monkeypatch.setenv("REWARD_SIGN", "-1")
    assert changes(original, moved, "workers.stall_seconds=5") == ["$REWARD_SIGN is '-1', and was qualified as not set"]


def test_another_version_of_torch(original, moved):
    predicate = {**original[1], "packages": {"torch": "1.0", "dagster": "0.1"}}
    (found,) = changes((None, predicate, original[2]), moved)
    assert found == f"torch is {metadata.version('torch')}, and was qualified as 1.0"
