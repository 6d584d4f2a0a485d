"""Writes one worker's evidence for one phase. Every rank makes the same calls, in the same order."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlqual.capture import readback
from rlqual.capture.digests import combine, fingerprints, sha256s
from rlqual.capture.micro_batch import ForwardWatch, MicroBatch
from rlqual.capture.probes import EMBEDDING_ROWS, StepProbe
from rlqual.capture.state import LiveState
from rlqual.capture.tensors import from_every_rank, rank_and_world_size, unwrap_model, unwrap_optimizer
from rlqual.capture.witness import Witnessing
from rlqual.evidence import records
from rlqual.evidence.codec import write_arrays, write_record
from rlqual.evidence.declaration import Declaration, with_inferred
from rlqual.evidence.layout import WorkerFolder
from rlqual.files import sha256_file
from rlqual.reference.slopes import advantage_of
from rlqual.witness.generators import RandomState
from rlqual.witness.gradients import DropoutDraw, Subject
from rlqual.witness.rewards import Rescore, witness_rewards

MAX_SAVED_ROWS = 100_000


def _with_rows(declared: Declaration, rows: list[str] | None) -> Declaration:
    return dataclasses.replace(declared, data=dataclasses.replace(declared.data, prompt_ids=rows))


class Recorder:
    """Make it when the initial weights are loaded, before any checkpoint is."""

    def __init__(
        self,
        phase_folder: Path,
        phase: str,
        declared: Declaration,
        model: nn.Module,
        optimizer: Any,
        *,
        inputs: records.Inputs,
        heldout: Mapping[str, list[int]] | None = None,
        scheduler: Any = None,
        replay: bool = True,
        rescore: Rescore | None = None,
        witness_model: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.updates_done = 0
        self.seconds = 0.0  # in this phase's updates, without the witness
        self._rank, self._world_size = rank_and_world_size()
        self._folder = WorkerFolder.of(phase_folder, self._rank)
        # Of a very large data set, the later rows are saved only as they come up.
        rows = declared.data.prompt_ids
        self._later_rows = Counter(rows[MAX_SAVED_ROWS:] if rows else [])
        self.declared = _with_rows(declared, rows and rows[:MAX_SAVED_ROWS])
        self._model = unwrap_model(model)
        self._live = LiveState(self._model, unwrap_optimizer(optimizer), scheduler)
        self._initial_digests = sha256s(self._model.named_parameters())
        self._initial_fingerprints = fingerprints(self._model.named_parameters())
        self._inputs = dataclasses.replace(inputs, hashes=inputs.hashes | {"weights": combine(self._initial_digests)})

        self._replay = replay and phase == "continuous"  # the other phases are held to equal this one,
        self._replay_updates = self._replay or (replay and phase == "resume" and not declared.deterministic)  # or not
        self._had_signal = False
        self._rescore = rescore if replay and not declared.reward.random else None
        self._witness = Witnessing(self._folder, self.declared, self._model, witness_model)
        if self._replay:
            self._witness.keep_initial_weights()
        if phase == "resume" and heldout:
            self._witness.keep_initial_scores(heldout)

        self._forward = ForwardWatch(self._model)
        self._rollouts: dict[int, records.Rollout] = {}
        self._unwitnessed: list[records.Rollout] = []
        self._micro_batches: list[tuple[MicroBatch, RandomState | None, bool | None]] = []
        self._rows: list[records.TrainedRow] = []
        self._probe: StepProbe | None = None
        self._decodes: list[records.Decode] = []
        self._clock = time.monotonic()

    def ready(
        self,
        updates_done: int = 0,
        *,
        reference: nn.Module | None = None,
        settings: Mapping[str, Any] | None = None,
        state: Callable[[], Mapping[str, Any]] = dict,
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        """After any restore, and before the first rollout. Pass `optimizer` or `scheduler` if they were made anew."""
        self.updates_done = updates_done
        live = self._live
        live.reference, live.parts = reference, state
        live.optimizer = live.optimizer if optimizer is None else unwrap_optimizer(optimizer)
        live.scheduler = live.scheduler if scheduler is None else scheduler
        self._step_hook = live.optimizer.register_step_pre_hook(lambda *_: self._before_step())
        now = fingerprints(self._model.named_parameters())
        self._start = records.Start(
            process=readback.this_process(),
            world_size=self._world_size,
            device=readback.device_name(self._model),
            declared=self.declared,
            inputs=self._inputs,
            settings=dict(settings or {}) | readback.live_settings(self._model, live.optimizer),
            state=live.read(
                updates_done, in_full=True, weights=self._initial_digests if now == self._initial_fingerprints else None
            ),
            fingerprints=now,
        )
        write_record(self._folder.record("start"), self._start)
        self._clock = time.monotonic()

    def amend(self, *, prompt_tokens: Mapping[str, list[int]] | None = None, notes: Sequence[str] = ()) -> None:
        """Adds to what `ready` saved: of a large data set, only the prompts that come up are encoded."""
        inputs = self._start.inputs
        self.declared = self._witness.declared = dataclasses.replace(
            self.declared, notes=[*self.declared.notes, *notes]
        )
        self._start = dataclasses.replace(
            self._start,
            inputs=dataclasses.replace(inputs, prompt_tokens={**(prompt_tokens or {}), **inputs.prompt_tokens}),
            declared=self.declared,
        )
        write_record(self._folder.record("start"), self._start)

    def infer(self, settings: Mapping[str, Any]) -> None:
        """Takes, of the settings that the run shows, those that were not declared."""
        new = {key: value for key, value in settings.items() if self._is_open(key)}
        if new:
            self.declared = with_inferred(self.declared, new)
            self.amend()

    def rollout(
        self,
        samples: Sequence[records.Sample],
        *,
        index: int,
        policy_version: int | None = None,
        sampler: records.SamplerReport | None = None,
    ) -> None:
        """This rank's samples, once their rewards and advantages are known."""
        version = self.updates_done if policy_version is None else policy_version
        rollout = self._rollouts[index] = records.Rollout(index, self.updates_done, version, list(samples), sampler)
        write_record(self._folder.record("rollout", index), rollout)
        self._forward.take()
        if self._later_rows:
            drawn = sorted(set().union(*from_every_rank({sample.prompt_id for sample in samples})))
            later = [prompt for prompt in drawn for _ in range(self._later_rows.pop(prompt, 0))]
            self.declared = _with_rows(self.declared, [*(self.declared.data.prompt_ids or []), *later])
            self.amend()
        if self._replay:
            with self._witnessing():
                self._witness.keep_version(rollout)
            if self._witness.attendance.rollout_is_due(index):
                self._unwitnessed.append(rollout)

    def micro_batch(
        self,
        samples: Sequence[tuple[int, int]],
        *,
        input_ids: Tensor,
        loss_mask: Tensor,
        logprobs: Tensor | None,
        attention_mask: Tensor | None = None,
        advantages: Tensor | Sequence[float] | None = None,
        old_logprobs: Tensor | None = None,
        ref_logprobs: Tensor | None = None,
    ) -> None:
        """Between the forward and the backward pass."""
        batch = MicroBatch(
            samples, input_ids, attention_mask, loss_mask, logprobs, advantages, old_logprobs, ref_logprobs
        )
        self._micro_batches.append((batch, *self._forward.take()))

    def gradient(self) -> None:
        """When the gradient is accumulated and reduced, and not yet clipped."""
        if self._is_open("model.dropout") and any(from_every_rank(any(drew for _, _, drew in self._micro_batches))):
            self.infer({"model.dropout": True})
        subjects = list(self._subjects())
        self._witness_rollouts(subjects)
        self._rows = [subject.row for subject in subjects]
        used = sorted({row.tokens[at - 1] for row in self._rows for at in row.trained if 0 < at <= len(row.tokens)})
        signal = any(subject.row.trained and advantage_of(subject.row, subject.sample) for subject in subjects)
        off_policy = any(
            self._rollouts[row.rollout].after_update < self.updates_done
            for row in self._rows
            if row.rollout in self._rollouts
        )
        mine = (used[:: len(used) // EMBEDDING_ROWS + 1], signal, off_policy, self._witness.attendance.weights_moved)
        tokens, signals, off_policies, moved = zip(*from_every_rank(mine), strict=True)

        self._probe = StepProbe(self._model, self._live.optimizer, sorted(set().union(*tokens)))
        self._witness.attendance.weights_moved = any(moved)
        index = self.updates_done + 1
        self._had_signal |= any(signals)
        if self._replay_updates and self._witness.attendance.update_is_due(index, any(signals), any(off_policies)):
            with self._witnessing():
                self._witness.update(index, subjects, self._probe, self._dtype)

    def end_update(self) -> None:
        """After the optimizer and the scheduler have stepped."""
        if self._probe is None:
            raise RuntimeError("call gradient() after the last backward pass and before clipping, in every update")
        self.updates_done += 1
        tensors, probes = self._probe.after_step()
        changed = bool((probes.weight_before != probes.weight_after).any())
        self._witness.attendance.weights_moved |= changed and self._had_signal  # decay alone hardly moves them
        dropout = [active for _, _, active in self._micro_batches if active is not None]
        update = records.Update(
            index=self.updates_done,
            rows=self._rows,
            tensors=tensors,
            optimizer=readback.optimizer_name(self._live.optimizer),
            optimizer_steps=self._probe.steps,
            dropout_active=any(dropout) if dropout else None,
            forward_dtype=self._forward.dtype,
            state=self._live.read(self.updates_done, in_full=False),
            seconds=time.monotonic() - self._clock,
        )
        write_arrays(self._folder.arrays("probes", update.index), probes)
        write_record(self._folder.record("update", update.index), update)
        self.seconds += update.seconds
        self._micro_batches, self._probe, self._clock = [], None, time.monotonic()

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
        state = (
            self._live.read(self.updates_done, in_full=True) if not self._folder.record("checkpoint").exists() else None
        )
        if self._rescore is not None:
            rewards = witness_rewards(self._rescore, list(self._rollouts.values()))
            write_record(self._folder.record("witness-rewards"), rewards)
        self._forward.close()
        self._step_hook.remove()
        files = {path.name: sha256_file(path) for path in sorted(self._folder.path.glob("[a-z]*"))}
        usage = {**(usage or {}), **readback.peak_memory(self._model)}
        write_record(self._folder.record("done"), records.Done(files, state, usage))

    @property
    def _dtype(self) -> str | None:
        return self.declared.model.dtype or self._forward.dtype

    def _is_open(self, key: str) -> bool:
        return self.declared.omits(key) and key not in self.declared.inferred

    def _witness_rollouts(self, subjects: Sequence[Subject]) -> None:
        """The weights are still those of the rollout, and by now the loss has shown its precision and temperature."""
        with self._witnessing():
            if self._is_open("sampling.temperature"):
                fitted = from_every_rank(self._witness.temperature(subjects, self._dtype))
                self.infer({"sampling.temperature": next(filter(None, fitted), self.declared.sampling.temperature)})
            while self._unwitnessed:
                self._witness.rollout(self._unwitnessed.pop(0), self._dtype)

    def _before_step(self) -> None:
        if self._probe is not None:
            self._probe.before_step()

    def _subjects(self) -> Iterator[Subject]:
        wanted = {rollout for batch, _, _ in self._micro_batches for rollout, _ in batch.samples}
        samples = {(i, sample.id): sample for i in wanted & set(self._rollouts) for sample in self._rollouts[i].samples}
        for number, (batch, rng_state, dropout) in enumerate(self._micro_batches):
            redraw = self.declared.model.dropout and dropout
            draw = (
                DropoutDraw(batch.input_ids, batch.attention_mask, rng_state)
                if redraw and rng_state is not None
                else None
            )
            for place, row in enumerate(batch.rows(number)):
                yield Subject(row, samples.get((row.rollout, row.sample)), draw, place)

    @contextmanager
    def _witnessing(self) -> Iterator[None]:
        """The witness's own forward passes and time are not the trainer's."""
        started, self._forward.paused = time.monotonic(), True
        try:
            yield
        finally:
            self._forward.paused = False
            self._clock += time.monotonic() - started
