"""Healthy TRL scripts qualify, with every gate measured that can be, and train as they do unobserved."""

import pytest

from rlqual.capture.session import Options
from tests.check.support import assert_trains_as_unobserved, check_script
from tests.support.marks import long_but

LORA = """
from peft import LoraConfig
extra["peft_config"] = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
"""


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("loss_type", long_but(["dapo", "grpo", "bnpo", "dr_grpo"], 0))
def test_each_loss_type_qualifies_and_ends_on_the_same_bytes(tmp_path, loss_type, processes):
    checked = check_script(tmp_path, processes=processes, loss_type=loss_type, temperature=0.8)
    checked.assert_healthy()
    assert len(checked.arm.resume.workers) == processes
    assert checked.gate("gradient-replay")["measured"]["residual"] < 1e-4
    assert_trains_as_unobserved(checked, tmp_path, processes)


def test_lora_with_dropout_and_kl(tmp_path):
    checked = check_script(tmp_path, LORA, beta=0.1, activation_checkpointing=True)
    checked.assert_healthy()
    assert checked.arm.resume.workers[0].export is not None
    assert_trains_as_unobserved(checked, tmp_path)


@pytest.mark.long
def test_a_real_size_job_is_stopped_early_under_its_own_schedule(tmp_path):
    code = """
    rows = [{"prompt": [{"role": "user", "content": f"Say a {n}"}], "letter": "a"} for n in range(5000)]
    """
    defaults = {"bf16": True, "activation_checkpointing": True, "learning_rate": 1e-6, "max_steps": -1}
    checked = check_script(tmp_path, code, num_train_epochs=1, warmup_steps=2, weight_decay=0.1, **defaults)
    checked.assert_healthy()
    assert checked.arm.declared.optimizer.schedule_updates == 2500
    rates = [step.shares[0].tensors[0].lr for step in checked.arm.continuous.steps]
    assert rates == pytest.approx([0, 0.5e-6, 1e-6, 1e-6 * 2497 / 2498], rel=1e-9, abs=0)


@pytest.mark.long
def test_generations_that_span_updates_with_kl_clipping_and_masked_truncation(tmp_path):
    reuse = {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 40, "save_steps": 8, "learning_rate": 1e-2}
    checked = check_script(
        tmp_path,
        beta=0.1,
        epsilon_high=0.28,
        delta=1.5,
        mask_truncated_completions=True,
        shuffle_dataset=False,
        **reuse,
    )
    checked.assert_healthy()
    assert checked.arm.declared.objective.aggregation == "generation_token_mean"
    assert checked.arm.declared.split_after == 4


def test_several_rewards_of_which_some_read_the_step_wait_or_abstain(tmp_path):
    code = """
    def by_step(completions, trainer_state, log_metric, **_):
        log_metric("step", trainer_state.global_step)
        return [len(text) * (1 + trainer_state.global_step + trainer.state.global_step) for text in completions]

    async def abstaining(completion_ids, **_):
        return [None if len(ids) % 2 else ids[0] / 100 for ids in completion_ids]

    reward = [reward, by_step, abstaining]
    """
    schedule = {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2.0}}
    check_script(
        tmp_path, code, reward_weights=[1, 0.3, -2], scale_rewards="batch", top_k=20, top_p=0.9, **schedule
    ).assert_healthy()


@pytest.mark.long
def test_a_harmless_subclass_with_its_own_optimizer_and_evaluation(tmp_path):
    code = """
    class Trainer(GRPOTrainer):
        def train(self):
            return super().train()

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return {name: value.flip(0) if value.dim() else value for name, value in batch.items()}

        def compute_loss(self, model, inputs, **keywords):
            loss = super().compute_loss(model, dict(inputs), **keywords)
            self.latest = loss.item()
            return loss

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    first, *others = model.parameters()
    groups = [{"params": [first], "lr": 1e-4, "weight_decay": 0.0}, {"params": others}]
    extra["optimizers"] = torch.optim.AdamW(groups, lr=2e-3, betas=(0.8, 0.9)), None
    extra["eval_dataset"] = Dataset.from_list([{"prompt": f"Unseen {n}", "letter": "a"} for n in range(2)])
    rows = rows[:4]
    """
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "shuffle_dataset": False}
    checked = check_script(tmp_path, code, **by_epoch)
    checked.assert_healthy()
    assert checked.gate("heldout-equality")["measured"]["prompts"] == 2
    assert checked.gate("effective-config")["measured"]["inferred"]["optimizer.betas"] == [0.8, 0.9]


def test_a_setting_without_a_reference_is_unmeasured_and_an_unknown_version_is_tried(tmp_path):
    checked = check_script(tmp_path, 'import trl\ntrl.__version__ = "1.99.0"', use_adaptive_entropy=True)
    checked.assert_healthy(unmeasured=["gradient-replay"])
    assert "GRPOConfig.use_adaptive_entropy" in checked.gate("gradient-replay")["cause"]
    assert "TRL 1.99.0 is an untested version" in checked.notes


@pytest.mark.long
def test_a_stream_with_a_reward_declared_random(tmp_path):
    code = """
    import random
    extra["train_dataset"] = Dataset.from_list(rows).to_iterable_dataset()
    reward = lambda completions, **_: [random.random() for _ in completions]
    """
    checked = check_script(tmp_path, code, options=Options(random_reward=True))
    checked.assert_healthy(unmeasured=["reward-replay", "data-ledger"])
    assert list(checked.judgement.waived) == ["reward-replay"]


@pytest.mark.long
def test_a_run_that_uses_every_row_still_has_held_out_prompts(tmp_path):
    checked = check_script(tmp_path, "rows = rows[:6]", save_strategy="no")
    checked.assert_healthy()
    assert "No row was left to hold out" in checked.notes


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "config", "unmeasured"),
    [
        ("", {"bf16": True, "beta": 0.05, "temperature": 0.7, "top_p": 0.9}, []),
        (LORA, {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}, []),
        ("", {"model_init_kwargs": {"attention_dropout": 0.1}, "beta": 0.1}, []),
        (
            "",
            {"min_p": 0.05, "repetition_penalty": 1.2, "pad_to_multiple_of": 8, "max_grad_norm": 0},
            ["logprob-agreement"],
        ),
        ("", {"steps_per_generation": 1, "loss_type": "grpo", "scale_rewards": "none"}, []),
        ("", {"steps_per_generation": 1}, []),
        ("", {"num_iterations": 2, "steps_per_generation": 1}, []),
        ("", {"steps_per_generation": 3, "max_steps": 6, "lr_scheduler_type": "cosine"}, []),
        ("", {"importance_sampling_level": "sequence", "entropy_coef": 0.01}, []),
        ("", {"dataloader_num_workers": 1, "log_completions": True, "logging_steps": 1, "optim": "adamw_torch"}, []),
        ("", {"lr_scheduler_type": "constant", "warmup_steps": 3}, []),
        ("", {"neftune_noise_alpha": 5.0}, ["logprob-agreement"]),
        (
            "from transformers import get_cosine_schedule_with_warmup as cosine\n"
            "model = AutoModelForCausalLM.from_pretrained(MODEL)\n"
            "adam = torch.optim.AdamW(model.parameters(), 1e-3)\nextra['optimizers'] = adam, cosine(adam, 1, 4)",
            {},
            [],
        ),
        ("rows = [rows[n % 5] for n in range(40)]", {}, []),
        ("extra['train_dataset'] = Dataset.from_list(rows).with_transform(lambda batch: batch)", {}, ["data-ledger"]),
        ("reward = lambda completions, **_: [len(text) if 'a' in text else None for text in completions]", {}, []),
        (
            "from peft import LoraConfig, get_peft_model\nset_seed(1)\n"
            "model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig(task_type='CAUSAL_LM'))",
            {"beta": 0.1},
            [],
        ),
    ],
)
def test_other_healthy_configurations(tmp_path, code, config, unmeasured):
    check_script(tmp_path, code, **config).assert_healthy(unmeasured)
