"""The trainer and the gates on a GPU. These need neither Ray, Dagster nor pydantic."""

import pytest
import torch

from rlqual.evidence.records import PHASES
from rlqual.gates.judgement import judge_gate
from rlqual.gates.result import Status
from rlqual.gates.table import GATE_NAMES
from tests.trainer.support import assert_resumed_exactly, tiny_arm, train

ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
# On the CPU they show that a failure on a GPU is the device's, and not the test's.
DEVICES = [pytest.param("cuda", marks=ON_A_GPU), pytest.param("cpu", marks=pytest.mark.long)]

RECIPES = {
    "grpo": {},
    "bfloat16": {"model": {"dtype": "bfloat16"}},
    "padded-bfloat16": {"model": {"dtype": "bfloat16"}, "training": {"layout": "padded"}},
    "rltt": {"model": {"loops": 4}, "objective": {"name": "rltt", "loop_weights": "learned"}},
    "ouro": {"model": {"name": "tiny-ouro"}, "objective": {"name": "rltt", "loop_weights": "exit_pdf"}},
    "centered": {"sampling": {"lag": 1, "top_k": 20}, "objective": {"score_centering": "mis", "kl_beta": 0}},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RECIPES)
def test_a_device_resumes_bit_for_bit_and_passes_the_gates(tmp_path, name, device):
    sections = RECIPES[name] | {"training": {"replay": True, **RECIPES[name].get("training", {})}}
    evidence = train(tmp_path, tiny_arm(**sections), device=device)
    assert_resumed_exactly(evidence)
    results = [judge_gate(evidence, gate) for gate in GATE_NAMES]
    unpassed = {result.gate: result.cause for result in results if result.status is not Status.PASS}
    assert unpassed.keys() == {"resume-recovery", "convergence"}, unpassed
    assert "the same process" in unpassed["resume-recovery"]  # all phases ran in this one
    done = evidence.resume.workers[0].done
    assert ("rng.cuda" in done.state.parts) == (done.usage.get("peak_gpu_memory_bytes", 0) > 0) == (device == "cuda")


@pytest.mark.parametrize("device", DEVICES[:1])
def test_a_gpu_samples_and_learns_what_the_cpu_does(tmp_path, device):
    cpu, gpu = (train(tmp_path / name, tiny_arm(), PHASES[:1], device=name).continuous for name in ("cpu", device))
    assert [s.tokens.tolist() for s in gpu.batches[0].samples] == [s.tokens.tolist() for s in cpu.batches[0].samples]
    assert gpu.steps[0].gradient_norm == pytest.approx(cpu.steps[0].gradient_norm, rel=1e-4)
