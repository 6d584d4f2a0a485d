"""FSDP2, fp16's loss scale, `accelerate launch`, continuous batching, and a multimodal model on rows of text."""

import socket
import sys
from pathlib import Path

import pytest

from rlqual.evidence.records import Waivers
from tests.check.support import assert_trains_as_unobserved, check_in, check_script, write_script
from tests.check.test_healthy import LORA
from tests.stacks.support import shimmed
from tests.support.marks import long_but

FSDP2 = shimmed("""
import as_on_a_gpu
config.update(as_on_a_gpu.shard_over_gloo(), fsdp=True, fsdp_config={"version": 2})
""")
FP16 = shimmed("""
import as_on_a_gpu
config.update(fp16=True, max_steps=6)

class Trainer(GRPOTrainer):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        as_on_a_gpu.scale_losses(self.accelerator, init_scale=2.0**20, backoff_factor=2.0**-6)
""")
BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 256},
}
MULTIMODAL = """
from transformers import AutoConfig, CLIPImageProcessorPil, CLIPVisionConfig
from transformers import LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
parts = "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %} {% endfor %}bot:"
extra["processing_class"] = LlavaProcessor(CLIPImageProcessorPil(), tokenizer, patch_size=4, chat_template=parts)
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1)
vision = CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
text = AutoConfig.from_pretrained(MODEL, vocab_size=len(tokenizer))
set_seed(0)
llava = LlavaConfig(vision_config=vision, text_config=text, image_token_index=len(tokenizer) - 1)
model = LlavaForConditionalGeneration(llava)
rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
"""


def sharding_of(checked):
    return {worker.start.settings["model.sharding"] for worker in checked.arm.workers}


@pytest.mark.parametrize(
    ("code", "config"),
    long_but(
        [("", {"beta": 0.1}), ("", {"bf16": True, "activation_checkpointing": True, "weight_decay": 0.1}), (LORA, {})],
        0,
    ),
)
def test_fsdp2_qualifies_and_ends_on_the_same_bytes(tmp_path, code, config):
    checked = check_script(tmp_path, FSDP2 + code, processes=2, **config)
    checked.assert_healthy()
    assert sharding_of(checked) == {"fsdp2"}
    assert_trains_as_unobserved(checked, tmp_path, 2)


LOSES_MOMENTS = """
class Trainer(GRPOTrainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        for state in self.optimizer.state.values() if self.accelerator.process_index else ():
            state["exp_avg"].to_local().zero_()
"""


@pytest.mark.long
def test_an_fsdp2_resume_that_loses_one_ranks_moments(tmp_path):
    checked = check_script(tmp_path, FSDP2 + LOSES_MOMENTS, processes=2)
    checked.assert_rejected("resume-recovery", "not restored", "exp_avg")


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"fsdp": True, "fsdp_config": {"version": 2}}, "GRPOConfig.fsdp or deepspeed: declared fsdp2"),
        ({"fp16": True, "max_steps": 6}, "GRPOConfig.bf16 or fp16: declared float16"),
    ],
)
def test_what_a_cpu_turns_off_in_silence_is_rejected(tmp_path, config, cause):
    check_script(tmp_path, processes=2, quick=True, **config).assert_rejected("effective-config", cause)


@pytest.mark.parametrize("optim", long_but(["adamw_torch_fused", "adamw_torch"], 0))
def test_fp16_qualifies_through_its_skipped_steps(tmp_path, optim):
    checked = check_script(tmp_path, FP16.replace("max_steps=6", "max_steps=5"), optim=optim)
    checked.assert_healthy()
    steps = checked.arm.continuous.steps
    assert [step.overflowed for step in (steps[0], steps[-1])] == [True, False]
    assert {step.shares[0].forward_dtype for step in steps} == {"float16"}
    assert_trains_as_unobserved(checked, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "gate", "cause"),
    [
        ("def _load_scaler(self, checkpoint): pass", "resume-recovery", "loss_scale"),
        (
            "def _clip_grad_norm(self, model): return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
            "update-replay",
            "is scaled by",
        ),
    ],
)
def test_a_slip_with_the_loss_scale_is_rejected(tmp_path, method, gate, cause):
    check_script(tmp_path, f"{FP16}\n    {method}").assert_rejected(gate, cause)


@pytest.mark.long
def test_a_loss_scale_that_never_settles_is_inconclusive(tmp_path):
    checked = check_script(tmp_path, FP16.replace("2.0**20", "2.0**90"), quick=True)
    assert checked.verdict == "inconclusive", repr(checked)
    assert "Raise --updates" in checked.gate("finite-gradients")["cause"]


def under_accelerate(folder, code, **wanted):
    write_script(folder, code)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = [str(Path(sys.executable).with_name("accelerate")), "launch", "--multi_gpu", "--num_processes=2"]
    command = [*launcher, "--main_process_ip=127.0.0.1", "--main_process_port", port, "train.py"]
    return check_in(folder, command, **wanted)


@pytest.mark.long
def test_under_accelerate_launch_one_ranks_slip_is_rejected(tmp_path):
    slip = """
import os, trl.trainer.grpo_trainer as module
fuse = module.add_fused_lm_head
module.add_fused_lm_head = lambda model, temperature, **rest: fuse(model, temperature + int(os.environ["RANK"]), **rest)
"""
    checked = under_accelerate(tmp_path, FSDP2 + slip, waivers=Waivers(quick=True))
    checked.assert_rejected("logprob-agreement", "temperature")


@pytest.mark.long
def test_accelerate_launch_with_two_processes(tmp_path):
    checked = under_accelerate(tmp_path, FSDP2)
    checked.assert_healthy()
    assert (len(checked.arm.resume.workers), sharding_of(checked)) == (2, {"fsdp2"})
    assert_trains_as_unobserved(checked, tmp_path, 2)


def test_continuous_batching_qualifies_and_ends_on_the_same_bytes(tmp_path):
    checked = check_script(tmp_path, temperature=0.8, **BATCHING)
    checked.assert_healthy()
    assert_trains_as_unobserved(checked, tmp_path)


@pytest.mark.long
def test_continuous_batching_that_returns_its_rows_in_another_order(tmp_path):
    code = """
    class Trainer(GRPOTrainer):
        def _generate_single_turn(self, *given):
            completions, *others = super()._generate_single_turn(*given)
            return completions[::-1], *others
    """
    checked = check_script(tmp_path, code, quick=True, **BATCHING)
    assert checked.verdict == "rejected"
    assert checked.judgement.failures[0].gate in ("input-audit", "data-ledger", "token-ledger"), repr(checked)


def test_a_multimodal_model_on_rows_of_text_qualifies(tmp_path):
    code = "from functools import partial\n"
    code += "model.save_pretrained = partial(model.save_pretrained, save_original_format=False)"
    checked = check_script(tmp_path, MULTIMODAL + code)
    checked.assert_healthy()
    assert_trains_as_unobserved(checked, tmp_path, whole=False)
    assert len(checked.arm.declared.sampling.suppressed_tokens) == 1


@pytest.mark.long
def test_a_multimodal_model_whose_tensors_are_saved_under_other_names(tmp_path):
    check_script(tmp_path, MULTIMODAL).assert_rejected("resume-recovery", "weights differ", "save_original_format")


@pytest.mark.long
def test_a_multimodal_model_that_may_draw_the_image_token(tmp_path):
    code = """
class Trainer(GRPOTrainer):
    def train(self):
        self.generation_config.suppress_tokens = self.generation_kwargs["suppress_tokens"] = None
        return super().train()
"""
    check_script(tmp_path, MULTIMODAL + code, quick=True).assert_rejected("effective-config", "suppress_tokens")
