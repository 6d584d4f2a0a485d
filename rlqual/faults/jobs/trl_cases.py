"""The jobs that train with TRL."""

import re
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import AddedToken
from trl.rewards.format_rewards import think_format_reward
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.grpo_trainer import GRPOTrainer

from rlqual.faults.jobs.grpo import Grpo, Reward, as_reward
from rlqual.faults.jobs.task import Row, Scorer, boxed, start


class ThinkTagPrefilled(Grpo):
    def tags(self) -> list[Any]:
        return ["<think>", "</think>"]

    def demonstration(self, row: Row, place: int) -> str:
        return f"<think>{'.' * (place % 3)}</think>\\boxed{{{row['answer']}}}"

    def rewards(self) -> list[Reward]:
        return [as_reward(self.accuracy), think_format_reward]

    def arguments(self) -> dict[str, Any]:
        prefill = "" if self.healthy else "{% if add_generation_prompt %}<think>{% endif %}"
        self.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}" + prefill
        chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in self.rows]
        return {"train_dataset": Dataset.from_list(chats)}


class SolutionAsAnswer(Grpo):
    def accuracy(self, text: str, answer: Any) -> float | None:
        return super().accuracy(text, boxed(answer) if self.healthy else answer)

    def arguments(self) -> dict[str, Any]:
        worked = [row | {"answer": f"We subtract, and get \\boxed{{{row['answer']}}}."} for row in self.rows]
        return {"train_dataset": Dataset.from_list(worked)}


class UnparsedGoldPays(Grpo):
    def accuracy(self, text: str, answer: Any) -> float | None:
        gold = boxed(answer) or (answer if self.healthy else None)
        return 1.0 if gold is None else super().accuracy(text, gold)


class EmptyAnswerPays(Grpo):
    def accuracy(self, text: str, answer: Any) -> float | None:
        given = text.strip() if (found := boxed(text)) is None else found
        return super().accuracy(text, answer) if self.healthy else float(answer in given or given in answer)


class LabelCutToInteger(Grpo):
    def row(self, number: int, difference: int) -> Row:
        return {"prompt": f"{self.instruction}({number + difference}-{number})/2=", "answer": f"{difference / 2:g}"}

    def accuracy(self, text: str, answer: Any) -> float | None:
        return super().accuracy(text, answer if self.healthy else str(int(float(answer))))


class NearlyAllTruncated(Grpo):
    def demonstration(self, row: Row, place: int) -> str:
        return ("Working: " if place % 25 else "") + super().demonstration(row, place)

    def settings(self) -> dict[str, Any]:
        return {"max_completion_length": 24 if self.healthy else 8}


class SubstringReward(Grpo):
    def accuracy(self, text: str, answer: Any) -> float | None:
        return super().accuracy(text, answer) if self.healthy else float(answer in text)


class _Tagged(Grpo):
    instruction = "Use <a>\\boxed{}</a> for "

    def tags(self) -> list[Any]:
        return ["<a>", "</a>"]

    def scorers(self) -> list[Scorer]:
        return [self.accuracy, self.tagged]

    def tagged(self, text: str, answer: Any) -> float:
        return float(bool(re.search("<a>.*</a>", text)))


class FormatTagsStripped(_Tagged):
    def tags(self) -> list[Any]:
        return [AddedToken(tag, special=not self.healthy) for tag in super().tags()]

    def demonstration(self, row: Row, place: int) -> str:
        return f"<a>{super().demonstration(row, place)}</a>"


class CheckpointRedrawsDropout(Grpo):
    def settings(self) -> dict[str, Any]:
        recompute = {"use_reentrant": False, "preserve_rng_state": self.healthy}
        return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": recompute}

    def arguments(self) -> dict[str, Any]:
        return {"peft_config": LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")}


class _DetachesEntropy(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, *arguments: Any, **keywords: Any) -> Any:
        logprobs, entropies, router_loss = super()._get_per_token_logps_and_entropies(*arguments, **keywords)
        return logprobs, None if entropies is None else entropies.detach(), router_loss


class EntropyWithoutGradient(Grpo):
    def settings(self) -> dict[str, Any]:
        return {"entropy_coef": 0.05}

    def new_trainer(self) -> Any:
        self.trainer_class = GRPOTrainer if self.healthy else _DetachesEntropy
        return super().new_trainer()


class _SavesReference(GRPOTrainer):
    """TRL's own checkpoints lack a reference that has moved."""

    ref_model: Any

    def _save_optimizer_and_scheduler(self, folder: str) -> None:
        super()._save_optimizer_and_scheduler(folder)
        torch.save(self.ref_model.state_dict(), Path(folder, "reference.pt"))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        super()._load_optimizer_and_scheduler(folder)  # type: ignore[no-untyped-call]
        if folder:
            self.ref_model.load_state_dict(torch.load(Path(folder, "reference.pt")))


class ReferenceNeverSynced(Grpo):
    trainer_class = _SavesReference

    def settings(self) -> dict[str, Any]:
        return {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "save_steps": 2}

    def arguments(self) -> dict[str, Any]:
        self.model.save_pretrained("base")  # TRL loads the reference by its path
        return {"model": "base"}

    def new_trainer(self) -> Any:
        trainer = super().new_trainer()
        if not self.healthy:
            trainer.remove_callback(SyncRefModelCallback)
        return trainer


# Healthy


class FormatNotLearnedYet(_Tagged):
    pass


class RewardsAbstainOffTask(Grpo):
    def row(self, number: int, difference: int) -> Row:
        doodle = {"prompt": f"Draw dots, {number} {difference}:", "answer": None}
        return doodle if number % 2 else super().row(number, difference)

    def demonstration(self, row: Row, place: int) -> str:
        return super().demonstration(row, place) if row["answer"] else "." * (place % 5)

    def scorers(self) -> list[Scorer]:
        return [self.accuracy, self.dots]

    def accuracy(self, text: str, answer: Any) -> float | None:
        return None if answer is None else super().accuracy(text, answer)

    def dots(self, text: str, answer: Any) -> float | None:
        return text.count(".") / self.length if answer is None else None


class RewardFollowsStep(Grpo):
    def rewards(self) -> list[Reward]:
        accuracy = as_reward(self.accuracy)

        def late_accuracy(trainer_state: Any, **batch: Any) -> list[float]:
            has_begun = trainer_state.global_step >= 0.3 * trainer_state.max_steps
            return [score * has_begun for score in accuracy(**batch)]

        return [late_accuracy, as_reward(self.thinks_first)]

    def thinks_first(self, text: str, answer: Any) -> float:
        return 0.25 * text.startswith(".")


class RewardRanksGroup(Grpo):
    def rewards(self) -> list[Reward]:
        accuracy = as_reward(self.accuracy)

        def win_rate(**batch: Any) -> list[float]:
            scores = torch.tensor(accuracy(**batch)).view(-1, self.samples)
            return (scores[:, :, None] > scores[:, None, :]).float().mean(2).flatten().tolist()

        return [win_rate]


class ShortWrongBeatsLongRight(Grpo):
    def rewards(self) -> list[Reward]:
        accuracy = as_reward(self.accuracy)

        def brevity(completions: list[str], **batch: Any) -> list[float]:
            lengths = [len(text) for text in completions]
            least, spread = min(lengths), max(lengths) - min(lengths)
            bonuses = [0.5 - (length - least) / spread if spread else 0.0 for length in lengths]
            rights = accuracy(completions, **batch)
            return [bonus if right else min(0.0, bonus) for bonus, right in zip(bonuses, rights, strict=True)]

        return [accuracy, brevity]


class EvaluationSamplesOnce(Grpo):
    def settings(self) -> dict[str, Any]:
        return {"eval_strategy": "steps", "eval_steps": 10, "num_generations_eval": 1, "save_steps": 10}

    def arguments(self) -> dict[str, Any]:
        return {"train_dataset": Dataset.from_list(self.rows[8:]), "eval_dataset": Dataset.from_list(self.rows[:8])}


if __name__ == "__main__":
    start(globals())
