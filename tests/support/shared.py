"""Folders that are made once, for all processes of a test session."""

import atexit
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

_VARIABLE = "RLQUAL_TESTS_SHARED"

if _VARIABLE not in os.environ:  # else this process is a worker, and the session's first has made the folder
    os.environ[_VARIABLE] = tempfile.mkdtemp(prefix="rlqual-tests-")
    atexit.register(shutil.rmtree, os.environ[_VARIABLE], ignore_errors=True)
SHARED = Path(os.environ[_VARIABLE])


def made_once(name, fill):
    """The folder that the first caller's `fill(folder)` filled. A test that would change it takes a copy."""
    folder = SHARED / name
    with (SHARED / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            try:
                fill(folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
    return folder
