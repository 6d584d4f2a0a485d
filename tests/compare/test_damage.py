"""Decorations change no value, and damage may lose a value but never gives a wrong one."""

import json
import pprint
import re
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlqual.errors import InputError
from rlqual.launchlogs import read_log
from tests.compare import logs
from tests.compare.logs import EVERY_FORMAT, content, flat, only_launch, save, values

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
CONSOLES = ["verl", "skyrl", "slime", "nemo", "nemo-pprint", "command"]
COLOURS = [b"\x1b[36m", b"\x1b[0m", b"\x1b[2m", b"\x1b[1;38;5;208m", b"\x1b[K", b"\x1b[A"]
STRAY = [b"\x00", b"\xff", b"\xfe\xff", b"\x07", b"\x0c", b"\x7f", b"\xc0", b"\xef\xbb\xbf"]
WRITERS = ["(Worker pid=7)", "(pid=8)", "(raylet)", "(autoscaler +5s)", "(a:0 b pid=100, ip=192.0.2.1)"]
NOISE = [
    "  train_batch_size: 2",
    " " * 33 + "'clip_ratio': 9},",
    "  lr .............................................. 9",
    "  • Avg Reward: 9.0",
    "Length of train_dataloader: 9",
    "\rLoading:  50%|#####     | 1/2\rLoading: 100%|##########| 2/2 [repeated 3x across cluster]",
    "",
]


@pytest.mark.parametrize("name", EVERY_FORMAT)
@seeded
@given(
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from(COLOURS + STRAY)), max_size=60), st.sampled_from(["\n", "\r\n"])
)
def test_colours_stray_bytes_and_crlf_change_nothing(tmp_path, name, insertions, newline):
    pieces = [character.encode() for line in EVERY_FORMAT[name] for character in line + newline]
    for place, stray in insertions:
        at = int(place * (len(pieces) - 1))
        pieces[at] += stray
    found, clean = only_launch(tmp_path, b"".join(pieces)), only_launch(tmp_path, EVERY_FORMAT[name])
    assert (content(found), found.config) == (content(clean), clean.config)


@pytest.mark.parametrize("name", CONSOLES)
@seeded
@given(
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from(WRITERS), st.sampled_from(NOISE), st.booleans()), max_size=15)
)
def test_other_writers_change_nothing_even_in_mid_line(tmp_path, name, interruptions):
    lines = list(EVERY_FORMAT[name])
    for place, writer, noise, mid_line in interruptions:
        at = int(place * (len(lines) - 1))
        lines[at] += ("" if mid_line and lines[at] else "\n") + f"{writer} {noise}"
    assert content(only_launch(tmp_path, lines)) == content(only_launch(tmp_path, EVERY_FORMAT[name]))


@pytest.mark.parametrize("name", ["verl", "skyrl"])
@pytest.mark.parametrize(
    "form",
    [
        r"\2",
        r"(pid=\1) \2",
        r"(Some: name pid=\1, ip=192.0.2.3) \2",
        r"Epoch:  5%|#    | 1/20 [00:01<00:19](Task pid=\1) \2",
        r"2026-01-05T10:00:00.123456Z (Task pid=\1) \2",
        r"12: (Task pid=\1) \2",
        r"0: \2",
        r"(Task pid=\1) \2 [repeated 2x across cluster] (Ray deduplicates logs by default.)",
    ],
)
def test_the_form_of_the_prefix_changes_nothing(tmp_path, name, form):
    lines = [re.sub(r"^\(\w+ pid=(\d+)\) (.*)", form, line) for line in EVERY_FORMAT[name]]
    assert content(only_launch(tmp_path, lines)) == content(only_launch(tmp_path, EVERY_FORMAT[name]))


keys = st.text("abcdefg_", min_size=1, max_size=8)
words = st.text(st.sampled_from("ab 1'\":,{}[]#-\\\né"), max_size=120).filter(
    lambda text: not text.strip("1-").isspace()
)
scalars = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.floats(allow_nan=False) | words
configs = st.recursive(scalars | st.lists(scalars, max_size=6), lambda inner: st.dictionaries(keys, inner, max_size=5))


@settings(seeded, max_examples=120)
@given(configs)
def test_any_config_comes_back_as_it_was_printed(tmp_path, extra):
    for write, base in ((logs.verl, logs.VERL), (logs.skyrl, logs.SKYRL), (logs.wandb, logs.TRL)):
        config = base | {"extra": extra}
        launch = only_launch(tmp_path, write(config))
        assert json.dumps(values(launch), sort_keys=True) == json.dumps(flat(config), sort_keys=True)
        assert not launch.damage


@pytest.mark.parametrize("name", [name for name in EVERY_FORMAT if name != "command"])
def test_a_file_cut_anywhere_gives_no_wrong_value(tmp_path, name):
    whole = only_launch(tmp_path, EVERY_FORMAT[name])
    stored = (tmp_path / "run.log").read_bytes()
    steps = {step.number: step.metrics for step in whole.steps}
    read = []
    for end in range(1, len(stored), 7):
        try:
            launch = only_launch(tmp_path, stored[:end])
        except InputError:
            assert end < 100, "only a file that ends within its opening lines may be refused"
            continue
        read.append(len(values(launch)))
        assert values(launch).items() <= values(whole).items(), stored[:end]
        # A W&B file has no closing mark, so a cut between two entries cannot show.
        assert values(launch) == values(whole) or not launch.whole or name == "wandb", stored[:end]
        assert all(step.metrics.items() <= steps[step.number].items() for step in launch.steps)
    assert max(read) >= len(values(whole)) - 1  # the last cut may fall in the last value


@pytest.mark.parametrize("count", [1, 2])
def test_lost_lines_never_move_a_key_to_another_parent(tmp_path, count):
    lines, right = logs.verl(), flat(logs.VERL)
    for at in range(1, len(pprint.pformat(logs.VERL).split("\n")) + 2 - count):
        lost = "".join(lines[at : at + count])
        launch = only_launch(tmp_path, lines[:at] + lines[at + count :])
        # Nothing shows that a line is missing from the middle of a list or a wrapped string.
        wrong = {key for key, value in values(launch).items() if key not in right or right[key] != value}
        assert {key.rpartition(".")[2] for key in wrong} <= {"contents", "template", "tools"}, lost
        assert len(launch.config) >= len(right) - 12, lost
        assert len(list(launch.steps)) == 3
        if lost.count("{") != lost.count("}") and "long" not in lost and "text" not in lost:
            assert launch.damage, lost


def test_columns_recover_the_nesting_after_a_lost_brace(tmp_path):
    launch = only_launch(tmp_path, [line for line in logs.verl() if "'use_kl_loss'" not in line])
    assert flat(logs.VERL).keys() - launch.config.keys() == {"actor_rollout_ref.actor.use_kl_loss"}
    assert launch.damage == [
        f"text is lost or garbled near line {launch.config['actor_rollout_ref.hybrid_engine'].line}"
    ]


@pytest.mark.parametrize("between", [[], ["(Worker pid=7) 5,", "(TaskRunner pid=100) WARNING: careful"]])
def test_a_config_line_that_ray_forwards_in_two_parts_is_mended(tmp_path, between):
    writes = []
    pprint.pprint(logs.VERL, SimpleNamespace(write=writes.append))
    for at in range(1, len(writes)):
        first, second = (logs.forwarded("TaskRunner", 100, "".join(part)) for part in (writes[:at], writes[at:]))
        launch = only_launch(tmp_path, first + between + second)
        assert (values(launch), launch.damage) == (flat(logs.VERL), []), (first[-1], second[0])


def test_the_rest_of_a_number_is_never_guessed(tmp_path):
    lines = [line.replace("'seed': 42,", "'seed': 4\n(TaskRunner pid=100) 7,") for line in logs.verl()]
    launch = only_launch(tmp_path, lines)
    assert flat(logs.VERL).keys() - launch.config.keys() == {"data.seed"}
    assert launch.damage


def test_the_command_fills_in_what_a_cut_off_config_lacks(tmp_path):
    (launch,) = logs.report_of(tmp_path, logs.COMMAND + logs.verl()[:20])["launches"]
    assert (launch["damaged"], launch["config"]["data.train_batch_size"]) == (True, 16)
    assert "data.train_batch_size" in launch["declared"]
    assert "actor_rollout_ref.actor.optim.lr" not in launch["declared"]


def test_a_launch_that_died_in_its_config_keeps_its_own_command(tmp_path):
    def launched(seed, pid):
        return [f"+ python3 -m verl.trainer.main_ppo data.seed={seed}", *logs.verl(pid=pid)]

    died, whole = read_log(save(tmp_path, launched(1, 7)[:20] + launched(42, 8))).launches
    assert (died.pid, died.first_line, died.last_line, values(died)["data.seed"]) == (7, 1, 20, 1)
    assert (whole.pid, whole.first_line, values(whole)) == (8, 21, flat(logs.VERL))


def test_aliases_cannot_blow_a_small_file_up(tmp_path):
    lines = ["a0:", "  value: &a0 [1, 1]"]
    for level in range(1, 30):
        lines += [f"a{level}:", f"  value: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]"]
    assert "200,000 values" in read_log(save(tmp_path, lines)).launches[0].damage[0]
