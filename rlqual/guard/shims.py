"""Stand before `rm` and its like on a checked job's PATH, where a wrapper's variables and folder are no riddle."""
# ruff: noqa: PTH100, PTH113

import os
import shlex
import shutil
import sys
from pathlib import Path

from rlqual.errors import RlqualError
from rlqual.guard.commands import pairs, rewritten, targets
from rlqual.guard.journal import Journal
from rlqual.guard.keeper import Keeper


def write_shims(folder: Path, journal: str, run: str) -> str:
    """Returns the PATH that finds them."""
    folder.mkdir()
    start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); from {__name__} import main; main()"
    for name in ("rm", "mv", "cp", "tee", "ln", "mkdir", "sed", "rsync"):
        if program := shutil.which(name):
            keep = shlex.join([sys.executable, "-IS", "-c", start, journal, run, name])
            unless_contained = f"[ ! -x {shlex.quote(sys.executable)} ]"
            shim = f'#!/bin/sh\n{unless_contained} || {keep} "$@" && exec {shlex.quote(program)} "$@"\n'
            (folder / name).write_text(shim)
            (folder / name).chmod(0o700)
    return os.pathsep.join([str(folder), *os.get_exec_path()])


def main() -> None:
    folder, run, program, *words = sys.argv[1:]
    journal, keeper = Journal(Path(folder)), Keeper(Path(folder), Path(run))
    paths = [word for word in words if word and word[0] != "-"]
    if "-t" in words[:-1] and (into := words[words.index("-t") + 1]) in paths:
        paths.append(paths.pop(paths.index(into)))
    paths = [os.path.abspath(path) + ("/." if program == "cp" and path.endswith("/.") else "") for path in paths]
    try:
        for path, in_place in targets(program, paths):
            journal.note("wrote", os.path.abspath(path))
            keeper.keep(path, in_place=in_place)
        for path in rewritten(program, words):
            keeper.keep(path, in_place=not {"--inplace", "--append", "--follow-symlinks"}.isdisjoint(words))
        for source, target in pairs(paths):
            if program == "mv":
                keeper.moving(source, target)
            elif program == "cp" and os.path.isfile(source):
                journal.note("named", source)
        if program == "mkdir":
            for path in paths:
                keeper.making(path)
    except (RlqualError, OSError) as error:
        sys.exit(f"{program}: stopped by rlqual: {error}")
