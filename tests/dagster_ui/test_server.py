import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import resources
from pathlib import Path

import psutil
import pytest
import yaml

from rlqual.errors import InputError
from rlqual.pipelines.standing.server import own_instance
from rlqual.receipts import verify
from tests.dagster_ui.serving import serving
from tests.dagster_ui.support import RECIPE, REPLAYED, settings_in
from tests.support.processes import is_alive, loopback_only
from tests.support.runs import shared_key

REPOSITORY = Path(__file__).parents[2]


def receipt_of(run):
    return verify(Path(run.tags["rlqual/run_dir"]), [shared_key().public_path])


def test_the_package_carries_the_repositorys_dagster_yaml():
    packaged = resources.files("rlqual.pipelines.standing").joinpath("dagster.yaml").read_text()
    assert packaged == (REPOSITORY / "dagster.yaml").read_text()
    assert yaml.safe_load(packaged)["telemetry"] == {"enabled": False}


def test_the_home_is_private_and_keeps_an_edited_dagster_yaml(tmp_path):
    config = tmp_path / "home" / "dagster.yaml"
    with own_instance(config.parent):
        config.write_text(config.read_text().replace("default_limit: 1", "default_limit: 3"))
    config.parent.chmod(0o777)
    with own_instance(config.parent) as instance:
        assert instance.get_settings("concurrency")["pools"]["default_limit"] == 3
    assert config.parent.stat().st_mode & 0o777 == 0o700

    config.write_text("concurency: {}")
    with pytest.raises(InputError, match=r"dagster\.yaml: .*concurency.* Mend the file"), own_instance(config.parent):
        pass


def test_a_port_that_is_taken_is_bad_input(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "rlqual", "ui", "--port", str(port), "--key", shared_key().path]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == f"rlqual: --port {port}: Address already in use. Choose another port.\n"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_daemon_launches_real_runs_from_both_ticks_on_loopback_alone(tmp_path):
    settings_in(tmp_path, {"mine.yaml": RECIPE})
    trace = tmp_path / "network.trace"

    def traced(*command):
        calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
        return loopback_only("strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-s", "0", "-o", trace, *command)

    token = "chosen-by-the-test"
    with serving(tmp_path, "--automate", "--cron", "* * * * *", wrap=traced, RLQUAL_UI_TOKEN=token) as server:
        assert server.address == f"{server.url}/?token={token}"
        server.wait_for(lambda: list(tmp_path.glob("runs/*/*/evidence/*/continuous/rank-0")))
        ui = next(one for one in server.family() if is_alive(one) and one.cmdline()[1:4] == ["-m", "rlqual", "ui"])
        for child in ui.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                assert token not in repr([child.cmdline(), child.environ()])
        sensed = server.ended_run(sensor_name="rlqual_on_change")
        scheduled = server.ended_run(schedule_name="rlqual_nightly")
        assert len(server.runs(sensor_name="rlqual_on_change")) == 1
        assert server.stop() == 0

    for run in (sensed, scheduled):
        assert run.is_success
        assert receipt_of(run).accepted
    addresses = set(re.findall(r'inet_addr\("(.*?)"|inet_pton\(AF_INET6, "(.*?)"', trace.read_text()))
    assert {"127.0.0.1"} <= set(map("".join, addresses)) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()


@pytest.mark.long
def test_stopping_signs_the_running_and_the_waiting_run_and_state_lasts(tmp_path):
    slow = REPLAYED + "training: {updates: 100000}\n"
    settings = settings_in(tmp_path, {"a.yaml": slow, "b.yaml": slow})

    def training():
        return list(settings.runs.glob("*/*/evidence/grpo/continuous/rank-0/update-0001.json"))

    with serving(tmp_path, "--automate") as server:
        server.wait_for(lambda: len(list(settings.runs.glob("*/*/dagster.json"))) == 2 and training())
        second = subprocess.run(
            [sys.executable, "-m", "rlqual", "ui", "--port", "65431"], cwd=tmp_path, stderr=subprocess.PIPE
        )
        assert b"another `rlqual ui` is using it" in second.stderr
        assert server.stop() == 0
    assert len(training()) == 1  # the pool kept the other run off the device
    assert [receipt_of(run).predicate["verdict"] for run in server.runs("CANCELED")] == ["inconclusive"] * 2

    with serving(tmp_path, "--automate") as server:
        server.wait_for(lambda: len(server.runs("STARTED")) == 2 and len(training()) == 2)
        assert {run.tags["rlqual/why"] for run in server.runs("STARTED")} == {"the last run was interrupted"}
        assert len(server.runs()) == 4

        for process in server.family():  # as a power cut would
            with suppress(psutil.NoSuchProcess):
                process.kill()

    with serving(tmp_path, "--automate") as server:
        assert sorted(run.tags["dagster/partition"] for run in server.runs("FAILURE")) == ["a.yaml", "b.yaml"]
        assert server.stop(signal.SIGKILL) == -signal.SIGKILL
