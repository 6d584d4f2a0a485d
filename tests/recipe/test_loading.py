import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.errors import InputError
from rlqual.evidence.codec import to_json
from rlqual.packets import locate_packet
from rlqual.recipe.document import read_value
from rlqual.recipe.loading import load_recipe, shipped_recipes
from rlqual.recipe.schema import Arm, recipe_from_json

TWO_ARMS = """\
# é
optimizer:
  lr: 1e-5
  betas: [0.8, 0.9]
arms:
  slow:
  fast: {optimizer: {lr: 3.e-4}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(str(path), overrides)

    return load


def rates(recipe):
    return {name: arm.optimizer.lr for name, arm in recipe.arms.items()}


def test_smoke_is_the_defaults_with_a_looped_arm():
    grpo, rltt = load_recipe("smoke").arms.values()
    assert grpo == Arm(training=replace(Arm().training, micro_batch=8))
    assert rltt == replace(grpo, model=replace(grpo.model, loops=4), objective=replace(grpo.objective, name="rltt"))


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_survive_the_run_header(name):
    recipe = load_recipe(name, ["packet=sums"])
    assert list(recipe.arms) == ["grpo", "rltt"]
    assert recipe_from_json(to_json(recipe)) == recipe
    assert ("convergence" in recipe.arms["rltt"].require) == name.endswith("converge")


def test_the_ouro_recipe_says_how_to_get_its_packet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="rlqual freeze FILE --out gsm8k-packet"):
        load_recipe("ouro-1.4b")
    shutil.copytree(locate_packet(Arm().packet), "gsm8k-packet")
    assert load_recipe("ouro-1.4b").arms["grpo"].packet == str(tmp_path / "gsm8k-packet")


def test_arms_merge_key_by_key(load):
    recipe = load(TWO_ARMS)
    assert rates(recipe) == {"slow": 1e-5, "fast": 3e-4}
    assert recipe.arms["fast"].optimizer.betas == (0.8, 0.9)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["optimizer.lr=0"], {"slow": 0, "fast": 0}),
        (["optimizer={lr: 2e-6}"], {"slow": 2e-6, "fast": 2e-6}),
        (["arms.slow.optimizer.lr=1", "optimizer.lr=2"], {"slow": 1, "fast": 2}),
        (["arms={}"], {"grpo": 1e-5}),
        (["arms=null", "objective.name=rltt"], {"rltt": 1e-5}),
        (["arms.slow=null"], {"fast": 3e-4}),
        (["arms={v1.5: {}}", "arms.v1.5.optimizer.lr=1"], {"v1.5": 1}),
        (["arms.new={optimizer: {lr: 1}}"], {"slow": 1e-5, "fast": 3e-4, "new": 1}),
    ],
)
def test_set(load, overrides, expected):
    assert rates(load(TWO_ARMS, *overrides)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(load, encoding, newline):
    assert load(TWO_ARMS.replace("\n", newline).encode(encoding)) == load(TWO_ARMS)


def test_scalars_are_read_as_their_key_suggests(load):
    arm = load(
        "version: 1\nmodel: {revision: 0574e66}\ntraining: {seed: 010, updates: 1e1}\n"
        "optimizer: {name: AdamW}\nrequire: convergence\nshaping:\naccept:\nsampling: {stop_tokens: [7, '7']}"
    ).arms["grpo"]
    assert (arm.model.revision, arm.training.seed, arm.training.updates) == ("0574e66", 10, 10)
    assert (arm.optimizer.name, arm.require, arm.sampling.stop_tokens) == ("adamw", ("convergence",), (7, "7"))


@pytest.mark.parametrize("version", ["1", '"1"', "'1'", "1.0"])
def test_the_version_may_be_quoted(load, version):
    assert load(f"version: {version}").arms == load("{}").arms


def test_anchors_and_merge_keys(load):
    recipe = load("arms:\n  on: &a {optimizer: {lr: 1}}\n  off: {<<: *a, packet: sums}")
    assert rates(recipe) == {"on": 1, "off": 1}


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        ("<<: [*a, *b]", {"x": 1, "y": 3}),
        ("<<: [*b, *a]", {"x": 2, "y": 3}),
        ("<<: *a, <<: *b", {"x": 1, "y": 3}),
        ("x: 4, <<: *b", {"x": 4, "y": 3}),
    ],
)
def test_a_mappings_own_key_wins_and_then_the_first_merged(merge, expected):
    text = f"base: &base {{x: 1}}\na: &a {{<<: *base}}\nb: &b {{<<: *base, x: 2, y: 3}}\nc: {{{merge}}}"
    assert {key: entry.value for key, entry in read_value(text, "text", ()).get("c").value.items()} == expected


WRITTEN = {
    **{".0003": 0.0003, ".04": 0.04, "-1.0e-4": -0.0001, "+1E5": 100000.0, "1.": 1.0, "-.5": -0.5, "1e-6": 0.000001},
    **{"010": 10, "-08": -8, "1_000": 1000, "1_000.5": 1000.5, "-.inf": -math.inf, "!!float 2": 2.0},
    **{"yes": True, "off": False, "~": None},
    **{"1:30": "1:30", "0x10": "0x10", "2026-01-05": "2026-01-05", "=": "=", ".": ".", "'1'": "1", "!!str 1": "1"},
}


@pytest.mark.parametrize("text", WRITTEN)
def test_a_value_is_read_as_it_was_written(text):
    assert repr(read_value(text, "text", ()).value) == repr(WRITTEN[text])


DIGITS = r"[0-9]{1,3}(_[0-9]{1,3})?"
NUMBERS = st.from_regex(
    rf"[-+]?({DIGITS}|{DIGITS}\.({DIGITS})?|\.{DIGITS})([eE][-+]?[0-9]{{1,2}})?", fullmatch=True
) | st.floats(allow_nan=False, allow_infinity=False).map(repr)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(NUMBERS)
def test_any_number_loads_as_python_reads_it(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "number.yaml"
    number = float(text)
    for written, overrides in [
        (f"optimizer:\n  lr: {text}", []),
        (f"optimizer: {{lr: {text}}}", []),
        ("{}", [f"optimizer.lr={text}"]),
    ]:
        path.write_text(written)
        if number < 0:
            with pytest.raises(InputError, match="greater than or equal to 0, not -"):
                load_recipe(str(path), overrides)
        else:
            assert load_recipe(str(path), overrides).arms["grpo"].optimizer.lr == number
    assert read_value(f"[{text}]", "text", ()).value[0].value == number


def test_the_default_split_moves_to_fit(load):
    assert load("training: {updates: 2}").arms["grpo"].training.split_after == 1


def test_paths_start_at_the_recipe_and_overrides_at_the_working_folder(load, tmp_path, monkeypatch):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for folder in (tmp_path, elsewhere):
        (folder / "score.py").touch()
    monkeypatch.chdir(elsewhere)
    assert load("reward: score.py:f").arms["grpo"].reward == f"{tmp_path}/score.py:f"
    assert load("{}", "reward=score.py:f").arms["grpo"].reward == f"{elsewhere}/score.py:f"


CENTERED = "objective: {score_centering: tis, kl_beta: 0}\n"
BOMB = "a: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("packet: sums\noptimizer:\n  weight_decy: 0", r"line 3: unknown key `optimizer.weight_decy`.*`weight_decay`"),
        ("lr: 1", r"Did you mean `optimizer.lr`"),
        ("optimizer.lr: 1", r"nest it"),
        ("arms:\n  a:\n    modle: {}", r"line 3.*`model`"),
        ("packet: sums\npacket: sums", r"line 2: the key `packet` is repeated, first on line 1"),
        ("optimizer: {lr: true}", r"`optimizer.lr` must be a number, not true"),
        ("training: {seed: yes}", r"must be a whole number"),
        ("training: {updates: 2.5}", r"must be a whole number, not 2.5"),
        ("optimizer: {lr: .nan}", r"finite"),
        ("objective: {entropy_coef: 1e999}", r"finite"),
        ("optimizer: {lr: -1}", r"greater than or equal to 0, not -1"),
        ("\noptimizer: {lr: -1.0e-4}", r"line 2.*greater than or equal to 0, not -0.0001"),
        ("scoring: {timeout_seconds: 1:30}", r"must be a number, not '1:30'"),
        ("\ntraining: {seed: !!int x}", r"line 2: the value is no `!!int`"),
        ("\nmodel: {<<: 1}", r"line 2.*a mapping for merging"),
        ("[a]: 1", r"line 1: a key must be a plain name"),
        ("sampling:\n  temperature: 0,9", r"line 2.*without quotes, units or commas"),
        ("model: {loops: 0}", r"`model.loops` must be greater"),
        ("model: {lora: {rank: 0}}", r"`model.lora.rank` must be greater"),
        ("model: gpt2", r"Write `model: \{name: ...\}`"),
        ("model: {name: ./gone}", r"neither a hub name nor a folder"),
        ("objective: {aggregation: token-mean}", r"Did you mean `token_mean`"),
        ("optimizer: {betas: [0.9]}", r"list of two numbers"),
        ("optimizer: {betas: [0.9, 1]}", r"below 1"),
        ("training: {updates: 2, split_after: 2}", r"must be below training.updates = 2"),
        ("require: [gradient_replay]", r"Did you mean `gradient-replay`"),
        ("model: {sha256: abc}", r"64 hexadecimal"),
        ("shaping:\n  stop_properly_penalty_coef: 2", r"line 2.*bad_coefficient"),
        (CENTERED + "sampling: {top_p: 0.9}", r"support_not_bounded"),
        (CENTERED + "sampling: {top_k: 9, candidates: 8}", r"support_not_bounded"),
        ("objective: {score_centering: tis}\nsampling: {top_k: 8}", r"`objective.kl_beta` must be 0"),
        ("objective: {score_centering: mis, mis_bounds: [0, 1]}", r"bad_weight_bounds"),
        (CENTERED + "arms: {b: {objective: {name: rltt}}}", r"\(arm b\).*cannot be combined with `rltt`"),
        ("objective: {score_centering: none, importance: token_mask}", r"`objective.importance` must be `none`"),
        ("arms: {../up: {}}", r"cannot name an arm"),
        ("arms: {a: {}, A: {}}", r"differ only in letter case"),
        ("arms: [a, b]", r"must map names"),
        ("arms: {a: {workers: {address: 'h:1'}}, b: {}}", r"differs between arms"),
        ("version: 2", r"upgrade rlqual"),
        ("version: true", r"reads `version: 1`"),
        ("reward: last_number", r"line 1.*Did you mean `last-number`"),
        ("packet: sum", r"Did you mean `sums`"),
        ("", r"empty"),
        ("- a", r"is a mapping"),
        ("model:\n\tname: x", r"line 2.*not tabs"),
        ("packet: sums\n---\npacket: sums", r"second document"),
        ("packet: !!python/name:os.system", r"Remove the tag"),
        (b"# \x81\npacket: sums", r"line 1.*UTF-8"),
        pytest.param("[" * 100_000, r"nest more than 16", id="deep"),
        pytest.param("#" * 300_000, r"256 KiB", id="large"),
        pytest.param(BOMB, r"aliases expanded", id="alias-bomb"),
        ("a: &a [*a]", r"aliases expanded"),
    ],
)
def test_a_bad_recipe_is_named(load, text, message):
    with pytest.raises(InputError, match=message) as error:
        load(text)
    assert "mine.yaml" in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr", r"dotted key and a value"),
        ("optimiser.lr=1", r"--set optimiser.lr: unknown key `optimiser`.*`optimizer`"),
        ("optimizer.lr=fast", r"--set optimizer.lr: `optimizer.lr` must be a number"),
        ("optimizer.lr.x=1", r"must be a number"),
        ("arms.rlt.optimizer.lr=1", r"no arm `rlt`.*`rltt`"),
        ("optimizer.betas=[1", r"not valid YAML"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("tiny", [override])


def test_an_unknown_recipe_is_named():
    with pytest.raises(InputError, match="Did you mean `smoke`"):
        load_recipe("smok")


def dotted(document, prefix=""):
    for key, value in document.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.sampled_from([*dotted(to_json(Arm())), "arms", "arms.grpo", "model.lora.path", "model.lora.targets"]),
    st.lists(st.sampled_from([*"[]{}:,-.e01a~&*!'\"\\ ", "null", "true", "[[1]]", "{a: 1}", "9" * 400]), max_size=4),
)
def test_any_override_is_taken_or_explained(key, pieces):
    try:
        recipe = load_recipe("tiny", [f"{key}={''.join(pieces)}"])
    except InputError as error:
        assert "--set" in str(error) or "tiny" in str(error)  # noqa: PT017
    else:
        assert recipe_from_json(to_json(recipe)) == recipe


def test_loading_imports_no_torch():
    code = "import sys; from rlqual.recipe.loading import load_recipe as f; f('smoke'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent) == b"False\n"


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    keys = [key.rpartition(".")[2] for key in dotted(to_json(Arm()))]
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", manual)] == []
