"""How a PyTorch training loop is qualified by `rlqual check`. See docs/recorder.md.

`start`, `Run` and `RecorderError` are the public names; the modules beside this one may change in any release.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlqual.capture import SESSION_VARIABLE
from rlqual.errors import RecorderError
from rlqual.recorder.run import Run

if TYPE_CHECKING:
    from torch import nn

    from rlqual.recorder.rewards import Reward

__all__ = ["RecorderError", "Run", "start"]


def start(
    model: "nn.Module",
    optimizer: Any,
    scheduler: Any = None,
    *,
    rows: Sequence[Any] | None = None,
    encode: Callable[[Any], Any] | None = None,
    reward: "Reward | Mapping[str, Reward] | None" = None,
    heldout: Sequence[Any] | None = None,
    declared: Mapping[str, Any] | None = None,
    export: "Callable[[Any], nn.Module] | None" = None,
    tokenizer: Any = None,
) -> Run:
    """Call it once the initial weights are loaded, before any checkpoint is. Outside a check it does nothing.

    `rows` and `heldout` are the training and held-out rows, `encode(row)` gives a prompt's token ids, and
    `reward(row, completion_ids)` scores one completion. `declared` says what the loop is meant to do, under keys such
    as `sampling.temperature`. `export(folder)` saves the model for use, and returns it as loaded again.
    """
    if SESSION_VARIABLE not in os.environ:
        return Run()
    from rlqual.recorder.loop import Loop, RecordedRun

    return RecordedRun(
        model, optimizer, scheduler, Loop(rows, encode, reward, heldout, export, tokenizer), declared or {}
    )
