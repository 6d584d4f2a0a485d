import hashlib
import json
from argparse import Namespace

import pytest
import yaml

from rlqual.compare.as_text import markdown, terminal
from rlqual.compare.comparison import Options, compare_logs
from rlqual.pipelines.comparison import compare
from rlqual.receipts import generate_keys
from rlqual.redaction import Match, match_seal
from tests.compare import logs
from tests.compare.logs import report_of, save
from tests.compare.test_formats import torch_file
from tests.support.planted import PLANTED, SETTINGS

WRITERS = {
    "verl": lambda more, pid: logs.verl(logs.VERL | more, pid=pid),
    "skyrl": lambda more, pid: logs.skyrl(logs.SKYRL | more, pid=pid),
    "wandb": lambda more, pid: logs.wandb(logs.TRL | more),
    "training_args": lambda more, pid: torch_file(Namespace(**logs.TRL | more)),
}


def planted(word):
    """No two are alike, so that none is hidden because another is."""
    return {
        f"k{n:02}": {name: form.format(f"{word}{chr(97 + n // 26)}{chr(97 + n % 26)}")}
        for n, (name, form) in enumerate(PLANTED)
    }


def two_logs(folder, one, other, write=WRITERS["verl"]):
    return [save(folder, write(more, pid), f"{pid}.log") for pid, more in enumerate([one, other], 1)]


@pytest.mark.parametrize("name", WRITERS)
def test_secrets_that_differ_confound_and_are_in_no_output(tmp_path, name):
    paths, out = two_logs(tmp_path, planted("swordfish"), planted("stockfish"), WRITERS[name]), tmp_path / "out"
    comparison = compare(paths, Options(), out, generate_keys(tmp_path / "keys").path)
    found = json.loads((out / "comparison.json").read_text())
    assert (found["verdict"], found["differences"]) == ("confounded", sorted(logs.flat(planted(""))))
    shown = terminal(comparison) + "".join(file.read_text() for file in out.iterdir())
    assert "fish" not in shown
    assert shown.count('"[redacted]" (another)') > 1
    assert not any(hashlib.sha256(path.read_bytes()).hexdigest() in shown for path in paths)


def test_secrets_that_are_equal_are_no_difference(tmp_path):
    found = logs.report(two_logs(tmp_path, planted("swordfish"), planted("swordfish")))
    assert (found["verdict"], found["differences"]) == ("controlled", [])


def test_settings_that_look_like_secrets_are_shown_and_keep_the_digest(tmp_path):
    settings = {f"k{n}": {name: value} for n, (name, value) in enumerate(SETTINGS)}
    (launch,) = report_of(tmp_path, logs.verl(logs.VERL | settings))["launches"]
    assert launch["config"] == logs.flat(logs.VERL | settings)
    assert launch["sha256"] == hashlib.sha256((tmp_path / "a.log").read_bytes()).hexdigest()


def test_two_checkpoints_named_like_tokens_confound(tmp_path):
    models = ["/ckpt/hf_qwen2-7b-sft-step1000", "/ckpt/hf_llama3-8b-base-step0"]
    found = logs.report(two_logs(tmp_path, *({"model": model} for model in models)))
    assert (found["verdict"], [launch["config"]["model"] for launch in found["launches"]]) == ("confounded", models)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (["http://me:hunter2@judge/v1"], ["http://[redacted]@judge/v1"]),
        ([{"api_key": "abc", "model": "big"}], [{"api_key": "[redacted]", "model": "big"}]),
        ([{"name": "HF_TOKEN", "value": "abc"}], [{"name": "HF_TOKEN", "value": "[redacted]"}]),
        (["--port", 1, "--api-key", "abc"], ["--port", 1, "--api-key", "[redacted]"]),
        ([["Authorization", "abc"]], [["Authorization", "[redacted]"]]),
        ([{"password": 123456}], [{"password": "[redacted]"}]),
    ],
)
def test_a_secret_is_hidden_at_any_depth(tmp_path, value, shown):
    assert report_of(tmp_path, logs.slime(logs.SLIME | {"judges": value}))["launches"][0]["config"]["judges"] == shown


def test_a_secret_that_is_copied_to_another_key_is_hidden_there(tmp_path):
    saved = yaml.dump(logs.VERL | {"judge": {"api_key": "abc", "header": "${judge.api_key}"}}).split("\n")
    assert report_of(tmp_path, saved)["launches"][0]["config"]["judge.header"] == "[redacted]"


def test_keys_that_hold_secrets_are_hidden_and_stay_apart(tmp_path):
    found = logs.report(two_logs(tmp_path, *({"weights": {f"http://me:{w}fish@judge": 1}} for w in ("cod", "cat"))))
    assert (found["verdict"], len(found["differences"])) == ("confounded", 2)
    assert "fish" not in json.dumps(found)


def test_a_long_value_is_digested_without_its_secret(tmp_path):
    def shown(secret):
        path = save(tmp_path, logs.verl(logs.VERL | {"judge": f"http://me:{secret}@judge/{'a' * 400}"}))
        return [line for line in markdown(compare_logs([path], Options())).split("\n") if "characters" in line]

    assert shown("cod") == shown("cat") != []


@pytest.mark.parametrize(("secret", "sealed"), [("hunter2", True), ("0123456789abcdef" * 2, False)])
def test_a_digest_is_sealed_where_it_would_give_a_secret_away(tmp_path, secret, sealed):
    (log,) = report_of(tmp_path, [f"export HF_TOKEN={secret}", *logs.COMMAND])["logs"]
    plain = hashlib.sha256((tmp_path / "a.log").read_bytes()).hexdigest()
    assert match_seal(log["sha256"], plain) is Match.EQUAL if sealed else log["sha256"] == plain


@pytest.mark.parametrize("masked", [{"end_token": "<END_TOKEN>"}, {"judge": "http://[redacted]@a"}, {"key": "*****"}])
def test_values_that_their_writer_masked_are_not_known_to_be_equal(tmp_path, masked):
    found = logs.report(two_logs(tmp_path, masked, masked, WRITERS["wandb"]))
    assert (found["verdict"], found["unknown_keys"]) == ("inconclusive", list(masked))
