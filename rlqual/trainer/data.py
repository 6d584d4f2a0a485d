"""The order of prompts."""

import functools
import random
from collections.abc import Sequence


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
        for drawn in range(self.cursor, self.cursor + count):
            epoch, place = divmod(drawn, size)
            if self.shuffle:
                place = _shuffled(size, self.seed, epoch)[place]
            taken.append((self.prompt_ids[place], epoch))
        self.cursor += count
        return taken


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(size), size)
