import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from rlqual.errors import InputError
from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import RunHeader
from rlqual.files import sha256_file
from rlqual.gates.result import Status, Verdict
from rlqual.models.folders import weight_files_sha256
from rlqual.packets import load_packet
from rlqual.pipelines import folders, stages
from rlqual.pipelines.audit import audit_saved
from rlqual.pipelines.qualify import Interrupted, qualify
from rlqual.receipts import verify
from rlqual.recipe.loading import load_recipe
from tests.support.runs import (
    model_folder,
    result_of,
    run_tiny,
    shared_key,
    shared_launcher,
    shared_run,
    small,
)


@pytest.fixture(scope="module")
def qualified():
    return shared_run()


def statuses(folder):
    return [phase.outcome.status for phase in read_run(folder.path).arms[0].phases]


def test_tiny_qualifies_with_every_phase_in_a_process_of_its_own(qualified):
    folder, judgement = qualified
    assert judgement.verdict is Verdict.QUALIFIED
    processes = [phase.workers[0].start.process for arm in read_run(folder.path).arms for phase in arm.phases]
    assert len(set(processes)) == 6


def test_the_receipt_tells_what_ran(qualified):
    folder, judgement = qualified
    verification = verify(folder.path, [shared_key().public_path])
    predicate = verification.predicate
    assert verification.accepted
    assert predicate["gates"] == json.loads((folder.path / "gates.json").read_text())["gates"]
    assert [gate["status"] for gate in predicate["gates"]] == [result.status for result in judgement.results]
    assert predicate["recipe"]["arms"]["rltt"]["model"]["loops"] == 4
    assert predicate["digests"]["grpo"]["packet"] == load_packet(folders.packet_copy(folder, "grpo")).sha256
    assert {"weights", "weight_files", "source", "reward"} <= set(predicate["digests"]["grpo"])
    assert {"rlqual", "torch", "transformers"} <= set(predicate["packages"])
    assert predicate["phases"]["grpo"]["resume"]["workers"][0]["usage"]["tokens_per_second"] > 0
    assert {name.split("/")[1] for name in predicate["checkpoints"]} == {"grpo", "rltt"}
    assert all(sha256_file(folder.path / name) == digest for name, digest in predicate["checkpoints"].items())


def test_a_moved_folder_without_checkpoints_audits_the_same(qualified, tmp_path):
    folder, judgement = qualified
    copy = shutil.copytree(folder.path, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    assert audit_saved(RunFolder(copy)).to_json() == judgement.to_json()
    assert verify(copy, [shared_key().public_path]).accepted


def test_complete_evidence_is_not_qualified_until_it_is_signed(tmp_path):
    pin = f"model.sha256={weight_files_sha256(Path(model_folder()))}"
    folder = stages.prepare(load_recipe("tiny", [*small(), pin]), tmp_path / "run")
    with pytest.raises(InputError, match="continuous phase of `grpo` has not ended"):
        stages.run_phase(folder, "grpo", "split", shared_launcher())
    for phase in ("continuous", "split", "resume"):
        stages.run_phase(folder, "grpo", phase, shared_launcher())
    assert audit_saved(folder).verdict is Verdict.INCONCLUSIVE
    stages.sign(folder, stages.audit(folder), shared_key())
    assert audit_saved(folder).verdict is Verdict.QUALIFIED


@pytest.mark.parametrize("pin", ["model.sha256", "training.source_sha256"])
def test_a_wrong_pin_ends_the_arm_before_training(tmp_path, pin):
    folder, judgement = run_tiny(tmp_path, *small(), f"{pin}={'0' * 64}")
    assert result_of(judgement, "input-audit").status is Status.FAIL
    assert statuses(folder) == ["skipped"] * 3
    assert verify(folder.path, [shared_key().public_path]).predicate["verdict"] == "rejected"


def test_a_required_gate_that_fails_spares_the_restart(tmp_path):
    folder, judgement = run_tiny(tmp_path, *small(), "optimizer.name=sgd")
    assert [failure.gate for failure in judgement.failures] == ["adam-state-change"]
    assert statuses(folder) == ["finished", "skipped", "skipped"]
    assert judgement.broke_off == []


def test_bad_input_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="needs a looped model"):
        stages.prepare(load_recipe("tiny", ["arms.rltt.model.loops=1"]), tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_is_refused(qualified, tmp_path):
    (tmp_path / "notes.txt").touch()
    cases = {qualified[0].path: "already holds a run", tmp_path: "not empty", tmp_path / "notes.txt": "not a folder"}
    for out, message in {**cases, tmp_path / "notes.txt/run": "cannot be written"}.items():
        with pytest.raises(InputError, match=message):
            stages.prepare(load_recipe("tiny", small()), out)


def test_of_drivers_that_race_for_a_folder_one_wins(tmp_path, monkeypatch):
    all_saw_it_free = Barrier(8)
    monkeypatch.setattr(folders, "check_free", lambda out: all_saw_it_free.wait())
    with ThreadPoolExecutor(8) as pool:
        claims = [pool.submit(folders.create, tmp_path / "run", RunHeader(str(n), ["a"], "")) for n in range(8)]
    winners = [str(number) for number, claim in enumerate(claims) if not isinstance(claim.exception(), InputError)]
    assert winners == [read_run(tmp_path / "run").header.name]


def test_a_running_arm_cannot_be_retried(qualified):
    with folders.exclusively(qualified[0], "grpo"), pytest.raises(InputError, match="another process is running"):
        stages.run_phase(qualified[0], "grpo", "continuous", shared_launcher())


def test_an_interrupt_while_the_folder_is_filled_frees_it(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(stages, "model_files", interrupt)
    with pytest.raises(KeyboardInterrupt):
        stages.prepare(load_recipe("tiny", small()), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupt_between_phases_is_signed_and_passed_on(tmp_path):
    def interrupt(*_):
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted) as stopped:
        qualify(load_recipe("tiny", small()), tmp_path, launcher=shared_launcher(), key=shared_key(), ended=interrupt)
    assert statuses(stopped.value.folder) == ["finished", "broken", "skipped"]
    assert "SIGTERM" in verify(tmp_path, [shared_key().public_path]).predicate["broke_off"][0]


def test_gates_that_crash_cost_the_verdict_and_not_the_receipt(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "audit", lambda *_: 1 / 0)
    folder, _ = run_tiny(tmp_path, *small(), f"model.sha256={'0' * 64}")
    predicate = verify(folder.path, [shared_key().public_path]).predicate
    assert predicate["verdict"] == "inconclusive"
    assert "ZeroDivisionError" in predicate["broke_off"][0]
