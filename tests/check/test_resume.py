"""Ordinary TRL configurations whose resume goes wrong without an error, and their workarounds."""

import pytest

from rlqual.capture.session import Options
from tests.check.support import check_script
from tests.support.marks import long_but

REAL_SIZE = 'rows = [{"prompt": f"Say a {n}", "letter": "a"} for n in range(3000)]'
THREE_EPOCHS = {"max_steps": -1, "num_train_epochs": 3}


@pytest.mark.parametrize(
    ("code", "config", "tested"),
    long_but(
        [
            (REAL_SIZE, {**THREE_EPOCHS, "save_strategy": "epoch"}, "at the end of an epoch"),
            (REAL_SIZE, {**THREE_EPOCHS, "save_steps": 700}, "past the first epoch"),
            ("rows = rows[:4]", {"save_steps": 2}, "at the end of an epoch"),
        ],
        0,
    ),
    ids=["end of a long epoch", "inside a long epoch 2", "end of a short epoch"],
)
def test_a_checkpoint_past_the_first_epoch_replays_its_order(tmp_path, code, config, tested):
    checked = check_script(tmp_path, code, **config)
    checked.assert_rejected("resume-recovery", "it trains on the prompts", "shuffle_dataset=False")
    assert tested in checked.notes


@pytest.mark.long
def test_without_shuffling_such_a_job_qualifies_on_a_cut_with_its_whole_schedule(tmp_path):
    checked = check_script(tmp_path, REAL_SIZE, shuffle_dataset=False, warmup_steps=0.001, **THREE_EPOCHS)
    checked.assert_healthy()
    optimizer = checked.arm.declared.optimizer
    assert (optimizer.schedule_updates, optimizer.warmup_updates) == (4500, 5)
    assert "6 of the 3000 rows" in checked.notes
    assert checked.gate("data-ledger")["measured"]["epochs"] == 3


@pytest.mark.parametrize("reuse", long_but([{"num_iterations": 2}, {"steps_per_generation": 4}], 0), ids=str)
def test_a_checkpoint_inside_a_generation_samples_again(tmp_path, reuse):
    checked = check_script(tmp_path, max_steps=16, save_steps=5, **reuse)
    checked.assert_rejected("resume-recovery", "samples again", "`save_steps` a multiple of 2")


@pytest.mark.long
def test_a_subclass_that_saves_its_generation_qualifies(tmp_path):
    code = """
    class Trainer(GRPOTrainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
            torch.save((self._step, self._buffered_inputs), f"{folder}/generation.pt")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self._step, self._buffered_inputs = torch.load(f"{checkpoint}/generation.pt")
    """
    checked = check_script(tmp_path, code, max_steps=16, save_steps=5, num_iterations=2)
    checked.assert_healthy()
    assert "inside a rollout batch" in checked.notes


@pytest.mark.long
def test_a_synced_reference_is_lost(tmp_path):
    checked = check_script(tmp_path, REAL_SIZE, beta=0.1, sync_ref_model=True, max_steps=1200)
    checked.assert_rejected("resume-recovery", "reference model changed", "sync_ref_model=True")
    assert "not every 512" in checked.notes


@pytest.mark.long
def test_saving_only_the_model_loses_adam(tmp_path):
    checked = check_script(tmp_path, save_only_model=True, save_steps=2)
    checked.assert_rejected("resume-recovery", "Adam's state", "save_only_model=True")


@pytest.mark.long
def test_ignoring_the_data_skip_starts_the_epoch_again(tmp_path):
    check_script(tmp_path, ignore_data_skip=True).assert_rejected("resume-recovery", "ignore_data_skip=True")


@pytest.mark.long
def test_two_processes_past_an_epoch_and_inside_a_generation(tmp_path):
    checked = check_script(tmp_path, REAL_SIZE, processes=2, num_iterations=2, save_steps=333, **THREE_EPOCHS)
    checked.assert_rejected("resume-recovery", "samples again", "shuffle_dataset=False")


UNSEEDED_SAMPLING = """
class Unseed(TrainerCallback):
    def on_step_begin(self, *arguments, **keywords):
        torch.seed()

extra["callbacks"] = [Unseed()]
"""


@pytest.mark.long
@pytest.mark.parametrize("deterministic", [None, pytest.param(False, marks=pytest.mark.long)])
def test_an_unseeded_sampler_is_judged_in_the_weaker_form(tmp_path, deterministic):
    checked = check_script(tmp_path, UNSEEDED_SAMPLING, options=Options(deterministic=deterministic))
    checked.assert_healthy()
    assert "does not repeat itself" in " ".join(checked.judgement.caveats)


@pytest.mark.long
@pytest.mark.parametrize(
    "built",
    [
        "get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig(task_type='CAUSAL_LM'))",
        pytest.param("AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))", marks=pytest.mark.long),
    ],
    ids=["adapter", "model"],
)
def test_unseeded_initial_weights_are_named_as_such(tmp_path, built):
    code = f"from peft import LoraConfig, get_peft_model\nfrom transformers import AutoConfig\nmodel = {built}"
    checked = check_script(tmp_path, code)
    checked.assert_rejected("input-audit", "weights", "set_seed")
    assert checked.having("fail") == {"input-audit"}
