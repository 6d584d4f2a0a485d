import json
import sys
from urllib.parse import quote_plus

import pytest

from rlqual.redaction import redact, redact_command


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
        ("wandb_key: hunter2", "wandb_key: [redacted]"),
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


def test_commands_that_differ_in_a_random_looking_variable_still_differ(monkeypatch):
    saved = []
    for revision in ("9f8a7b6c5d4e3f2a1b0c9d8e", "0f8a7b6c5d4e3f2a1b0c9d8e"):
        monkeypatch.setenv("REVISION", revision)
        saved += redact_command([f"--revision={revision}"])
    assert saved[0] != saved[1]
    assert "8a7b6c" not in "".join(saved)
