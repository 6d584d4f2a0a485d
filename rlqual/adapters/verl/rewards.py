"""Scores again in the job's own reward workers, from what verl handed them the first time."""

import copy
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import ray
import torch
from tensordict import TensorDict

from rlqual.adapters.verl import taps
from rlqual.capture.rewards import Candidate, Scorer, Scores
from rlqual.errors import theirs
from rlqual.evidence.trajectories import Trajectory


class Rewards(Scorer):
    def __init__(self, name: str, workers: list[Any], tokenizer: Any) -> None:
        self.functions: Mapping[str, Any] = {name: None}
        self.tokenizer, self._workers = tokenizer, workers
        self.keys: dict[tuple[int, int], str] = {}  # by rollout and sample

    def row(self, rollout: int, sample: Trajectory) -> Any:
        row = self._given(rollout, sample).non_tensor_batch
        truth = {"ground_truth": row["reward_model"][-1].get("ground_truth")} if "reward_model" in row else {}
        return {"prompt": list(row["raw_prompt"][-1]), **truth}

    def score(self, name: str, candidates: Sequence[Candidate]) -> Scores:
        asked = [
            worker.compute_score.remote(self._as_given(one)) for worker, one in zip(cycle(self._workers), candidates)
        ]
        return [theirs(float, result["reward_score"]) for result in theirs(ray.get, asked)]

    def combine(self, candidate: Candidate, scores: Scores) -> tuple[float | None, float | None]:
        return scores[0], scores[0]

    def _given(self, rollout: int, sample: Trajectory) -> Any:
        return taps.collect(f"scored-{self.keys[rollout, sample.id]}")

    def _as_given(self, candidate: Candidate) -> Any:
        data = self._given(candidate.rollout, candidate.sample)
        data.meta_info[taps.AGAIN] = True
        if "ground_truth" in candidate.changes:
            data.non_tensor_batch["reward_model"][-1] = copy.copy(data.non_tensor_batch["reward_model"][-1]) | dict(
                candidate.changes
            )
        prompts, responses = data.batch["prompts"], torch.tensor([candidate.tokens], dtype=torch.long)
        if not torch.equal(responses, data.batch["responses"]):
            ids = torch.cat([prompts, responses], 1)
            layout = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(ids.shape[1])[None]}
            data.batch = TensorDict({"prompts": prompts, "responses": responses, "input_ids": ids, **layout}, 1)
            data.non_tensor_batch["response_len"][-1] = len(candidate.tokens)
        return data
