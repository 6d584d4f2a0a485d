"""A loop with a loss and an estimator of its own, judged by the user's reference."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.evidence.records import Waivers
from rlqual.receipts import verify
from rlqual.reference.registry import load
from tests.check.support import check_in, warm, write_script
from tests.check.test_command import rlqual
from tests.recorder.example import check_example
from tests.recorder.test_left_out import LOSS, MICRO_BATCH, TWO_PASSES, declaring
from tests.support.marks import long_but
from tests.support.runs import shared_key

FILE = Path(__file__).parents[2] / "examples" / "own_reference.py"
DIGEST = hashlib.sha256(FILE.read_bytes()).hexdigest()
QUICK = Waivers(quick=True)
GATES = ("advantage-replay", "gradient-replay")
GSPO = """if done % 2 == 0: old = logprobs.detach()
    ratio = (((logprobs - old) * mask).sum(1) / mask.sum(1)).exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.99, 1.01) * advantages).mean()"""
OWN = [
    *TWO_PASSES,
    (LOSS, GSPO),
    (MICRO_BATCH, MICRO_BATCH[:-1] + ", old_logprobs=old)"),
    ("rewards.std(1,", "rewards.mean(1,"),
    declaring(
        objective__name="gspo",
        objective__estimator="over_the_mean",
        objective__std=...,
        objective__aggregation="sample_mean",
        objective__clip_low=0.01,
        objective__clip_high=0.01,
        data__updates_per_rollout=2,
        data__passes=2,
    ),
]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return check_example(folder, *OWN, reference=load(Path(shutil.copy(FILE, folder))))


def audit(checked, *flags):
    words = ["audit", str(checked.folder), "--json", *map(str, flags)]
    judgement = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)
    return judgement, [gate for gate in judgement["gates"] if gate["gate"] in GATES]


def test_it_qualifies_and_the_receipt_and_the_report_name_the_file(healthy):
    healthy.assert_healthy()
    assert healthy.judgement.waived == {}
    assert not any("ratio" in note for note in healthy.gate("gradient-replay")["not_exercised"])
    predicate = verify(healthy.folder, [shared_key().public_path]).predicate
    assert predicate["reference"] == {"name": FILE.name, "sha256": DIGEST}
    assert DIGEST in (healthy.folder / "report.html").read_text()


def test_audit_needs_the_same_file_again_and_loads_none_by_itself(healthy, tmp_path):
    assert audit(healthy, "--reference", FILE)[0]["verdict"] == "qualified"
    other = tmp_path / "other.py"
    other.write_text(f"{FILE.read_text()}# edited\n")
    for flags, words in [((), DIGEST), (("--reference", other), "and not other.py (SHA-256 ")]:
        judgement, gates = audit(healthy, *flags)
        assert judgement["verdict"] == "inconclusive"
        for gate in gates:
            assert gate["status"] == "unmeasured"
            assert all(word in gate["cause"] for word in ("--reference", FILE.name, words))


def test_without_the_file_it_is_inconclusive_and_no_wrong_grpo(tmp_path):
    checked = check_example(tmp_path, *OWN, waivers=QUICK)
    assert (checked.verdict, checked.having("fail")) == ("inconclusive", set())
    for gate, name in zip(GATES, ("`over_the_mean`", "`gspo`"), strict=True):
        assert name in checked.gate(gate)["cause"]
        assert "--reference" in checked.gate(gate)["cause"]


@pytest.mark.parametrize(
    ("edit", "gate", "words"),
    long_but(
        [
            (("ratio.clamp(0.99, 1.01)", "ratio"), "gradient-replay", "clip_low inf"),
            (("/ (rewards.mean(1,", "/ (rewards.amax(1,"), "advantage-replay", "`over_the_mean`"),
        ],
        0,
    ),
)
def test_a_faulty_twin_is_rejected(tmp_path, edit, gate, words):
    checked = check_example(tmp_path, *OWN, edit, waivers=QUICK, reference=load(FILE))
    checked.assert_rejected(gate, words)
    assert checked.having("fail") == {gate}


@pytest.mark.long
def test_functions_that_go_wrong_are_blamed_on_their_file(tmp_path):
    broken = tmp_path / "broken.py"
    broken.write_text(FILE.read_text().replace("np.mean(", "np.meen(").replace("std_eps))", "std_eps))[1:]"))
    checked = check_example(tmp_path, *OWN, waivers=QUICK, reference=load(broken))
    assert (checked.verdict, checked.having("fail"), checked.judgement.breakages) == ("inconclusive", set(), [])
    assert "of broken.py returned the shape (31,)" in checked.gate("advantage-replay")["cause"]
    assert "of broken.py raised AttributeError in line 20" in checked.gate("gradient-replay")["cause"]


def test_a_bad_file_stops_the_check_before_any_launch(tmp_path):
    result = rlqual(tmp_path, "check", "--reference", "none.py", "--", "touch", "ran")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "none.py: the reference cannot be read" in result.stderr


@pytest.mark.long
def test_a_trl_loss_type_is_looked_up_by_its_name(tmp_path):
    write_script(tmp_path, loss_type="cispo", epsilon_high=1.02, num_iterations=2)
    checked = check_in(tmp_path, warm(), waivers=QUICK, reference=load(FILE))
    checked.assert_waived("resume-recovery", "heldout-equality")
    assert checked.gate("gradient-replay")["not_exercised"].count("the clipped ratio: every update is on-policy") == 0
