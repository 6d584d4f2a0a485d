"""Drivers as real processes, and what they leave behind."""

import functools
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.driver import start
from tests.support.runs import shared_key

COMMANDS = {
    "ray": [sys.executable, "-m", "rlqual"],
    "fork": [sys.executable, str(Path(__file__).with_name("driver.py"))],
}


class Driver:
    def __init__(self, process, out, log):
        self.process, self.out, self._log = process, out, log
        self._family = set()

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, self.stderr
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.01)
        self.family()

    def family(self):
        """Every process that it has been seen to start."""
        with suppress(psutil.NoSuchProcess):
            self._family |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self._family

    def finish(self, seconds=300):
        """(exit status, the JSON that it printed)"""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.stderr
            self.family()
            time.sleep(0.1)
        printed = self._log.with_suffix(".json").read_text()
        return self.process.returncode, json.loads(printed) if printed else None

    def survivors(self, after_seconds=0):
        deadline = time.monotonic() + after_seconds
        while (left := list(filter(is_alive, self._family))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left

    @property
    def stderr(self):
        return self._log.read_text()


@contextmanager
def driving(launcher, out, *overrides, env=None):
    """A running `rlqual run tiny --json`, in a process group of its own as a shell would give it."""
    words = ["run", "tiny", "--json", "--out", out, "--key", shared_key().path]
    words += [f"--set={override}" for override in overrides]
    log = out.with_name(f"{out.name}-{time.monotonic_ns()}.stderr")
    with log.open("w") as stderr, log.with_suffix(".json").open("w") as stdout:
        if launcher == "fork":
            process = start(words, stdout.name, stderr.name, Path.cwd(), env or os.environ)
        else:
            command = [*COMMANDS[launcher], *words]
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env, start_new_session=True)
    driver = Driver(process, out, log)
    try:
        yield driver
    finally:
        process.kill()
        process.wait()
        for left in driver.survivors(after_seconds=5):
            left.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_namespace(kind, setup, *command):
    """`command`, in a new mount or network namespace after the shell line `setup`. Skips where there are none."""
    prefix = ("unshare", "--map-root-user", f"--{kind}", "sh", "-c", f'{setup} && exec "$@"', "sh")
    if not _works(*prefix, "true"):
        pytest.skip(f"needs a {kind} namespace")
    return [*prefix, *map(str, command)]


def loopback_only(*command):
    return in_namespace("net", "ip link set lo up", *command)


@functools.cache
def _works(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
