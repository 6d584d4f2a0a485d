"""`rlqual` with the fork launcher in Ray's place, whose supervisor is a fork too: torch is imported once at most."""

import multiprocessing
import os
import signal
import sys
from unittest import mock

import rlqual.workers
from rlqual.cli import main
from rlqual.workers import fork_server, worker


class Forked:
    """As much of `subprocess.Popen` as the tests and a launcher use, around a process of `multiprocessing`."""

    def __init__(self, method, target, *arguments):
        self._process = multiprocessing.get_context(method).Process(target=target, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self._process.join()
        return self.returncode


def start(words, stdout, stderr, cwd, environment):
    """In a fork of a server that has done its imports. `stdout` and `stderr` are paths."""
    warm = [*worker.PRELOADED, "peft", "rlqual.cli", "rlqual.pipelines.qualify", "rlqual.trainer.plan"]
    multiprocessing.set_forkserver_preload(warm)
    return Forked("forkserver", _drive, list(map(str, words)), stdout, stderr, cwd, dict(environment))


def _drive(words, stdout, stderr, cwd, environment):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    for stream, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_NOCTTY), stream)
    sys.stdout, sys.stderr = (os.fdopen(stream, "w", 1, closefd=False) for stream in (1, 2))  # a terminal cannot seek
    sys.argv[1:] = words
    _run()


def _run():
    worker.preload("peft")
    with mock.patch("rlqual.workers.supervisor.subprocess", Popen=_fork_supervisor):
        launcher = rlqual.workers.ForkLauncher().__enter__()
    with launcher, mock.patch("rlqual.workers.RayLauncher", return_value=launcher):
        main()


def _fork_supervisor(command, *, pass_fds, stdout, **_):
    def supervise():
        os.setsid()
        for stream in (1, 2):
            os.dup2(stdout.fileno(), stream)
        os.closerange(3, pass_fds[0])  # the driver's end among them, or its death would not show
        os.closerange(pass_fds[0] + 1, 1024)
        sys.argv = command[command.index(fork_server.__name__) :]
        fork_server.main()

    return Forked("fork", supervise)


if __name__ == "__main__":
    _run()
