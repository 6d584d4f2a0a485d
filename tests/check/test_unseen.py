"""What the check cannot see in a TRL script withholds the verdict, and our own error is not the script's."""

import pytest

from rlqual.receipts import verify
from tests.check.support import check_script
from tests.support.runs import shared_key

# An imitation of vLLM, behind real TRL. It never takes new weights.
STALE_ENGINE = """
class Engine:
    model = AutoModelForCausalLM.from_pretrained(MODEL)

    def sync_weights(self):
        pass

    @torch.no_grad()
    def generate(self, prompts, **_):
        completions, logprobs = [[] for _ in prompts], [[] for _ in prompts]
        for prompt, tokens, chances in zip(prompts, completions, logprobs):
            while len(tokens) < 6 and trainer.processing_class.eos_token_id not in tokens:
                distribution = self.model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1)
                tokens.append(int(distribution.exp().multinomial(1)))
                chances.append([float(distribution[tokens[-1]])])
        return prompts, completions, logprobs, None, None

class Trainer(GRPOTrainer):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.use_vllm = self.args.use_vllm = True
        self.vllm_generation, self._last_loaded_step = Engine(), -1
"""


def test_an_engine_that_never_gets_new_weights_does_not_qualify(tmp_path):
    checked = check_script(tmp_path, STALE_ENGINE, quick=True, vllm_importance_sampling_correction=False)
    checked.assert_rejected("sampler-weights", "100% of the way back to those of the initial weights")
    assert checked.having("unmeasured") >= {"effective-config", "token-ledger"}
    assert not verify(checked.folder, [shared_key().public_path]).accepted


@pytest.mark.long
def test_a_sampler_with_dropout_is_compared(tmp_path):
    code = """
    from peft import LoraConfig
    extra["peft_config"] = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")

    class Trainer(GRPOTrainer):
        def _generate_single_turn(self, *arguments):
            with self.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5):
                return super()._generate_single_turn(*arguments)
    """
    checked = check_script(tmp_path, code, quick=True)
    checked.assert_rejected("logprob-agreement", "sampler's", "temperature 0.667")


@pytest.mark.long
def test_bfloat16_rounding_says_how_many_weights_would_move_and_what_cures_it(tmp_path):
    narrow = {"model_init_kwargs": {"dtype": "bfloat16"}, "learning_rate": 1e-6, "bf16": True}
    checked = check_script(tmp_path, quick=True, **narrow)
    share = checked.gate("update-replay")["measured"]["share_moved_at_peak_rate"]
    assert 0 < share < 0.1
    checked.assert_rejected("update-replay", f"peak rate of 1e-06 only {share:.1%}", "{'dtype': 'float32'}")


@pytest.mark.long
def test_a_long_warm_up_under_any_schedule_is_not_rejected(tmp_path):
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    checked = check_script(tmp_path, learning_rate=1e-6, max_steps=10_000, warmup_steps=1000, quick=True, **schedule)
    checked.assert_waived("resume-recovery", "heldout-equality")


@pytest.mark.long
def test_a_rate_that_moves_only_weights_of_zero(tmp_path):
    code = "from peft import LoraConfig\nextra['peft_config'] = LoraConfig(task_type='CAUSAL_LM')"
    check_script(tmp_path, code, learning_rate=1e-30).assert_rejected("adam-state-change", "1e-30")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import rlqual.capture.door as ours\nours.StepProbe = None", "rlqual's hooks raised TypeError"),
        ("def reward(**_):\n    return {}['answer']", "the script raised KeyError in train.py"),
    ],
)
def test_an_error_is_told_as_whose_it_is(tmp_path, code, said):
    checked = check_script(tmp_path, code)
    assert (checked.verdict, checked.judgement.untrained) == ("inconclusive", ["script"])
    assert said in checked.broke_off
    assert ("a bug in rlqual" in checked.broke_off) == ("rlqual" in said)
    assert checked.judgement.breakages[0].kind == ("own bug" if "rlqual" in said else "error")
