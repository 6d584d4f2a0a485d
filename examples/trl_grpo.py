"""An ordinary TRL script, which knows nothing of rlqual: SmolLM2 learns sums with TRL's default settings.

rlqual check -- python examples/trl_grpo.py
"""

import re

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

sums = [(a, b) for a in range(11, 60) for b in range(3, 40, 4)]
dataset = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b} for a, b in sums]
)


def correct(completions, answer, **_):
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=correct,
    args=GRPOConfig("sums-grpo", num_train_epochs=1, max_completion_length=24, use_cpu=not torch.cuda.is_available()),
    train_dataset=dataset,
)
trainer.train()
trainer.save_model()
