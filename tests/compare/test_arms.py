"""A four-arm comparison that was once made by grep, and each way in which it went wrong."""

import hashlib
import json

import pytest

from rlqual.compare.as_text import terminal
from rlqual.compare.comparison import Options, compare_logs
from tests.compare import logs
from tests.compare.logs import ARMS, report, report_of, save

EXPECTED = json.loads((ARMS / "expected.json").read_text())
PATHS = [ARMS / name for name in ("B.log", "M.log", "O.log", "O-retry.log")]
INTENDED = [EXPECTED["intended_difference"]]


@pytest.fixture(scope="module")
def arms():
    return report(PATHS, intended=INTENDED)


@pytest.fixture(scope="module")
def launches(arms):
    return {launch["id"]: launch for launch in arms["launches"]}


@pytest.fixture(scope="module")
def shown():
    return terminal(compare_logs(PATHS, Options(INTENDED)))


def test_every_expected_value_comes_out_with_its_type(arms):
    for found, expected in zip(arms["launches"], EXPECTED["launches"], strict=True):
        for field in expected.keys() - {"arm", "cited_lines"}:
            assert json.dumps(found[field], sort_keys=True) == json.dumps(expected[field], sort_keys=True), field
        assert expected["cited_lines"].items() <= found["cited_lines"].items()
    for found, expected in zip(arms["pairs"], EXPECTED["pairs"], strict=True):
        assert {field: found[field] for field in expected} == expected
    for field in EXPECTED.keys() - {"note", "launches", "pairs", "intended_difference", "wrong_answers"}:
        assert arms[field] == EXPECTED[field], field


@pytest.mark.parametrize("wrong", EXPECTED["wrong_answers"], ids=lambda wrong: wrong["cause"])
def test_no_known_wrong_answer_is_given(launches, wrong):
    for name in [wrong["launch"]] if "launch" in wrong else launches:
        assert (launches[name]["config"] | launches[name]["facts"])[wrong["key"]] != wrong["value"]


def test_01_keys_match_in_full(launches):
    config = launches["B.log#1"]["config"]
    assert (config["trainer.train_batch_size"], config["trainer.micro_train_batch_size_per_gpu"]) == (16, 1)
    assert (config["generator.n_samples_per_prompt"], config["generator.eval_n_samples_per_prompt"]) == (8, 1)
    assert (config["trainer.policy.optimizer_config.lr"], config["trainer.critic.optimizer_config.lr"]) == (1e-6, 5e-6)


def test_02_values_match_in_full(arms):
    assert {"harbor_trial_config_file", "harbor_trial_config.environment.class_name"} <= set(arms["confounding_keys"])


def test_03_a_value_holds_no_colour_pid_or_time():
    assert b"\x1b[1m" in (ARMS / "M.log").read_bytes()
    assert report(PATHS[:2])["differences"] == [*INTENDED, "trainer.run_name"]


def test_04_types_are_kept(launches, tmp_path):
    config = launches["O.log#1"]["config"]
    assert config[INTENDED[0]] is False
    assert (config["trainer.resume_mode"], config["trainer.resume_path"]) == ("none", None)
    original = (ARMS / "B.log").read_bytes()
    respelled = original.replace(b"1.0e-06", b"1e-06").replace(b"temperature: 1.0", b"temperature: 1")
    assert report_of(tmp_path, original, respelled)["differences"] == []
    for other in (b"0", b"'false'", b"null"):
        retyped = original.replace(b"use_kl_loss: false", b"use_kl_loss: " + other)
        assert report_of(tmp_path, original, retyped)["differences"] == ["trainer.algorithm.use_kl_loss"]


def test_05_each_config_starts_a_launch_even_under_one_pid(tmp_path, shown):
    found = report_of(tmp_path, (ARMS / "O.log").read_bytes().replace(b"1760452", b"3300871"))
    assert [launch["facts"]["train_dataloader_length"] for launch in found["launches"]] == [2400, 2384]
    assert found["logs_with_several_launches"] == ["a.log"]
    assert "O.log holds more than one launch" in shown


def test_06_launches_that_run_side_by_side_keep_their_own_values(tmp_path, launches):
    b, retry = ((ARMS / name).read_bytes().split(b"\n") for name in ("B.log", "O-retry.log"))
    found = report_of(tmp_path, b"\n".join(line for both in zip(b, retry, strict=True) for line in both))
    for mixed, name in zip(found["launches"], ("B.log#1", "O-retry.log#1"), strict=True):
        for field in ("pid", "config", "facts", "steps"):
            assert mixed[field] == launches[name][field]


def test_07_one_launch_in_two_files_is_one_run(tmp_path, arms):
    assert arms["same_launch"] == [["O.log#2", "O-retry.log#1"]]
    whole = (ARMS / "B.log").read_bytes()
    copy = report_of(tmp_path, whole, whole[: whole.index(b"Step 3")])
    assert (copy["same_launch"], copy["verdict"]) == ([["a.log#1", "b.log#1"]], "inconclusive")
    next_day = report_of(tmp_path, whole, whole.replace(b"2026-03-11", b"2026-03-12"))
    assert (next_day["same_launch"], next_day["verdict"]) == ([], "controlled")


def test_08_every_value_stands_on_its_cited_line(arms, launches):
    for launch in launches.values():
        lines = (ARMS / launch["log"]).read_bytes().decode().split("\n")
        for key, value in (launch["config"] | launch["facts"]).items():
            cited = lines[launch["cited_lines"][key] - 1]
            assert launch["lines"][0] <= launch["cited_lines"][key] <= launch["lines"][1]
            assert key in launch["facts"] or f" {key.rpartition('.')[2]}:" in cited
            assert not isinstance(value, str | int) or str(value).lower() in cited.lower()
    for row in arms["table"]:
        for name, cell in row["cells"].items():
            assert cell["value"] == (launches[name]["config"] | launches[name]["facts"])[row["key"]]
            assert cell["lines"] == [launches[name]["cited_lines"][row["key"]]]


def test_09_the_conclusion_follows_the_table(arms):
    assert arms["conclusion"][0].startswith("B.log#1, M.log#1 and O.log#1 differ only as intended")
    assert all(key in arms["conclusion"][1] for key in arms["confounding_keys"])
    assert report(PATHS[:2], intended=INTENDED)["verdict"] == "controlled"
    assert report(PATHS[:2])["verdict"] == "confounded"
    assert report(PATHS[::-1], intended=INTENDED)["differ_only_as_intended"] == ["O.log#1", "M.log#1", "B.log#1"]


def test_10_every_key_is_compared_and_the_limit_is_stated(tmp_path, shown):
    for key in logs.flat(logs.SKYRL):
        other = logs.skyrl(logs.changed(logs.SKYRL, {key: "other"}), pid=201)
        assert report_of(tmp_path, logs.skyrl(), other)["confounding_keys"] == [key]
    assert "do not show equal code, data or weights" in shown


def test_11_names_decide_nothing(tmp_path, launches):
    paths = [
        save(tmp_path, (ARMS / "O-retry.log").read_bytes(), "verl-original-2031-01-01.json"),
        save(tmp_path, (ARMS / "B.log").read_bytes(), "retry-2020-01-01.gz"),
    ]
    found = report(paths)["launches"]
    assert [launch["config"] for launch in found] == [launches[name]["config"] for name in ("O.log#2", "B.log#1")]
    assert {launch["framework"] for launch in found} == {"skyrl"}


def test_12_a_dataloader_counts_batches(shown):
    assert "2384 batches" in shown
    assert "rows" not in shown


def test_13_missing_is_not_equal(tmp_path):
    whole = (ARMS / "B.log").read_bytes()
    other = whole.replace(b"41207", b"9")
    absent = report_of(tmp_path, whole, other.replace(b"  seed: 42", b"  sed: 42"))
    assert absent["confounding_keys"] == ["trainer.sed", "trainer.seed"]
    assert absent["table"][1]["cells"]["b.log#1"]["state"] == "absent"
    cut = report_of(tmp_path, whole, other[: other.index(b"train_batch_size: 16") + len(b"train_batch_size: 1")])
    assert (cut["verdict"], cut["differences"]) == ("inconclusive", ["trainer.train_batch_size"])
    assert cut["launches"][1]["damaged"]
    assert "trainer.train_batch_size" not in cut["launches"][1]["config"]
    tail = report_of(tmp_path, whole, b"\n".join(other.split(b"\n")[38:]))
    assert (tail["verdict"], tail["launches"][1]["config_source"]) == ("inconclusive", "none")
    assert tail["launches"][1]["steps"] == tail["launches"][0]["steps"]


def test_14_the_report_is_bound_to_the_bytes_that_were_read(tmp_path):
    path = save(tmp_path, (ARMS / "O.log").read_bytes())
    (before,) = report([path])["logs"]
    with path.open("ab") as file:
        file.write(b"more\n")
    (after,) = report([path])["logs"]
    assert before["sha256"] == hashlib.sha256(path.read_bytes()[: before["bytes"]]).hexdigest() != after["sha256"]
    assert (before["launch_lines"], after["launch_lines"]) == ([[1, 53], [54, 106]], [[1, 53], [54, 107]])
