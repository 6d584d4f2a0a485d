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
    assert redact(text) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:hunter2@host/path", "https://[redacted]@host/path"),
        ("GET /v1?key=abcdef12&x=1", "GET /v1?key=[redacted]&x=1"),
        ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer [redacted]"),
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
