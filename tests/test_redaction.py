import base64
import json
import pprint
import random
import shlex
import string
import sys
from argparse import Namespace
from urllib.parse import quote_plus

import pytest
import yaml

from rlqual.redaction import Match, is_secret, match_command, redact, redact_command
from rlqual.workers.logs import PROGRESS, note_progress
from tests.support.planted import PLANTED, SETTINGS


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "db_password", "AWS_SECRET_ACCESS_KEY", "OPENAI_APIKEY"])
def test_a_secret_variable_is_hidden_however_it_is_quoted(monkeypatch, name):
    secret = "two\nlines of it"
    monkeypatch.setenv(name, secret)
    assert redact(f"401 for {secret}, as {secret!r}") == "401 for [redacted], as '[redacted]'"


def test_an_opaque_value_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("JUDGE", "9f8a7b6c5d4e3f2a1b0c9d8e")
    assert redact("sent 9f8a7b6c5d4e3f2a1b0c9d8e") == "sent [redacted]"


def test_ordinary_text_stays(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false-ish")
    monkeypatch.setenv("PWD", "/home/me/work")
    text = "false-ish in /home/me/work: max_new_tokens=100000, eos_token=<|im_end|>, hf_hub_download_with_retry, task-1"
    monkeypatch.setenv("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    text += " HuggingFaceTB/SmolLM2-135M-Instruct: unknown token: banana, {'mask_token': '<mask>'}, api_key=None"
    assert redact(text) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:hunter2@host/path", "https://[redacted]@host/path"),
        ("GET /v1?key=abcdef12&x=1", "GET /v1?key=[redacted]&x=1"),
        ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer [redacted]"),
        ("https://me:p@ss@host/path", "https://[redacted]@host/path"),
        ("Authorization: Basic bWU6aHVudGVy", "Authorization: Basic [redacted]"),
        ("Namespace(api_key='hunter2', lr=1)", "Namespace(api_key='[redacted]', lr=1)"),
        ('{"token": "hunter2"}', '{"token": "[redacted]"}'),
        ("Cookie: a=1x; session=hunter2", "Cookie: [redacted]"),
        ("passphrase: correct horse battery\nlr: 1", "passphrase: [redacted]\nlr: 1"),
        ("wandb_key: hunter2", "wandb_key: [redacted]"),
        ('API_KEY: str | None = "hunter2"', 'API_KEY: str | None = "[redacted]"'),
        ('os.getenv("JUDGE_KEY", "hunter2")', 'os.getenv("JUDGE_KEY", "[redacted]")'),
        ('add("--judge_key", type=str, default="hunter2")', 'add("--judge_key", type=str, default="[redacted]")'),
        ("│ hub_token  │ hunter2 │\n| token | logprob |", "│ hub_token  │ [redacted] │\n| token | logprob |"),
        ("judge:\n  api_key: >-\n    hunter2\nlr: 1", "judge:\n  api_key: >-\n    [redacted]\nlr: 1"),
        ("password:\r\n  hunter2\r\n", "password:\r\n  [redacted]\r\n"),
        ("if token:\n    continue\nauth:\n  user:\n", "if token:\n    continue\nauth:\n  user:\n"),
        ("judge_keys=hunter2,hunter3 batch_keys=input_ids", "judge_keys=[redacted] batch_keys=input_ids"),
        ("api_key\thunter2", "api_key\t[redacted]"),
        ("bad hf_" + "Ab1" * 11, "bad [redacted]"),
    ],
)
def test_what_looks_like_a_credential_is_hidden(text, shown):
    assert redact(text) == shown


def test_a_command_loses_its_secrets_and_nothing_else():
    command = [
        "python",
        "train.py",
        "--hub_token",
        "abc",
        "--api-key=s3cr3t!",
        "+judge.password=x",
        "--pad_token",
        "<pad>",
    ]
    assert redact_command(command) == [
        *["python", "train.py", "--hub_token", "[redacted]", "--api-key=[redacted]"],
        *["+judge.password=[redacted]", "--pad_token", "<pad>"],
    ]
    assert redact("refused s3cr3t!", command) == "refused [redacted]"


def test_a_secret_is_hidden_stripped_encoded_or_line_by_line(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "pä ss/word\n")
    monkeypatch.setenv("RLQUAL_SIGNING_KEY", "-----BEGIN-----\nthe body of the key itself\n-----END-----")
    for shown in ("pä ss/word", quote_plus("pä ss/word"), json.dumps("pä ss/word")[1:-1], "the body of the key itself"):
        assert redact(f"[rank0] {shown}") == "[rank0] [redacted]"


@pytest.mark.parametrize(
    "words",
    [
        ["bash", "-c", "python train.py --api-key {}; echo done"],
        ["bash", "-c", "JUDGE_KEY='{}' python train.py"],
        ["env", "OPENAI_KEY={}", "python"],
        ["--judge", '{"model": "m", "api_key": "{}"}'],
        ["--header", "X-API-Key: {}"],
        ["--hfToken", "{}"],
        ["--webhook-url={}"],
    ],
)
def test_a_secret_anywhere_in_a_command_is_hidden_there_and_in_its_output(words):
    command = [word.replace("{}", "swordfish") for word in words]
    assert redact_command(command) == [word.replace("{}", "[redacted]") for word in words]
    assert redact("refused swordfish", command) == "refused [redacted]"


def test_a_process_hides_its_own_arguments(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--judge-key", "9f8a7b6c5d4e3f2a1b0c9d8e"])
    assert redact("401 for 9f8a7b6c5d4e3f2a1b0c9d8e") == "401 for [redacted]"


def test_settings_with_a_secrets_name_stay_in_a_command():
    command = ["--max_token", "512", "--per_token=false", "--end_token", "</think>", "--reward-key", "accuracy"]
    assert redact_command(command) == command


def test_a_commit_stays_in_a_command_and_an_opaque_value_leaves_no_digest(monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "9f8a7b6c5d4e3f2a1b0c9d8e")
    monkeypatch.setenv("JUDGE", "Summer2024Summer2024")
    command = ["--revision=9f8a7b6c5d4e3f2a1b0c9d8e", "--judge=Summer2024Summer2024"]
    assert redact_command(command) == [command[0], "--judge=[redacted]"]


def printed(name, value):
    """As programs print a setting."""
    return [
        f"{name}={value}",
        f"[rank0] {name}: {value}",
        f"export {name}={shlex.quote(value)}",
        f"python train.py --{name} {shlex.quote(value)} --lr 1",
        f"  {name} ........ {value}",
        f"os.environ[{name!r}] = {value!r}",
        f"\x1b[33m{name}\x1b[0m=\x1b[32m{value!r}\x1b[0m",
        repr(["train.py", f"--{name}", value]),
        repr(Namespace(**{name: value})),
        pprint.pformat({"a": {name: value}}, width=200),
        json.dumps(json.dumps({name: value})),
        yaml.dump({name: {"value": value}}, width=200),
    ]


@pytest.mark.parametrize(("name", "form"), PLANTED)
def test_a_planted_secret_is_in_no_output(monkeypatch, name, form):
    value = form.format("swordfish")
    assert is_secret(name, value)
    assert [shown for shown in map(redact, printed(name, value)) if "swordfish" in shown] == []
    for command in (["train.py", f"--{name}", value], ["train.py", f"+{name}={value}"]):
        saved = redact_command(command)
        assert "swordfish" not in " ".join([*saved, redact(f"401 for {value}", command)])
        assert match_command(saved, command) is Match.UNKNOWN
    monkeypatch.setenv(name, value)
    assert "swordfish" not in redact(f"401 for {value}")


@pytest.mark.parametrize(("name", "value"), SETTINGS)
def test_a_setting_is_in_every_output(monkeypatch, name, value):
    monkeypatch.setenv(name.upper(), value)
    assert not is_secret(name, value)
    assert list(map(redact, printed(name, value))) == printed(name, value)
    command = ["train.py", f"--{name}", value, f"{name}={value}"]
    assert redact_command(command) == command


def test_any_password_is_hidden_whole():
    chance = random.Random(0)
    for _ in range(60):
        middle = "".join(chance.choices(string.printable[:95], k=chance.randrange(12)))
        secret = f"Zq{middle}qZ"
        texts = [
            repr({"db_pass": secret}),
            json.dumps({"hfToken": secret}),
            f"https://me:{quote_plus(secret)}@a.example",
        ]
        texts += redact_command(["bash", "-c", shlex.join(["run", "--password", secret])])
        texts.append(redact(f"refused {secret}, as {secret!r}", ["--judge_key", secret]))
        assert [shown for shown in map(redact, texts) if "Zq" in shown or "qZ" in shown] == []


def test_a_short_secret_is_hidden_as_a_whole_word():
    assert redact("abc was refused: abcdef", ["--judge_key", "abc"]) == "[redacted] was refused: abcdef"


def test_a_secret_that_a_text_names_once_is_hidden_all_through_it():
    assert redact("401 for swordfish\nhub_token: swordfish") == "401 for [redacted]\nhub_token: [redacted]"


def test_a_secret_from_a_file_is_hidden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("\ufeffJUDGE_KEY=first\r\nMODEL=qwen\r\n")
    (tmp_path / "a.txt").write_text("second\n")
    (tmp_path / "b.json").write_text('{"client_secret": "third", "project": "ours"}')
    monkeypatch.setenv("JUDGE_CREDENTIALS_FILE", "b.json")
    shown = redact("first second third qwen ours a.txt", ["--api_key_file", "a.txt"])
    assert shown == "[redacted] [redacted] [redacted] qwen ours a.txt"


def test_a_urls_password_is_hidden_alone_and_as_a_header_holds_it(monkeypatch):
    monkeypatch.setenv("JUDGE_URL", "https://me:sword%2Ffish@judge.example")
    monkeypatch.setenv("LOGIN_PASSWORD", "me:hunter22")
    assert redact(f"sword/fish {base64.b64encode(b'me:hunter22').decode()}") == "[redacted] [redacted]="


def test_a_traceback_stays_readable():
    text = (
        'File "/lib/auth.py", line 3, in get_token\n    rows = sorted(rows, key=len)\n    if token == eos:\n'
        "KeyError: 'answer'\nNoCredentialsError: Unable to locate credentials\nMissing key: lm_head.weight\n"
        "Qwen2VLForConditionalGenerationWithValueHead at http://localhost:8000/users/a@b pass@1: 0.25 pass: 12"
    )
    assert redact(text) == text


def test_progress_is_saved_without_secrets(tmp_path):
    note_progress(tmp_path, "loading https://me:hunter2@models.example/a")
    assert (tmp_path / PROGRESS).read_text() == "loading https://[redacted]@models.example/a\n"
