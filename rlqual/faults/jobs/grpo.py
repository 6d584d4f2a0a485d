"""A correct job for TRL's `GRPOTrainer`."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from rlqual.faults.jobs.task import Scorer, Task

Reward = Callable[..., Any]


def as_reward(scorer: Scorer) -> Reward:
    def reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        return list(map(scorer, texts, answer))

    reward.__name__ = scorer.__name__
    return reward


class Grpo(Task):
    trainer_class: Any = GRPOTrainer

    def rewards(self) -> list[Reward]:
        return [as_reward(scorer) for scorer in self.scorers()]

    def settings(self) -> dict[str, Any]:
        """Of the `GRPOConfig`."""
        return {}

    def arguments(self) -> dict[str, Any]:
        """Of the trainer."""
        return {}

    def new_trainer(self) -> Any:
        settings: dict[str, Any] = {
            "output_dir": "output",
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
            "max_steps": 40,
            "learning_rate": 1e-3,
            "per_device_train_batch_size": 2 * self.samples,
            "num_generations": self.samples,
            "max_completion_length": self.length,
        }
        arguments = {
            "model": self.model,
            "processing_class": self.tokenizer,
            "reward_funcs": self.rewards(),
            "args": GRPOConfig(**settings | self.settings()),
            "train_dataset": Dataset.from_list(self.rows),
        }
        return self.trainer_class(**arguments | self.arguments())

    def train(self) -> None:
        self.new_trainer().train()
