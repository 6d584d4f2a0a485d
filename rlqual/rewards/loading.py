"""From a reward's name in a recipe to its function."""

import hashlib
import inspect
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from rlqual.errors import InputError
from rlqual.files import sha256_file
from rlqual.rewards import builtin
from rlqual.rewards.neighbours import as_code, source_sha256
from rlqual.rewards.reward import Reward, describe
from rlqual.text import suggest


def resolve_reward(spec: str, base: Path) -> str:
    """A built-in name as it is, or `file.py:function` with the file's absolute path. Runs none of the file."""
    if spec in builtin.BUILT_IN:
        return spec
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        hint = f" Add the function: `{spec}:NAME`." if spec.endswith(".py") else suggest(spec, builtin.BUILT_IN)
        raise InputError(
            f"reward: `{spec}` is neither built in ({', '.join(builtin.BUILT_IN)}) nor `file.py:function`.{hint}"
        )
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
    if spec in builtin.BUILT_IN:
        sha256 = hashlib.sha256(f"{spec} {sha256_file(Path(builtin.__file__))}".encode()).hexdigest()
        return Reward(spec, builtin.BUILT_IN[spec], sha256)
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
