"""The TRL script of check_cost.py. It samples its own stack, as two launches differ by more than the capture costs."""

import argparse
import json
import os
import resource
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

THE_JOBS = ("trl.", "transformers.trainer", "transformers.generation.", "transformers.models.", "torch.optim.")
INTERVAL = 0.002
ENTERING = 4  # bytes of bytecode


def owner(frame: FrameType | None) -> str:
    """Whose work it is, by the innermost caller that is no mere library."""
    ours = []
    if frame is not None and frame.f_lineno == frame.f_code.co_firstlineno and frame.f_lasti <= ENTERING:
        frame = frame.f_back  # a hook that is only being entered: the time went to the native call before it
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(THE_JOBS):
            break
        if module.startswith("rlqual."):
            ours.append(f"{module}.{frame.f_code.co_name}")
        frame = frame.f_back
    return "snapshots" if any(".snapshots." in name for name in ours) else next(iter(ours), "job")


def is_inside(function: str, frame: FrameType | None) -> bool:
    return frame is not None and (frame.f_code.co_name == function or is_inside(function, frame.f_back))


class Meter(TrainerCallback):
    """A signal waits for the end of a native call, so each sample stands for all the time since the last."""

    def __init__(self, file: Path) -> None:
        self.file, self.seconds, self.last, self.saved, self.in_update = file, Counter[str](), 0.0, 0.0, False
        signal.signal(signal.SIGALRM, self.sample)
        signal.setitimer(signal.ITIMER_REAL, INTERVAL)

    def sample(self, _: int, frame: FrameType | None) -> None:
        now = time.perf_counter()
        if self.in_update:
            self.in_update = not self.is_ending or is_inside("on_step_end", frame)  # the check's own comes after ours
            self.seconds[owner(frame)] += now - self.last  # type: ignore[assignment]
        if now - self.saved > 0.25:  # a check ends the process without warning
            self.save()
        self.last = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, INTERVAL)

    def save(self) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.file.with_suffix(".new").write_text(json.dumps({"seconds": self.seconds, "peak_bytes": peak}))
        self.file.with_suffix(".new").replace(self.file)
        self.saved = time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.in_update, self.is_ending = True, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_ending = True
        control.should_save |= state.global_step in options.save
        control.should_training_stop |= state.global_step == options.stop


def even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model")
parser.add_argument("--new-tokens", type=int)
parser.add_argument("--meter", type=Path)
parser.add_argument("--stop", type=int)
parser.add_argument("--save", type=int, nargs="*", default=[])
parser.add_argument("--resume")
options = parser.parse_args()

config = GRPOConfig(
    "out",
    use_cpu=True,
    bf16=False,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=options.new_tokens,
    learning_rate=1e-5,
    max_steps=500,
    save_steps=100,
    report_to="none",
    disable_tqdm=True,
)
rows = Dataset.from_list([{"prompt": f"Write a long story about the number {n}."} for n in range(1000)])
meter = Meter(options.meter / f"{os.getpid()}.json")
GRPOTrainer(options.model, even_tokens, config, rows, callbacks=[meter]).train(options.resume)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
meter.save()
