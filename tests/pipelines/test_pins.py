import shutil

import pytest

from rlqual.models.locating import locate
from rlqual.packets import freeze
from rlqual.pipelines.pins import changes_since
from rlqual.pipelines.qualify import qualify
from rlqual.receipts import verify
from rlqual.recipe.loading import load_recipe
from tests.support.runs import shared_key, shared_launcher

RECIPE = """\
model: {name: ./model}
packet: ./packet
reward: score.py:score
sampling: {samples_per_prompt: 4, max_new_tokens: 8}
training: {updates: 2, replay: false}
optimizer: {lr: 1e-3}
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
    shutil.copytree(locate("tiny"), project / "model")
    make_packet(project, 0)
    (project / "score.py").write_text("def score(solution_str):\n    return len(solution_str)\nother = score\n")
    (project / "recipe.yaml").write_text(RECIPE)
    recipe = load_recipe(str(project / "recipe.yaml"))
    folder, _ = qualify(recipe, tmp_path_factory.mktemp("run"), launcher=shared_launcher(), key=shared_key())
    return project, verify(folder.path, [shared_key().public_path]).predicate


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "moved")


def changes(original, moved, *overrides):
    return changes_since(original[1], str(moved / "recipe.yaml"), overrides)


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
    ],
)
def test_a_changed_file_is_named(original, moved, file, named):
    (moved / file).write_bytes((moved / file).read_bytes() + b"\n")
    (found,) = changes(original, moved)
    assert f"{named} changed" in found


def test_a_packet_frozen_again_from_other_rows(original, moved):
    make_packet(moved, 1)
    (found,) = changes(original, moved)
    assert "the packet changed" in found


def test_another_release_and_a_script(original, moved):
    predicate = original[1]
    older = {**predicate, "digests": {"grpo": {**predicate["digests"]["grpo"], "source": "0" * 64}}}
    assert "rlqual's source changed" in changes((None, older), moved)[0]
    assert "for a script" in changes((None, {**predicate, "recipe": None}), moved)[0]
