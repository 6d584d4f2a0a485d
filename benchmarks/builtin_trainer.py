"""The built-in trainer on SmolLM2 in this process, with no Ray and no replay, for the benchmarks to time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from rlqual.capture.readback import peak_memory
from rlqual.evidence.layout import RunFolder
from rlqual.packets import load_packet, locate_packet
from rlqual.recipe.loading import load_recipe
from rlqual.trainer.devices import computing_on
from rlqual.trainer.job import Job
from rlqual.trainer.parts import load_parts
from rlqual.trainer.phases import report_ready, start_worker
from rlqual.trainer.plan import locate_model, plan_arm
from rlqual.trainer.team import Team
from rlqual.trainer.worker import Worker

# Every group is mixed, so skipping rows of zero advantage earns nothing.
ALTERNATING_REWARD = "def reward(completions, **fields):\n    return [float(n % 2) for n in range(len(completions))]\n"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def narrow_model(folder: Path) -> str:
    """Random weights under SmolLM2's vocabulary: a CPU decodes 1,024 tokens in seconds, and it hardly ever stops."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(SMOLLM2, num_hidden_layers=4, dtype="float32", **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return str(folder)


@contextmanager
def ready_worker(folder: Path, overrides: Sequence[str], device: str, parts: str | None = None) -> Iterator[Worker]:
    (folder / "reward.py").write_text(ALTERNATING_REWARD)
    common = ["arms={}", "training.micro_batch=16", "training.replay=false", f"reward={folder / 'reward.py'}:reward"]
    (arm,) = load_recipe("smoke", [*common, *overrides]).arms.values()
    packet, model, run = locate_packet(arm.packet, folder), locate_model(arm), RunFolder(folder)
    declared = plan_arm(arm, load_packet(packet), model).declared
    assert declared is not None
    job = Job(arm, "continuous", run.phase("arm", "continuous"), run.checkpoints("arm"), packet, model, declared, parts)
    with computing_on(device, deterministic=True) as place:
        worker = start_worker(job, load_parts(parts), Team(0, 1), place)
        report_ready(worker)
        yield worker


def peak_bytes(device: str) -> int:
    peaks = peak_memory(torch.device(device))
    return int(peaks.get("peak_gpu_memory_bytes", peaks["peak_memory_bytes"]))
