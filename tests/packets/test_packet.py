import hashlib
import json
import re
import shutil
import subprocess
import sys

import pytest

from rlqual.errors import InputError
from rlqual.packets import load_packet, locate_packet

FILES = ("train.jsonl", "heldout.jsonl", "manifest.json")


@pytest.fixture
def sums(tmp_path):
    return shutil.copytree(locate_packet("sums", tmp_path), tmp_path / "copy")


def test_freezing_its_source_reproduces_the_shipped_packet(sums, tmp_path):
    out = tmp_path / "again"
    command = ["freeze", sums / "source.jsonl", "--out", out, "--system", "Answer briefly.", "--json"]
    printed = json.loads(subprocess.check_output([sys.executable, "-m", "rlqual", *command]))
    assert [(out / name).read_bytes() for name in FILES] == [(sums / name).read_bytes() for name in FILES]
    assert printed["sha256"] == load_packet(sums).sha256


def test_the_shipped_sums_are_right_and_no_pair_of_operands_recurs(sums):
    packet = load_packet(sums)
    rows = packet.train + packet.heldout
    operands = [tuple(sorted(map(int, re.findall(r"\d+", row.prompt[1]["content"])))) for row in rows]
    assert (len(packet.train), len(packet.heldout), len(set(operands))) == (12, 8, 20)
    assert [row.fields["answer"] for row in rows] == [str(a + b) for a, b in operands]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("train.jsonl", lambda text: text.replace("What", "what", 1), "changed since it was frozen"),
        ("heldout.jsonl", lambda text: text.replace("\n", "\r\n"), "Only its line endings differ"),
        ("manifest.json", lambda text: text[:40], "not a readable manifest"),
        ("manifest.json", lambda text: "[]", "no `format_version`"),
        ("manifest.json", lambda text: text.replace('_version": 1', '_version": 2'), "this rlqual reads 1"),
        ("manifest.json", lambda text: text.replace("heldout.jsonl", "other"), "must hold the hashes"),
        ("manifest.json", lambda text: text.replace('names": {}', 'values": {"a": 1}'), "`fields` is damaged"),
    ],
)
def test_a_packet_that_no_longer_matches_is_refused(sums, name, edit, message):
    (sums / name).write_text(edit((sums / name).read_text()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_packet(sums)


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(sums, name):
    (sums / name).unlink()
    with pytest.raises(InputError, match=f"{name}: the packet lacks this file"):
        load_packet(sums)


def test_a_prompt_in_both_splits_is_refused_even_with_matching_hashes(sums):
    shutil.copy(sums / "train.jsonl", sums / "heldout.jsonl")
    manifest = json.loads((sums / "manifest.json").read_text())
    manifest["sha256"]["heldout.jsonl"] = hashlib.sha256((sums / "heldout.jsonl").read_bytes()).hexdigest()
    (sums / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"heldout.jsonl, line 1: repeats the prompt of .*train.jsonl, line 1"):
        load_packet(sums)


def test_ones_own_packet_comes_before_a_shipped_one_of_that_name(sums, tmp_path):
    own = sums.rename(tmp_path / "sums")
    assert locate_packet("sums", tmp_path) == own.resolve()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sum", "Did you mean `sums`"),
        ("copy/source.jsonl", "Freeze it first"),
        ("copy/train.jsonl", "Name its folder"),
        (".", "has no manifest.json"),
    ],
)
def test_what_is_not_a_packet(sums, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        locate_packet(name, tmp_path)
