"""A reward function: loaded by its name in a recipe, called, and held to what it must return."""

import hashlib
import inspect
import reprlib
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rlqual.errors import InputError, RlqualError
from rlqual.files import sha256_file
from rlqual.redaction import redact
from rlqual.rewards import builtin
from rlqual.rewards.builtin import BUILT_IN, INSTANT
from rlqual.rewards.deadline import Child, Overdue, call_within
from rlqual.rewards.neighbours import as_code, source_sha256
from rlqual.rewards.styles import Completion, Style
from rlqual.text import suggest

if TYPE_CHECKING:
    import asyncio


class Reward:
    """A loaded reward function. Make one with `load_reward`."""

    def __init__(self, spec: str, function: Callable[..., Any], sha256: str) -> None:
        self.spec = spec
        self.sha256 = sha256
        self.function = function
        self._style = Style(spec, function)
        self.required_fields = self._style.required_fields
        self._loop: asyncio.AbstractEventLoop | None = None
        self._child: Child | None = None
        self._child_lock = threading.Lock()

    def score(self, completions: Sequence[Completion], timeout: float | None = None) -> list[float | None]:
        """One reward for each completion, within `timeout` seconds in all. None, NaN and infinity pass through."""
        if not completions:
            return []
        self._require_fields({name for completion in completions for name in completion.fields})
        try:
            if self.spec in INSTANT:
                return self._call(completions)
            if not _can_call_here():
                return self._call_in_child(completions, timeout)
            with redirect_stdout(sys.stderr):
                return call_within(timeout, lambda: self._call(completions))
        except (Overdue, TimeoutError):
            limit = "its time limit" if timeout is None else f"{timeout:g} seconds"
            raise RlqualError(
                f"reward {self.spec} timed out: no answer for {len(completions)} completions within {limit}. "
                "Look for a call that hangs in it, or allow it more time."
            ) from None
        except ChildProcessError as error:
            raise RlqualError(f"reward {self.spec} crashed: {error}.") from None

    def check_row(self, fields: Mapping[str, Any]) -> None:
        """Refuses a row that could not be scored, so far as that shows without calling a user's function."""
        self._require_fields(set(fields))
        if self.spec in BUILT_IN:
            self.score([Completion("", "", [], dict(fields))])

    def _require_fields(self, present: set[str]) -> None:
        if missing := sorted(self.required_fields - present):
            raise InputError(
                f"reward {self.spec} needs the field `{missing[0]}`, and the rows have "
                f"{', '.join(sorted(present)) or 'only a prompt'}. Freeze a packet that has it."
            )

    def _call_in_child(self, completions: Sequence[Completion], timeout: float | None) -> list[float | None]:
        with self._child_lock:
            if self._child is None or not self._child.stop.alive:
                self._child = Child(self.spec, self.sha256)
            return self._child.score(completions, timeout)

    def _call(self, completions: Sequence[Completion]) -> list[float | None]:
        calls = self._style.calls(completions)
        try:
            results = [self.function(**arguments) for arguments in calls]
            if any(map(inspect.isawaitable, results)):
                results = self._await_all(results)
            returned = results if self._style.per_completion else results[0]
            values = _as_list(returned)
        except InputError as error:
            raise InputError(f"reward {self.spec}: {error}") from error
        except (Overdue, KeyboardInterrupt):
            raise
        except BaseException as error:  # sys.exit and a cancelled task too
            raise RlqualError(f"reward {self.spec} raised {describe(error, self.spec.rpartition(':')[0])}") from error
        if values is None:
            raise RlqualError(
                f"reward {self.spec} returned {reprlib.repr(returned)}. Return a list: one number per completion."
            )
        if len(values) != len(completions):
            raise RlqualError(
                f"reward {self.spec} returned the wrong length: {len(values)} rewards for {len(completions)} "
                "completions. Return one for each, with None where it does not apply."
            )
        return [self._as_number(value, index) for index, value in enumerate(values)]

    def _await_all(self, results: list[Any]) -> list[Any]:
        import asyncio

        async def settle(result: Any) -> Any:
            return await result if inspect.isawaitable(result) else result

        # One loop for every batch, because an async client stays bound to the loop that first used it.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        tasks = [self._loop.create_task(settle(result)) for result in results]
        together = asyncio.gather(*tasks)
        together.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs it at exit
        try:
            return list(self._loop.run_until_complete(together))
        finally:
            if pending := [task for task in tasks if task.cancel()]:
                self._loop.run_until_complete(asyncio.wait(pending, timeout=1))

    def _as_number(self, value: Any, index: int) -> float | None:
        if self._style.per_completion and isinstance(value, Mapping) and "score" in value:
            value = value["score"]
        if value is None:
            return None
        try:
            if not isinstance(value, str | bytes):
                return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        allowed = 'a number, None or {"score": number}' if self._style.per_completion else "a number or None"
        raise RlqualError(
            f"reward {self.spec} returned {reprlib.repr(value)} for completion {index}, which is not a number. "
            f"Return {allowed}."
        )


def resolve_reward(spec: str, base: Path) -> str:
    """A built-in name as it is, or `file.py:function` with the file's absolute path. Runs none of the file."""
    if spec in BUILT_IN:
        return spec
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        hint = f" Add the function: `{spec}:NAME`." if spec.endswith(".py") else suggest(spec, BUILT_IN)
        raise InputError(f"reward: `{spec}` is neither built in ({', '.join(BUILT_IN)}) nor `file.py:function`.{hint}")
    try:
        path = (base / Path(file).expanduser()).resolve()
        found = path.is_file()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"reward: `{file}` is not a usable path ({error}).") from None
    if not found:
        raise InputError(f"reward: there is no file {path}. A relative path starts at {base}.")
    return f"{path}:{function}"


def load_reward(spec: str, base: Path) -> Reward:
    """Loads a built-in reward, or runs a user's file and takes the named function from it."""
    spec = resolve_reward(spec, base)
    if spec in BUILT_IN:
        sha256 = hashlib.sha256(f"{spec} {sha256_file(Path(builtin.__file__))}".encode()).hexdigest()
        return Reward(spec, BUILT_IN[spec], sha256)
    file, _, name = spec.rpartition(":")
    try:
        source = Path(file).read_bytes()
        sha256 = source_sha256(source, Path(file), public=True)
    except OSError as error:
        raise InputError(f"reward: cannot read {error.filename}: {error.strerror}.") from None
    members = vars(_run(source, Path(file)))
    if name not in members:
        functions = [key for key, value in members.items() if inspect.isfunction(value)]
        raise InputError(
            f"reward: {file} defines no `{name}`; its functions are: {', '.join(functions) or 'none'}."
            + suggest(name, functions)
        )
    if not callable(members[name]) or inspect.isclass(members[name]):
        raise InputError(f"reward: `{name}` in {file} is not a function. Name a function, or a callable object.")
    return Reward(spec, members[name], sha256)


def _run(source: bytes, path: Path) -> ModuleType:
    """Runs the very bytes that are hashed; an import could run stale bytecode."""
    module = ModuleType(f"rlqual_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a module up by its name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that the file's neighbours shadow no installed package
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(as_code(source), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"reward: loading {path} raised {describe(error, str(path))}") from error
    return module


def _can_call_here() -> bool:
    """On the main thread, outside any event loop."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if "asyncio" not in sys.modules:
        return True
    try:
        sys.modules["asyncio"].get_running_loop()
    except RuntimeError:
        return True
    return False


def _as_list(returned: Any) -> list[Any] | None:
    if hasattr(returned, "tolist"):  # an array or a tensor
        returned = returned.tolist()
    if isinstance(returned, str | bytes | Mapping | Set) or not isinstance(returned, Iterable):
        return None
    return list(returned)


def describe(error: BaseException, file: str) -> str:
    """The error, and the last line of `file` that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    where = f" at line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{where}: {redact(str(error))[:500]}".removesuffix(": ")
