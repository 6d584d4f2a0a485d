"""Writes small TRL scripts, and checks them."""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file

from rlqual.adapters.script.replay import Interpreter
from rlqual.capture.session import Options
from rlqual.evidence import read_run
from rlqual.evidence.records import Waivers
from rlqual.gates.result import Judgement
from rlqual.pipelines.check import Check, check
from rlqual.tensors.fingerprints import fingerprints
from tests.support.runs import model_folder, shared_key

WARM_SERVER = str(Path(__file__).with_name("warm_server.py"))
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
}

# A test's own code stands in the middle, where it may replace any of the names above it.
SCRIPT = """\
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

MODEL = {model!r}
model, Trainer, Config, extra = MODEL, GRPOTrainer, GRPOConfig, {{}}
rows = [{{"prompt": f"Say {{'ae'[n % 2]}} {{n ** 3}} times", "letter": "ae"[n % 2]}} for n in range(40)]
config = dict(
    output_dir="output", use_cpu=True, bf16=False, activation_checkpointing=False, disable_tqdm=True,
    max_steps=4, learning_rate=1e-3, num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=2,
    max_completion_length=6,
)
config.update({config})


def reward(completions, letter, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [text.count(own) + 0.1 * len(text) for text, own in zip(texts, letter)]


{code}

extra.setdefault("train_dataset", Dataset.from_list(rows))
trainer = Trainer(model=model, reward_funcs=reward, args=Config(**config), **extra)
trainer.train()
trainer.save_model()
"""


@dataclass(frozen=True)
class Checked:
    folder: Path
    judgement: Judgement

    @property
    def verdict(self):
        return self.judgement.verdict.value

    @property
    def arm(self):
        return read_run(self.folder).arms[0]

    @property
    def notes(self):
        return " ".join(self.judgement.notes)

    @property
    def broke_off(self):
        return " ".join(self.judgement.broke_off)

    @property
    def warnings(self):
        return " ".join(warning.text for warning in self.judgement.warnings)

    def gate(self, name):
        return next(result.to_json() for result in self.judgement.results if result.gate == name)

    def having(self, status):
        return {result.gate for result in self.judgement.results if result.status.value == status}

    def __repr__(self):
        shown = ("fail",) if self.broke_off else ("fail", "unmeasured")
        unpassed = (self.gate(r.gate) for r in self.judgement.results if r.status.value in shown)
        return "\n".join(
            [self.verdict, self.broke_off, *(f"{g['gate']} {g['status']}: {g['cause']}" for g in unpassed)]
        )

    def assert_healthy(self, unmeasured=()):
        """Nothing fails. What could not be measured withholds the verdict."""
        verdict = "inconclusive" if unmeasured else "qualified"
        found = (self.verdict, self.having("unmeasured"), self.broke_off)
        assert found == (verdict, {"convergence", *unmeasured}, ""), repr(self)

    def assert_waived(self, *gates):
        assert (self.verdict, set(self.judgement.waived)) == ("qualified", set(gates)), repr(self)

    def assert_rejected(self, gate, *words):
        found = self.gate(gate)
        assert (self.verdict, found["status"]) == ("rejected", "fail"), repr(self)
        assert all(word in found["cause"] for word in words), repr(self)


@functools.cache
def _scratch():
    folder = tempfile.TemporaryDirectory(prefix="rlqual-")
    atexit.register(folder.cleanup)
    return Path(folder.name)


@functools.cache
def _server(python):
    address = str(_scratch() / f"socket-{Path(python).parents[1].name}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([python, WARM_SERVER, address], env=os.environ | OFFLINE, **pipes)
    atexit.register(server.communicate)
    assert b"ready\n" in iter(server.stdout.readline, b"")
    return address


def warm(script="train.py", processes=1, python=sys.executable):
    return [python, WARM_SERVER, _server(python), str(processes), script]


def write_script(folder, code="", **config):
    script = SCRIPT.format(model=model_folder(), code=textwrap.dedent(code), config=config)
    (folder / "train.py").write_text(script)


def replaying_as(command):
    """The replay of a script that the warm server runs is a fork of that server too."""
    if WARM_SERVER not in command:
        return contextlib.nullcontext()
    cold = Interpreter.command
    return mock.patch.object(Interpreter, "command", lambda *given: [*command[:3], "1", *cold(*given)[1:]])


def check_in(folder, command, options=None, **wanted):
    out = Path(tempfile.mkdtemp(prefix="run-", dir=folder))
    with contextlib.chdir(folder), mock.patch.dict(os.environ, OFFLINE), replaying_as(command):
        _, judgement = check(Check(command, options or Options(), **{"timeout": 300, **wanted}), out, key=shared_key())
    return Checked(out, judgement)


def check_script(folder, code="", *, processes=1, options=None, quick=False, python=sys.executable, **config):
    """`quick` launches once, in half the time."""
    write_script(folder, code, **config)
    return check_in(folder, warm(processes=processes, python=python), options, waivers=Waivers(quick=quick))


def run_plainly(folder, command):
    return subprocess.run(command, cwd=folder, env=os.environ | OFFLINE, check=True, capture_output=True, text=True)


def assert_trains_as_unobserved(checked, folder, processes=1, python=sys.executable, whole=True):
    """`whole`: every saved tensor has moved."""
    assert not (folder / "output").exists()
    run_plainly(folder, warm(processes=processes, python=python))
    (saved,) = (folder / "output").glob("*.safetensors")
    plain = fingerprints(load_file(saved))
    if plain.get("lm_head.weight", "") == plain.get("model.embed_tokens.weight"):  # FSDP2 saves a tied weight twice
        del plain["lm_head.weight"]
    for phase in (checked.arm.continuous, checked.arm.resume):
        last = phase.steps[-1].shares[0].state.weights
        observed = {name.replace(".default.", "."): mark for name, mark in last.items()}
        assert plain == {name: observed[name] for name in plain}
    initial = checked.arm.continuous.workers[0].start.fingerprints.values()
    assert (all if whole else any)(mark not in initial for mark in plain.values())
