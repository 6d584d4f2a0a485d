"""Calls the witness for one worker when it is due, and saves what it finds. All workers decide alike."""

import math
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from rlqual.capture.probes import StepProbe
from rlqual.capture.start import StartRecord
from rlqual.capture.tensors import dtype_name, from_every_rank, unwrap_model, whole
from rlqual.evidence.arrays import Probes, RowGradients
from rlqual.evidence.codec import write_arrays, write_record
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.records import Decode, Export, Rollout
from rlqual.evidence.trajectories import Trajectory
from rlqual.witness.gradients import TrainedUpdate, trainer_temperature, witness_rows
from rlqual.witness.plain import PlainModel
from rlqual.witness.samples import NOISE_SEQUENCES, largest_gap, score_whole, witness_samples

SMALL_MODEL = 5_000_000  # parameters; below this the witness is cheap, and attends more
SMALL_MODEL_VISITS = 3
SAMPLES_OF_A_SMALL_MODEL, SAMPLES_OF_A_LARGE_MODEL = 16, 6  # of one rollout on one worker


class Witness:
    def __init__(
        self,
        folder: WorkerFolder,
        start: StartRecord,
        model: nn.Module,
        unsharded: Callable[[], nn.Module] | None,  # gives a sharded model's live weights, whole
        phase: str | None,  # None: it only scores the export
    ) -> None:
        self._folder, self._start, self._model, self._unsharded = folder, start, model, unsharded
        self._is_small = sum(weight.numel() for weight in model.parameters()) < SMALL_MODEL
        # The other phases are held to equal the continuous one, if the stack repeats itself.
        self._sees_rollouts = phase == "continuous"
        self._sees_updates = self._sees_rollouts or (phase == "resume" and not start.declared.deterministic)
        self._had_signal = self._weights_moved = False
        self._occasions: set[object] = set()
        self._drawn_after: dict[int, int] = {}  # the updates done, by rollout
        self._waiting: list[tuple[Rollout, Sequence[Trajectory]]] = []
        self._initial_weights: dict[str, Tensor] | None = None
        self._versions: dict[int, dict[str, Tensor]] = {}  # that a lagging sampler may still claim
        self._initial_scores: list[list[float]] = []
        if self._sees_rollouts and (start.declared.objective.kl_beta or self._is_small):
            self._initial_weights = self._versions[0] = self._copy_weights()

    def keep_initial_scores(self, heldout: Mapping[str, list[int]]) -> None:
        """So that an export which equals the initial model can be told as such."""
        prompts = [tokens for _, tokens in sorted(heldout.items())][:NOISE_SEQUENCES]
        self._initial_scores = score_whole(self._plain("float32"), prompts)

    def note_rollout(self, rollout: Rollout, samples: Sequence[Trajectory]) -> None:
        """Due are the first, and the first after the weights have moved."""
        self._drawn_after[rollout.index] = rollout.after_update
        if not self._sees_rollouts:
            return
        if self._start.declared.sampling.lag and rollout.after_update not in self._versions:
            self._versions[rollout.after_update] = self._copy_weights()
        self._versions = {number: kept for number, kept in self._versions.items() if number >= rollout.policy_version}
        if self._is_due(rollout.index, ("rollout", self._weights_moved)):
            most = SAMPLES_OF_A_SMALL_MODEL if self._is_small else SAMPLES_OF_A_LARGE_MODEL
            self._waiting.append((rollout, samples[:: math.ceil(len(samples) / most) or 1]))

    def note_step(self, probes: Probes) -> None:
        changed = bool((probes.weight_before != probes.weight_after).any())
        self._weights_moved |= changed and self._had_signal  # decay alone hardly moves them

    def rollouts(self, trained: TrainedUpdate, dtype: str | None) -> None:
        """The weights are still those of the rollout, and by now the loss has shown its precision and temperature."""
        if self._start.is_open("sampling.temperature"):
            declared = self._start.declared
            fitted = from_every_rank(trainer_temperature(self._plain(dtype), trained, declared))
            self._start.infer({"sampling.temperature": next(filter(None, fitted), declared.sampling.temperature)})
        while self._waiting:
            rollout, samples = self._waiting.pop(0)
            initial = self._initial_weights if rollout.after_update or self._initial_weights is None else {}
            lags = rollout.policy_version != rollout.after_update
            older = self._versions.get(rollout.policy_version) if lags else None
            sampled_in = rollout.sampler.settings.get("sampling.dtype") if rollout.sampler else None
            witnessed = witness_samples(self._plain(dtype), samples, self._start.declared, initial, older, sampled_in)
            write_record(self._folder.record("witness-rollout", rollout.index), witnessed)

    def update(self, index: int, trained: TrainedUpdate, probe: StepProbe, dtype: str | None) -> None:
        """Due are the first with signal; the first such after the weights have moved; and the first off-policy one."""
        is_stale = any(self._drawn_after.get(one.rollout, index) < index - 1 for one in trained.segments)
        by_rank = from_every_rank((trained.has_signal, is_stale, self._weights_moved))
        has_signal, is_stale, self._weights_moved = map(any, zip(*by_rank, strict=True))
        self._had_signal |= has_signal
        occasions = {"signal": True, "moved": self._weights_moved, "off-policy": self._weights_moved and is_stale}
        met = [occasion for occasion, holds in occasions.items() if holds and has_signal]
        if not (self._sees_updates and self._is_due(index, *met)):
            return
        columns, coordinates = probe.witnessed()
        witnessed, gradients = witness_rows(self._plain(dtype), trained, self._start.declared, coordinates)
        if gradients is not None:
            write_arrays(self._folder.arrays("witness-gradients", index), vars(RowGradients(columns, *gradients)))
        write_record(self._folder.record("witness-update", index), witnessed)

    def export(self, reloaded: nn.Module | None, decodes: Sequence[Decode]) -> None:
        live = self._plain("float32")
        if reloaded is None:
            return
        reloaded = unwrap_model(reloaded)
        stored = min(
            (w.dtype for w in reloaded.parameters() if w.is_floating_point()), key=lambda dtype: dtype.itemsize
        )
        ordered = sorted(decodes, key=lambda decode: decode.prompt_id)
        sequences = [decode.prompt_tokens + decode.tokens for decode in ordered]
        scores = score_whole(live, sequences)
        rounded = score_whole(PlainModel(live.model, dtype_name(stored)), sequences[:NOISE_SEQUENCES], noisy=True)
        again = score_whole(PlainModel(reloaded, "float32"), sequences)
        export = Export(dtype_name(stored), largest_gap(scores, rounded), scores, again, self._initial_scores)
        write_record(self._folder.record("export"), export)

    def _is_due(self, index: int, *occasions: object) -> bool:
        is_first = not self._occasions.issuperset(occasions)
        self._occasions.update(occasions)
        return is_first or (self._is_small and index <= SMALL_MODEL_VISITS)

    def _copy_weights(self) -> dict[str, Tensor]:
        trainable = ((name, weight) for name, weight in self._model.named_parameters() if weight.requires_grad)
        return {name: whole(weight).to("cpu", copy=True) for name, weight in trainable}

    def _plain(self, dtype: str | None) -> PlainModel:
        return PlainModel(self._unsharded() if self._unsharded else self._model, dtype)
