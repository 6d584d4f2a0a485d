"""The command line in this process, which saves a test Python's start-up."""

import contextlib
import io
import subprocess
import sys
from unittest import mock

import pytest

from rlqual.cli import main


def rlqual(*words, cwd="."):
    """As `subprocess.run` would return it."""
    command, stdout, stderr = ["rlqual", *map(str, words)], io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        mock.patch.object(sys, "argv", command),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(command, ended.value.code, stdout.getvalue(), stderr.getvalue())
