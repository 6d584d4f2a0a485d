"""Finding the prompts that a source gives several answers, in 16 bytes a row."""

from array import array

from rlqual.packets.rows import prompt_key
from rlqual.packets.selection import Candidate, untyped


class Repeats:
    def __init__(self) -> None:
        self._prompts, self._answers = array("q"), array("q")

    def add(self, candidate: Candidate) -> None:
        self._prompts.append(key(candidate))
        self._answers.append(hash(untyped(candidate.answer)))

    def disputed(self) -> set[int]:
        import numpy as np

        order = np.argsort(self._prompts)
        prompts, answers = np.asarray(self._prompts)[order], np.asarray(self._answers)[order]
        return set(prompts[1:][(prompts[1:] == prompts[:-1]) & (answers[1:] != answers[:-1])].tolist())


def key(candidate: Candidate) -> int:
    return hash(prompt_key(candidate.prompt))
