"""The built-in trainer beside TRL's GRPOTrainer: each in its own process, taking steps in turn.

python benchmarks/versus_trl.py [--new-tokens 1024] [--steps N] [--device cuda] [--json]
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from builtin_trainer import SMOLLM2, narrow_model, peak_bytes, ready_worker

TEMPERATURE, RATE = 0.9, 1e-6
SHORT = 128  # new tokens; longer responses come in smaller batches, to fit in memory


@dataclasses.dataclass(frozen=True)
class Load:
    model: str
    prompts: int
    samples: int
    new_tokens: int
    micro_batch: int


@dataclasses.dataclass
class Step:
    seconds: float
    tokens: int
    peak_bytes: int
    recording_seconds: float = 0.0
    operations: float = 0.0


def ours(turns: Connection, folder: Path, load: Load, steps: int, device: str) -> None:
    from rlqual.capture.sampler import watch_sampler
    from rlqual.trainer.parts import Parts
    from rlqual.trainer.updates import run_update

    overrides = [
        *(f"model.name={load.model}", f"training.updates={steps}", f"training.prompts_per_update={load.prompts}"),
        *(
            f"training.micro_batch={load.micro_batch}",
            "training.split_after=1",
            f"sampling.samples_per_prompt={load.samples}",
        ),
        *(f"sampling.max_new_tokens={load.new_tokens}", f"sampling.temperature={TEMPERATURE}", f"optimizer.lr={RATE}"),
        *("optimizer.weight_decay=0", "optimizer.clip_norm=1", "objective.kl_beta=0", "objective.std_eps=1e-4"),
    ]
    with ready_worker(folder, overrides, device) as worker:
        spent: list[float] = []
        for name in ("rollout", "micro_batch", "gradient", "_before_step", "end_update"):
            setattr(worker.capture, name, timed(getattr(worker.capture, name), spent))

        def watch() -> None:
            with watch_sampler(worker.model):
                pass

        parameters = sum(weight.numel() for weight in worker.model.parameters())
        prompt_tokens = load.prompts * min(map(len, worker.task.prompt_tokens.values()))
        while wait_for_turn(turns):
            spent.clear()
            before, started = worker.tokens_trained, time.perf_counter()
            run_update(worker, Parts())
            seconds, tokens = time.perf_counter() - started, worker.tokens_trained - before
            timed(watch, spent)()  # the step did this once, inside its sampler
            operations = 8 * parameters * (tokens + prompt_tokens)  # 2 to sample, 6 to train
            turns.send(Step(seconds, tokens, peak_bytes(device), sum(spent), operations))


def theirs(turns: Connection, folder: Path, load: Load, steps: int, device: str) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from rlqual.packets import load_packet, locate_packet

    class Turns(TrainerCallback):
        started, tokens = 0.0, 0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            wait_for_turn(turns)
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.send(Step(time.perf_counter() - self.started, self.tokens, peak_bytes(device)))

    callback = Turns()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        callback.tokens = sum(map(len, completion_ids))
        return [float(n % 2) for n in range(len(completion_ids))]

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=device == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=load.micro_batch,
        gradient_accumulation_steps=load.prompts * load.samples // load.micro_batch,
        num_generations=load.samples,
        max_completion_length=load.new_tokens,
        temperature=TEMPERATURE,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        loss_type="dapo",
        beta=0.0,
        max_steps=steps,
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"prompt": row.prompt} for row in load_packet(locate_packet("sums", folder)).train])
    GRPOTrainer(load.model, reward, config, rows, callbacks=[callback]).train()
    wait_for_turn(turns)


def timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs)
        spent.append(time.perf_counter() - started)
        return result

    return call


def wait_for_turn(turns: Connection) -> bool:
    turns.send("waiting")
    return bool(turns.recv())


def serve(side: Callable[..., None], turns: Connection, load: Load, steps: int, device: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with tempfile.TemporaryDirectory() as folder:
        side(turns, Path(folder), load, steps, device)


def alternate(load: Load, steps: int, device: str) -> list[list[Step]]:
    """Each side's steps. One side runs only while the other waits."""
    spawn, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for side in (ours, theirs):
        here, there = spawn.Pipe()
        processes.append(spawn.Process(target=serve, args=(side, there, load, steps, device), daemon=True))
        processes[-1].start()
        there.close()
        here.recv()
        pipes.append(here)
    taken: list[list[Step]] = [[], []]
    for _ in range(steps):
        for pipe, own in zip(pipes, taken, strict=True):
            pipe.send(True)
            own.append(pipe.recv())
            pipe.recv()
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return taken


def matmul_peak(device: str) -> float:
    """Float32 operations a second, by the quicker of torch's BLAS and the kernel that the trainer picks."""
    import torch

    from rlqual.models.kernels import fast_linears

    size = 2048 if device == "cpu" else 8192
    layer, inputs = torch.nn.Linear(size, size, bias=False, device=device), torch.randn(size, size, device=device)
    spent: list[float] = []
    multiply = timed(lambda: layer(inputs)[0, 0].item(), spent)
    with torch.no_grad():
        for _ in range(8):
            multiply()
            with fast_linears(layer):
                multiply()
    return 2 * size**3 / min(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each side, after one to warm up")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--model", help=f"by default SmolLM2, and past {SHORT} tokens a narrow one that does not stop")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    device = "cuda:0" if options.device == "cuda" else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        load = Load(options.model or SMOLLM2, 4, 8, options.new_tokens, 16)
        if options.new_tokens > SHORT:
            load = Load(options.model or narrow_model(Path(folder)), 1, 8, options.new_tokens, 2)
        mine, trl = (steps[1:] for steps in alternate(load, max(1, options.steps) + 1, device))
    seconds, trl_seconds = (sum(step.seconds for step in steps) for steps in (mine, trl))
    speed, trl_speed = sum(step.tokens for step in mine) / seconds, sum(step.tokens for step in trl) / trl_seconds
    recording, peak = sum(step.recording_seconds for step in mine), matmul_peak(device)
    results = {
        "new_tokens": load.new_tokens,
        "speedup": speed / trl_speed,
        "memory_ratio": mine[-1].peak_bytes / trl[-1].peak_bytes,
        "recording_overhead": recording / (seconds - recording),
        "share_of_matmul_peak": sum(step.operations for step in mine) / seconds / peak,
        "matmul_peak_gflops": peak / 1e9,
        "tokens_per_second": speed,
        "trl_tokens_per_second": trl_speed,
        "step_seconds": seconds / len(mine),
        "trl_step_seconds": trl_seconds / len(trl),
        "peak_gb": mine[-1].peak_bytes / 1e9,
        "trl_peak_gb": trl[-1].peak_bytes / 1e9,
    }
    print(json.dumps(results) if options.json else "\n".join(f"{key:24}{value:.4g}" for key, value in results.items()))


if __name__ == "__main__":
    main()
