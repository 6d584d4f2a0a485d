"""TRL under real DeepSpeed and bitsandbytes."""

import pytest

from tests.check.support import assert_trains_as_unobserved
from tests.check.test_devices import sharding_of
from tests.check.test_healthy import LORA
from tests.stacks.support import check_in_stack, python_of

pytestmark = pytest.mark.stack
GATHERED = {"stage3_gather_16bit_weights_on_model_save": True}
QLORA = """
from peft import LoraConfig
from transformers import BitsAndBytesConfig
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=nf4, device_map="cpu")
extra["peft_config"] = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
config.update(bf16=True)
"""
WIDE_ADAPTER = """
class Trainer(GRPOTrainer):
    def train(self):
        for p in self.model.parameters():
            p.data = p.data.float() if p.requires_grad else p.data
        return super().train()
"""


def zero(stage, **sections):
    return f"import as_on_a_gpu\nconfig.update(as_on_a_gpu.zero({stage}, **{sections!r}))\n"


def check(folder, code, **keywords):
    return check_in_stack("deepspeed", folder, code, **keywords)


@pytest.mark.parametrize(
    ("stage", "code", "config"),
    [
        (1, zero(1), {"weight_decay": 0.1, "max_grad_norm": 0.05}),
        (2, zero(2), {"bf16": True, "beta": 0.1}),
        (3, zero(3, zero_optimization=GATHERED), {"weight_decay": 0.1, "max_grad_norm": 0.05, "beta": 0.1}),
        (3, zero(3, zero_optimization=GATHERED) + LORA, {"bf16": True}),
        (2, zero(2, fp16={"initial_scale_power": 19, "hysteresis": 1}), {"max_steps": 5}),
        (2, zero(2, zero_optimization={"offload_optimizer": {"device": "cpu"}}, zero_force_ds_cpu_optimizer=False), {}),
    ],
    ids=["1", "2 in bfloat16", "3", "3 with LoRA", "2 in fp16", "2 offloaded"],
)
def test_zero_qualifies_and_ends_on_the_same_bytes(tmp_path, stage, code, config):
    checked = check(tmp_path, code, processes=2, **config)
    checked.assert_healthy()
    assert sharding_of(checked) == {f"zero{stage}"}
    assert any(step.overflowed for step in checked.arm.continuous.steps) == ("'fp16'" in code)
    assert_trains_as_unobserved(checked, tmp_path, 2, python_of("deepspeed"))


def test_zero_3_that_saves_its_model_in_shards(tmp_path):
    check(tmp_path, zero(3), processes=2).assert_healthy()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_resume_that_loses_a_shards_moments(tmp_path, stage):
    code = """
class Trainer(GRPOTrainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        for state in self.model_wrapped.optimizer.optimizer.state.values() if self.accelerator.process_index else ():
            state["exp_avg_sq"].zero_()
"""
    check(tmp_path, zero(stage) + code, processes=2).assert_rejected("resume-recovery", "not restored", "exp_avg_sq")


def test_a_deepspeed_config_that_does_not_clip(tmp_path):
    code = zero(2) + "class Trainer(GRPOTrainer):\n    def training_step(self, model, *given):\n"
    code += "        model.optimizer.clip_grad = 0.0\n        return super().training_step(model, *given)"
    checked = check(tmp_path, code, processes=2, quick=True, max_grad_norm=0.05)
    checked.assert_rejected("update-replay", "is not clipped")


def test_qlora_qualifies_and_ends_on_the_same_bytes(tmp_path):
    checked = check(tmp_path, QLORA + WIDE_ADAPTER)
    checked.assert_healthy()
    assert checked.arm.continuous.order.own_model == "the model is quantised"
    assert_trains_as_unobserved(checked, tmp_path, python=python_of("deepspeed"))


def test_qlora_whose_adapter_changes_its_dtype_at_a_resume(tmp_path):
    check(tmp_path, QLORA).assert_rejected("resume-recovery", "were bfloat16, and are float32", "p.data.float()")


EIGHT_BITS = {"optim": "adamw_8bit", "weight_decay": 0.1}


def test_8_bit_adam_qualifies_and_ends_on_the_same_bytes(tmp_path):
    checked = check(tmp_path, "", **EIGHT_BITS)
    checked.assert_healthy()
    assert {tensor.quantised for tensor in checked.arm.continuous.steps[0].shares[0].tensors} == {True, False}
    assert_trains_as_unobserved(checked, tmp_path, python=python_of("deepspeed"))


def test_8_bit_adam_that_loses_the_scales_of_its_moments(tmp_path):
    code = """
from bitsandbytes.optim.optimizer import Optimizer2State
def update_step(self, group, p, *others, step=Optimizer2State.update_step):
    step(self, group, p, *others)
    self.state[p].get("absmax1", torch.zeros(1)).mul_(0.5)
Optimizer2State.update_step = update_step
"""
    check(tmp_path, code, quick=True, **EIGHT_BITS).assert_rejected("update-replay", "do not follow from its gradient")
