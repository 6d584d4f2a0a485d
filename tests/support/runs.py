"""Real qualifications of the `tiny` recipe, on one fork server for the whole test process."""

import atexit
import functools
import tempfile
from pathlib import Path

from rlqual.pipelines.qualify import qualify
from rlqual.receipts import generate_keys
from rlqual.recipe.loading import load_recipe
from rlqual.workers import ForkLauncher

ONE_ARM = "arms={}"  # an override: GRPO alone, in half the time


@functools.cache
def shared_launcher():
    launcher = ForkLauncher().__enter__()
    atexit.register(launcher.__exit__)
    return launcher


@functools.cache
def shared_key():
    """`.path` is the private key's file, and `.public_path` the one to verify with."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return generate_keys(Path(folder.name))


def run_tiny(tmp_path, *overrides, parts=None):
    """(RunFolder, Judgement) of a signed run in a new folder under `tmp_path`."""
    recipe = load_recipe("tiny", overrides)
    tmp_path.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="run-", dir=tmp_path))
    return qualify(recipe, out, launcher=shared_launcher(), key=shared_key(), parts=parts)


def result_of(judgement, gate, arm=None):
    """One gate's result, in the first arm unless another is named."""
    return next(result for result in judgement.results if result.gate == gate and arm in (None, result.arm))
