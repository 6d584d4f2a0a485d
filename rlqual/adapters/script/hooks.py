"""What each Python process of a checked command does as it starts. It imports nothing heavy until the script does."""

import functools
import inspect
import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from rlqual.adapters.causes import UNOBSERVED, explain
from rlqual.adapters.verl import hooks as verl
from rlqual.capture import RECORDING_VARIABLE, SESSION_VARIABLE
from rlqual.errors import theirs
from rlqual.guard import stalls, tracer
from rlqual.guard.import_hook import after_import
from rlqual.guard.journal import Journal
from rlqual.guard.keeper import Keeper
from rlqual.watchdog import on_death

HOOKED = "hooked"  # a file in the scratch folder
STARTUP = str(Path(__file__).with_name("startup"))
NO_TRACKERS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "VERL_RL_INSIGHT_ENABLE": "0",
}
_REMOTE_POLL_SECONDS = 1.0


def install() -> None:
    session_file = Path(os.environ[SESSION_VARIABLE])
    if RECORDING_VARIABLE in os.environ and not os.access(session_file, os.R_OK):  # a reward's sandbox
        return
    session = json.loads(session_file.read_bytes())  # Session's own reader would import NumPy before the script does
    journal = Journal(Path(session["journal"]))
    keeper = Keeper(journal.folder, Path(session["run"]))
    if RECORDING_VARIABLE not in os.environ:  # else it is a child of the trainer, such as a reward's
        session_file.with_name(HOOKED).touch()
        stalls.offer_stack(session_file.parent, remote=os.uname().nodename != session["driver_host"])
        _end_with_driver(session["driver_host"], session["driver_pid"], keeper)
        _report_uncaught_errors()
        after_import("transformers.trainer", _patch_trainer)
        after_import("ray.dashboard.modules.job.sdk", _refuse_submissions)
        after_import("torch.optim.optimizer", _stop_unobserved_training)
    verl.install(STARTUP, {SESSION_VARIABLE: str(session_file), **NO_TRACKERS})
    tracer.watch(journal, keeper, lambda: RECORDING_VARIABLE in os.environ)


def _end_with_driver(host: str, pid: int, keeper: Keeper) -> None:
    """A driver that is killed must not leave the script training, or the user's files set aside."""

    def leave() -> None:
        try:
            tracer.finally_do(keeper.restore)
        finally:
            os._exit(1)

    def leave_with_the_phase(session_file: Path) -> None:
        while session_file.exists():
            time.sleep(_REMOTE_POLL_SECONDS)
        os._exit(1)

    with suppress(OSError):
        if os.uname().nodename == host:
            os.kill(pid, 0)
            on_death(pid, leave)
            return
    # From a container or another node the driver can neither be seen, nor end this process.
    threading.Thread(target=leave_with_the_phase, args=[Path(os.environ[SESSION_VARIABLE])], daemon=True).start()


def _patch_trainer(module: ModuleType) -> None:
    """Runs while transformers is still being imported, so all else is imported later."""
    construct, train = module.Trainer.__init__, module.Trainer.train

    @functools.wraps(construct)
    def contained_init(self: Any, *arguments: Any, **keywords: Any) -> None:
        config = theirs(inspect.signature(construct).bind, self, *arguments, **keywords).arguments.get("args")
        if config is not None and SESSION_VARIABLE in os.environ:
            from rlqual.adapters.trl.containment import contain_config

            contain_config(config)
        theirs(construct, self, *arguments, **keywords)

    @functools.wraps(train)
    def observed_train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if SESSION_VARIABLE not in os.environ or RECORDING_VARIABLE in os.environ:
            return theirs(train, self, resume_from_checkpoint, *arguments, **keywords)
        from rlqual.adapters.trl.containment import contain_trainer

        contain_trainer(self, resume_from_checkpoint)
        from rlqual.adapters.trl.observer import observe  # it needs TRL, which a refused script may lack

        return observe(self, lambda start: theirs(train, self, start, *arguments, **keywords), resume_from_checkpoint)

    module.Trainer.__init__, module.Trainer.train = contained_init, observed_train


def _refuse_submissions(module: ModuleType) -> None:
    """The cluster would start such a job without the hooks, and it would outlive the check."""

    def refuse(*_: Any, **__: Any) -> None:
        from rlqual.capture.session import give_up

        give_up("a submitted Ray job would train unobserved. Check its entrypoint itself, with RAY_ADDRESS set.")

    module.JobSubmissionClient.submit_job = refuse


def _stop_unobserved_training(module: ModuleType) -> None:
    def before_step(optimizer: Any, *_: Any) -> None:
        if (
            RECORDING_VARIABLE not in os.environ
            and not Path(os.environ[SESSION_VARIABLE]).with_name(verl.STEERED).exists()
        ):
            from rlqual.capture.session import give_up

            kind = type(optimizer).__name__
            give_up(f"the script was stopped at its first step of {kind}, which nothing records. {UNOBSERVED}")

    module.register_optimizer_step_pre_hook(before_step)


def _report_uncaught_errors() -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        with suppress(Exception):
            from rlqual.capture.session import report_error

            report_error(*explain(error))
        previous(kind, error, trace)

    sys.excepthook = report
