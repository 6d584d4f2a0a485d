"""The trainer, the recorder and the replay on pretended GPUs; and mistakes of each kind, which those must find."""

import inspect
import textwrap

import pytest
import torch

from rlqual.capture import probes
from rlqual.capture.door import Capture
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.replay_plan import ReplayRequest
from rlqual.evidence.declaration import Declaration, DeclaredModel, DeclaredObjective
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Inputs
from rlqual.evidence.trajectories import Trajectory
from rlqual.gates.judgement import judge_gate
from rlqual.gates.table import GATE_NAMES
from rlqual.models import forward
from rlqual.models.pretrained import load_model
from rlqual.models.tiny import tiny_folder
from rlqual.replay import gradients
from rlqual.trainer.sampler import NextToken, SamplerSettings
from rlqual.workers.resources import given_gpu
from tests.cuda.pretend import DeviceMistake, pretended_gpus
from tests.support.marks import long_but
from tests.trainer.support import assert_resumed_exactly, evidence_of, shallow_arm, train

SHORT = {"replay": True, "updates": 2, "split_after": 1, "prompts_per_update": 1}
RECIPES = {
    "grpo": {
        "objective": {"importance": "token_truncate", "entropy_coef": 0.01},
        "training": {"updates_per_rollout": 2},
    },
    "rltt": {"model": {"loops": 2}, "objective": {"name": "rltt", "loop_weights": "learned"}},
    "ouro": {"model": {"name": "tiny-ouro"}, "objective": {"name": "rltt", "loop_weights": "exit_pdf"}},
    "centered": {
        "sampling": {"lag": 1, "top_k": 20, "top_p": 0.9},
        "objective": {"score_centering": "mis", "kl_beta": 0},
        "training": {"layout": "padded"},
    },
}


def train_on_a_gpu(folder, name="grpo", phases=("continuous", "split", "resume")):
    sections = RECIPES[name] | {"training": SHORT | RECIPES[name].get("training", {})}
    sections["sampling"] = {"max_new_tokens": 4} | sections.get("sampling", {})
    with pretended_gpus():
        return train(folder, shallow_arm(**sections), phases, device="cuda:1")


@pytest.mark.parametrize("name", long_but(RECIPES, 0))
def test_the_trainer_keeps_to_its_gpu(tmp_path, name):
    arm = train_on_a_gpu(tmp_path, name)
    assert_resumed_exactly(arm)
    assert arm.resume.workers[0].start.device == "cuda:1 (pretended)"
    unpassed = {gate: result.cause for gate in GATE_NAMES if (result := judge_gate(arm, gate)).status != "pass"}
    assert unpassed.keys() == {"resume-recovery", "convergence"}, unpassed
    assert unpassed["resume-recovery"].count(":") == 1  # nothing but that all phases ran in this process


def split_over_two_gpus(model):
    """As accelerate's `device_map` does: each part moves its inputs inside its own forward, after any pre-hook."""
    layers = model.model.layers
    parts = [model.model.embed_tokens, model.model.rotary_emb, *layers, model.model.norm, model.lm_head]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for place, part in enumerate(parts):
        device = f"cuda:{int(place > 3)}"

        def forward(*args, own=part.forward, device=device, **kwargs):
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), (args, kwargs))
            return own(*args, **kwargs)

        part.to(device).forward = forward
    return model


def record_a_split_model(folder):
    """One update with dropout, by the calls that a TRL script's hooks make."""
    objective = DeclaredObjective(aggregation="token_mean")
    declared = Declaration(1, 1, model=DeclaredModel(dropout=True), objective=objective)
    samples = [Trajectory.of([0, 9], [20 + at, 30, 40], id=at, advantage=at - 0.5) for at in range(2)]
    model = load_model(tiny_folder("tiny"))
    with pretended_gpus():
        model = split_over_two_gpus(model).train()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        phase = RunFolder(folder).phase("arm", "continuous")
        replay = ReplayRequest(folder / "snapshots", own_model="it is split")
        capture = Capture(phase, "continuous", declared, model, inputs=Inputs(), replay=replay)
        capture.ready(0, optimizer)
        capture.rollout(samples, None)
        ids = torch.tensor([sample.tokens.tolist() for sample in samples], device="cuda:0")
        logprobs = model(ids).logits[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None].to("cuda:1"))[..., 0]
        capture.micro_batch(MicroBatch(ids, torch.ones_like(ids[:, 2:]), logprobs))
        ((logprobs[0] - logprobs[1]).sum() / 12).backward()
        capture.gradient()
        optimizer.step()
        capture.end_update()
        capture.finish()
    arm = evidence_of(folder, ["continuous"])
    arm.damage.clear()  # it has no plan
    return arm


def test_a_model_that_is_split_over_gpus_is_replayed_with_the_dropout_of_each(tmp_path):
    result = judge_gate(record_a_split_model(tmp_path), "gradient-replay")
    assert (result.status, result.cause) == ("pass", "")
    assert result.measured["residual"] < 1e-4


@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_p": 0.5}, {"greedy": True}], ids=str)
def test_the_sampler_draws_on_the_device_what_it_draws_on_the_cpu(settings):
    logits = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    settings, draws = SamplerSettings(1, (), **settings), ([2, 0, 2, 2], [0.1, 0.5, 0.999999, 0.0])
    with pretended_gpus() as gpus:
        drawn = NextToken(logits.to("cuda"), settings).draw(*draws)
    assert drawn == NextToken(logits, settings).draw(*draws)
    assert gpus.largest_copy_to_host == 0


@pytest.mark.parametrize(
    ("visible", "ids", "device"),
    [("3", ["3"], "cuda:0"), (None, [3], "cuda:3"), ("4,5,6", ["6"], "cuda:2"), ("GPU-a,GPU-b", ["GPU-b"], "cuda:1")],
)
def test_a_worker_takes_the_gpu_that_ray_gave_it(monkeypatch, visible, ids, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    assert given_gpu(ids) == device


def plant(monkeypatch, owner, name, old, new):
    """Changes one line of the product."""
    function = getattr(owner, name)
    source, names = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert source.count(old) == 1
    exec(source.replace(old, new), names)
    monkeypatch.setattr(owner, name, names[name])


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ((NextToken, "draw", "dtype=torch.float64, device=device", "dtype=torch.float64"), "tensors on cpu and cuda:1"),
        ((probes, "_read", ".cpu().numpy()", ".numpy()"), "NumPy cannot read a tensor on cuda:1"),
        (
            (
                NextToken,
                "draw",
                "if self._settings.greedy:",
                "if self._logprobs.exp().multinomial(1, generator=torch.Generator()) is None:",
            ),
            "generator of the CPU",
        ),
    ],
)
def test_a_planted_mistake_in_the_trainer_is_found(tmp_path, monkeypatch, mistake, said):
    plant(monkeypatch, *mistake)
    with pytest.raises(DeviceMistake, match=said):
        train_on_a_gpu(tmp_path, phases=["continuous"])


def test_a_planted_index_on_another_gpu_is_found(tmp_path, monkeypatch):
    plant(
        monkeypatch,
        forward,
        "forward_any",
        "    if is_transformers(",
        "    keep = keep.to(device)\n    if is_transformers(",
    )
    monkeypatch.setattr(gradients, "forward_any", forward.forward_any)
    result = judge_gate(record_a_split_model(tmp_path), "gradient-replay")
    assert "an index on cuda:0 into a tensor on cuda:1" in result.cause


def test_a_planted_replay_from_the_cpus_generator_alone_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("rlqual.capture.micro_batch.devices_of", lambda model: [torch.device("cpu")])
    assert judge_gate(record_a_split_model(tmp_path), "gradient-replay").status != "pass"
