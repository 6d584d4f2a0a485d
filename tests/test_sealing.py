import hashlib
import stat

import pytest

from rlqual.redaction import Match, is_secret, match_command, match_seal, seal


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "rlqual" / "seal.key"


def test_a_seal_tells_equal_from_different(key_file):
    sealed = seal("hunter2")
    assert [match_seal(sealed, value).value for value in ("hunter2", b"hunter2", "hunter3")] == [
        "equal",
        "equal",
        "different",
    ]
    assert seal("hunter2") == sealed
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert list(key_file.parent.iterdir()) == [key_file]


def test_without_the_key_a_guess_cannot_be_tried(key_file):
    sealed = seal("hunter2")
    key_file.unlink()
    assert match_seal(sealed, "hunter2") is Match.UNKNOWN
    assert not key_file.exists()
    assert set(seal("hunter2").split(":")) & set(sealed.split(":")) == {"sealed"}
    assert match_seal(sealed, "hunter2") is match_seal(sealed, "hunter3") is Match.UNKNOWN


def test_an_emptied_key_file_is_no_key(key_file):
    key_file.parent.mkdir()
    key_file.touch()
    assert hashlib.sha256(b"").hexdigest()[:16] not in seal("hunter2")


def test_a_folder_that_cannot_be_written_still_seals(key_file):
    key_file.parent.touch()
    assert match_seal(seal("hunter2"), "hunter3") is Match.DIFFERENT


def test_a_pair_is_secret_by_its_name_or_by_its_value():
    assert is_secret("HF_TOKEN", "hunter2")
    assert is_secret("JUDGE_URL", "https://me:hunter2@judge.example/v1")
    assert not is_secret("REWARD_SIGN", "-1")


REVISION = "9f8a7b6c5d4e3f2a1b0c9d8e"
DIGESTED = f"--revision=[redacted:{hashlib.sha256(REVISION.encode()).hexdigest()[:12]}]"


@pytest.mark.parametrize(
    ("saved", "command", "match"),
    [
        ("--lr 1", "--lr 1", Match.EQUAL),
        ("--lr 1", "--lr 2", Match.DIFFERENT),
        ("--lr 1", "--lr 1 --fast", Match.DIFFERENT),
        ("--api_key [redacted]", "--api_key hunter2", Match.UNKNOWN),
        ("--api_key [redacted]", "--api_key [redacted]", Match.UNKNOWN),
        ("--api_key [redacted] --lr 1", "--api_key hunter2 --lr 2", Match.DIFFERENT),
        ("https://[redacted]@a.example", "https://me:pw@a.example", Match.UNKNOWN),
        ("https://[redacted]@a.example", "https://me:pw@b.example", Match.DIFFERENT),
        # As the first receipts hold them.
        (DIGESTED, f"--revision={REVISION}", Match.EQUAL),
        (DIGESTED, f"--revision=0{REVISION}", Match.DIFFERENT),
        ("/ckpt/[redacted]", "/ckpt/hf_qwen2-7b-sft-step1000", Match.UNKNOWN),
        ("/ckpt/[redacted]", "/ckpt/llama", Match.DIFFERENT),
        ("--end_token [redacted]", "--end_token X", Match.UNKNOWN),
        ("--end_token [redacted] runs/[redacted]", "--end_token FINISH runs/FINISH", Match.UNKNOWN),
        ("--model [redacted]", "--model llama", Match.DIFFERENT),
        ("--judge_key abc", "--judge_key abc", Match.EQUAL),
        ("--judge_key abc", "--judge_key abd", Match.DIFFERENT),
    ],
)
def test_a_saved_command_is_never_equal_by_what_it_hides(saved, command, match):
    assert match_command(saved.split(), command.split()) is match
