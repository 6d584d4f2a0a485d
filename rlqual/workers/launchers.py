"""The driver's side of running a phase."""

import secrets
import shutil
import site
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from rlqual.errors import InputError
from rlqual.evidence.records import PHASES, Outcome
from rlqual.guard import stalls
from rlqual.receipts.keys import environment_without_key
from rlqual.recipe.schema import Arm, Recipe
from rlqual.redaction import redact
from rlqual.trainer.job import Job
from rlqual.workers import logs, worker
from rlqual.workers.resources import local_device, process_count, threads_per_worker
from rlqual.workers.supervisor import Assignment, Failure, RaySettings, Reservation, Supervisor


class Launcher:
    """Keeps one supervisor for all phases, and starts another if that one is lost."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self._supervisor: Supervisor | None = None
        self._one_at_a_time = threading.Lock()
        self._arms = arms  # those that are known ahead; for the first, the supervisor starts on entering

    def _start(self, arm: Arm) -> Supervisor:
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self._arms:
            self._supervisor = self._supervisor or self._start(self._arms[0])
        return self

    def __exit__(self, *error: object) -> None:
        if self._supervisor is not None:
            self._supervisor.stop()
            self._supervisor.remove()
            self._supervisor = None

    def run_phase(self, job: Job, progress: Callable[[str], None] = lambda text: None) -> Outcome:
        """Runs the job in processes that have not trained. None that has is left when this returns or raises."""
        with self._one_at_a_time:
            started = time.monotonic()
            failure = self._run(job, logs.ProgressReader(job.phase_folder, progress))
            seconds = round(time.monotonic() - started, 3)
        if failure:
            return Outcome("broken", redact(failure.reason), seconds, failure.kind)
        return Outcome("finished", "", seconds)

    def _run(self, job: Job, progress: logs.ProgressReader) -> Failure | None:
        supervisor = self._supervisor = self._supervisor or self._start(job.arm)
        job.phase_folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=supervisor.scratch))
        failure, usable = None, False
        started, limit = time.monotonic(), job.arm.workers.timeout_seconds
        stall = stalls.Stall(job.arm.workers.stall_seconds, lambda: stalls.written(job.phase_folder))

        def while_waiting() -> None:
            progress.relay()
            if stall.is_over():
                raise TimeoutError(f"after no progress for workers.stall_seconds = {stall.seconds:g}")
            if limit and time.monotonic() - started > limit:
                raise TimeoutError(f"at workers.timeout_seconds = {limit:g}")

        try:
            failure = supervisor.ask(_assignment(job, scratch), while_waiting)
            usable = not (failure and failure.fatal)
        except TimeoutError as error:
            last = f" Its last progress was: {progress.last}." if progress.last else ""
            where, stacks = stalls.take_stacks(worker.stacks_folder(job))
            failure = Failure(f"the phase was stopped {error}.{last}{where}", stacks)
        except ChildProcessError as error:
            failure = Failure(f"the workers' supervisor {error}. See {logs.OUTPUT}.")
        finally:
            if not usable:
                supervisor.stop()
            raw_logs = [*sorted(scratch.glob("*.log")), *([] if usable else supervisor.scratch.glob("*.log"))]
            logs.keep_output(job.phase_folder, raw_logs, failure.detail if failure else "")
            for folder in (scratch, worker.stacks_folder(job)):
                shutil.rmtree(folder, ignore_errors=True)
            if not usable:
                supervisor.remove()
                self._supervisor = None
        progress.relay()
        return failure


class ForkLauncher(Launcher):
    """Forks workers from a process that has done their imports, for tests and the fault catalogue.

    It runs on this machine only, and a lagged sampler runs inside its worker.
    """

    def __init__(self) -> None:
        super().__init__([Arm()])

    def _start(self, arm: Arm) -> Supervisor:
        no_threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        return Supervisor("rlqual.workers.fork_server", None, {**_environment(), **no_threads})


class RayLauncher(Launcher):
    """Runs workers as Ray actors: on a private Ray that it starts, or on the cluster at `workers.address`.

    Given the recipe, it starts Ray as it is entered, and each phase's processes while the one before runs.
    """

    def __init__(self, recipe: Recipe | None = None) -> None:
        super().__init__(list(recipe.arms.values()) if recipe else [])

    def check_cluster(self) -> None:
        """Raises InputError unless the recipe's cluster, if it has one, can hold each arm in time."""
        for arm in self._arms:
            if arm.workers.address is not None:
                self._supervisor = self._supervisor or self._start(arm)
                try:
                    failure = self._supervisor.ask(Reservation(arm), lambda: None)
                except ChildProcessError as error:
                    failure = Failure(f"workers.address: the process that joins {arm.workers.address} {error}.")
                if failure:
                    raise InputError(redact(failure.reason))

    def _start(self, arm: Arm) -> Supervisor:
        workers = arm.workers
        expected = [process_count(each) for each in self._arms for _ in PHASES]
        rewards = sorted({each.reward for each in (arm, *self._arms)})
        settings = RaySettings(workers.address, workers.wait_seconds, expected, rewards)
        environment = _ray_environment(_environment(), embedded=workers.address is None)
        # A cluster's actors are out of this machine's reach, so the supervisor gets time to have them killed.
        return Supervisor("rlqual.workers.ray_supervisor", settings, environment, 15 if workers.address else 0)


def _assignment(job: Job, scratch: Path) -> Assignment:
    workers = job.arm.workers
    return Assignment(
        job,
        workers.device if workers.address else local_device(workers),
        threads_per_worker(workers),
        scratch,
        _environment(),
        str(Path.cwd()),
        [str(Path(entry).absolute()) for entry in sys.path],
    )


def _environment() -> dict[str, str]:
    return {**worker.SETTINGS, **environment_without_key()}


def _ray_environment(environment: dict[str, str], *, embedded: bool) -> dict[str, str]:
    """Keeps Ray to itself. Ray reads it when imported."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if not embedded:
        return {**environment, **quiet}
    return {
        **{name: value for name, value in environment.items() if not name.startswith("RAY_")},
        **quiet,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: bind to loopback, and look for no other address
        "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # rank N takes GPU N
        "RAY_worker_niceness": "0",  # Ray lowers their priority, which starves them on a busy machine
        "PYTHONUSERBASE": site.getuserbase(),  # Ray starts under another HOME
    }
