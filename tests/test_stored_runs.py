"""What each released version stored still opens whole, with the same results."""

import json
import tarfile
from pathlib import Path

import pytest

from rlqual.evidence.layout import RunFolder
from rlqual.packets import load_packet
from rlqual.pipelines import folders, stages
from rlqual.receipts import verify
from rlqual.trainer import checkpoint_files
from rlqual.trainer.team import Team

STORED = [Path(__file__).parent / "stored" / "version-1.tar.xz"]


@pytest.fixture(params=STORED, ids=lambda archive: archive.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_receipt_verifies(stored):
    assert verify(stored / "run", [stored / "rlqual.pub"]).problems == []


def test_the_evidence_gives_the_stored_results(stored):
    saved = json.loads((stored / "run" / "gates.json").read_text())
    again = stages.audit(RunFolder(stored / "run")).to_json()
    assert again["verdict"] == saved["verdict"] == "qualified"
    statuses = {gate["gate"]: gate["status"] for gate in again["gates"]}
    assert {gate["gate"]: gate["status"] for gate in saved["gates"]}.items() <= statuses.items()


def test_the_recipe_packet_and_checkpoint_open(stored):
    folder = RunFolder(stored / "run")
    ((name, arm),) = stages.saved_recipe(folder).arms.items()
    assert arm.model.lora.rank == 1
    assert len(load_packet(folders.packet_copy(folder, name)).train) == 12
    (checkpoint,) = folder.checkpoints(name).glob("update-*")
    checkpoint_files.check(checkpoint, Team(0, 1))
