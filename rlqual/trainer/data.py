"""The order of prompts, and the seeds of the samples' random streams."""

import functools
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from rlqual.trainer.worker import Worker


class DataOrder:
    """Epoch after epoch of the training prompts. The cursor is its whole state."""

    def __init__(self, prompt_ids: Sequence[str], shuffle: bool, seed: int) -> None:
        self.prompt_ids = tuple(prompt_ids)
        self.shuffle = shuffle
        self.seed = seed
        self.cursor = 0  # prompts drawn, over all epochs

    def take(self, count: int) -> list[tuple[str, int]]:
        """The next prompt ids, each with its epoch."""
        size = len(self.prompt_ids)
        taken = []
        for epoch, place in (divmod(drawn, size) for drawn in range(self.cursor, self.cursor + count)):
            taken.append((self.prompt_ids[_shuffled(size, self.seed, epoch)[place] if self.shuffle else place], epoch))
        self.cursor += count
        return taken


def stream_seeds(worker: "Worker", count: int) -> list[int]:
    """For a whole rollout, and the same on every worker, so a sample does not depend on who draws it."""
    return torch.randint(2**53, (count,), generator=worker.generator).tolist()


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(size), size)
