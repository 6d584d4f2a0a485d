"""The one door by which the built-in trainer, an adapter or a recorder loop writes a worker's evidence of one phase."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rlqual.capture import readback
from rlqual.capture.architecture import module_settings
from rlqual.capture.backward import BackwardWatch
from rlqual.capture.coordinates import Coordinates
from rlqual.capture.digests import combine, sha256s
from rlqual.capture.heldout import Heldout, narrowest_dtype
from rlqual.capture.ledger import Ledger
from rlqual.capture.merged import merged_weights
from rlqual.capture.micro_batch import Forward, ForwardWatch, MicroBatch
from rlqual.capture.probes import StepProbe, probe_reference, probed_weights
from rlqual.capture.prompts import undisturbed_generators
from rlqual.capture.replay_plan import ReplayPlan, ReplayRequest
from rlqual.capture.reward_probes import probe_rewards
from rlqual.capture.rewards import Scorer, replay_rewards
from rlqual.capture.start import StartRecord
from rlqual.capture.state import LiveState
from rlqual.capture.wrappers import unwrap_model, unwrap_optimizer
from rlqual.evidence import records
from rlqual.evidence.codec import read_record, write_arrays, write_record
from rlqual.evidence.declaration import BUILT_IN, Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.files import package_versions, sha256_file
from rlqual.reference.slopes import carries_signal
from rlqual.reference.tolerances import EPSILON
from rlqual.replay.own import replay_on_own_model
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.fsdp1 import Fsdp1Optimizer
from rlqual.tensors.ranks import from_every_rank, rank_and_world_size
from rlqual.tensors.shards import TensorSource, dtype_name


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
        replay: ReplayRequest | None = None,
        scorer: Scorer | None = None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.updates_done = 0
        self.seconds = 0.0  # in this phase's updates, without their snapshots
        self.rank, self.world_size = rank_and_world_size()
        self.model = unwrap_model(model)
        self.source = TensorSource(self.model)
        self.ledger = Ledger(phase_folder, phase_folder.with_name("split") if phase == "resume" else None)
        self._phase, self._folder = phase, WorkerFolder.of(phase_folder, self.rank)
        self._initial_digests = sha256s(self.source.weights())
        self._initial_fingerprints = fingerprints(self.source.weights())
        inputs = replace(inputs, hashes={"weights": combine(self._initial_digests)} | inputs.hashes)
        self.start = StartRecord(self._folder.record("start"), declared, inputs)
        self._encode, self._tokenizer, self._say = encode, tokenizer, say
        self.scorer = None if declared.reward.random else scorer
        self._request = replay
        self._plan: ReplayPlan | None = None
        self._forward, self._backward = ForwardWatch(self.model), BackwardWatch(self.model)
        self.runs_heldout = self.rank == 0 or self.source.is_sharded
        self._prompts = dict(heldout or {}) if self.runs_heldout else {}
        self._heldout = Heldout(
            self.source,
            lambda: self.declared.model.dtype or self._forward.dtype or self._earlier,
            declared.trainer == BUILT_IN,
        )
        earlier = WorkerFolder.of(phase_folder.with_name("continuous"), 0).record("update", 1)
        self._earlier = read_record(earlier, records.Update).forward_dtype if earlier.exists() else None
        if phase == "resume" and self._prompts:
            self._heldout.initial = self._heldout.scores(self._prompts).logprobs
        self._samples: dict[int, Sequence[Trajectory]] = {}
        self._passes: list[tuple[MicroBatch, Forward | None]] = []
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
        frozen = None if reference is None else TensorSource(unwrap_model(reference))
        optimizer = unwrap_optimizer(optimizer)
        if self.source.flattened:
            optimizer = Fsdp1Optimizer(optimizer, self.model, self.source.flattened)
        live = self._live = LiveState(self.source, optimizer, scheduler, frozen, state)
        self._step_hook = live.optimizer.register_step_pre_hook(self._before_step)
        now = fingerprints(self.source.weights())
        digests = self._initial_digests if now == self._initial_fingerprints else None
        self.start.save(
            process=readback.this_process(),
            world_size=self.world_size,
            device=readback.device_name(self.model),
            settings=dict(settings or {}) | readback.live_settings(self.source, live.optimizer),
            state=live.read(updates_done, in_full=True, weights=digests),
            fingerprints=now,
            python=sys.executable,
            packages=package_versions(),
        )
        if self._request:
            self._plan = ReplayPlan(self._folder, self._request, self.source, self._phase == "resume")
            self._say(self._plan.snapshots.require_room(self.declared.model.dtype))
            if self._phase == "resume":  # whose decodes will not be comparable
                self._save_scores()
        self.ledger.catch_up()
        self._choose_coordinates()
        self._clock = time.monotonic()

    def rollout(
        self,
        samples: Sequence[Trajectory],
        sampler: records.SamplerReport | None,
        *,
        rows: Mapping[str, Any] | None = None,  # the samples' own, by prompt id, for `encode`
        index: int | None = None,  # None: the next
        policy_version: int | None = None,
        flattened: bool = False,
    ) -> None:
        """This rank's samples, once their rewards and advantages are known."""
        index = index or self.ledger.last_rollout + 1
        if self._encode and rows is not None:
            with undisturbed_generators():
                encoded = {name: self._encode(row) for name, row in rows.items()}
            self.start.add_prompts({name: ids for own in from_every_rank(encoded) for name, ids in own.items()})
        self.start.add_rows(sample.prompt_id for sample in samples)
        version = self.updates_done if policy_version is None else policy_version
        merged = merged_weights(self.source, sampler) if sampler and sampler.probes else {}
        cast = self._as_sampler_holds(sampler)
        rollout = records.Rollout(index, self.updates_done, version, sampler, cast, flattened, merged)
        samples = self._with_text(index, samples)
        if not flattened:
            self._samples[index] = samples
        write_record(self._folder.record("trajectories", index), samples)
        write_record(self._folder.record("rollout", index), rollout)
        self.ledger.add(index, samples, self.rank)
        self._forward.take()
        is_under_way = any(from_every_rank(bool(self._passes or self._probe)))
        self.ledger.catch_up()
        if not is_under_way:
            self._choose_coordinates()
        if self._plan:
            self._plan.note_rollout(rollout)

    def micro_batch(self, batch: MicroBatch) -> None:
        """Between the forward and the backward pass."""
        self._passes.append((batch, self._forward.take()))
        self._backward.add(batch)
        if self._plan and not self._plan.snapshots.settings:
            self._plan.snapshots.settings = module_settings(self.model)

    def gradient(self, loss_scale: float | None = None) -> None:
        """When the gradient is accumulated and reduced, and not yet clipped."""
        index, batches = self.updates_done + 1, [batch for batch, _ in self._passes]
        self._backward_drew, self._loss_scale = self._backward.drew, loss_scale
        write_arrays(self._folder.arrays("passes", index), vars(self._backward.finish(batches, loss_scale or 1.0)))
        self._segments = self._identified_segments(batches)
        draws = [batch.draw(forward) if forward and forward.drew else None for batch, forward in self._passes]
        if self.start.is_open("model.dropout") and any(from_every_rank(any(draws))):
            self.start.infer({"model.dropout": True})
        probed = self._backward.coordinates.probed
        self._probe = StepProbe(self.source.weights(), self._live.optimizer, probed, loss_scale or 1.0)
        if self.declared.objective.reference_sync_every and self._live.reference:
            write_arrays(
                self._folder.arrays("reference", index), vars(probe_reference(self._live.reference, self.source))
            )
        if self._plan:
            started, segments = time.monotonic(), self._segments
            has_signal = any(carries_signal(one, self.ledger.sample_of(one)) for one in segments)
            has_signal &= loss_scale is None or self._probe.is_finite
            declared_draws = draws if self.declared.model.dropout else []
            rollouts = {one.rollout for one in segments}
            self._plan.update(index, has_signal, rollouts, declared_draws, self.declared, self._forward)
            self._clock += time.monotonic() - started

    def end_update(self) -> None:
        """After the optimizer and the scheduler have stepped."""
        if self._probe is None:
            raise RuntimeError("call gradient() after the last backward pass and before clipping, in every update")
        self.updates_done += 1
        tensors, probes = self._probe.after_step()
        if self._plan:
            self._plan.note_step(probes)
        dropout = [forward.drew for _, forward in self._passes if forward]
        update = records.Update(
            index=self.updates_done,
            tensors=tensors,
            optimizer=readback.optimizer_name(self._live.optimizer),
            optimizer_steps=self._probe.steps,
            dropout_active=any(dropout) if dropout else None,
            forward_dtype=self._forward.dtype,
            state=self._live.read(self.updates_done, in_full=False),
            seconds=time.monotonic() - self._clock,
            backward_drew=self._backward_drew,
            gave_router_logits=self._forward.gave_router_logits,
            loss_scale=self._loss_scale,
        )
        write_arrays(self._folder.arrays("probes", update.index), vars(probes))
        write_record(self._folder.record("segments", update.index), self._segments)
        write_record(self._folder.record("update", update.index), update)
        self.seconds += update.seconds
        self._choose_coordinates()
        self._passes, self._probe, self._clock = [], None, time.monotonic()

    def checkpoint_saved(self) -> None:
        state = self._live.read(self.updates_done, in_full=True)
        write_record(self._folder.record("checkpoint"), records.Checkpoint(state))
        self._save_scores()

    def decode(self, prompts: Mapping[str, list[int]]) -> list[records.Decode]:
        """For a trainer that has no greedy decoder of its own. Those ranks call it that `runs_heldout`."""
        return self._heldout.decode(prompts, self.declared.sampling)

    def heldout(self, decodes: Sequence[records.Decode]) -> None:
        """The greedy decodes of the held-out prompts; rank 0 has them all, and so has each rank of a sharded model."""
        self._decodes = list(decodes)
        write_record(self._folder.record("heldout"), records.Heldout(self._decodes))

    def export(self, reloaded: nn.Module | None) -> None:
        """The model as saved for use and loaded again; None on the other ranks than 0."""
        stored = None if reloaded is None else narrowest_dtype(reloaded)
        stored = from_every_rank(stored)[0] if self.source.is_sharded else stored
        if stored and (export := self._heldout.export(reloaded, stored, self._decodes)):
            write_record(self._folder.record("export"), export)

    def evaluation(self, when: str, rewards: Mapping[str, Sequence[float | None]]) -> None:
        evaluation = records.Evaluation({prompt: list(values) for prompt, values in rewards.items()})
        write_record(self._folder.record(f"evaluation-{when}"), evaluation)
        self._clock = time.monotonic()

    def finish(self, usage: Mapping[str, float] | None = None) -> None:
        was_saved = self._folder.record("checkpoint").exists()
        state = None if was_saved else self._live.read(self.updates_done, in_full=True)
        if self.scorer is not None:
            write_record(self._folder.record("rescored"), replay_rewards(self.scorer, self._samples))
            if self._phase == "continuous" and self.rank == 0:
                probes = probe_rewards(self.scorer, self._samples, self.declared.sampling.stop_tokens or [])
                write_record(self._folder.record("reward-probes"), probes)
        self._forward.close()
        self._backward.close()
        self._step_hook.remove()
        files = {path.name: sha256_file(path) for path in sorted(self._folder.path.glob("[a-z]*"))}
        usage = {**(usage or {}), **readback.peak_memory(next(self.model.parameters()).device)}
        if self._plan and self._plan.snapshots.own_model and self._plan.snapshots.versions:
            from_every_rank(None)  # their records are written
            if self.rank == 0:
                self._live.optimizer.state.clear()
                replay_on_own_model(self._folder.path.parent, self._plan.snapshots.folder.path, self.model, self._say)
        write_record(self._folder.record("done"), records.Done(files, state, usage))

    def _choose_coordinates(self) -> None:
        weights = probed_weights(self.source.weights(), self._live.optimizer)
        self._backward.begin(Coordinates.of(self.model, weights, self.ledger.latest))

    def _as_sampler_holds(self, sampler: records.SamplerReport | None) -> dict[str, str]:
        """The fingerprints of the learner's weights, for those that a sampler keeps in another dtype."""
        weights, held = self.source.weights(), sampler.fingerprints if sampler else {}
        dtypes = {name: mark.partition(":")[0] for name, mark in held.items() if name in weights}
        other = {name: dtype for name, dtype in dtypes.items() if dtype != dtype_name(weights[name].dtype)}
        other = max(from_every_rank(other), key=len) if self.source.is_sharded else other
        cast = {name: getattr(torch, dtype) for name, dtype in other.items() if dtype in EPSILON}
        return fingerprints({name: weights[name] for name in cast}, cast)

    def _save_scores(self) -> None:
        if self._prompts:
            write_record(self._folder.record("scores"), self._heldout.scores(self._prompts))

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

    def _identified_segments(self, batches: list[MicroBatch]) -> list[Segment]:
        segments = [segment for number, batch in enumerate(batches) for segment in batch.segments(number)]
        if not any(from_every_rank(any(batch.samples is None for batch in batches))):
            return segments
        packed = any(batch.is_packed or batch.has_filler for batch in batches)
        return self.ledger.identify(segments, packed, self.declared.objective.mask_truncated)

    def _before_step(self, optimizer: Any, _: Any, keywords: Mapping[str, Any]) -> None:
        if self._probe is not None:
            divisor = keywords.get("grad_scale", getattr(optimizer, "grad_scale", None))
            self._probe.before_step(1.0 if divisor is None else float(divisor))
