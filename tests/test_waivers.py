"""Waivers and accepted failures, from the flags to the headline, the receipt and `verify`."""

import json
import sys
from xml.etree import ElementTree

import pytest

from rlqual.errors import InputError
from rlqual.recipe.loading import load_recipe
from tests.check.support import warm
from tests.recorder.example import write_example
from tests.support.cli import rlqual
from tests.support.runs import result_of, run_tiny, shared_key, small
from tests.support.stored import stored_run


def verify(folder, *words):
    return rlqual("verify", folder, "--key", shared_key().public_path, *words)


def test_check_with_each_flag(tmp_path):
    unknown_estimator = ('"std": "group_sample"', '"std": None')
    write_example(tmp_path, unknown_estimator, ("optimizer.step()", "optimizer.step(); model.head.bias.data += 0.01"))
    flags = ["--quick", "--allow-unmeasured", "Advantage-Replay", "--accept", "update-replay=a=b, <by design>"]
    done = rlqual("check", "--out", "run", "--key", shared_key().path, "--json", *flags, "--", *warm(), cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    found, run = json.loads(done.stdout), tmp_path / "run"
    assert found["waived"] == ["resume-recovery", "heldout-equality", "advantage-replay"]
    assert (found["accepted"], found["warnings"]) == ({"update-replay": "a=b, <by design>"}, [])
    statuses = {gate["gate"]: gate["status"] for gate in found["gates"]}
    assert [statuses[gate] for gate in (*found["waived"], "update-replay")] == [*["unmeasured"] * 3, "fail"]
    assert not list(run.glob("evidence/script/[sr]*/rank-*"))

    for text in (rlqual("audit", run).stdout, (run / "report.html").read_text(), (run / "summary.md").read_text()):
        assert "Waived: resume-recovery (--quick)" in " ".join(text.split())
        assert "by design" in text
    assert ElementTree.parse(run / "junit.xml").getroot().attrib["failures"] == "0"
    accepted = verify(run)
    assert accepted.returncode == 0
    assert "Waived: resume-recovery, heldout-equality, advantage-replay." in accepted.stdout
    assert "update-replay: a=b, <by design>" in accepted.stdout
    strict = verify(run, "--strict")
    assert strict.returncode == 1
    assert all(gate in strict.stdout for gate in (*found["waived"], "update-replay"))
    assert verify(run, "--require", "update-replay").returncode == 1


@pytest.mark.parametrize(
    ("kind", "flags", "status"),
    [
        ("trl-lora-dropout", [], 3),
        ("trl-lora-dropout", ["--allow-unmeasured", "logprob-agreement"], 0),
        ("trl-lora-dropout", ["--accept", "logprob-agreement=known"], 3),
        ("rejected", ["--allow-unmeasured", "gradient-replay"], 1),
        ("rejected", ["--accept", "gradient-replay=known"], 0),
        (
            "broken",
            [f"--allow-unmeasured={gate}" for gate in ("resume-recovery", "heldout-equality", "reward-replay")],
            3,
        ),
        ("rejected", ["--accept", "gradient-replay"], 2),
        ("rejected", ["--allow-unmeasured", "gradient"], 2),
    ],
)
def test_audit_covers_what_its_flag_names_and_no_more(kind, flags, status):
    assert rlqual("audit", stored_run(kind), *flags).returncode == status


def test_an_accepted_link_blocks_nothing_and_replay_off_is_a_waiver(tmp_path):
    keys = ["optimizer.name=sgd", "accept={adam-state-change: SGD is meant}", "allow_unmeasured=update-replay"]
    _, judgement = run_tiny(tmp_path, *small(), *keys)
    assert (judgement.verdict, judgement.accepted) == ("qualified", {"adam-state-change": "SGD is meant"})
    assert result_of(judgement, "resume-recovery").status == "pass"
    off = dict.fromkeys(("reward-replay", "logprob-agreement", "gradient-replay"), "`training.replay: false`")
    assert judgement.waived == off | {"update-replay": "allowed to stay unmeasured"}


@pytest.mark.parametrize("key", ["allow_unmeasured=[gradient]", "accept={update-replay: ' '}"])
def test_a_recipes_waivers_are_checked(key):
    with pytest.raises(InputError, match=r"Did you mean `gradient-replay`|needs a reason"):
        load_recipe("tiny", [key])


def test_a_run_that_never_trained_prints_its_one_cause(tmp_path):
    (tmp_path / "train.py").write_text("import no_such_module")
    done = rlqual("check", "--key", shared_key().path, "--", sys.executable, "train.py", cwd=tmp_path)
    assert done.returncode == 3
    assert "no_such_module" in done.stdout
    assert "unmeasured" not in done.stdout
