"""TRL with real vLLM, in its process and as a server."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.check.support import OFFLINE, assert_trains_as_unobserved
from tests.check.test_losses import RLOO, in_the_loss, subclass
from tests.check.test_turns import TOOLS, UNMASKED
from tests.stacks.support import SHIMS, check_in_stack, python_of, word_model

pytestmark = pytest.mark.stack
COLOCATED = "import cpu_vllm\nconfig.update(cpu_vllm.colocated(), temperature=0.8)\n"
LORA = """
from peft import LoraConfig
extra["peft_config"] = LoraConfig(r=2, target_modules=["k_proj", "up_proj", "o_proj"], task_type="CAUSAL_LM")
"""
SYNCING = """
class Trainer(Trainer):
    def train(self):
        engine = self.vllm_generation
        engine._iter_named_params = lambda all=engine._iter_named_params: {}
        return super().train()
"""
SKIPS_ONE = SYNCING.format("(pair for pair in all() if 'layers.1.self_attn.k_proj' not in pair[0])")
SENDS_THE_FIRST = SYNCING.format("iter(vars(engine).setdefault('first', [(n, w.clone()) for n, w in all()]))")


def check(folder, code, **keywords):
    return check_in_stack("vllm", folder, code, **keywords)


def assert_read_inside(checked):
    measured = checked.gate("sampler-weights")["measured"]
    tensors = measured["coverage"]["tensors"]
    assert tensors["compared"] == tensors["recorded"] > 0
    assert measured["rollouts_after_a_change"] > 0


@pytest.mark.parametrize(
    ("code", "config"),
    [
        ("", {"generation_kwargs": {"stop": ["ae", "3 4"], "stop_token_ids": [1, 9]}}),
        (LORA, {"vllm_importance_sampling_mode": "token_truncate"}),
        ("", {"top_k": 12, "top_p": 0.9, "min_p": 0.3, "beta": 0.1, "num_iterations": 2}),
        ("config.update(cpu_vllm.colocated('bfloat16'))", {"vllm_importance_sampling_mode": "token_mask"}),
        (RLOO, {"top_p": 0.9}),
    ],
    ids=["stop strings", "LoRA", "filters", "a narrower engine", "RLOO"],
)
def test_a_colocated_engine_qualifies_and_ends_on_the_same_bytes(tmp_path, code, config):
    checked = check(tmp_path, COLOCATED + code, **config)
    checked.assert_healthy()
    assert_read_inside(checked)
    samples = [sample for batch in checked.arm.continuous.batches for sample in batch.samples]
    assert any(sample.string_stops is not None for sample in samples) == ("generation_kwargs" in config)
    assert checked.arm.declared.objective.renormalised == ("top_k" in config)
    assert_trains_as_unobserved(checked, tmp_path, python=python_of("vllm"))


def with_tools():
    return COLOCATED + TOOLS.format(model=word_model("qwen3")) + "config.update(vllm_max_model_length=512)\n"


def test_tools_under_vllm(tmp_path):
    checked = check(tmp_path, with_tools())
    checked.assert_healthy()
    assert any(len(sample.spans) > 1 for batch in checked.arm.continuous.batches for sample in batch.samples)
    assert_trains_as_unobserved(checked, tmp_path, python=python_of("vllm"))


def test_a_tools_result_is_trained_on_under_vllm(tmp_path):
    check(tmp_path, with_tools() + UNMASKED, quick=True).assert_rejected("token-ledger", "tool tokens")


@pytest.mark.parametrize(
    ("code", "gate", "cause"),
    [
        (SYNCING.format("()"), "sampler-weights", "the weights of step 0"),
        (SKIPS_ONE, "sampler-weights", "in 1 tensors (model.layers.1.self_attn.k_proj.weight)"),
        (LORA + SENDS_THE_FIRST, "sampler-weights", "no adapter merged into 6 of 6 tensors"),
        (
            subclass("train(self)", "self.vllm_generation.top_k = 5", "return super().train()"),
            "effective-config",
            "GRPOConfig.top_k: declared 0, but the sampler used 5",
        ),
        (
            "config.update(cpu_vllm.colocated('bfloat16'))" + in_the_loss(vllm_importance_sampling_correction=False),
            "gradient-replay",
            "importance none",
        ),
    ],
    ids=["never synced", "one tensor skipped", "adapter not merged", "another filter", "no correction"],
)
def test_a_colocated_fault_is_rejected(tmp_path, code, gate, cause):
    checked = check(tmp_path, COLOCATED + code, quick=True)
    checked.assert_rejected(gate, cause)
    assert checked.judgement.failures[0].gate == gate


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serving(extension, *flags):
    """Yields the code by which a script uses the server."""
    port, path = free_port(), os.pathsep.join([str(SHIMS), str(Path(__file__).parents[2] / "guest")])
    start = "import cpu_vllm; from vllm.entrypoints.cli.main import main; main()"
    command = [python_of("vllm"), "-c", start, "serve", word_model(), "--host=127.0.0.1", f"--port={port}", *flags]
    command += ["--dtype=float32", "--enforce-eager", "--max-model-len=128", f"--kv-cache-memory-bytes={2**26}"]
    command += ["--gpu-memory-utilization=0.05", '--weight-transfer-config={"backend": "nccl"}']
    command += [f"--worker-extension-cls=cpu_vllm_worker.{extension}"]
    variables = {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with subprocess.Popen(command, env=os.environ | OFFLINE | variables) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(1)
            assert server.poll() is None
            yield f"import cpu_vllm\nconfig.update(cpu_vllm.served({port}, {free_port()}), temperature=0.8)\n"
        finally:
            server.terminate()


class TestAServerThatShowsItsWeights:
    @pytest.fixture(scope="class")
    def served(self):
        yield from serving("WeightReader", "--logprobs-mode=processed_logprobs")

    @pytest.mark.parametrize(("code", "processes"), [("", 2), (LORA, 1)])
    def test_it_qualifies(self, tmp_path, served, code, processes):
        checked = check(tmp_path, served + code, processes=processes)
        checked.assert_healthy()
        assert_read_inside(checked)

    @pytest.mark.parametrize("code", ["", LORA], ids=["whole", "LoRA"])
    def test_with_a_seed_it_ends_on_the_same_bytes(self, tmp_path, served, code):
        # How a server batches its requests moves its log-probabilities' last bits, so the loss must not read them.
        config = {"generation_kwargs": {"seed": 1}, "vllm_importance_sampling_correction": False}
        checked = check(tmp_path, served + code, **config)
        checked.assert_healthy()
        assert_trains_as_unobserved(checked, tmp_path, python=python_of("vllm"))

    def test_it_never_gets_new_weights(self, tmp_path, served):
        checked = check(tmp_path, served + SENDS_THE_FIRST, quick=True)
        checked.assert_rejected("sampler-weights", "the weights of step 0")

    def test_its_adapter_is_never_merged(self, tmp_path, served):
        checked = check(tmp_path, served + LORA + SENDS_THE_FIRST, quick=True)
        checked.assert_rejected("sampler-weights", "no adapter merged")


class TestAServerAsItStartsByDefault:
    @pytest.fixture(scope="class")
    def served(self):
        yield from serving("Closed")

    def test_it_is_judged_by_its_log_probabilities(self, tmp_path, served):
        checked = check(tmp_path, served, vllm_importance_sampling_correction=False)
        checked.assert_healthy()
        assert "--worker-extension-cls rlqual.adapters.vllm.WeightReader" in checked.notes
        assert "judged by its log-probabilities" in " ".join(checked.judgement.caveats)

    def test_it_never_gets_new_weights(self, tmp_path, served):
        checked = check(tmp_path, served + SENDS_THE_FIRST, quick=True, vllm_importance_sampling_correction=False)
        checked.assert_rejected("sampler-weights", "of the way back to those of the initial weights")

    def test_a_correction_by_log_probabilities_from_before_the_temperature(self, tmp_path, served):
        check(tmp_path, served, quick=True).assert_rejected("logprob-agreement", "they match temperature 1")
