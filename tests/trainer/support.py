"""Runs the trainer in this process, with nothing but torch and transformers."""

import dataclasses
from pathlib import Path

from rlqual.evidence.codec import to_json, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.reader import read_arm
from rlqual.evidence.records import PHASES, Outcome
from rlqual.packets import load_packet, locate_packet
from rlqual.recipe.schema import Arm, Model, Objective, Optimizer, Sampling, Training
from rlqual.replay.phase import replay_phase
from rlqual.trainer.job import Job
from rlqual.trainer.phases import run_phase
from rlqual.trainer.plan import locate_model, plan_arm
from tests.support.shallow import shallow_model

TINY = Arm(
    model=Model(name="tiny"),
    reward="letter-share",
    sampling=Sampling(samples_per_prompt=4, max_new_tokens=12),
    training=Training(prompts_per_update=2, micro_batch=3, replay=False),
    optimizer=Optimizer(lr=1e-3),
    objective=Objective(kl_beta=0.04),
)


def tiny_arm(**sections):
    """A dict changes some keys of a section; anything else replaces the key."""
    changed = {}
    for name, value in sections.items():
        section = getattr(TINY, name)
        changed[name] = dataclasses.replace(section, **value) if dataclasses.is_dataclass(section) else value
    return dataclasses.replace(TINY, **changed)


def shallow_arm(**sections):
    """As `tiny_arm`, with fewer layers unless the model is named. A loop has one layer before it and one after."""
    model = sections.get("model", {})
    if "name" in model:
        return tiny_arm(**sections)
    shallow = {"name": shallow_model(3), "loop_layers": (1, 1)} if "loops" in model else {"name": shallow_model()}
    return tiny_arm(**sections | {"model": shallow | model})


def plan_of(arm):
    return plan_arm(arm, load_packet(locate_packet(arm.packet, Path.cwd())), locate_model(arm))


def jobs_of(path, arm, parts=None):
    folder, plan = RunFolder(path), plan_of(arm)
    write_record(folder.plan("arm"), plan)
    places = folder.checkpoints("arm"), locate_packet(arm.packet, Path.cwd()), locate_model(arm)
    return {phase: Job(arm, phase, folder.phase("arm", phase), *places, plan.declared, parts) for phase in PHASES}


def evidence_of(path, phases=PHASES):
    for phase in phases:
        write_record(RunFolder(path).outcome("arm", phase), Outcome("finished"))
    return read_arm(RunFolder(path), "arm")


def train(path, arm, phases=PHASES, parts=None, device="cpu"):
    jobs = jobs_of(path, arm, parts)
    for phase in phases:
        snapshots = RunFolder(path).snapshots("arm", phase) if phase == "continuous" and arm.training.replay else None
        run_phase(dataclasses.replace(jobs[phase], snapshots=snapshots), device=device)
        if snapshots:
            replay_phase(jobs[phase].phase_folder, snapshots, device=device)
    return evidence_of(path, phases)


def contents(timeline):
    return to_json([[batch.samples for batch in timeline.batches], [step.segments for step in timeline.steps]])


def assert_resumed_exactly(evidence):
    assert not evidence.damage
    continuous, restarted = evidence.timelines
    assert contents(restarted) == contents(continuous)
    for whole, split, resumed in zip(*(phase.workers for phase in evidence.phases), strict=True):
        assert resumed.start.state == split.checkpoint.state
        assert resumed.done.state == whole.done.state
        assert resumed.done.state.weights != whole.start.state.weights
        assert resumed.heldout == whole.heldout
