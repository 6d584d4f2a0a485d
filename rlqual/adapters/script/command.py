"""What can be told about a command without running it."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rlqual.errors import InputError
from rlqual.guard.commands import expanded, named_paths, shell_sources, shell_targets, variables_in
from rlqual.guard.journal import Journal
from rlqual.guard.keeper import Keeper
from rlqual.redaction import redact

EXAMPLE = "rlqual check -- python train.py"
_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(Path(word).name))


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise InputError(f"there is no command to check. Give it after two dashes: `{EXAMPLE}`.")
    program = command[0]
    if shutil.which(program) is None:
        if " " in program.strip():
            raise InputError(f"`{redact(program, command)}` is one word. Give the command without quotes: `{EXAMPLE}`.")
        if assigned := re.match(r"(\w+)=", program):
            raise InputError(f"`{assigned[1]}=...` is no program. Set the variable before `rlqual`, or after `-- env`.")
        if program.endswith(".py") and os.path.exists(program):  # noqa: PTH110 (a word may be no valid path)
            raise InputError(f"{program}: is not a program. Say what runs it: `rlqual check -- python {program}`.")
        raise InputError(f"`{program}`: no such program. Give the command that starts your job, as in `{EXAMPLE}`.")
    if flag := ignoring_flag(command):
        raise InputError(f"`{program} {flag}` ignores PYTHONPATH, by which the check observes the script. Drop {flag}.")
    if is_python(program) and len(command) == 1:
        raise InputError(f"`{program}` needs a script to run, as in `{EXAMPLE}`.")
    launches = is_python(program) or Path(program).name in ("torchrun", "accelerate")
    script = next((word for word in command[1:] if word.endswith(".py") or word in ("-m", "-c", "--module")), "-")
    if launches and not script.startswith("-") and not os.path.isfile(script):  # noqa: PTH113
        raise InputError(f"{script}: no such file in {Path.cwd()}. Run the check where you would start the job.")


def ignoring_flag(command: Sequence[str]) -> str | None:
    """The interpreter's option that would keep the hooks out."""
    if not (command and is_python(command[0])):
        return None
    for previous, word in itertools.pairwise(command):
        if re.fullmatch(r"-[bBdOPqsuv]*[EIS]\w*", word):
            return word
        if word in ("-c", "-m") or not (word.startswith("-") or previous in ("-W", "-X")):
            break
    return None


def shell_scripts(command: Sequence[str]) -> Iterator[str]:
    """The text of the wrappers that the command runs, and of those that they name."""
    pending, done = list(command), set()
    for program, option, line in zip(command, command[1:], command[2:], strict=False):
        if re.fullmatch(r"(ba|z|da)?sh -\w*c", f"{Path(program).name} {option}"):
            yield line
            pending += expanded(line).split()
    for word in pending:
        if word not in done and os.path.isfile(word):  # noqa: PTH113
            done.add(word)
            with suppress(OSError), Path(word).open(errors="replace") as file:
                if word.endswith(".sh") or re.match(r"#!.*\b(ba|z|da)?sh\b", file.readline(100)):
                    file.seek(0)
                    yield (text := file.read())
                    pending += expanded(text).split()


def note_command(command: Sequence[str], journal: Journal, keeper: Keeper) -> None:
    """What no hook in Python will see: the paths that the command names, and what its shell reads and overwrites."""
    for kind, path in named_paths(command):
        if not is_python(path):
            journal.note(kind, path)
    for script in shell_scripts(command):
        for name in variables_in(script):
            journal.note("variable", name)
        for path in shell_sources(script):
            journal.note("named", path)
        for path, in_place in shell_targets(script):
            if in_place:  # a guess at what `rm` takes, from another folder perhaps, must unpin nothing
                journal.note("wrote", path)
            keeper.keep(path, in_place=in_place)
