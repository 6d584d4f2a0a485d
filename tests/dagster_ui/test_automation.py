import os
import shutil
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import dagster as dg
import pytest

import rlqual
from rlqual.errors import InputError
from rlqual.models.tiny import tiny_folder
from rlqual.packets import locate_packet
from rlqual.pipelines import digests
from rlqual.pipelines.standing import Settings, definitions, fingerprints
from rlqual.pipelines.standing.subjects import CheckSubject, all_partitions, own_partitions
from rlqual.recipe.loading import shipped_recipes
from tests.dagster_ui.support import FAULTY, JOB, RECIPE, Sensor, qualify, settings_in

FILES = {
    "mine.yaml": "model: {name: ./model}\npacket: ./packet\nreward: reward.py:score\n",
    "reward.py": "import rules\n\ndef score(completions, **_):\n    return [1.0] * len(completions)\n",
    "rules.py": "",
    "other.yaml": RECIPE,
    "job.yaml": "command: python train.py --config c.toml --model model --log-file log.txt\nwatch: data\n",
    "train.py": "import shared\n",
    "shared.py": "",
    "c.toml": "",
    "log.txt": "",
}
EVERY = ("job.yaml", "mine.yaml", "other.yaml")


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.fixture
def project(tmp_path):
    settings = settings_in(tmp_path, FILES)
    shutil.copytree(tiny_folder("tiny"), settings.recipes / "model")
    shutil.copytree(locate_packet("sums", tmp_path), settings.recipes / "packet")
    (settings.recipes / "data").mkdir()
    return settings


@pytest.fixture
def sensor(project, instance):
    sensor = Sensor(project, instance)
    assert sensor.tick() == dict.fromkeys(EVERY, "new")
    return sensor


def test_each_change_launches_the_partitions_that_it_touches_once(project, sensor):
    weights = {"mine.yaml": "weights changed", "job.yaml": "weights changed"}
    for file, text, expected in [
        ("mine.yaml", "training: {seed: 1}\n", {"mine.yaml": "recipe changed"}),
        ("packet/train.jsonl", "\n", {"mine.yaml": "packet changed"}),
        ("model/model.safetensors", " ", weights),
        ("model/tokenizer_config.json", " ", weights),
        ("rules.py", "x = 1\n", {"mine.yaml": "reward changed"}),
        ("job.yaml", "updates: 3\n", {"job.yaml": "check changed"}),
        ("shared.py", "x = 1\n", {"job.yaml": "script changed"}),
        ("c.toml", "x = 1\n", {"job.yaml": "configuration changed"}),
        ("data/rows.jsonl", "{}\n", {"job.yaml": "watched files changed"}),
        ("other.yaml", "typo: 1\n", {"other.yaml": "changed"}),
    ]:
        append(project.recipes / file, text)
        assert (sensor.tick(), sensor.tick()) == (expected, {}), file


def test_going_back_to_an_earlier_recipe_launches_again(project, sensor):
    for text in (FAULTY, RECIPE):
        (project.recipes / "other.yaml").write_text(text)
        assert sensor.tick() == {"other.yaml": "recipe changed"}


def test_dates_comments_defaults_and_outputs_launch_nothing(project, sensor):
    for path in project.recipes.rglob("*"):
        os.utime(path, (1, 1))
    append(project.recipes / "mine.yaml", "# a remark\ntraining: {seed: 42}\n")
    append(project.recipes / "job.yaml", "# a remark\n")
    append(project.recipes / "log.txt", "step 1\n")
    append(project.recipes / "unrelated.py", "x = 1\n")
    append(project.recipes / "data" / ".rows.jsonl.swp", "x")
    assert sensor.tick() == {}


def test_a_new_package_version_or_source_launches_everything(tmp_path, sensor, monkeypatch):
    installed = tmp_path / "site" / "numpy-99.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: numpy\nVersion: 99.0\n")
    monkeypatch.syspath_prepend(installed.parent)
    assert metadata.version("numpy") == "99.0"
    assert sensor.tick() == dict.fromkeys(EVERY, "packages changed")

    source = shutil.copytree(Path(rlqual.__file__).parent, tmp_path / "rlqual", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(rlqual, "__file__", str(source / "__init__.py"))
    assert sensor.tick() == {}
    append(source / "gates" / "__init__.py", "\n")
    assert sensor.tick() == dict.fromkeys(EVERY, "source changed")


@pytest.mark.long
def test_the_sensor_does_not_repeat_a_whole_run_of_the_file_that_was_launched_by_hand(tmp_path, instance):
    settings = settings_in(tmp_path, {"mine.yaml": FAULTY})
    qualify(settings, instance, "mine.yaml", only=["packet"])
    assert Sensor(settings, instance).tick() == {"mine.yaml": "new"}
    qualify(settings, instance, "mine.yaml")
    qualify(settings, instance, "mine.yaml", {"set": ["typo=1"]})
    assert Sensor(settings, instance).tick() == {}


@pytest.mark.parametrize("end", ["report_run_canceled", "report_run_failed"])
def test_a_run_that_was_cut_short_is_launched_once_more(tmp_path, instance, end):
    def launch_and_end(why):
        tags = {"dagster/partition": "mine.yaml", "rlqual/why": why}
        run = instance.add_run(dg.DagsterRun(JOB, tags=tags))
        assert sensor.tick() == {}
        getattr(instance, end)(run)

    sensor = Sensor(settings_in(tmp_path, {"mine.yaml": RECIPE}), instance)
    launch_and_end(sensor.tick()["mine.yaml"])
    assert sensor.tick() == {"mine.yaml": "the last run was interrupted"}
    launch_and_end("the last run was interrupted")
    assert sensor.tick() == {}
    assert sensor.said.startswith("mine.yaml has no verdict")


def test_a_file_that_cannot_run_is_launched_once(tmp_path, instance):
    settings = settings_in(tmp_path, {"mine.yaml": RECIPE + "typo: 1"})
    sensor = Sensor(settings, instance)
    assert sensor.tick() == {"mine.yaml": "new"}
    qualify(settings, instance, "mine.yaml")
    assert sensor.tick() == {}


def test_large_files_are_read_again_only_after_a_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    reads, sha256_file = [], digests.sha256_file
    monkeypatch.setattr(digests, "sha256_file", lambda path: reads.append(path) or sha256_file(path))
    weights = tmp_path / "weights"
    weights.write_bytes(bytes(2**24))
    first, status = fingerprints.files_digest([weights], tmp_path), weights.stat()
    assert (fingerprints.files_digest([weights], tmp_path), len(reads)) == (first, 1)

    weights.write_bytes(b"1" * 2**24)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `rsync -t` would
    assert (
        fingerprints.files_digest([weights], tmp_path)
        == fingerprints.digest({"weights": sha256_file(weights)})
        != first
    )


def test_the_schedule_takes_own_partitions_and_does_not_pile_up(tmp_path, lasting_instance):
    instance = lasting_instance

    def requests(settings):
        ours = definitions(settings)
        with dg.build_schedule_context(instance, datetime.now(UTC), repository_def=ours.get_repository_def()) as tick:
            return ours.resolve_schedule_def("rlqual_nightly").evaluate_tick(tick).run_requests

    assert [request.partition_key for request in requests(settings_in(tmp_path))] == ["smoke"]
    settings = settings_in(tmp_path, {"a.yaml": RECIPE, "b.yaml": RECIPE})
    first, _ = requests(settings)
    job = definitions(settings).resolve_job_def(JOB)
    instance.create_run_for_job(job, tags=first.tags, status=dg.DagsterRunStatus.STARTED)
    assert [request.partition_key for request in requests(settings)] == ["b.yaml"]


def test_partitions_are_our_files_and_the_shipped_recipes(tmp_path):
    ours = {"tiny.yaml": RECIPE, "My job.YML": "command: python x.py", "torn.yaml": "a: [", "a...b\n.yaml": "{}"}
    others = {
        "dagster.yaml": "telemetry: {}",
        "compose.yml": "version: 3\nservices: {}",
        ".x.yaml": RECIPE,
        "a.txt": "",
    }
    settings = settings_in(tmp_path, ours | others)
    own = ["My job.YML", "a…b\\n.yaml", "tiny.yaml", "torn.yaml"]

    assert list(all_partitions(settings.recipes)) == [*shipped_recipes(), *own]
    assert isinstance(own_partitions(settings.recipes)["My job.YML"], CheckSubject)
    dg.Definitions.validate_loadable(definitions(settings))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("RLQUAL_CRON", "nightly", "five fields"),
        ("RLQUAL_TIMEZONE", "Mars/Olympus", "not a time zone"),
        ("RLQUAL_KEEP_CHECKPOINTS", "all", "whole number"),
        ("RLQUAL_KEEP_CHECKPOINTS", "-1", "0 or more"),
        ("RLQUAL_RECIPES", "nowhere", "not a folder"),
        ("RLQUAL_WEBHOOK_URL", "file:///hook", "http or https"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=message):
        Settings.from_environment()
