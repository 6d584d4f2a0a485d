"""A correct GRPO loop that uses the recorder. Its prompts are of one length, so none is padded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlqual import recorder
from rlqual.faults.jobs.task import Row, Scorer, Task


class Batch(NamedTuple):
    ids: Tensor  # [sequence, prompt and completion]
    mask: Tensor  # [sequence, completion]: up to the end token
    sampled: Tensor  # [sequence, completion]: of those, what the policy drew
    raw_rewards: Tensor  # [sequence]
    rewards: Tensor  # [sequence]
    advantages: Tensor  # [sequence]


class Loop(Task):
    updates = 20
    prompts = 4
    rate = 3e-3
    kl_beta = 0.0
    fewest_trained = 1  # it samples until so many sequences are kept
    tool_reply = ""  # its characters follow the first token

    def __init__(self, healthy: bool) -> None:
        super().__init__(healthy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.rate, weight_decay=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda done: self.rate_factor(done))
        self.parts: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.done = self.cursor = 0

    def settings(self) -> dict[str, Any]:
        """What a case declares besides."""
        return {}

    def rate_factor(self, done: int) -> float:
        return 1.0

    def encode(self, row: Row) -> list[int]:
        return list(self.tokenizer.encode(row["prompt"]))

    def decode(self, completion: list[int]) -> str:
        return str(self.tokenizer.decode(completion, skip_special_tokens=True))

    def as_reward(self, scorer: Scorer) -> Callable[[Row, list[int]], Any]:
        return lambda row, completion: scorer(self.decode(completion), row["answer"])

    def rewards(self) -> dict[str, Callable[[Row, list[int]], Any]]:
        return {scorer.__name__: self.as_reward(scorer) for scorer in self.scorers()}

    def score(self, row: Row, completion: list[int]) -> float:
        return float(sum(reward(row, completion) for reward in self.rewards().values()))

    def raw_score(self, row: Row, completion: list[int]) -> float | None:
        """Before shaping, if there is any."""
        return None

    def next_logits(self, ids: Tensor) -> Any:
        return self.model(ids, use_cache=False).logits[:, -1]

    def deviation(self, groups: Tensor) -> Tensor:
        return groups.std(1, keepdim=True) + 1e-6

    def mixed(self, rewards: Tensor) -> Tensor:
        groups = rewards.view(-1, self.samples)
        return (groups.amax(1) > groups.amin(1)).repeat_interleave(self.samples)

    def kept(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch.ids), dtype=torch.bool)

    def attention_mask(self, batch: Batch) -> Tensor | None:
        return None

    def loss_mask(self, batch: Batch) -> Tensor:
        return batch.sampled

    def denominator(self, trained: Batch, drawn: Batch) -> Tensor:
        return self.loss_mask(trained).sum()

    def after_step(self) -> None:
        pass

    def save(self, folder: Path) -> None:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save([states, self.done, self.cursor, torch.get_rng_state()], folder / "state.pt")

    def load(self, folder: Path) -> None:
        states, self.done, self.cursor, generator = torch.load(folder / "state.pt")
        for name, part in self.parts.items():
            part.load_state_dict(states[name])
        torch.set_rng_state(generator)

    def train(self) -> None:
        declared = {
            "training.updates": self.updates,
            "data": {"prompts_per_rollout": self.prompts, "shuffle": False, "epoch_end": "short"},
            "sampling": {"samples_per_prompt": self.samples, "max_new_tokens": self.length, "stop_tokens": [0]},
            "model.dropout": self.dropout > 0,
            "objective": {"std": "group_sample", "std_eps": 1e-6, "kl_beta": self.kl_beta},
            "objective.aggregation": "token_mean",
            "optimizer": {"name": "adamw", "lr": self.rate, "weight_decay": 0.01},
            "optimizer.schedule": "constant",
        }
        self.run = recorder.start(
            self.model,
            self.optimizer,
            self.scheduler,
            rows=self.rows,
            encode=self.encode,
            reward=self.rewards(),
            tokenizer=self.tokenizer,
            declared=declared | self.settings(),
        )
        if folder := self.run.resume_from(None):
            self.load(folder)
        self.run.ready(self.done, reference=self.parts.get("reference"), state=lambda: {"cursor": self.cursor})
        while self.done < self.updates:
            batch = self._rollout()
            while self.kept(batch).sum() < self.fewest_trained:
                batch = Batch(*(torch.cat(pair) for pair in zip(batch, self._rollout(), strict=True)))
            self._step(batch)
            self.done += 1
            self.after_step()
            self.run.end_update(self.save)

    @torch.no_grad()
    def generate(self, rows: list[Row]) -> tuple[Tensor, Tensor]:
        """The prompts with their completions, and the sampler's log-probabilities."""
        ids, logprobs = torch.tensor([self.encode(row) for row in rows]), []
        reply = dict(enumerate(self.tokenizer.encode(self.tool_reply), start=1))
        for column in range(self.length):
            distribution = self.next_logits(ids).log_softmax(-1)
            tokens = torch.multinomial(distribution.exp(), 1)
            ids = torch.cat([ids, tokens.fill_(reply[column]) if column in reply else tokens], 1)
            logprobs.append(distribution.gather(1, tokens))
        return ids, torch.cat(logprobs, 1)

    def _rollout(self) -> Batch:
        chosen = self.rows[self.cursor : self.cursor + self.prompts]
        self.cursor = (self.cursor + len(chosen)) % len(self.rows)
        rows = [row for row in chosen for _ in range(self.samples)]
        with self.run.sampling(self.model):
            ids, logprobs = self.generate(rows)
        prompts, completions = ids[:, : -self.length], ids[:, -self.length :]
        ends = (completions == 0).int()
        mask = ends.cumsum(1) == ends
        sampled = mask.clone()
        sampled[:, 1 : 1 + len(self.tool_reply)] = False
        unpadded = [own[kept].tolist() for own, kept in zip(completions, mask, strict=True)]
        rewards, raw = torch.tensor(list(map(self.score, rows, unpadded))), list(map(self.raw_score, rows, unpadded))
        raw_rewards = None if None in raw else torch.tensor(raw)
        groups = rewards.view(-1, self.samples)
        advantages = ((groups - groups.mean(1, keepdim=True)) / self.deviation(groups)).flatten()
        self.run.rollout(
            rows,
            prompts,
            completions,
            rewards,
            advantages,
            completion_mask=mask,
            sampled_mask=sampled,
            logprobs=logprobs,
            raw_rewards=raw_rewards,
        )
        return Batch(ids, mask, sampled, rewards if raw_rewards is None else raw_rewards, rewards, advantages)

    def _logprobs(self, model: Any, batch: Batch) -> Any:
        logits = model(batch.ids, self.attention_mask(batch), use_cache=False).logits[:, -self.length - 1 : -1]
        return logits.log_softmax(-1).gather(2, batch.ids[:, -self.length :, None])[..., 0]

    def _step(self, drawn: Batch) -> None:
        batch = Batch(*(values[self.kept(drawn)] for values in drawn))
        logprobs, mask, reference = self._logprobs(self.model, batch), self.loss_mask(batch), None
        losses = -batch.advantages[:, None] * logprobs
        if self.kl_beta:
            reference = self._logprobs(self.parts["reference"], batch)
            losses = losses + self.kl_beta * ((reference - logprobs).expm1() - (reference - logprobs))
        self.run.micro_batch(batch.ids, self.attention_mask(batch), mask, logprobs, ref_logprobs=reference)
        self.optimizer.zero_grad()
        (losses * mask / self.denominator(batch, drawn)).sum().backward()
        self.run.gradient()
        self.optimizer.step()
        self.scheduler.step()
