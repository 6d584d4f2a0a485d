import json
import os
from unittest import mock

import pytest

from rlqual.errors import InputError
from rlqual.evidence.records import Waivers
from rlqual.pipelines.standing.check_file import read_check_file
from tests.dagster_ui.support import checks, failures, folder_of, made, qualify, saved_gates, settings_in


def test_a_trl_script_gets_the_same_gate_results_as_from_rlqual_check(tmp_path, instance):
    pytest.importorskip("trl")
    from rlqual.capture.session import Options
    from tests.check.support import OFFLINE, check_in, warm, write_script

    check = f"version: 1\ncommand: {json.dumps(warm())}\nupdates: 3\nrequire: gradient-replay\n"
    settings = settings_in(tmp_path, {"trl.yaml": check})
    write_script(settings.recipes)
    with mock.patch.dict(os.environ, OFFLINE):
        result = qualify(settings, instance, "trl.yaml")
    direct = check_in(settings.recipes, warm(), Options(updates=3), require=["gradient-replay"]).folder

    assert result.success, failures(result)
    assert "qualified" in made(result)
    assert saved_gates(folder_of(result)) == saved_gates(direct)
    pins = "evidence/script/pins.json"
    assert (folder_of(result) / pins).read_text() == (direct / pins).read_text()


@pytest.mark.long
def test_a_check_file_names_a_reference(tmp_path, instance):
    from tests.check.support import OFFLINE, warm
    from tests.recorder.example import write_example
    from tests.recorder.test_own_reference import FILE, OWN

    settings = settings_in(tmp_path, {"own.yaml": f"command: {json.dumps(warm())}\nquick: true\nreference: own.py"})
    write_example(settings.recipes, *OWN)
    (settings.recipes / "own.py").write_text(FILE.read_text())
    with mock.patch.dict(os.environ, OFFLINE):
        result = qualify(settings, instance, "own.yaml")
    assert "qualified" in made(result), failures(result)


def test_a_check_that_cannot_start_says_why(tmp_path, instance):
    settings = settings_in(tmp_path, {"job.yaml": "command: sh launch.sh", "lost.yaml": "command: ./lost.sh"})

    assert "lost.yaml: `./lost.sh`: no such program" in failures(qualify(settings, instance, "lost.yaml"))["packet"]
    assert "no overrides" in failures(qualify(settings, instance, "job.yaml", {"set": ["updates=2"]}))["packet"]
    result = qualify(settings, instance, "job.yaml")
    broken = made(result)["receipt"]
    assert broken["verdict"] == "inconclusive"
    assert "launch.sh" in broken["cause"]
    assert broken["next step"].startswith("Mend what broke off")
    assert list(checks(result)) == ["verified"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "command",
    [
        "python t.py --lr 1e-6 --name 'a b' --n 010",
        "[python, t.py, --lr, 1e-6, --name, a b, --n, 010]",
        '|\r\n  python t.py --lr 1e-6 \\\r\n    --name "a b" --n 010',
        "python t.py --lr 1e-6 \\\r\n    --name 'a b' --n 010",
    ],
)
def test_a_command_keeps_its_words_as_written(tmp_path, command, encoding):
    (tmp_path / "job.yaml").write_bytes(f"command: {command}\r\nwatch:\r\n".encode(encoding))
    words = ["python", "t.py", "--lr", "1e-6", "--name", "a b", "--n", "010"]
    assert read_check_file(tmp_path / "job.yaml").check.command == words


def test_a_check_file_takes_waivers(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("command: x")
    assert read_check_file(path).check.waivers == Waivers()
    path.write_text("command: x\nallow_unmeasured: Reward-Replay\naccept:\n  update-replay: 8-bit Adam\nquick: yes")
    assert read_check_file(path).check.waivers == Waivers(
        ["reward-replay"], {"update-replay": "8-bit Adam"}, quick=True
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: x\nversion: 2", "line 2: this release reads `version: 1`"),
        ("command: x\nsplit-after: 2", "line 2: unknown key `split-after`. Did you mean `split_after`"),
        ("command: x\nupdates: 1", "line 2: `updates` must be a whole number, at least 2"),
        ("command: x\nupdates: 3\nsplit_after: 3", "line 3: `split_after` must be less"),
        ("command: x\nrequire: [gradient_replay]", "Did you mean `gradient-replay`"),
        (
            "command: x\nallow_unmeasured: [reward_replay]",
            "line 2: `allow_unmeasured` names .* no gate",
        ),
        ("command: x\naccept: [update-replay]", "line 2: `accept` gives each gate a reason"),
        ("command: x\naccept:\n  update_replay: known", "line 2: `accept` names `update_replay`, which is no gate"),
        ("command: x\naccept:\n  update-replay:", "line 2: `accept` needs a reason for `update-replay`"),
        ("command: x\nwaivers: []", "line 2: unknown key `waivers`"),
        ("command: x\ntimeout: .nan", "above 0"),
        ("command: x\nstall_seconds: 0", "`stall_seconds`.*above 0"),
        ("command: x\nnondeterministic: maybe", "true or false"),
        ("command: x\nwatch: lost.jsonl", "there is no lost.jsonl"),
        ("command: python a.py && python b.py", "without a shell"),
        ("command: A=1 python a.py", "without a shell"),
        ("command: python 'a.py", "no closing quotation"),
        ("command: [python, {a: b}]", "plain text"),
        ("command:", "needs a command"),
    ],
)
def test_a_bad_check_file_is_named_with_its_fix(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_check_file(tmp_path / "job.yaml")
