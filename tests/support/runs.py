"""Real qualifications of the `tiny` recipe, on one fork server for the whole test process."""

import atexit
import functools
import hashlib
import tempfile
from pathlib import Path

from rlqual.evidence.layout import RunFolder
from rlqual.pipelines import stages
from rlqual.pipelines.qualify import qualify
from rlqual.receipts import generate_keys, signing_key
from rlqual.recipe.loading import load_recipe
from rlqual.workers import ForkLauncher
from tests.support.shared import made_once

ONE_ARM = "arms={}"  # an override: GRPO alone, in half the time


@functools.cache
def shared_launcher():
    launcher = ForkLauncher().__enter__()
    atexit.register(launcher.__exit__)
    return launcher


@functools.cache
def shared_key():
    """`.path` is the private key's file, and `.public_path` the one to verify with."""
    return signing_key(made_once("key", generate_keys) / "rlqual.key")


def model_folder():
    """Two layers of the tiny Llama, without its dropout."""

    def save(folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from rlqual.models.tiny import tiny_folder

        tiny = tiny_folder("tiny")
        AutoModelForCausalLM.from_pretrained(tiny, num_hidden_layers=2, attention_dropout=0.0).save_pretrained(folder)
        AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)

    return str(made_once("model", save))


def small():
    """Overrides for a test of what happens around training: one arm, two layers, 8 samples and no replay."""
    return ONE_ARM, f"model.name={model_folder()}", "training.prompts_per_update=2", "training.replay=false"


def run_tiny(tmp_path, *overrides, parts=None):
    """(RunFolder, Judgement) of a signed run in a new folder under `tmp_path`."""
    recipe = load_recipe("tiny", overrides)
    tmp_path.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="run-", dir=tmp_path))
    return qualify(recipe, out, launcher=shared_launcher(), key=shared_key(), parts=parts)


@functools.cache
def shared_run(*overrides):
    """As `run_tiny`, but trained once for the whole session. A test that would change the folder takes a copy."""
    name = f"run-{hashlib.sha256(repr(overrides).encode()).hexdigest()[:8]}"
    (path,) = made_once(name, lambda folder: run_tiny(folder, *overrides)).iterdir()
    return RunFolder(path), stages.audit(RunFolder(path))


def result_of(judgement, gate, arm=None):
    """One gate's result, in the first arm unless another is named."""
    return next(result for result in judgement.results if result.gate == gate and arm in (None, result.arm))
