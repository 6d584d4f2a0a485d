"""What every backward pass of an update gave, over all workers, beside the gradient that the workers ended with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rlqual.evidence import Floats, Integers, Step


@dataclass(frozen=True)
class Accumulation:
    passes: Floats  # [pass, column]
    ranks: Integers  # [pass]
    of_row: Integers  # [row]: its pass, or -1
    final: Floats  # [rank, column]
    columns: Integers  # into the update's probes
    tensor_of_column: Integers

    @classmethod
    def of(cls, step: Step) -> "Accumulation | None":
        """None where passes were not recorded."""
        if not all(step.index in worker.passes and step.index in worker.probes for worker in step.workers):
            return None
        shares = [worker.passes[step.index] for worker in step.workers]
        columns, counts = shares[0].columns, [len(share.gradients) for share in shares]
        if not len(columns) or not all(np.array_equal(share.columns, columns) for share in shares):
            return None
        of_row = []
        for share, segments, first in zip(shares, step.segments_by_rank, np.cumsum([0, *counts]), strict=False):
            own = share.of_micro_batch[[segment.micro_batch for segment in segments]]
            of_row.append(np.where(own < 0, -1, own + first))
        return cls(
            np.concatenate([share.gradients for share in shares], dtype=float),
            np.repeat(np.arange(len(shares)), counts),
            np.concatenate(of_row),
            np.array([worker.probes[step.index].gradient[columns] for worker in step.workers], dtype=float),
            columns,
            step.workers[0].probes[step.index].tensor[columns],
        )

    @cached_property
    def seen(self) -> NDArray[np.bool_]:  # [column]
        """Not those of a tensor that got its gradient by no backward pass, as from a kernel that writes it itself."""
        in_a_pass, at_the_end = (self.by_tensor(abs(side).sum(axis=0)) > 0 for side in (self.passes, self.final))
        return np.asarray((in_a_pass | ~at_the_end)[self.tensor_of_column])

    @cached_property
    def total(self) -> Floats:  # [column]
        return np.asarray(self.passes.sum(axis=0))

    @cached_property
    def factor(self) -> float:
        """By which the sum was scaled afterwards, as in a mean over workers."""
        return float(self.final[0] @ self.total / (self.total @ self.total)) if self.total.any() else 1.0

    def by_tensor(self, values: Floats) -> Floats:
        return np.bincount(self.tensor_of_column, weights=values).astype(float)
