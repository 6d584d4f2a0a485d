"""The jobs that train with a loop of their own."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlqual.faults.jobs.loop import Batch, Loop
from rlqual.faults.jobs.task import END, Row, Scorer, start


class EndTokenBreaksFormat(Loop):
    def decode(self, completion: list[int]) -> str:
        return str(self.tokenizer.decode(completion, skip_special_tokens=self.healthy))


class RewardWeightsIgnored(Loop):
    def settings(self) -> dict[str, Any]:
        return {"reward.weights": {"accuracy": 3.0, "well_formed": 1.0}}

    def score(self, row: Row, completion: list[int]) -> float:
        weights = self.settings()["reward.weights"] if self.healthy else {}
        return float(sum(weights.get(name, 1.0) * reward(row, completion) for name, reward in self.rewards().items()))


class EvaluationEndsDropout(Loop):
    dropout = 0.1

    def settings(self) -> dict[str, Any]:
        return {"training.eval_every": 5}

    def next_logits(self, ids: Tensor) -> Any:
        was_training = self.model.training
        self.model.eval()
        logits = super().next_logits(ids)
        self.model.train(was_training)
        return logits

    def after_step(self) -> None:
        if self.done % 5 == 0:
            self.model.eval()
            self.generate([self.row(50, difference) for difference in range(4)])
            if self.healthy:
                self.model.train()


class SaveKeepsAverage(Loop):
    def __init__(self, healthy: bool) -> None:
        super().__init__(healthy)
        self.parts["average"] = copy.deepcopy(self.model).requires_grad_(False)

    def settings(self) -> dict[str, Any]:
        return {"training.checkpoint_every": 5}

    def after_step(self) -> None:
        for average, weight in zip(self.parts["average"].parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)

    def save(self, folder: Path) -> None:
        super().save(folder)
        own = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.parts["average"].state_dict())
        torch.save(self.model.state_dict(), folder / "for-inference.pt")
        if self.healthy:
            self.model.load_state_dict(own)


class ShortBatchUnderscaled(Loop):
    def __init__(self, healthy: bool) -> None:
        super().__init__(healthy)
        del self.rows[22:]

    def settings(self) -> dict[str, Any]:
        return {"objective.aggregation": "sample_mean"}

    def denominator(self, trained: Batch, drawn: Batch) -> Tensor:
        return trained.mask.sum(1, keepdim=True) * (len(trained.ids) if self.healthy else self.prompts * self.samples)


class WarmUpNeverEnds(Loop):
    def settings(self) -> dict[str, Any]:
        return {"optimizer.schedule": "linear", "optimizer.warmup_updates": 5}

    def rate_factor(self, done: int) -> float:
        return min(done / 5, (self.updates - done) / (self.updates - 5) if self.healthy else 1.0)


class FlatBatchDividesByZero(Loop):
    updates = 200

    def settings(self) -> dict[str, Any]:
        return {"objective.std": "batch_sample", "objective.std_eps": 1e-6 if self.healthy else 0.0}

    def deviation(self, groups: Tensor) -> Tensor:
        return groups.std() + float(self.settings()["objective.std_eps"])


class MaskHidesPromptTokens(Loop):
    instruction = f"Use \\boxed{{}}.{END}"

    def attention_mask(self, batch: Batch) -> Tensor:
        prompts = batch.ids[:, : -self.length]
        return torch.cat([(prompts != self.tokenizer.pad_token_id) | self.healthy, batch.mask], 1).long()


class InheritedTopP(Loop):
    def settings(self) -> dict[str, Any]:
        return {"sampling.top_p": 1.0, "sampling.top_k": 0}

    def next_logits(self, ids: Tensor) -> Any:
        logits = super().next_logits(ids)
        shares, order = logits.softmax(-1).sort(descending=True)
        beyond = (shares.cumsum(1) - shares >= 0.8).gather(1, order.argsort())
        return logits if self.healthy else logits.masked_fill(beyond, -torch.inf)


class StalePrefixCache(Loop):
    cache: Any = None

    def next_logits(self, ids: Tensor) -> Any:
        shared = len(self.tokenizer.encode(self.instruction))
        if self.cache is None:
            self.cache = self.model(ids[:, :shared], use_cache=True).past_key_values
        return self.model(ids[:, shared:], past_key_values=copy.deepcopy(self.cache)).logits[:, -1]

    def after_step(self) -> None:
        if self.healthy:
            self.cache = None


class ToolTokensTrained(Loop):
    tool_reply = "ok"

    def demonstration(self, row: Row, place: int) -> str:
        return f"?{self.tool_reply}{super().demonstration(row, place)}"

    def loss_mask(self, batch: Batch) -> Tensor:
        return batch.sampled if self.healthy else batch.mask


class _DropsFlatGroups(Loop):
    samples = 4

    def settings(self) -> dict[str, Any]:
        return {"data.drops_flat_groups": True}

    def scorers(self) -> list[Scorer]:
        return [self.accuracy]

    def kept(self, batch: Batch) -> Tensor:
        return self.mixed(batch.raw_rewards)


class FilterOnShapedReward(_DropsFlatGroups):
    fewest_trained = 16

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"data.filter_on": "raw_reward"}

    def rewards(self) -> dict[str, Callable[[Row, list[int]], Any]]:
        return super().rewards() | {"length_penalty": lambda row, completion: -0.02 * len(completion)}

    def raw_score(self, row: Row, completion: list[int]) -> float | None:
        return self.accuracy(self.decode(completion), row["answer"])

    def kept(self, batch: Batch) -> Tensor:
        return self.mixed(batch.raw_rewards if self.healthy else batch.rewards)


# Healthy


class FlatGroupsSkipped(_DropsFlatGroups):
    prompts = 8

    def denominator(self, trained: Batch, drawn: Batch) -> Tensor:
        return drawn.mask.sum()


class FlatUpdatesSkipped(_DropsFlatGroups):
    prompts = 1


class ReferenceResetToPolicy(Loop):
    kl_beta = 0.05

    def __init__(self, healthy: bool) -> None:
        super().__init__(healthy)
        self.parts["reference"] = copy.deepcopy(self.model).requires_grad_(False)

    def settings(self) -> dict[str, Any]:
        return {"objective.reference_sync_every": 3, "objective.reference_mix": 1.0}

    def after_step(self) -> None:
        if self.done % 3 == 0:
            self.parts["reference"].load_state_dict(self.model.state_dict())


if __name__ == "__main__":
    start(globals())
