"""The calls that a loop makes. Here they do nothing, as they must outside a check."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

Own = TypeVar("Own")


class Run:
    """Every process makes the same calls in the same order. Numbers may be tensors, arrays or lists."""

    checking = False  # True under a check, when a loop should keep its own checkpoints and trackers quiet

    def resume_from(self, own: Own) -> Own | Path | None:
        """The checkpoint folder to load, or None to start afresh. Outside a check, `own`."""
        return own

    def ready(
        self,
        updates_done: int = 0,
        *,
        reference: Any = None,
        state: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        """After any checkpoint is loaded. `state` names what else a resume must bring back, such as a data cursor."""

    def sampling(self, model: Any) -> AbstractContextManager[object]:
        """Generate inside this; `model` is the one that samples."""
        return nullcontext()

    def rollout(
        self,
        rows: Sequence[Any],
        prompts: Any,
        completions: Any,
        rewards: Any,
        advantages: Any = None,
        *,
        prompt_mask: Any = None,
        completion_mask: Any = None,
        sampled_mask: Any = None,
        raw_rewards: Any = None,
        logprobs: Any = None,
        finish: Any = None,
        groups: Any = None,
        policy_version: int | None = None,
    ) -> None:
        """This process's completions, once they are scored. Each argument has one entry per completion."""

    def micro_batch(
        self,
        input_ids: Any,
        attention_mask: Any,
        loss_mask: Any,
        logprobs: Any,
        *,
        position_ids: Any = None,
        advantages: Any = None,
        old_logprobs: Any = None,
        ref_logprobs: Any = None,
    ) -> None:
        """Before `backward`. Per-token values cover the last columns of `input_ids`, each that of its own token."""

    def gradient(self) -> None:
        """When the gradient is accumulated, reduced and unscaled, and not yet clipped."""

    def end_update(self, save: Callable[[Path], object]) -> None:
        """After the optimizer and the scheduler have stepped.

        A check calls `save(folder)` when it wants a checkpoint, and ends the process here when it has seen enough.
        """
