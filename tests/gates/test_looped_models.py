"""Models that loop by design qualify under RLTT, with every weighting that applies to them."""

import pytest

from rlqual.gates.result import Status, Verdict
from tests.support.runs import ONE_ARM, run_tiny

QUICK = [("tiny-ouro", "loop_weights: exit_pdf"), ("tiny-hrm", "loop_weights: learned")]
ALL = [
    ("tiny-ouro", "loop_weights: exit_pdf"),
    ("tiny-ouro", "loop_weights: exit_pdf, detach_exit_pdf: true"),
    *(
        (model, f"loop_weights: {weights}")
        for model in ("tiny-ouro", "tiny-hrm")
        for weights in ("uniform", "progressive", "last", "learned")
    ),
]


@pytest.mark.parametrize(
    ("model", "weights"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.long) for case in ALL]
)
def test_every_gate_passes(tmp_path, model, weights):
    objective = f"objective={{name: rltt, {weights}}}"
    _, judgement = run_tiny(tmp_path, ONE_ARM, f"model.name={model}", objective, "training.prompts_per_update=2")
    lacking = {r.gate: r.cause for r in judgement.results if r.status is not Status.PASS and r.gate != "convergence"}
    assert not lacking
    assert judgement.verdict is Verdict.QUALIFIED
