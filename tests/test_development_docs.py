"""The three recipes of docs/development.md work as they are printed."""

import re
from pathlib import Path

from rlqual.evidence import read_run
from rlqual.gates.judgement import judge_gate
from rlqual.gates.table import GATES
from rlqual.reference.registry import load
from tests.check.support import check_in, warm
from tests.gates.editing import edit_samples
from tests.support.evidence import write_run

GATE, LOSS, FRAMEWORK = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/development.md").read_text(), re.S
)

TRAINER = """
import pathlib, torch
from rlqual.evidence.declaration import Declaration, DeclaredObjective

class Trainer:
    rows, encode, data_sha256, step = [[n] for n in range(8)], list, "0" * 64, 0
    torch.manual_seed(0)
    model = torch.nn.Embedding(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())

    def save(self, folder):
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save([self.model.state_dict(), self.optimizer.state_dict(), self.step], f"{folder}/state")

    def load(self, folder):
        weights, moments, self.step = torch.load(f"{folder}/state")
        self.model.load_state_dict(weights), self.optimizer.load_state_dict(moments)

    def train(self):
        while True:
            ids, gains = torch.tensor([[self.step, 1], [self.step, 2]]), [1.0, -1.0]
            facts = [{"id": at, "prompt_id": str(self.step), "reward": at, "advantage": gains[at]} for at in (0, 1)]
            self.on_rollout([{"prompt": row[:1], "completion": row[1:], **own} for row, own in zip(ids, facts)])
            logprobs = self.model(ids[:, 0]).log_softmax(-1).gather(1, ids[:, 1:])
            self.before_backward(ids, torch.ones(2, 1), logprobs)
            self.optimizer.zero_grad()
            (-(torch.tensor(gains) * logprobs[:, 0]).mean()).backward()
            self.before_clip(), self.optimizer.step()
            self.step += 1
            self.after_step()

trainer = Trainer()
observe(trainer, Declaration(3, 2, "imagined", objective=DeclaredObjective(aggregation="token_mean")))
trainer.train()
"""


def test_a_gate(tmp_path, monkeypatch):
    exec(GATE, names := {})
    monkeypatch.setitem(GATES, "no-aborts", names["GATE"])
    arm = read_run(write_run(tmp_path)).arms[0]
    assert judge_gate(arm, "no-aborts").status == "pass"
    edit_samples(arm.resume, lambda sample: {"finish": "abort"})
    assert "resume phase, rollout 3: sample 0 was aborted" in judge_gate(arm, "no-aborts").cause


def test_a_loss(tmp_path):
    (tmp_path / "loss.py").write_text(LOSS)
    assert "cispo" in load(tmp_path / "loss.py").names("objective")


def test_a_framework(tmp_path):
    (tmp_path / "train.py").write_text(FRAMEWORK + TRAINER)
    checked = check_in(tmp_path, warm())
    assert checked.having("pass") >= {"gradient-replay", "adam-state-change", "resume-recovery"}, repr(checked)
    assert checked.having("unmeasured") >= {"reward-replay", "sampler-weights"}
