"""What can be told about a command without running it."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlqual.errors import InputError
from rlqual.redaction import redact

EXAMPLE = "rlqual check -- python train.py"
MAX_PINNED_BYTES = 2**30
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


def named_files(command: Sequence[str]) -> Iterator[Path]:
    """The files that the command names, such as the script, a configuration and data; not its program."""
    words = [word for word in command[:1] if word.endswith((".py", ".sh"))] + list(command[1:])
    for word in words:
        for name in dict.fromkeys([word, word.partition("=")[2]]):
            if os.path.isfile(name) and not is_python(name) and Path(name).stat().st_size <= MAX_PINNED_BYTES:  # noqa: PTH113
                yield Path(name).resolve()
