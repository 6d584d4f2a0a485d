"""A TRL job of a thousand updates, whose events the check brings into its few."""

import pytest

from rlqual.evidence import declaration as names
from tests.check.support import check_script

long = pytest.mark.long
LONG_JOB = {"max_steps": 1000, "warmup_steps": 100, "eval_strategy": "steps", "eval_steps": 250, "save_steps": 300}
LONG_JOB |= {"per_device_eval_batch_size": 4, "shuffle_dataset": False}
ROWS = """
rows = [{"prompt": f"Say a {n}", "letter": "a"} for n in range(1200)]
extra["eval_dataset"] = Dataset.from_list([{"prompt": f"Say e {n}", "letter": "e"} for n in range(2)] + rows[:SHARED])
"""


def check_long_job(folder, code="", shared=0, quick=False, **config):
    return check_script(folder, ROWS.replace("SHARED", str(shared)) + code, quick=quick, **LONG_JOB | config)


def test_a_healthy_job_meets_each_event_and_qualifies(tmp_path):
    checked = check_long_job(tmp_path)
    checked.assert_healthy()
    met = [names.EPOCH_END, names.NO_SIGNAL, names.SAVE, names.EVALUATION, names.WARMUP_END]
    assert checked.judgement.to_json()["events"] == dict.fromkeys(met, True)
    assert len(checked.arm.continuous.steps) <= 6
    assert "evaluation" not in checked.warnings


@long
def test_a_reference_that_is_synced_late_is_compared_with_its_mix(tmp_path):
    synced = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 950}
    checked = check_long_job(tmp_path, shared=2, **synced)
    checked.assert_healthy()
    assert checked.judgement.events[names.SYNC]
    assert checked.gate("logprob-agreement")["measured"]["reference_syncs"]
    assert "2 of" in checked.warnings


@long
def test_early_stopping_a_late_first_evaluation_and_a_rate_by_metric_are_no_obstacle(tmp_path):
    code = "from transformers import EarlyStoppingCallback\nextra['callbacks'] = [EarlyStoppingCallback(1, 1e9)]"
    settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "eval_loss"}
    checked = check_long_job(tmp_path, code, quick=True, eval_steps=1, eval_delay=200, **settings)
    assert (checked.broke_off, checked.having("fail")) == ("", set())
    assert checked.arm.declared.events[names.EVALUATION] == [1, 4]


FAULTS = {
    "an evaluation leaves the sampler greedy": (
        """
class Trainer(GRPOTrainer):
    def evaluate(self, *given, **named):
        self.generation_config.temperature = 0.1
        return super().evaluate(*given, **named)
""",
        "effective-config",
    ),
    "a save rounds the weights": (
        """
class Trainer(GRPOTrainer):
    def _save_checkpoint(self, model, trial):
        for weight in model.parameters():
            weight.data.copy_(weight.data.bfloat16())
        super()._save_checkpoint(model, trial)
""",
        "update-replay",
    ),
    "the rate is 0 once warm-up ends": (
        """
class Stop(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        for group in optimizer.param_groups if lr_scheduler.last_epoch >= 100 else []:
            group["lr"] = 0.0
extra["callbacks"] = [Stop()]
""",
        "update-replay",
    ),
    "a batch with no signal divides by 0": (
        """
class Trainer(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        largest = inputs["advantages"].abs().max()
        return super()._compute_loss(model, inputs) * (largest / largest)
""",
        "finite-gradients",
    ),
}


@long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_waits_for_an_event_is_rejected(tmp_path, fault):
    code, gate = FAULTS[fault]
    checked = check_long_job(tmp_path, code, quick=True)
    checked.assert_rejected(gate)
    assert "a save" not in fault or "shows in the first update after the end of an epoch and a save" in checked.notes


@long
def test_an_event_that_was_not_met_is_named(tmp_path):
    checked = check_script(tmp_path, quick=True, max_steps=40, warmup_steps=20, save_strategy="no")
    assert checked.judgement.events[names.WARMUP_END] is False
    assert "The real job will meet what this run did not: a batch with no signal, the end of warm-up." in checked.notes
