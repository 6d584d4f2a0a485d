"""Faults of the catalogue as users write them on top of TRL. Each is rejected at its gate, with its cause."""

from typing import NamedTuple

import pytest

from tests.check.support import check_script


class Fault(NamedTuple):
    gate: str
    cause: str
    code: str
    config: dict = {}  # noqa: RUF012
    processes: int = 1


FAULTS = {
    "sampler-defaults-override": Fault(
        "effective-config",
        "declared 1.0, but the sampler used 0.1",
        """
        class Trainer(GRPOTrainer):
            def __init__(self, **keywords):
                super().__init__(**keywords)
                self.generation_config.temperature = self.model.generation_config.temperature
        """,
    ),
    "adam-option-dropped": Fault(
        "effective-config",
        "epsilon",
        """
        class Trainer(GRPOTrainer):
            def create_optimizer(self, model=None):
                self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.args.learning_rate, weight_decay=0)
        """,
        {"adam_epsilon": 1e-4},
    ),
    "shared-sampling-seed": Fault(
        "data-ledger",
        "identical rollouts",
        """
        class Seed(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                set_seed(args.seed + state.global_step)

        extra["callbacks"] = [Seed()]
        """,
        {"num_generations": 16},
        processes=2,
    ),
    "prompt-completion-mispaired": Fault(
        "data-ledger",
        "trained prompt differs",
        """
        class Trainer(GRPOTrainer):
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                return batch | {name: batch[name].flip(0) for name in ("prompt_ids", "prompt_mask")}
        """,
    ),
    "retokenised-completion": Fault(
        "token-ledger",
        "trained ids differ",
        """
        class Trainer(GRPOTrainer):
            def _generate_single_turn(self, *arguments):
                ids, *others = super()._generate_single_turn(*arguments)
                texts = self.processing_class.batch_decode(ids)
                return self.processing_class(texts, add_special_tokens=False)["input_ids"], *others
        """,
        {"max_completion_length": 16},
    ),
    "double-bos": Fault(
        "token-ledger",
        "prompts differ",
        """
        class Trainer(GRPOTrainer):
            def _generate_single_turn(self, prompt_ids, *others):
                bos = self.processing_class.bos_token_id
                return super()._generate_single_turn([[bos, *ids] for ids in prompt_ids], *others)
        """,
    ),
    "eos-masked-as-pad": Fault(
        "token-ledger",
        "EOS",
        """
        class Trainer(GRPOTrainer):
            def compute_loss(self, model, inputs, **keywords):
                mask = (inputs["completion_ids"] != self.processing_class.pad_token_id).long()
                return super().compute_loss(model, inputs | {"completion_mask": mask}, **keywords)
        """,
    ),
    "rewards-permuted": Fault(
        "reward-replay",
        "belong to other rows",
        """
        class Trainer(GRPOTrainer):
            def _calculate_rewards(self, inputs, prompts, completions, ids):
                order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
                return super()._calculate_rewards(inputs, prompts, completions, ids)[order]
        """,
    ),
    "reward-sees-prompt": Fault(
        "reward-replay",
        "prompt and completion together",
        """
        class Trainer(GRPOTrainer):
            def _calculate_rewards(self, inputs, prompts, completions, ids):
                whole = [prompt + completion for prompt, completion in zip(prompts, completions)]
                return super()._calculate_rewards(inputs, prompts, whole, ids)
        """,
    ),
    "sampler-never-updated": Fault(
        "sampler-weights",
        "of step 0",
        """
        class Trainer(GRPOTrainer):
            sampler = AutoModelForCausalLM.from_pretrained(MODEL)

            def _generate_single_turn(self, *arguments):
                trained, self.model_wrapped = self.model_wrapped, self.sampler
                output = super()._generate_single_turn(*arguments)
                self.model_wrapped = trained
                return output
        """,
    ),
    "sampler-ignores-adapter": Fault(
        "sampler-weights",
        "without the adapter",
        """
        from peft import LoraConfig
        extra["peft_config"] = LoraConfig(task_type="CAUSAL_LM")

        class Trainer(GRPOTrainer):
            def _generate_single_turn(self, *arguments):
                with self.model.disable_adapter():
                    return super()._generate_single_turn(*arguments)
        """,
    ),
    "trainer-ignores-temperature": Fault(
        "logprob-agreement",
        "temperature 1",
        """
        class Trainer(GRPOTrainer):
            def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, **_):
                logprobs = model(input_ids=ids, attention_mask=mask).logits[:, -keep - 1 : -1].log_softmax(-1)
                return logprobs.gather(2, ids[:, -keep:, None])[..., 0], -(logprobs.exp() * logprobs).sum(-1), None
        """,
        {"temperature": 0.7},
    ),
    "attention-mask-dropped": Fault(
        "logprob-agreement",
        "padded rows",
        """
        class Trainer(GRPOTrainer):
            def _get_per_token_logps_and_entropies(self, model, ids, mask, *others, **keywords):
                everything = torch.ones_like(mask)
                return super()._get_per_token_logps_and_entropies(model, ids, everything, *others, **keywords)
        """,
    ),
    "dropout-in-scoring": Fault(
        "logprob-agreement",
        "dropout is active",
        """
        class Trainer(GRPOTrainer):
            def _generate_single_turn(self, *arguments):
                self.model.eval()
                output = super()._generate_single_turn(*arguments)
                self.model.train()
                return output
        """,
        {"disable_dropout": True, "model_init_kwargs": {"attention_dropout": 0.1}},
    ),
    "reward-error-becomes-zero": Fault(
        "mixed-reward-groups",
        "0",
        """
        def reward(completions, **fields):
            try:
                return [float(text == answer) for text, answer in zip(completions, fields["answer"])]
            except Exception:
                return [0.0] * len(completions)
        """,
    ),
    "nan-reward-passed-over": Fault(
        "finite-gradients",
        "non-finite reward",
        """
        def reward(completion_ids, **_):
            return [float("nan") if sum(ids) % 4 == 0 else float(len(ids)) for ids in completion_ids]
        """,
    ),
    "groups-interleaved": Fault(
        "advantage-replay",
        "several prompts",
        """
        class Trainer(GRPOTrainer):
            def _generate_and_score_completions(self, inputs):
                return super()._generate_and_score_completions(inputs[:: self.num_generations] * self.num_generations)
        """,
    ),
    "stop-token-unrecognised": Fault(
        "token-ledger",
        "every stop token",
        "",
        {"generation_kwargs": {"eos_token_id": [1, 2]}, "max_completion_length": 16},
    ),
    "mean-of-microbatch-means": Fault(
        "gradient-replay",
        "micro-batch",
        """
        class Trainer(GRPOTrainer):
            def compute_loss(self, model, inputs, **keywords):
                tokens = inputs["completion_mask"].sum() * self.args.gradient_accumulation_steps
                return super().compute_loss(model, inputs | {"num_items_in_batch": tokens}, **keywords)
        """,
    ),
    "zero-grad-each-microbatch": Fault(
        "gradient-replay",
        "last micro-batch",
        """
        class Trainer(GRPOTrainer):
            def training_step(self, model, inputs, num_items_in_batch):
                model.zero_grad()
                return super().training_step(model, inputs, num_items_in_batch)
        """,
    ),
    "gradients-not-reduced": Fault(
        "gradient-replay",
        "worker",
        """
        class Trainer(GRPOTrainer):
            def compute_loss(self, model, inputs, **keywords):
                return super().compute_loss(self.model, inputs, **keywords)
        """,
        processes=2,
    ),
    "loss-sign-flipped": Fault(
        "gradient-replay",
        "opposite",
        """
        class Trainer(GRPOTrainer):
            def compute_loss(self, *arguments, **keywords):
                return -super().compute_loss(*arguments, **keywords)
        """,
    ),
    "a loss of its own with the wrong normaliser": Fault(
        "gradient-replay",
        "sample_mean",
        """
        class Trainer(GRPOTrainer):
            def compute_loss(self, model, inputs, **_):
                ids, mask = inputs["completion_ids"], inputs["completion_mask"]
                whole = torch.cat([inputs["prompt_ids"], ids], 1), torch.cat([inputs["prompt_mask"], mask], 1)
                logits = model(input_ids=whole[0], attention_mask=whole[1]).logits[:, -ids.shape[1] - 1 : -1]
                logprobs = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
                return -(inputs["advantages"] * (logprobs * mask).sum(1) / mask.sum(1)).mean() / 2
        """,
    ),
    "bf16-update-rounded-away": Fault(
        "update-replay", "rounding", "", {"model_init_kwargs": {"dtype": "bfloat16"}, "learning_rate": 1e-6}
    ),
    "schedule-runs-too-fast": Fault(
        "update-replay",
        "schedule",
        """
        class Trainer(GRPOTrainer):
            def create_scheduler(self, num_training_steps, optimizer=None):
                return super().create_scheduler(num_training_steps // self.num_iterations, optimizer)
        """,
        {"num_iterations": 2, "max_steps": 8},
    ),
    "resume-drops-optimizer": Fault(
        "resume-recovery",
        "Adam's state",
        """
        class Trainer(GRPOTrainer):
            def _load_optimizer_and_scheduler(self, checkpoint):
                self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/scheduler.pt"))
        """,
    ),
    "resume-moves-reference": Fault(
        "resume-recovery",
        "reference",
        """
        class CopyReference(TrainerCallback):
            def on_train_begin(self, args, state, control, model, **_):
                trainer.ref_model.load_state_dict(model.state_dict())

        extra["callbacks"] = [CopyReference()]
        """,
        {"beta": 0.1},
    ),
    "resume-reseeds-rng": Fault(
        "resume-recovery",
        "RNG",
        """
        class Trainer(GRPOTrainer):
            def _load_rng_state(self, checkpoint):
                super()._load_rng_state(checkpoint)
                set_seed(self.args.seed)
        """,
    ),
    "export-omits-adapter": Fault(
        "heldout-equality",
        "matches the base",
        """
        from peft import LoraConfig
        extra["peft_config"] = LoraConfig(task_type="CAUSAL_LM")

        class Trainer(GRPOTrainer):
            def save_model(self, output_dir=None, _internal_call=False):
                if _internal_call:
                    return super().save_model(output_dir, _internal_call)
                AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(output_dir or self.args.output_dir)
        """,
    ),
}

FIRST_OF_EACH_GATE = {fault.gate: name for name, fault in reversed(FAULTS.items())}.values()


@pytest.mark.parametrize(
    "name", [name if name in FIRST_OF_EACH_GATE else pytest.param(name, marks=pytest.mark.long) for name in FAULTS]
)
def test_a_fault_is_rejected_at_its_gate(tmp_path, name):
    fault = FAULTS[name]
    quick = fault.gate not in ("resume-recovery", "heldout-equality")
    checked = check_script(tmp_path, fault.code, processes=fault.processes, quick=quick, **fault.config)
    checked.assert_rejected(fault.gate, fault.cause)


GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
set_seed(0)
extra["processing_class"] = tokenizer = AutoTokenizer.from_pretrained(MODEL)
sizes = dict(vocab_size=len(tokenizer), n_positions=64, n_embd=32, n_layer=2, n_head=2)
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id))
"""


@pytest.mark.long
@pytest.mark.parametrize("config", [{"bf16": True}, {"disable_dropout": True}], ids=str)
def test_left_padded_gpt2_is_rejected(tmp_path, config):
    checked = check_script(tmp_path, GPT2, quick=True, **config)
    checked.assert_rejected("logprob-agreement", "padded rows", "position ids", "GPT-2")


@pytest.mark.long
def test_gpt2_on_prompts_of_one_length_qualifies(tmp_path):
    check_script(tmp_path, GPT2 + "rows = rows[22:]").assert_healthy()
