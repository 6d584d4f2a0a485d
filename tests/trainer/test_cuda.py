"""The trainer on a GPU. These need neither Ray, Dagster nor pydantic."""

import pytest
import torch

from rlqual.evidence.records import PHASES
from tests.trainer.support import assert_resumed_exactly, tiny_arm, train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

RECIPES = {
    "grpo": {"training": {"replay": True}},
    "padded-bfloat16": {"model": {"dtype": "bfloat16"}, "training": {"layout": "padded"}},
    "rltt": {"model": {"loops": 4}, "objective": {"name": "rltt"}},
    "ouro": {"model": {"name": "tiny-ouro"}, "objective": {"name": "rltt", "loop_weights": "exit_pdf"}},
    "centered": {"sampling": {"lag": 1, "top_k": 20}, "objective": {"score_centering": "mis", "kl_beta": 0}},
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_resumes_bit_for_bit(tmp_path, name):
    evidence = train(tmp_path, tiny_arm(**RECIPES[name]), device="cuda")
    assert_resumed_exactly(evidence)
    done = evidence.resume.workers[0].done
    assert "rng.cuda" in done.state.parts
    assert done.usage["peak_gpu_memory_bytes"] > 0


def test_a_gpu_samples_and_learns_what_the_cpu_does(tmp_path):
    cpu, gpu = (train(tmp_path / name, tiny_arm(), PHASES[:1], device=name).continuous for name in ("cpu", "cuda"))
    assert [s.tokens for s in gpu.batches[0].samples] == [s.tokens for s in cpu.batches[0].samples]
    assert gpu.steps[0].gradient_norm == pytest.approx(cpu.steps[0].gradient_norm, rel=1e-4)
