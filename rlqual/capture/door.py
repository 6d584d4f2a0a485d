"""The one door by which the built-in trainer, an adapter or a recorder loop writes a worker's evidence of one phase."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from rlqual.capture import readback
from rlqual.capture.digests import combine, fingerprints, sha256s
from rlqual.capture.ledger import Ledger
from rlqual.capture.micro_batch import ForwardWatch, MicroBatch
from rlqual.capture.probes import EMBEDDING_ROWS, StepProbe
from rlqual.capture.prompts import undisturbed_generators
from rlqual.capture.start import StartRecord
from rlqual.capture.state import LiveState
from rlqual.capture.tensors import from_every_rank, rank_and_world_size, unwrap_model, unwrap_optimizer
from rlqual.capture.witness import Witness
from rlqual.evidence import records
from rlqual.evidence.codec import write_arrays, write_record
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.files import sha256_file
from rlqual.witness.gradients import TrainedUpdate
from rlqual.witness.plain import RandomState
from rlqual.witness.rewards import Rescore, witness_rewards


class Capture:
    """Make it when the initial weights are loaded, before any checkpoint is. Every rank makes the same calls."""

    def __init__(
        self,
        phase_folder: Path,
        phase: str,
        declared: Declaration,
        model: nn.Module,
        *,
        inputs: records.Inputs,
        heldout: Mapping[str, list[int]] | None = None,
        encode: Callable[[Any], list[int]] | None = None,  # a row's prompt, by other means than the trainer's
        tokenizer: Any = None,  # to show the samples in reports
        replay: bool = True,
        rescore: Rescore | None = None,
        witness_model: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.updates_done = 0
        self.seconds = 0.0  # in this phase's updates, without the witness
        self.rank, self.world_size = rank_and_world_size()
        self.model = unwrap_model(model)
        self.ledger = Ledger(phase_folder, phase_folder.with_name("split") if phase == "resume" else None)
        self._folder = WorkerFolder.of(phase_folder, self.rank)
        self._initial_digests = sha256s(self.model.named_parameters())
        self._initial_fingerprints = fingerprints(self.model.named_parameters())
        inputs = replace(inputs, hashes=inputs.hashes | {"weights": combine(self._initial_digests)})
        self.start = StartRecord(self._folder.record("start"), declared, inputs)
        self._encode, self._tokenizer = encode, tokenizer
        self._rescore = rescore if replay and not declared.reward.random else None
        self._witness = Witness(self._folder, self.start, self.model, witness_model, phase if replay else None)
        if phase == "resume" and heldout:
            self._witness.keep_initial_scores(heldout)
        self._forward = ForwardWatch(self.model)
        self._samples: dict[int, Sequence[Trajectory]] = {}
        self._passes: list[tuple[MicroBatch, RandomState | None, bool | None]] = []
        self._probe: StepProbe | None = None
        self._decodes: list[records.Decode] = []
        self._clock = time.monotonic()

    @property
    def declared(self) -> Declaration:
        return self.start.declared

    def ready(
        self,
        updates_done: int,
        optimizer: Any,
        scheduler: Any = None,
        *,
        reference: nn.Module | None = None,
        settings: Mapping[str, Any] | None = None,
        state: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        """After any restore, and before the first rollout."""
        self.updates_done = updates_done
        live = self._live = LiveState(self.model, unwrap_optimizer(optimizer), scheduler, reference, state)
        self._step_hook = live.optimizer.register_step_pre_hook(lambda *_: self._before_step())
        now = fingerprints(self.model.named_parameters())
        digests = self._initial_digests if now == self._initial_fingerprints else None
        self.start.save(
            process=readback.this_process(),
            world_size=self.world_size,
            device=readback.device_name(self.model),
            settings=dict(settings or {}) | readback.live_settings(self.model, live.optimizer),
            state=live.read(updates_done, in_full=True, weights=digests),
            fingerprints=now,
        )
        self._clock = time.monotonic()

    def rollout(
        self,
        samples: Sequence[Trajectory],
        sampler: records.SamplerReport | None,
        *,
        rows: Mapping[str, Any] | None = None,  # the samples' own, by prompt id, for `encode`
        index: int | None = None,  # None: the next
        policy_version: int | None = None,
    ) -> None:
        """This rank's samples, once their rewards and advantages are known."""
        index = index or self.ledger.last_rollout + 1
        if self._encode and rows is not None:
            with undisturbed_generators():
                encoded = {name: self._encode(row) for name, row in rows.items()}
            self.start.add_prompts({name: ids for own in from_every_rank(encoded) for name, ids in own.items()})
        self.start.add_rows(sample.prompt_id for sample in samples)
        version = self.updates_done if policy_version is None else policy_version
        rollout = records.Rollout(index, self.updates_done, version, sampler)
        samples = self._samples[index] = self._with_text(index, samples)
        write_record(self._folder.record("trajectories", index), samples)
        write_record(self._folder.record("rollout", index), rollout)
        self.ledger.add(index, samples, self.rank)
        self._forward.take()
        with self._witnessing():
            self._witness.note_rollout(rollout, samples)

    def micro_batch(self, batch: MicroBatch) -> None:
        """Between the forward and the backward pass."""
        self._passes.append((batch, *self._forward.take()))

    def gradient(self) -> None:
        """When the gradient is accumulated and reduced, and not yet clipped."""
        self._segments = self._identified_segments()
        if self.start.is_open("model.dropout") and any(from_every_rank(any(drew for _, _, drew in self._passes))):
            self.start.infer({"model.dropout": True})
        draws = [
            batch.draw(rng_state) if drew and rng_state and self.declared.model.dropout else None
            for batch, rng_state, drew in self._passes
        ]
        trained = TrainedUpdate(self._segments, self.ledger.sample_of, draws)
        with self._witnessing():
            self._witness.rollouts(trained, self._dtype)
        self._probe = StepProbe(self.model, self._live.optimizer, _tokens_in_use(self._segments))
        with self._witnessing():
            self._witness.update(self.updates_done + 1, trained, self._probe, self._dtype)

    def end_update(self) -> None:
        """After the optimizer and the scheduler have stepped."""
        if self._probe is None:
            raise RuntimeError("call gradient() after the last backward pass and before clipping, in every update")
        self.updates_done += 1
        tensors, probes = self._probe.after_step()
        self._witness.note_step(probes)
        dropout = [active for _, _, active in self._passes if active is not None]
        update = records.Update(
            index=self.updates_done,
            tensors=tensors,
            optimizer=readback.optimizer_name(self._live.optimizer),
            optimizer_steps=self._probe.steps,
            dropout_active=any(dropout) if dropout else None,
            forward_dtype=self._forward.dtype,
            state=self._live.read(self.updates_done, in_full=False),
            seconds=time.monotonic() - self._clock,
        )
        write_arrays(self._folder.arrays("probes", update.index), vars(probes))
        write_record(self._folder.record("segments", update.index), self._segments)
        write_record(self._folder.record("update", update.index), update)
        self.seconds += update.seconds
        self._passes, self._probe, self._clock = [], None, time.monotonic()

    def checkpoint_saved(self) -> None:
        state = self._live.read(self.updates_done, in_full=True)
        write_record(self._folder.record("checkpoint"), records.Checkpoint(state))

    def heldout(self, decodes: Sequence[records.Decode]) -> None:
        """The greedy decodes of the held-out prompts; rank 0 has them all."""
        self._decodes = list(decodes)
        write_record(self._folder.record("heldout"), records.Heldout(self._decodes))

    def export(self, reloaded: nn.Module | None) -> None:
        """The model as saved for use and loaded again; None on the other ranks than 0."""
        with self._witnessing():
            self._witness.export(reloaded, self._decodes)

    def evaluation(self, when: str, rewards: Mapping[str, Sequence[float | None]]) -> None:
        evaluation = records.Evaluation({prompt: list(values) for prompt, values in rewards.items()})
        write_record(self._folder.record(f"evaluation-{when}"), evaluation)
        self._clock = time.monotonic()

    def finish(self, usage: Mapping[str, float] | None = None) -> None:
        was_saved = self._folder.record("checkpoint").exists()
        state = None if was_saved else self._live.read(self.updates_done, in_full=True)
        if self._rescore is not None:
            write_record(self._folder.record("witness-rewards"), witness_rewards(self._rescore, self._samples))
        self._forward.close()
        self._step_hook.remove()
        files = {path.name: sha256_file(path) for path in sorted(self._folder.path.glob("[a-z]*"))}
        usage = {**(usage or {}), **readback.peak_memory(self.model)}
        write_record(self._folder.record("done"), records.Done(files, state, usage))

    @property
    def _dtype(self) -> str | None:
        return self.declared.model.dtype or self._forward.dtype

    def _with_text(self, index: int, samples: Sequence[Trajectory]) -> list[Trajectory]:
        if self._tokenizer is None:
            return list(samples)
        decode = self._tokenizer.decode
        in_use = {token for sample in samples for token in np.unique(sample.completion).tolist()}
        write_record(self._folder.record("pieces", index), {str(token): decode([token]) for token in sorted(in_use)})
        return [
            replace(
                sample,
                text=decode(sample.completion.tolist(), skip_special_tokens=True),
                prompt_text=decode(sample.prompt.tolist()),
            )
            for sample in samples
        ]

    def _identified_segments(self) -> list[Segment]:
        batches = [batch for batch, _, _ in self._passes]
        segments = [segment for number, batch in enumerate(batches) for segment in batch.segments(number)]
        if not any(from_every_rank(any(batch.samples is None for batch in batches))):
            return segments
        packed = any(batch.is_packed for batch in batches)
        return self.ledger.identify(segments, packed, self.declared.objective.mask_truncated)

    def _before_step(self) -> None:
        if self._probe is not None:
            self._probe.before_step()

    @contextmanager
    def _witnessing(self) -> Iterator[None]:
        """The witness's own forward passes and time are not the trainer's."""
        started, self._forward.paused = time.monotonic(), True
        try:
            yield
        finally:
            self._forward.paused = False
            self._clock += time.monotonic() - started


def _tokens_in_use(segments: Sequence[Segment]) -> list[int]:
    """A few from each rank of those that predict a trained token, as only their embeddings get a gradient."""
    inputs = [one.tokens[one.trained[(one.trained > 0) & (one.trained <= len(one.tokens))] - 1] for one in segments]
    used = np.unique(np.concatenate(inputs)).tolist() if inputs else []
    return sorted(set().union(*from_every_rank(used[:: len(used) // EMBEDDING_ROWS + 1])))
