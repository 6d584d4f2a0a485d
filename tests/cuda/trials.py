"""What the suite tries. Each trial returns its findings, with `passed`."""

import atexit
import dataclasses
import functools
import json
import subprocess
import sys
import time
from pathlib import Path

from rlqual.capture.session import Options
from rlqual.evidence import read_run
from rlqual.evidence.codec import read_record, write_record
from rlqual.evidence.records import PHASES, Plan
from rlqual.faults.catalogue import catalogue
from rlqual.gates.divergence.walk import Walk
from rlqual.pipelines import stages
from rlqual.pipelines.attempts import attempt_phase
from rlqual.pipelines.check import Check, launch_phase, prepare_check
from rlqual.recipe.schema import Arm, Recipe
from rlqual.trainer.parts import Parts
from rlqual.trainer.policy import load_policy
from rlqual.workers import ForkLauncher
from tests.cuda.shapes import stop_tokens

HERE = Path(__file__).parent
TINY = {
    "model.name": "tiny",
    "reward": "letter-share",
    "sampling.samples_per_prompt": 4,
    "sampling.max_new_tokens": 12,
    "training.micro_batch": 6,
    "optimizer.lr": 1e-3,
    "objective.kl_beta": 0.04,
}
# From the catalogue, those that need one device and no PEFT.
_CATALOGUED = {
    "mixed-reward-groups": "reward-error-becomes-zero",
    "nonzero-masked-advantages": "stop-token-unrecognised",
    "finite-gradients": "empty-mask-nan",
    "resume-recovery": "resume-reseeds-rng",
    "heldout-equality": "export-rounded-to-bf16",
    "effective-config": "adam-option-dropped",
    "data-ledger": "epoch-wrap-short-batch",
    "token-ledger": "mask-shifted-by-one",
    "reward-replay": "rewards-permuted",
    "sampler-weights": "sampler-never-updated",
    "logprob-agreement": "trainer-ignores-temperature",
    "advantage-replay": "groups-interleaved",
    "gradient-replay": "token-mean-as-sample-mean",
    "update-replay": "clip-counts-tied-twice",
    "convergence": "loss-sign-flipped",
}
FAULTS = {gate: (catalogue()[name].overrides, catalogue()[name].parts) for gate, name in _CATALOGUED.items()} | {
    "input-audit": ({}, f"{__name__}:other_weights_in_the_worker"),
    "adam-state-change": ({"optimizer.lr": 0.0}, None),
}


@dataclasses.dataclass(frozen=True)
class Bench:
    device: str
    work: Path  # this trial's own folder
    models: Path  # a folder for each shape
    new_tokens: int
    deadline: float  # a little before the suite's, so that a trial which hangs leaves its stack

    @property
    def seconds(self):
        return max(1.0, self.deadline - time.time())


def other_weights_in_the_worker():
    def load(arm, folder):
        model = load_policy(arm, folder)
        model.get_parameter("model.norm.weight").data[0] += 0.01
        return model

    return Parts(load_policy=load)


def qualify(bench, shape, keys):
    run = _train(bench, _of_shape(bench, shape) | keys)
    found = _findings(run)
    return found | {"passed": found["verdict"] == "qualified" and not found["waived"]}


def fault(bench, gate):
    keys, parts = FAULTS[gate]
    restarts = gate in ("resume-recovery", "heldout-equality")
    run = _train(bench, TINY | keys, parts, PHASES if restarts else PHASES[:1], may_break=gate == "finite-gradients")
    found = _findings(run)["gates"][gate]
    return {"passed": found["status"] == "fail", "fault": parts, **found}


def noise(bench, shape, dtype, dropout):
    """With the kernels that torch picks by default. The split phase is the second launch."""
    keys = {"model.dtype": dtype, "training.deterministic": False, "training.layout": "padded"}
    run = _train(bench, _of_shape(bench, shape) | keys, phases=PHASES[:2], dropout=dropout)
    gates, (arm,) = _findings(run)["gates"], read_run(run.path).arms
    first, again = (phase.workers[0].probes[1].gradient for phase in (arm.continuous, arm.split))
    parted = next((found for item in Walk(*arm.timelines) for found in item.differences), None)
    replays = {name: gate for name, gate in gates.items() if name.endswith(("-replay", "-agreement"))}
    dropped = bool(arm.continuous.steps[0].shares[0].dropout_active)
    return {
        "passed": dropped == dropout and all(gate["status"] == "pass" for gate in replays.values()),
        "dropout_active": dropped,
        "gates": replays,
        "between_launches": {
            "first_difference": parted and {key: getattr(parted, key) for key in ("stage", "update", "detail")},
            "gradient_residual": float((((again - first) ** 2).sum() / (first**2).sum()) ** 0.5),
        },
    }


def recorder_loop(bench, shape):
    wanted, started = Check(_loop(bench, shape), Options(updates=3)), time.monotonic()
    run = prepare_check(wanted, bench.work / "run", "loop")
    for phase in PHASES:
        wanted = dataclasses.replace(wanted, timeout=bench.seconds)
        attempt_phase(run, "script", phase, functools.partial(launch_phase, wanted, run, phase, stages.silent))
    found = _findings(run) | {"check_seconds": time.monotonic() - started}
    return found | {"passed": found["verdict"] == "qualified" and not found["waived"]}


def plain_launch(bench, shape):
    """The loop by itself, for the three updates of a check's continuous phase."""
    done = subprocess.run(_loop(bench, shape), capture_output=True, text=True, check=True, timeout=bench.seconds)
    return {"passed": True, **json.loads(done.stdout)}


def _loop(bench, shape):
    return [sys.executable, str(HERE / "loop.py"), shape, bench.device, str(bench.new_tokens), "3"]


def trainer_tests(bench, selection):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/trainer/test_cuda.py", *selection]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, timeout=bench.seconds)
    return {"passed": done.returncode == 0, "output": (done.stdout + done.stderr)[-4000:]}


def _of_shape(bench, shape):
    return {
        "model.name": str(bench.models / shape),
        "reward": f"{HERE / 'reward.py'}:even_share",
        "sampling.samples_per_prompt": 4,
        "sampling.max_new_tokens": bench.new_tokens,
        "sampling.stop_tokens": stop_tokens(shape),
        "training.prompts_per_update": 2,
        "training.micro_batch": 3,
        "optimizer.lr": 1e-5,
        "objective.kl_beta": 0.04,
    }


@functools.cache
def _launcher():
    launcher = ForkLauncher().__enter__()
    atexit.register(launcher.__exit__)
    return launcher


def _train(bench, keys, parts=None, phases=PHASES, dropout=False, may_break=False):
    arm = Arm()
    for key, value in (keys | {"workers.device": bench.device, "workers.timeout_seconds": bench.seconds}).items():
        section, _, name = key.rpartition(".")
        change = {section: dataclasses.replace(getattr(arm, section), **{name: value})} if section else {name: value}
        arm = dataclasses.replace(arm, **change)
    run = stages.prepare(Recipe("trial", {"arm": arm}), bench.work / "run")
    if dropout:  # no recipe has it: declared, the catalogue's fault is a healthy run
        plan, parts = read_record(run.plan("arm"), Plan), catalogue()["dropout-in-scoring"].parts
        model = dataclasses.replace(plan.declared.model, dropout=True)
        write_record(
            run.plan("arm"), dataclasses.replace(plan, declared=dataclasses.replace(plan.declared, model=model))
        )
    for phase in phases:
        outcome = stages.run_phase(run, "arm", phase, _launcher(), parts=parts)
        if outcome.status == "broken" and not may_break:
            raise RuntimeError(f"the {phase} phase broke off: {outcome.reason}")
    return run


def _findings(run):
    found, (arm,) = stages.audit(run).to_json(), read_run(run.path).arms
    phases = {
        phase.name: {"seconds": phase.outcome.seconds, "device": worker.start.device, **worker.done.usage}
        for phase in arm.phases
        for worker in phase.workers
        if worker.done
    }
    gates = {gate["gate"]: {key: gate[key] for key in ("status", "cause", "measured")} for gate in found["gates"]}
    return {key: found[key] for key in ("verdict", "waived", "warnings", "broke_off")} | {
        "phases": phases,
        "gates": gates,
    }
