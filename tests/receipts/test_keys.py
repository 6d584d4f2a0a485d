import json
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from rlqual.errors import InputError
from rlqual.receipts import generate_keys, signing_key
from rlqual.receipts.keys import load_public_key


def test_a_new_key_is_private_and_never_replaced(key):
    assert stat.S_IMODE(key.path.stat().st_mode) == 0o600
    assert sorted(path.name for path in key.path.parent.iterdir()) == ["rlqual.key", "rlqual.pub"]
    key.public_path.unlink()
    with pytest.raises(InputError, match="holds a key already"):
        generate_keys(key.path.parent)
    assert signing_key(key.path).key_id == key.key_id


def test_the_flag_comes_before_the_environment_and_that_before_ones_own_key(key, tmp_path, monkeypatch):
    own, other = signing_key(None), generate_keys(tmp_path / "other")
    assert own.created
    assert own.path.is_relative_to(tmp_path / "home")
    monkeypatch.setenv("RLQUAL_SIGNING_KEY", str(other.path))
    assert signing_key(None).key_id == other.key_id
    assert signing_key(key.path).key_id == key.key_id
    monkeypatch.setenv("RLQUAL_SIGNING_KEY", key.path.read_text())
    assert (signing_key(None).key_id, signing_key(None).public_path) == (key.key_id, None)


def test_first_runs_that_race_all_get_one_key():
    start = threading.Barrier(8)

    def first_run(_):
        start.wait()
        return signing_key(None)

    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(first_run, range(8)))
    assert sum(key.created for key in keys) == 1
    assert {key.key_id for key in keys} == {load_public_key(key.public_path).keyid for key in keys} == {keys[0].key_id}


def test_a_new_own_key_replaces_the_public_half_of_a_deleted_one():
    signing_key(None).path.unlink()
    key = signing_key(None)
    assert load_public_key(key.public_path).keyid == key.key_id


def test_an_encrypted_key(tmp_path, monkeypatch):
    monkeypatch.setenv("RLQUAL_KEY_PASSPHRASE", "open sesame")
    command = [sys.executable, "-m", "rlqual", "keygen", "--out", tmp_path, "--encrypt", "--json"]
    key_id = json.loads(subprocess.check_output(command))["key_id"]
    assert signing_key(tmp_path / "rlqual.key").key_id == key_id
    monkeypatch.setenv("RLQUAL_KEY_PASSPHRASE", "wrong")
    with pytest.raises(InputError, match="does not open this key"):
        signing_key(tmp_path / "rlqual.key")
    monkeypatch.delenv("RLQUAL_KEY_PASSPHRASE")
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="needs a passphrase"):
        signing_key(tmp_path / "rlqual.key")


def test_a_secret_in_the_wrong_form_is_not_echoed(key, monkeypatch):
    body = key.path.read_text().splitlines()[1]
    for value in (body, f"-----BEGIN {body}"):
        monkeypatch.setenv("RLQUAL_SIGNING_KEY", value)
        with pytest.raises(InputError, match="RLQUAL_SIGNING_KEY") as raised:
            signing_key(None)
        assert body not in str(raised.value)
        with pytest.raises(InputError, match="cannot be read") as raised:
            signing_key(Path(value))
        assert body[-20:] not in str(raised.value)


@pytest.mark.parametrize("line_end", ["\\n", "\\r\\n", " "])
def test_a_key_that_a_ci_system_put_on_one_line(key, monkeypatch, line_end):
    for path in (key.path, key.public_path):
        path.write_text(path.read_text().replace("\n", line_end))
    monkeypatch.setenv("RLQUAL_SIGNING_KEY", key.path.read_text())
    assert signing_key().key_id == signing_key(key.path).key_id == load_public_key(key.public_path).keyid == key.key_id


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_that_went_through_an_editor(key, encoding):
    for path in (key.path, key.public_path):
        path.write_text("  " + path.read_text().replace("\n", " \r\n  "), encoding=encoding)
    assert signing_key(key.path).key_id == load_public_key(key.public_path).keyid == key.key_id


def test_the_wrong_kind_of_key_is_named(key, tmp_path):
    other = ec.generate_private_key(ec.SECP256R1())
    (tmp_path / "ec.key").write_bytes(
        other.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    )
    (tmp_path / "junk").write_bytes(b"\xff\xfe\0")
    for load, path, message in [
        (signing_key, key.public_path, "this is a public key"),
        (signing_key, tmp_path / "ec.key", "not an Ed25519 key"),
        (signing_key, tmp_path / "junk", "not a private key"),
        (signing_key, tmp_path / "absent", "cannot be read"),
        (load_public_key, key.path, "this is a private key"),
        (load_public_key, tmp_path / "junk", "not a public key"),
    ]:
        with pytest.raises(InputError, match=message):
            load(path)
