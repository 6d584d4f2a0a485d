"""`verify -- COMMAND` refuses each change to what a job read, and no other."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from rlqual.capture.session import Options
from rlqual.cli.app import app
from rlqual.pipelines import digests
from rlqual.redaction import Match
from tests.check.support import OFFLINE, check_in, run_plainly, warm, write_script
from tests.support.runs import model_folder, shared_key

CODE = """
import glob, json, os, sys, tempfile
from datasets import load_dataset
from safetensors.torch import load_file

sys.path += ["../lib", "../site-packages"]
import shaping, grader

model = "model"
AutoTokenizer.from_pretrained("acme/judge", cache_dir="../hub")
extra["train_dataset"] = load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="../arrow")
config["output_dir"] = sys.argv[sys.argv.index("--output_dir") + 1]
rubrics = [open(name).read() for name in glob.glob("rubrics/*.txt")]
settings, everything, head = open(".env").read(), dict(os.environ), load_file("head.safetensors")
os.environ.get("JUDGE_API_KEY"), os.environ.get("SLURM_JOB_ID")
tempfile.NamedTemporaryFile(dir=".").close()
os.makedirs("model/empty"), os.removedirs("model/empty")
plain = reward

def reward(**fields):
    import late
    with open("scores.log", "a") as log:
        log.write("scored")
    scale = json.load(open("scale.json"))["scale"] * int(os.environ.get("REWARD_SIGN", 1))
    return [scale * score for score in plain(**fields)]

def after_many_steps():
    import unreached
"""
FILES = {
    "../lib/shaping.py": "SCALE = 1\n",
    "../site-packages/grader/__init__.py": "",
    "../site-packages/grader-1.0.dist-info/METADATA": "Name: grader\nVersion: 1.0\n",
    "../hub/models--acme--judge/refs/main": "a" * 40,
    "late.py": "SCALE = 1\n",
    "unreached.py": "SCALE = 1\n",
    "scale.json": '{"scale": 1}',
    "rows.jsonl": "".join(json.dumps({"prompt": f"Say a {n**3} times", "letter": "a"}) + "\n" for n in range(40)),
    "rubrics/first.txt": "Be brief.",
    "extras/part/more.parquet": "only named",
    "extras/notes.txt": "to do",
    "job.yaml": "tables_dir: tables\nsave_dir: saved\ncache_dir: cached\nWANDB_DIR: cached\n",
    "cached/other-job.arrow": "not read",
    "extras/models--acme--other/snapshots/a/model.bin": "not read",
    "tables/answers.csv": "a,b\n1,2\n",
    "saved/earlier.safetensors": "an output",
    "model/NOTES.md": "to do",
    ".env": "PIN=4821\n",
    "scores.log": "earlier",
}
JUDGE = f"../hub/models--acme--judge/snapshots/{'a' * 40}"


def environment(root):
    places = {"PYTHONPATH": root / "site-packages", "HF_HUB_CACHE": root / "hub"}
    places["PYTHONPATH"] = os.pathsep.join(filter(None, [str(places["PYTHONPATH"]), os.environ.get("PYTHONPATH")]))
    return OFFLINE | {name: str(place) for name, place in places.items()} | {"JUDGE_API_KEY": "7391"}


def words(output="out", key="5150"):
    return [*warm(), "job.yaml", "--extras", "extras", "--hub_token", f"pin{key}", "--output_dir", output]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("guard")
    project = root / "project"
    shutil.copytree(model_folder(), project / "model")
    shutil.copytree(model_folder(), project / JUDGE)
    shutil.copy(project / "model/model.safetensors", project / "head.safetensors")
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    write_script(project, CODE)
    warm()  # which must not start in this project's environment
    with mock.patch.dict(os.environ, environment(root)):
        done = check_in(project, words(), Options(updates=2, split_after=1))
    assert done.verdict == "qualified", repr(done)
    return root, done.folder.rename(tmp_path_factory.mktemp("receipt") / "run")


@pytest.fixture
def verify(checked, tmp_path, monkeypatch):
    """In a copy of the project and all around it, which the test may change."""
    root = shutil.copytree(checked[0], tmp_path / "moved")
    monkeypatch.chdir(root / "project")
    for name, value in environment(root).items():
        monkeypatch.setenv(name, value)
    return lambda *flags, command=None: verified(
        checked[1], shared_key().public_path, *flags, "--", *command or words()
    )


def verified(run, key, *flags):
    done = CliRunner().invoke(app, ["verify", str(run), "--key", str(key), "--json", *flags], catch_exceptions=False)
    answer = json.loads(done.stdout)
    assert done.exit_code == (0 if answer["accepted"] else 1)
    return answer


def test_what_the_job_never_saw_or_wrote_itself_voids_nothing(verify, monkeypatch):
    for name in ("TERM", "COLUMNS", "SLURM_JOB_ID", "SSH_TTY", "HF_TOKEN", "TRANSFORMERS_VERBOSITY", "JUDGE"):
        monkeypatch.setenv(name, "7")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    for name in ("notes.txt", "extras/notes.txt", "model/NOTES.md", "scores.log", "other.jsonl", "../lib/other.py"):
        Path(name).write_text("changed")
    for name in ("saved/earlier.safetensors", "cached/other-job.arrow"):
        Path(name).unlink()
    Path("extras/models--acme--other/snapshots/a/model.bin").write_text("changed")
    Path("rows.jsonl").touch()
    answer = verify(command=[*words(output="elsewhere"), "--run_name", "today"])
    assert answer["problems"] == []
    assert [line for line in answer["not_compared"] if "warm_server" not in line] == [
        "$SLURM_JOB_ID, which differs from launch to launch",
        "variables that train.py takes from a copy of them all",
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("train.py", "../lib/shaping.py", "late.py", "unreached.py", "scale.json", "rows.jsonl", ".env"),
        *("model/model.safetensors", "model/chat_template.jinja", "model/tokenizer.json", "head.safetensors"),
        *("extras/part/more.parquet", "tables/answers.csv", "rubrics/first.txt", f"{JUDGE}/tokenizer.json"),
    ],
)
def test_a_changed_file_is_named_unless_it_is_ignored(verify, name):
    Path(name).write_bytes(Path(name).read_bytes()[:-3])
    (problem,) = verify()["problems"]
    assert f"{name.removeprefix('../')} changed" in problem
    assert verify("--ignore", name)["accepted"]


@pytest.mark.parametrize("name", ["rubrics/second.txt", "extras/part/new.parquet", "model/adapter_config.json"])
def test_a_file_that_the_job_would_pick_up(verify, name):
    Path(name).write_text("{}")
    assert verify()["problems"] == [f"{name} was added to a folder that the job reads"]


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("REWARD_SIGN", "-1", "$REWARD_SIGN is '-1', and was qualified as not set"),
        ("ACCELERATE_MIXED_PRECISION", "bf16", "$ACCELERATE_MIXED_PRECISION is 'bf16', and was qualified as not set"),
        ("PIN", "1", "$PIN is '1', and was qualified as not set"),
        ("JUDGE_API_KEY", "7392", "$JUDGE_API_KEY changed"),
    ],
)
def test_a_changed_variable(verify, monkeypatch, name, value, problem):
    monkeypatch.setenv(name, value)
    assert verify()["problems"] == [problem]
    assert f"{name}, as --ignore asks" in verify("--ignore", name)["not_compared"]


def test_another_version_of_a_package_in_the_commands_environment(verify):
    Path("../site-packages/grader-1.0.dist-info/METADATA").write_text("Name: grader\nVersion: 1.1\n")
    Path("../site-packages/trl-0.9.dist-info").mkdir()
    Path("../site-packages/trl-0.9.dist-info/METADATA").write_text("Name: trl\nVersion: 0.9\n")
    grader, trl = verify()["problems"]
    assert grader == "grader is 1.1, and was qualified as 1.0"
    assert trl.startswith("trl is 0.9, and was qualified as 1.")
    assert verify("--ignore", "grader", "--ignore", "tr?")["accepted"]


def test_a_module_that_now_hides_the_one_that_was_imported(verify):
    Path("shaping.py").write_text("SCALE = -1\n")
    assert verify()["problems"] == [f"`import shaping` finds {Path.cwd()}/shaping.py, which is not what was qualified"]


def test_a_branch_that_moved_on_the_hub(verify):
    Path("../hub/models--acme--judge/refs/main").write_text("b" * 40)
    assert verify()["problems"] == [f"acme/judge is at revision {'b' * 12}, and was qualified at {'a' * 12}"]


def test_secrets_are_compared_and_cannot_be_guessed(verify, checked, monkeypatch, tmp_path):
    assert verify(command=words(key="5151"))["problems"] == [
        "a secret in the command is not the one that was qualified"
    ]
    assert verify("--ignore", "hub_token", command=words(key="5151"))["accepted"]
    files = (file for file in checked[1].rglob("*") if file.is_file() and file.name != "reserve")
    published = b"".join(file.read_bytes() for file in files).decode(errors="replace")
    for secret in ("7391", "pin5150", FILES[".env"]):
        assert f'"{secret}"' not in published
        assert hashlib.sha256(secret.encode()).hexdigest()[:12] not in published

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "a colleague"))
    answer = verify()
    assert answer["accepted"]
    assert [line.partition(",")[0] for line in answer["not_compared"] if "another key" in line] == [
        "the secrets in the command",
        "the secrets in .env",
        "$JUDGE_API_KEY",
    ]


def test_the_code_around_a_secret_is_compared_without_the_key(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text('client = Client(api_key="hunter2")\nlr = 1\n')
    pin = digests.file_pin(script)
    assert hashlib.sha256(script.read_bytes()).hexdigest() not in pin
    script.write_text('client = Client(api_key="hunter3")\nlr = 1\n')
    assert digests.match_file(pin, script) is Match.DIFFERENT
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert digests.match_file(pin, script) is Match.UNKNOWN
    script.write_text('client = Client(api_key="hunter2")\nlr = 2\n')
    assert digests.match_file(pin, script) is Match.DIFFERENT


def test_a_wrappers_variables_a_huge_file_and_a_file_edited_during_the_check(tmp_path, monkeypatch):
    unwatched = shutil.which("sed")  # by its full path, as the user's editor would be
    (tmp_path / "train.py").write_text(f"import os\nos.system('{unwatched} -i s/1/2/ settings.json')\n")
    (tmp_path / "settings.json").write_text('{"lr": 1}')
    (tmp_path / "launch.sh").write_text(f"{sys.executable} train.py settings.json huge.bin --lr $lr > train.log\n")
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(2**30 + 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = check_in(tmp_path, ["sh", "launch.sh"]).folder
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("lr", "1")
    assert verified(run, shared_key().public_path, "--", "sh", "launch.sh")["problems"][1:] == [
        "settings.json changed while it was being checked",
        "$lr is '1', and was qualified as not set",
    ]
    assert len(list(tmp_path.glob("cache/rlqual/digests/*"))) == 1
    (tmp_path / "huge.bin").write_text("cut short")
    assert "huge.bin changed" in verified(run, shared_key().public_path, "--", "sh", "launch.sh")["problems"][1]


@pytest.mark.parametrize("name", ["bare-loop", "trl-lora-dropout"])
def test_a_receipt_of_the_first_release_guards_what_it_did(tmp_path, monkeypatch, name):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "version-1-kinds.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    command = json.loads(Path(name, "run.json").read_text())["command"]
    assert verified(name, "rlqual.pub")["accepted"]
    answer = verified(name, "rlqual.pub", "--", *command)
    assert (answer["problems"], "release did not pin" in answer["not_compared"][0]) == ([], True)
    assert not verified(name, "rlqual.pub", "--", *command, "--lr", "1")["accepted"]
    Path(command[1]).write_text("")
    assert not verified(name, "rlqual.pub", "--", *command)["accepted"]


@pytest.mark.long
def test_the_receipt_still_holds_after_the_real_job_has_run(verify):
    run_plainly(Path.cwd(), words())
    assert Path("out/model.safetensors").exists()
    assert verify()["problems"] == []
