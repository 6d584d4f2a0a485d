"""The command itself, on real processes: launchers, side effects, crashes, secrets and the receipt's guard."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from rlqual.capture.session import Options
from tests.check.support import OFFLINE, check_in, check_script, warm, write_script
from tests.support import cli
from tests.support.runs import shared_key

BIN = Path(sys.executable).parent
EXAMPLES = Path(__file__).parents[2] / "examples"
ANOTHER_TRAINER = """
from trl import SFTConfig, SFTTrainer
SFTTrainer(MODEL, train_dataset=Dataset.from_dict({"text": ["1 2"] * 8}), args=SFTConfig(use_cpu=True)).train()
"""
RESUMING = "Trainer = type('Resuming', (GRPOTrainer,), {{'train': lambda self: GRPOTrainer.train(self, {})}})"


def rlqual(folder, *words, environment=OFFLINE):
    command = [sys.executable, "-m", "rlqual", *map(str, words)]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def check_by_command_line(folder, *words, **keywords):
    return rlqual(folder, "check", "--out", "run", "--key", shared_key().path, "--json", *words, **keywords)


def verify(folder, *words):
    with mock.patch.dict(os.environ, OFFLINE):
        return cli.rlqual("verify", "run", "--key", shared_key().public_path, *words, cwd=folder)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_python_from_the_command_line_to_a_receipt_that_guards_the_launch(tmp_path):
    (tmp_path / "scoring.py").write_text("SCALE = 1\n")
    (tmp_path / "settings.json").write_text("{}")
    write_script(tmp_path, "import scoring")
    command = [sys.executable, "train.py", "--config=settings.json"]
    done = check_by_command_line(tmp_path, "--quick", "--require", "gradient-replay", "--", *command)
    assert done.returncode == 0, done.stdout + done.stderr
    gates = {gate["gate"]: gate for gate in json.loads(done.stdout)["gates"]}
    assert gates["gradient-replay"]["required"]
    told = ("launched once", "cost: 4 updates", "of disk for snapshots", "update 1 of 4; the check has about")
    assert sorted(told, key=done.stderr.index) == list(told)

    assert verify(tmp_path, "--", *command).returncode == 0
    assert verify(tmp_path, "--script", "train.py").returncode == 0
    assert "was qualified as" in verify(tmp_path, "--", *command, "--lr", "1").stdout
    for name in ("train.py", "scoring.py", "settings.json"):
        (tmp_path / name).write_text("changed = 1\n")
    refused = verify(tmp_path, "--", *command)
    assert refused.returncode == 1
    assert all(f"{name} changed" in refused.stdout for name in ("train.py", "scoring.py", "settings.json"))


@pytest.mark.long
def test_held_out_prompts_come_from_the_packet_that_is_named(tmp_path):
    write_script(tmp_path)
    done = check_by_command_line(tmp_path, "--heldout", "sums", "--", *warm())
    assert done.returncode == 0, done.stdout + done.stderr
    (gate,) = (gate for gate in json.loads(done.stdout)["gates"] if gate["gate"] == "heldout-equality")
    assert gate["measured"]["prompts"] == 8
    assert "the script's own final save" in gate["not_exercised"]


@pytest.mark.long
def test_torchrun_with_two_processes(tmp_path):
    write_script(tmp_path)
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    checked = check_in(tmp_path, [str(BIN / "torchrun"), "--nproc-per-node", "2", *rendezvous, "train.py"])
    checked.assert_healthy()
    assert len(checked.arm.resume.workers) == 2


@pytest.mark.long
def test_accelerate_launch(tmp_path):
    write_script(tmp_path)
    launch = [str(BIN / "accelerate"), "launch", "--cpu", "--num_processes", "1", "--mixed_precision", "bf16"]
    check_in(tmp_path, [*launch, "train.py"]).assert_healthy()


@pytest.mark.long
def test_smollm2_with_trls_defaults(tmp_path):
    done = check_by_command_line(tmp_path, "--", sys.executable, EXAMPLES / "trl_grpo.py", environment={})
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["not_measured"] == [{"arm": "script", "gate": "convergence"}]
    assert not (tmp_path / "sums-grpo").exists()


def test_the_output_folder_trackers_the_hub_and_the_final_save_are_left_alone(tmp_path):
    old = tmp_path / "output" / "checkpoint-1" / "model.safetensors"
    old.parent.mkdir(parents=True)
    old.write_text("precious")
    (state := old.with_name("trainer_state.json")).write_text("{}")
    code = """
    import atexit, pathlib
    from transformers.integrations import TensorBoardCallback
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    def trace(*arguments, **keywords):
        pathlib.Path("trace").touch()

    class Tracker(TensorBoardCallback):
        __init__, on_train_begin = object.__init__, trace

    class Trainer(GRPOTrainer):
        init_hf_repo = push_to_hub = _push_from_checkpoint = trace

        def train(self):
            try:
                super().train(resume_from_checkpoint=True)
            finally:
                trace()

    atexit.register(trace)
    extra["callbacks"] = [Tracker()]
    INTEGRATION_TO_CALLBACK["wandb"] = Tracker
    """
    saving = {"save_steps": 1, "save_total_limit": 1, "log_completions": True, "logging_steps": 1}
    check_script(tmp_path, code, push_to_hub=True, report_to="wandb", **saving).assert_healthy()
    assert sorted((tmp_path / "output").rglob("*")) == [old.parent, old, state]
    assert old.read_text() == "precious"
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_crash_in_training_shows_the_scripts_own_error(tmp_path, processes):
    code = """
    healthy = reward
    def reward(trainer_state, **fields):
        if trainer_state.global_step == 2 and trainer_state.is_world_process_zero:
            raise KeyError("no such answer")
        return healthy(**fields)
    """
    checked = check_script(tmp_path, code, processes=processes)
    assert checked.verdict == "inconclusive"
    assert "raised KeyError in train.py, line" in checked.broke_off
    assert "no such answer" in checked.broke_off
    assert checked.gate("gradient-replay")["status"] == "pass"
    assert "Traceback" in (checked.folder / "evidence/script/continuous/workers.log").read_text()


@pytest.mark.parametrize(
    ("code", "config", "options", "said"),
    [
        ("Trainer = type('Idle', (GRPOTrainer,), {'train': lambda self: None})", {}, {}, "never trained"),
        (ANOTHER_TRAINER, {}, {}, "trains with SFTTrainer"),
        ("rows = rows[:1]", {}, {}, "would never train"),
        ("import sys; sys.modules['comet_ml'] = None", {"report_to": "comet_ml"}, {}, "could not start with report_to"),
        (RESUMING.format("True"), {}, {}, "output, where there is no whole checkpoint"),
        (RESUMING.format("'lost'"), {}, {}, "resumes from lost, where"),
        ("", {"max_steps": 1}, {}, "needs at least 2"),
        ("", {}, {"updates": 9}, "only 4 updates"),
    ],
)
def test_a_script_that_cannot_be_checked_is_told_why(tmp_path, code, config, options, said):
    checked = check_script(tmp_path, code, options=Options(**options), **config)
    assert checked.verdict == "inconclusive"
    assert said in checked.broke_off


def test_an_error_before_training_is_shown_without_secrets(tmp_path):
    (tmp_path / "train.py").write_text("import os, sys\nprint(os.environ['MY_TOKEN'])\nraise OSError(sys.argv)\n")
    words = ["--", sys.executable, "train.py", "--api-key", "swordfish-argument"]
    done = check_by_command_line(tmp_path, *words, environment={"MY_TOKEN": "swordfish-variable"})
    assert done.returncode == 3
    assert "raised OSError in train.py, line 3" in json.loads(done.stdout)["broke_off"][0]
    assert "raise OSError(sys.argv)" in done.stderr
    saved = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"swordfish" not in saved
    assert "swordfish" not in done.stdout + done.stderr
    assert "inconclusive" in verify(tmp_path).stdout


def test_the_script_gets_no_signing_key_and_its_raw_output_is_in_no_file(tmp_path):
    script = """
import os, pathlib
print(os.environ["MY_TOKEN"])
seen = any(b"swordfish" in file.read_bytes() for file in pathlib.Path("run").rglob("*") if file.is_file())
raise OSError(seen, {"RLQUAL_SIGNING_KEY", "RLQUAL_KEY_PASSPHRASE"} & set(os.environ))
"""
    (tmp_path / "train.py").write_text(script)
    secrets = dict.fromkeys(["MY_TOKEN", "RLQUAL_SIGNING_KEY", "RLQUAL_KEY_PASSPHRASE"], "swordfish")
    done = check_by_command_line(tmp_path, "--", sys.executable, "train.py", environment=secrets)
    assert "False] set()" in json.loads(done.stdout)["broke_off"][0]


@pytest.mark.parametrize("command", [["MY_TOKEN=swordfish", "python"], ["python train.py --api-key swordfish"]])
def test_a_command_that_cannot_start_is_not_echoed_with_its_secret(tmp_path, command):
    done = rlqual(tmp_path, "check", "--", *command)
    assert done.returncode == 2
    assert "swordfish" not in done.stderr


def test_a_timeout_ends_every_process_of_the_command(tmp_path):
    (tmp_path / "train.py").write_text(
        "import pathlib, subprocess, time\n"
        "child = subprocess.Popen(['sleep', '300'], start_new_session=True)\n"
        "pathlib.Path('pid').write_text(str(child.pid))\n"
        "time.sleep(300)\n"
    )
    checked = check_in(tmp_path, [sys.executable, "train.py"], timeout=3)
    assert "--timeout (3 s), before any training" in checked.broke_off
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_script_without_progress_is_ended_with_its_stack(tmp_path):
    (tmp_path / "train.py").write_text("import re\ndef parse():\n    re.match('(a+)+$', 'a' * 99 + '!')\nparse()\n")
    checked = check_in(tmp_path, [sys.executable, "train.py"], stall_seconds=2)
    assert "no progress for 2 s (--stall-seconds)" in checked.broke_off
    assert "It hung in train.py, line 3, in parse." in checked.broke_off
    assert "line 4 in <module>" in (checked.folder / "evidence/script/continuous/workers.log").read_text()


def test_a_killed_driver_takes_the_script_with_it_and_loses_no_file(tmp_path):
    code = """
    import os, pathlib, time
    def reward(**_):
        pathlib.Path("results").write_text("overwritten")
        pathlib.Path("pid").write_text(str(os.getpid()))
        time.sleep(300)
    """
    (tmp_path / "results").write_text("precious")
    write_script(tmp_path, code)
    command = [sys.executable, "-m", "rlqual", "check", "--key", shared_key().path, "--", *warm()]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | OFFLINE) as driver:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        driver.kill()
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))
    assert (tmp_path / "results").read_text() == "precious"


def test_a_wrapper_never_gets_to_its_next_line(tmp_path):
    (tmp_path / "launch.sh").write_text(f"{shlex.join(warm(str(EXAMPLES / 'plain_loop.py')))} && touch uploaded\n")
    check_in(tmp_path, ["sh", "launch.sh"]).assert_healthy()
    assert not (tmp_path / "uploaded").exists()


def test_a_wrapper_that_drops_the_hooks_is_stopped(tmp_path):
    (tmp_path / "launch.sh").write_text(f"PYTHONPATH=src {sys.executable} -c 'import time; time.sleep(300)'\n")
    assert "PYTHONPATH=src:$PYTHONPATH" in check_in(tmp_path, ["sh", "launch.sh"]).broke_off


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'their own'\n")
    (tmp_path / "train.py").write_text("import sys\nsys.exit(sys.modules['sitecustomize'].NAME)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert (
        "status 1 before any training was recorded: their own"
        in check_in(tmp_path, [sys.executable, "train.py"]).broke_off
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "no command"),
        (["--", "train.py"], "python train.py"),
        (["--", "python train.py"], "without quotes"),
        (["--", "pythn", "train.py"], "no such program"),
        (["--", sys.executable, "trian.py"], "trian.py: no such file"),
        (["--", sys.executable, "-I", "train.py"], "Drop -I"),
        (["--require", "gradient", sys.executable, "train.py"], "gradient-replay"),
        (["--updates", "2", "--split-after", "2", sys.executable, "train.py"], "must follow"),
        (["--heldout", "nowhere", sys.executable, "train.py"], "nowhere"),
        (["--timeout", "0", sys.executable, "train.py"], "above 0"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, words, said):
    (tmp_path / "train.py").write_text("open('ran', 'w')\n")
    done = cli.rlqual("check", "--out", "run", "--key", shared_key().path, "--json", *words, cwd=tmp_path)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["train.py"]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
