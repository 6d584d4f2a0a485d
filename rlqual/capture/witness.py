"""Calls the witness for one worker when it is due, and saves what it finds."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from rlqual.capture.probes import StepProbe
from rlqual.capture.tensors import dtype_name, unwrap_model, whole
from rlqual.evidence.arrays import RowGradients
from rlqual.evidence.codec import write_arrays, write_record
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.records import Decode, Export, Rollout
from rlqual.witness.attendance import SMALL_MODEL, Attendance
from rlqual.witness.gradients import Subject, trainer_temperature, witness_rows
from rlqual.witness.plain import PlainModel
from rlqual.witness.samples import NOISE_SEQUENCES, largest_gap, score, witness_samples


class Witnessing:
    def __init__(
        self, folder: WorkerFolder, declared: Declaration, model: nn.Module, unsharded: Callable[[], nn.Module] | None
    ) -> None:
        self._folder, self.declared, self._model = folder, declared, model
        self._unsharded = unsharded  # gives a sharded model's live weights, whole
        self._initial_weights: dict[str, Tensor] | None = None
        self._versions: dict[int, dict[str, Tensor]] = {}  # that a lagging sampler may still claim
        self._initial_scores: list[list[float]] = []
        self.attendance = Attendance(small_model=sum(weight.numel() for weight in model.parameters()) < SMALL_MODEL)

    def keep_initial_weights(self) -> None:
        if self.declared.objective.kl_beta or self.attendance.small_model:
            self._initial_weights = self._versions[0] = self._copy_weights()

    def keep_version(self, rollout: Rollout) -> None:
        if self.declared.sampling.lag and rollout.after_update not in self._versions:
            self._versions[rollout.after_update] = self._copy_weights()
        self._versions = {
            version: kept for version, kept in self._versions.items() if version >= rollout.policy_version
        }

    def keep_initial_scores(self, heldout: Mapping[str, list[int]]) -> None:
        """So that an export which equals the initial model can be told as such."""
        prompts = [tokens for _, tokens in sorted(heldout.items())][:NOISE_SEQUENCES]
        self._initial_scores = score(self._plain("float32"), [(tokens, 1) for tokens in prompts])

    def rollout(self, rollout: Rollout, dtype: str | None) -> None:
        samples = rollout.samples[:: self.attendance.sample_stride(len(rollout.samples))]
        initial = self._initial_weights if rollout.after_update or self._initial_weights is None else {}
        older = self._versions.get(rollout.policy_version) if rollout.policy_version != rollout.after_update else None
        sampled_in = rollout.sampler.settings.get("sampling.dtype") if rollout.sampler else None
        witnessed = witness_samples(self._plain(dtype), samples, self.declared, initial, older, sampled_in)
        write_record(self._folder.record("witness-rollout", rollout.index), witnessed)

    def update(self, index: int, subjects: Sequence[Subject], probe: StepProbe, dtype: str | None) -> None:
        columns, coordinates = probe.witnessed()
        witnessed, gradients = witness_rows(self._plain(dtype), subjects, self.declared, coordinates)
        if gradients is not None:
            write_arrays(self._folder.arrays("witness-update", index), RowGradients(columns, *gradients))
        write_record(self._folder.record("witness-update", index), witnessed)

    def temperature(self, subjects: Sequence[Subject], dtype: str | None) -> float | None:
        return trainer_temperature(self._plain(dtype), subjects, self.declared)

    def export(self, reloaded: nn.Module | None, decodes: Sequence[Decode]) -> None:
        live = self._plain("float32")
        if reloaded is None:
            return
        reloaded = unwrap_model(reloaded)
        stored = min(
            (w.dtype for w in reloaded.parameters() if w.is_floating_point()), key=lambda dtype: dtype.itemsize
        )
        ordered = sorted(decodes, key=lambda decode: decode.prompt_id)
        sequences = [(decode.prompt_tokens + decode.tokens, 1) for decode in ordered]
        scores = score(live, sequences)
        rounded = score(PlainModel(live.model, dtype_name(stored)), sequences[:NOISE_SEQUENCES], noisy=True)
        again = score(PlainModel(reloaded, "float32"), sequences)
        export = Export(dtype_name(stored), largest_gap(scores, rounded), scores, again, self._initial_scores)
        write_record(self._folder.record("export"), export)

    def _copy_weights(self) -> dict[str, Tensor]:
        trainable = ((name, weight) for name, weight in self._model.named_parameters() if weight.requires_grad)
        return {name: whole(weight).to("cpu", copy=True) for name, weight in trainable}

    def _plain(self, dtype: str | None) -> PlainModel:
        return PlainModel(self._unsharded() if self._unsharded else self._model, dtype)
