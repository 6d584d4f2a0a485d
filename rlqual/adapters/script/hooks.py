"""What each Python process of a checked command does as it starts. It imports nothing heavy until the script does."""

import importlib.abc
import importlib.util
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from rlqual.errors import OWN_BUG, RlqualError, is_own_error, theirs
from rlqual.recorder.run import RECORDING_VARIABLE, SESSION_VARIABLE
from rlqual.redaction import redact

HOOKED = "hooked"  # a file in the scratch folder
UNOBSERVED = "It must train with TRL's GRPOTrainer, or call rlqual.recorder.start (see docs/recorder.md)."
UNOBSERVED_SECONDS = 600  # allows a short supervised warm-up, and not a whole job


def install() -> None:
    if RECORDING_VARIABLE in os.environ:
        return
    with suppress(OSError):
        Path(os.environ[SESSION_VARIABLE]).with_name(HOOKED).touch()
    _report_uncaught_errors()
    _after_import("transformers.trainer", _patch_trainer)
    _after_import("torch.optim.optimizer", _stop_unobserved_training)


def _patch_trainer(module: ModuleType) -> None:
    from rlqual.adapters.trl.patching import patch

    patch(module.Trainer)


def _stop_unobserved_training(module: ModuleType) -> None:
    first_step: list[float] = []

    def before_step(*_: Any) -> None:
        if RECORDING_VARIABLE in os.environ:
            return
        from rlqual.recorder.session import Session, give_up

        if not first_step:
            first_step.append(time.monotonic())
            Session.current().say("the script steps an optimizer that nothing records")
        if time.monotonic() - first_step[0] > UNOBSERVED_SECONDS:
            give_up(f"the script has trained for {UNOBSERVED_SECONDS // 60} minutes unobserved. {UNOBSERVED}")

    module.register_optimizer_step_pre_hook(before_step)


def _report_uncaught_errors() -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        with suppress(Exception):
            from rlqual.recorder.session import report_error

            report_error(explain(error))
        previous(kind, error, trace)

    sys.excepthook = report


def explain(error: BaseException) -> str:
    """The error, at the last line of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries) and "-packages" not in frame.filename]
    where = "".join(f" in {Path(frame.filename).name}, line {frame.lineno}" for frame in own[-1:])
    if isinstance(error, RlqualError):
        return f"the check stopped{where}: {error}"
    if is_own_error(error):
        return f"rlqual's hooks raised {type(error).__name__}: {redact(str(error)).strip()[:1000]}. {OWN_BUG}"
    return f"the script raised {type(error).__name__}{where}: {redact(str(error)).strip()[:1000]}"


def _after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                theirs(execute, module)
                if module.__name__ == name:
                    self._then(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
