"""Chooses the rollouts and updates that replay will look at, and takes their snapshots. All workers decide alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlqual.capture import REPLAY_TOKENS
from rlqual.capture.micro_batch import ForwardWatch
from rlqual.capture.snapshots import MOST_VERSIONS, Snapshots
from rlqual.evidence.arrays import Probes
from rlqual.evidence.codec import write_record
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.records import ReplayOrder, Rollout
from rlqual.evidence.snapshots import DropoutDraw
from rlqual.replay import SMALL_MODEL
from rlqual.tensors.ranks import from_every_rank
from rlqual.tensors.shards import TensorSource

SMALL_MODEL_VISITS = 3
_ALWAYS = {"signal", "moved"}  # the occasions that get a snapshot, however many there are


@dataclass(frozen=True)
class ReplayRequest:
    snapshots: Path
    tokens: int = REPLAY_TOKENS
    own_model: str = ""  # a reason to run the trainer's own model, whatever it is


class ReplayPlan:
    def __init__(self, folder: WorkerFolder, request: ReplayRequest, source: TensorSource, is_resume: bool) -> None:
        self.snapshots = Snapshots(request.snapshots, source, request.own_model)
        self._folder, self._tokens, self._is_resume = folder, request.tokens, is_resume
        self._is_small = sum(weight.numel() for weight in source.weights().values()) < SMALL_MODEL
        self._had_signal = self._weights_moved = False
        self._met: set[str] = set()
        self._drawn_after: dict[int, int] = {}  # the updates done, by rollout
        self._waiting: list[Rollout] = []
        self._rollouts: list[int] = []
        self._updates: list[int] = []

    def note_rollout(self, rollout: Rollout) -> None:
        self._drawn_after[rollout.index] = rollout.after_update
        if not self._is_resume:
            self._waiting.append(rollout)

    def note_step(self, probes: Probes) -> None:
        changed = bool((probes.weight_before != probes.weight_after).any())
        self._weights_moved |= changed and self._had_signal  # decay alone hardly moves them

    def update(
        self,
        index: int,
        has_signal: bool,
        rollouts: set[int],
        draws: Sequence[DropoutDraw | None],
        declared: Declaration,
        forward: ForwardWatch,
    ) -> None:
        """Before its step, when the weights are also still those of the rollouts since the last one."""
        is_stale = any(self._drawn_after.get(rollout, index) < index - 1 for rollout in rollouts)
        by_rank = from_every_rank((has_signal, is_stale, self._weights_moved))
        has_signal, is_stale, self._weights_moved = map(any, zip(*by_rank, strict=True))
        self._had_signal |= has_signal
        snapshots, is_first = self.snapshots, not self.snapshots.versions

        def take() -> None:
            snapshots.take(index - 1, declared.model.dtype or forward.dtype, forward.autocast)

        if is_first:
            take()
        moved = self._weights_moved and not self._is_resume
        occasions = {
            "signal": has_signal,
            "moved": has_signal and moved,
            "off-policy": has_signal and moved and is_stale,
        }
        if self._is_due(index, index - 1, {name for name, holds in occasions.items() if holds}) or (
            is_first and self._is_resume
        ):
            take()
            self._updates.append(index)
        if is_first or index in self._updates:  # the first shows a temperature that was not declared
            snapshots.keep_draws(index, draws)
        for rollout in self._waiting:
            claims = set(from_every_rank(rollout.policy_version)) - {index - 1, *snapshots.versions}
            occasion = "a rollout after a move" if moved else "a rollout"
            if not (claims and declared.sampling.lag) and self._is_due(rollout.index, index - 1, {occasion}):
                take()
                self._rollouts.append(rollout.index)
        self._waiting = []
        found = snapshots.files, snapshots.own_model, snapshots.foreign
        order = ReplayOrder(snapshots.versions, self._rollouts, self._updates, self._tokens, *found)
        write_record(self._folder.record("replay-order"), order)

    def _is_due(self, number: int, version: int, occasions: set[str]) -> bool:
        """The first of each kind is, while there is room for its weights. So are a small model's first few."""
        new, snapshots = occasions - self._met, self.snapshots
        has_room = version in snapshots.versions or snapshots.written + len(_ALWAYS - self._met) < MOST_VERSIONS
        is_due = bool(new & _ALWAYS or (new and (has_room or self._is_small)))
        is_due |= self._is_small and number <= SMALL_MODEL_VISITS and not self._is_resume
        if is_due:
            self._met |= occasions
        return is_due
