import base64
import hashlib
import json
import math
import os
import random
import shutil
import subprocess
import sys

import pytest
from securesystemslib.dsse import Envelope
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.errors import InputError, RlqualError
from rlqual.evidence.codec import write_record
from rlqual.pipelines.pins import Pins
from rlqual.receipts import RECEIPT, SUMS, generate_keys, seal, verify
from rlqual.receipts.statement import PAYLOAD_TYPE, PREDICATE_TYPES, Statement

EVIDENCE = ["recipe.json", "grpo/update 1.jsonl", "grpo/checkpoints/note.json", "odd\\na\nmé"]


def result(arm, gate, status):
    return {"arm": arm, "gate": gate, "status": status, "cause": "", "measured": {"norm": math.nan}}


GATES = [
    result("grpo", "input-audit", "pass"),
    result("rltt", "input-audit", "pass"),
    result("grpo", "convergence", "pass"),
    result("rltt", "convergence", "unmeasured"),
    result("grpo", "token-ledger", "pass"),
]
QUALIFIED = {"verdict": "qualified", "gates": GATES}


@pytest.fixture
def unsealed(tmp_path):
    for name in [*EVIDENCE, "checkpoints/weights"]:
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text(name)
    return tmp_path / "run"


@pytest.fixture
def run(unsealed, key):
    seal(unsealed, QUALIFIED, key)
    return unsealed


def cli(*arguments, command="verify"):
    return CliRunner().invoke(app, [command, *map(str, arguments)])


def test_an_untouched_run_is_accepted_also_when_moved_and_without_its_checkpoints(run, key, tmp_path):
    shutil.rmtree(run / "checkpoints")
    verification = verify(run.rename(tmp_path / "moved"), [key.public_path], ["input-audit"])
    assert (verification.accepted, verification.problems, verification.files) == (True, [], len(EVIDENCE))
    assert verification.predicate["gates"][0]["measured"] == {"norm": "nan"}


def replace_with_link(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def change_with_sums(run):
    old, new = (hashlib.sha256(content).hexdigest() for content in (b"recipe.json", b"x"))
    (run / "recipe.json").write_text("x")
    (run / SUMS).write_text((run / SUMS).read_text().replace(old, new))


def edit_payload(run):
    envelope = json.loads((run / RECEIPT).read_text())
    payload = base64.b64decode(envelope["payload"]).replace(b"unmeasured", b"pass")
    (run / RECEIPT).write_text(json.dumps(envelope | {"payload": base64.b64encode(payload).decode()}))


TAMPERING = {
    "recipe.json was changed": change_with_sums,
    "recipe.json is missing": lambda run: (run / "recipe.json").unlink(),
    "grpo/.hidden was added": lambda run: (run / "grpo/.hidden").touch(),
    "grpo/SHA256SUMS was added": lambda run: (run / "grpo" / SUMS).touch(),
    "grpo/checkpoints/more was added": lambda run: (run / "grpo/checkpoints/more").touch(),
    "recipe.json is a link": lambda run: replace_with_link(run / "recipe.json"),
    "grpo is a link": lambda run: replace_with_link(run / "grpo"),
    "checkpoints is a link": lambda run: replace_with_link(run / "checkpoints"),
    "receipt.dsse.json is a link": lambda run: replace_with_link(run / RECEIPT),
    "SHA256SUMS is a link": lambda run: replace_with_link(run / SUMS),
    "pipe is not a regular file": lambda run: os.mkfifo(run / "pipe"),
    "SHA256SUMS was changed": lambda run: (run / SUMS).write_text(""),
    "SHA256SUMS is missing": lambda run: (run / SUMS).unlink(),
    "receipt.dsse.json is missing": lambda run: (run / RECEIPT).unlink(),
    "receipt.dsse.json is damaged": lambda run: (run / RECEIPT).write_text("[" * 100_000),
    "the signature does not match": edit_payload,
}


@pytest.mark.parametrize("problem", TAMPERING)
def test_tampering_is_refused_and_named(run, key, problem):
    TAMPERING[problem](run)
    verification = verify(run, [key.public_path])
    assert not verification.accepted
    assert verification.problems[0].startswith(problem)


def test_no_damage_to_the_envelope_crashes_or_changes_what_is_accepted(run, key):
    content, signed = (run / RECEIPT).read_bytes(), verify(run, [key.public_path]).predicate
    envelope, chance = json.loads(content), random.Random(0)
    places = chance.sample(range(len(content)), 150)
    damaged = [content[:at] + bytes([chance.randrange(256)]) + content[at + 1 :] for at in places]
    for junk in (None, 1, "", "é", [], {}, [None], [{}]):
        damaged += [json.dumps(envelope | {name: junk}).encode() for name in envelope]
        signatures = [envelope["signatures"][0] | {name: junk} for name in ("sig", "keyid")]
        damaged += [json.dumps(envelope | {"signatures": [each]}).encode() for each in signatures]
    for each in damaged:
        (run / RECEIPT).write_bytes(each)
        verification = verify(run, [key.public_path])
        assert verification.predicate == (signed if verification.accepted else {})


def test_any_of_several_keys_will_do_but_no_other(run, key, tmp_path):
    other = generate_keys(tmp_path / "other")
    assert verify(run, [other.public_path, key.public_path]).key_id == key.key_id
    refused = verify(run, [other.public_path])
    assert "not by a trusted key" in refused.problems[0]
    assert refused.predicate == {}


def test_a_key_in_the_run_folder_is_never_trusted(unsealed, key, tmp_path):
    shutil.copy(key.public_path, unsealed / "rlqual.pub")
    seal(unsealed, QUALIFIED, key)
    (tmp_path / "link.pub").symlink_to(unsealed / "rlqual.pub")
    for path in (unsealed / "rlqual.pub", tmp_path / "link.pub"):
        assert "lies inside the run folder" in verify(unsealed, [path]).problems[0]
    assert verify(unsealed, [unsealed / "../keys/rlqual.pub"]).accepted


@pytest.mark.parametrize("name", ["../outside", "{tmp_path}/outside"])
def test_a_signed_path_that_leaves_the_folder_is_refused(key, tmp_path, name):
    (tmp_path / "outside").touch()
    (tmp_path / "run").mkdir()
    name = name.format(tmp_path=tmp_path)
    statement = Statement("qualification", {name: hashlib.sha256().hexdigest()}, QUALIFIED)
    envelope = Envelope(statement.to_bytes(), PAYLOAD_TYPE, {})
    envelope.sign(key.signer)
    (tmp_path / "run" / RECEIPT).write_text(json.dumps(envelope.to_dict()))
    (tmp_path / "run" / SUMS).write_bytes(statement.sums())
    assert verify(tmp_path / "run", [key.public_path]).problems == [f"{name} is a path that leaves the run folder"]


@pytest.mark.parametrize(
    ("predicate", "problem"),
    [
        ({"verdict": "rejected", "gates": [result("a", "g", "fail")]}, "rejected, not qualified: g failed in arm a"),
        ({"verdict": "inconclusive", "gates": []}, "inconclusive, not qualified"),
        ({"verdict": "qualified", "gates": []}, "do not bear that out"),
        ({"verdict": "qualified", "gates": [*GATES, result("a", "g", "fail")]}, "do not bear that out"),
        ({"verdict": "qualified"}, "malformed"),
    ],
)
def test_an_intact_receipt_must_also_say_qualified(unsealed, key, predicate, problem):
    seal(unsealed, predicate, key)
    (found,) = verify(unsealed, [key.public_path]).problems
    assert problem in found


@pytest.mark.parametrize(
    ("gate", "problem"),
    [
        ("convergence", "in arm rltt: its status is unmeasured"),
        ("token-ledger", "in arm rltt: its status is absent"),
        ("input_audit", "Did you mean `input-audit`"),
    ],
)
def test_a_required_gate_must_pass_in_every_arm(run, key, gate, problem):
    (found,) = verify(run, [key.public_path], [gate]).problems
    assert problem in found


@pytest.mark.parametrize("predicate", [{"verdict": "controlled"}, QUALIFIED])
def test_a_comparison_never_satisfies_verify(unsealed, key, predicate):
    seal(unsealed, predicate, key, kind="comparison")
    for flags in ([], ["--require", "input-audit"], ["--recipe", "tiny"], ["--", "python", "train.py"]):
        refused = cli(unsealed, "--key", key.public_path, *flags)
        assert refused.exit_code == 1
        assert "this is a comparison of logs" in refused.stdout
        assert "qualified" not in refused.stdout
    printed = json.loads(cli(unsealed, "--key", key.public_path, "--json").stdout)
    assert (printed["accepted"], printed["kind"]) == (False, "comparison")


def test_a_comparison_has_its_own_command(unsealed, key):
    seal(unsealed, {"verdict": "confounded"}, key, kind="comparison")
    intact = cli(unsealed, "--key", key.public_path, command="verify-comparison")
    assert intact.exit_code == 0
    assert "is a comparison of logs. Its verdict is confounded" in intact.stdout
    assert "qualified" not in intact.stdout
    (unsealed / "recipe.json").write_text("x")
    assert cli(unsealed, "--key", key.public_path, command="verify-comparison").exit_code == 1


def test_a_run_is_no_comparison(run, key):
    refused = cli(run, "--key", key.public_path, command="verify-comparison")
    assert refused.exit_code == 1
    assert "this is a run's receipt" in refused.stdout


def test_pins_that_changed_after_signing_are_not_followed(unsealed, key):
    pins = unsealed / "evidence/script/pins.json"
    write_record(pins, Pins(None, {}))
    seal(unsealed, QUALIFIED | {"command": ["python"]}, key)
    assert cli(unsealed, "--key", key.public_path, "--", "python").exit_code == 0
    write_record(pins, Pins(None, {str(key.path): "0" * 64}))
    refused = cli(unsealed, "--key", key.public_path, "--json", "--", "python")
    assert json.loads(refused.stdout)["problems"] == ["evidence/script/pins.json was changed after signing"]


def test_a_receipt_is_never_replaced(run, key):
    before = [(run / name).read_bytes() for name in (RECEIPT, SUMS)]
    (run / "late").touch()
    with pytest.raises(RlqualError, match="never replaced"):
        seal(run, QUALIFIED, key)
    assert [(run / name).read_bytes() for name in (RECEIPT, SUMS)] == before


def test_a_link_is_not_signed(unsealed, key):
    replace_with_link(unsealed / "recipe.json")
    with pytest.raises(RlqualError, match=r"recipe\.json is a link"):
        seal(unsealed, QUALIFIED, key)
    assert not (unsealed / RECEIPT).exists()


def test_the_command(run, key):
    accepted = cli(run, "--key", key.public_path)
    assert accepted.exit_code == 0
    assert "Not measured: convergence" in accepted.stdout
    (run / "\x1b[2J\nAccepted").touch()
    refused = cli(run, "--key", key.public_path)
    assert refused.exit_code == 1
    assert refused.stdout.splitlines()[1:] == ["  - \\x1b[2J\\nAccepted was added after signing"]
    assert json.loads(cli(run, "--key", key.public_path, "--json").stdout)["accepted"] is False
    assert isinstance(cli(run, "--key", key.public_path, "--set", "a=1").exception, InputError)
    command = [sys.executable, "-m", "rlqual", "verify", run / "absent", "--key", key.public_path]
    assert subprocess.run(command, capture_output=True).returncode == 2


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_sha256sum_checks_every_file(run):
    checked = subprocess.run(["sha256sum", "--strict", "-c", SUMS], cwd=run, capture_output=True, check=True)
    assert checked.stdout.count(b": OK") == len(EVIDENCE)


@pytest.mark.skipif(not shutil.which("cosign"), reason="needs cosign")
def test_cosign_accepts_a_subject_until_it_changes(run, key):
    # With a key file and no transparency log, cosign opens no connection.
    command = ["cosign", "verify-blob-attestation", "--insecure-ignore-tlog", "--key", key.public_path]
    command += ["--type", PREDICATE_TYPES["qualification"], "--signature", run / RECEIPT, run / "recipe.json"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    (run / "recipe.json").write_text("x")
    assert subprocess.run(command, capture_output=True).returncode != 0


def test_a_change_since_the_receipt_refuses_it(run, key, monkeypatch):
    def compare_recipe(folder, predicate, recipe, overrides, found):
        found.changes += [f"{recipe} was {predicate['verdict']} without {each}" for each in overrides]

    monkeypatch.setattr("rlqual.pipelines.recipe_pins.compare_recipe", compare_recipe)
    assert cli(run, "--key", key.public_path, "--recipe", "tiny").exit_code == 0
    refused = cli(run, "--key", key.public_path, "--recipe", "tiny", "--set", "optimizer.lr=1")
    assert refused.exit_code == 1
    assert "tiny was qualified without optimizer.lr=1" in refused.stdout
