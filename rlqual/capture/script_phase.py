"""One phase of someone else's script: it feeds the Recorder, and ends the process when the phase is over."""

import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from rlqual.capture import RECORDING_VARIABLE, prompts
from rlqual.capture.door import Recorder
from rlqual.capture.greedy import decode_greedily
from rlqual.capture.ledger import Line, assign, lines_of
from rlqual.capture.session import Session, leave
from rlqual.capture.sources import script_sha256
from rlqual.capture.tensors import from_every_rank, rank_and_world_size, unwrap_model
from rlqual.evidence import records
from rlqual.evidence.codec import read_record
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.guard import tracer
from rlqual.witness.rewards import Rescore

_ADVICE = {
    "input-audit:weights": (
        "The script starts from other weights at each launch, so no two runs compare and no receipt can pin them. "
        "Seed before building a random model or a LoRA adapter: transformers.set_seed(0), or torch.manual_seed(0)."
    ),
    "input-audit:data": (
        "The script builds other rows at each launch, and would after a restart too. Seed every shuffle, split and "
        "random choice that makes them, and sort whatever comes from a set or a folder listing."
    ),
    "input-audit:script": "Leave the script as it is while it is being checked.",
    "heldout-equality:leak": "Keep the held-out prompts out of the training rows, or name others with --heldout.",
}


@dataclass(frozen=True)
class Data:
    sha256: str | None
    encode: Callable[[Any], list[int]] | None  # a row's prompt, by other means than the trainer's
    heldout: Iterable[Any] | None  # rows that the user set apart
    spare: Iterable[Any]  # else training rows, of which the short run may leave some alone
    encodes_samples: bool = True  # False where the trainer builds its prompts from more than the row


class CheckedPhase:
    """Make it when the initial weights are loaded, before any checkpoint is."""

    def __init__(
        self,
        session: Session,
        declared: Declaration,
        model: nn.Module,
        data: Data,
        *,
        rescore: Rescore | None,
        export: Callable[[Path], nn.Module | None] | None,
    ) -> None:
        os.environ[RECORDING_VARIABLE] = "1"
        self.session, self.model = session, unwrap_model(model)
        self.rank, self.world_size = rank_and_world_size()
        self.declared = dataclasses.replace(
            declared,
            deterministic=declared.deterministic and session.options.deterministic,
            reward=dataclasses.replace(declared.reward, random=declared.reward.random or session.options.random_reward),
            advice=_ADVICE | declared.advice,
        )
        self.rollouts = 0  # over the split and the resume phase together
        self.lines: dict[tuple[int, int], Line] = {}  # by rollout and sample, the newest first
        self._uses = Counter[tuple[int, int]]()
        self._data, self._export = data, export
        self._trained: dict[str, list[int]] = {}
        self._heldout: dict[str, list[int]] = {}
        if session.phase == "resume":
            self._take_over()

        tracer.note_imports()
        hashes = {"script": script_sha256()} | ({"data": data.sha256} if data.sha256 else {})
        self.recorder = Recorder(
            session.folder(),
            session.phase,
            self.declared,
            self.model,
            None,
            inputs=records.Inputs(hashes),
            heldout=self._heldout if export else None,
            rescore=rescore,
        )

    @property
    def wants_checkpoint(self) -> bool:
        return self.session.phase == "split" and self.recorder.updates_done == self.declared.split_after

    @property
    def is_complete(self) -> bool:
        return self.session.phase != "split" and self.recorder.updates_done >= self.declared.updates

    def say(self, text: str) -> None:
        if self.rank == 0:
            self.session.say(text)

    def rollout(
        self,
        samples: Sequence[records.Sample],
        rows: Mapping[str, Any],
        sampler: records.SamplerReport | None,
        policy_version: int | None = None,
    ) -> None:
        """`rows` are the samples' own, by prompt id."""
        encode = self._data.encode if self._data.encodes_samples else None
        with prompts.undisturbed_generators():
            expected = {name: encode(row) for name, row in rows.items()} if encode else {}
        drawn = {sample.prompt_id: sample.prompt_tokens for sample in samples}
        shares = from_every_rank((expected, drawn))
        self._trained.update(pair for _, share in shares for pair in share.items())
        self.recorder.amend(prompt_tokens=dict(pair for share, _ in shares for pair in share.items()))
        self.rollouts += 1
        self._remember(self.rollouts, samples)
        self.recorder.rollout(samples, index=self.rollouts, policy_version=policy_version, sampler=sampler)

    def micro_batch(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        loss_mask: Tensor,
        logprobs: Tensor | None,
        advantages: list[float] | None,
        old_logprobs: Tensor | None,
        ref_logprobs: Tensor | None,
    ) -> None:
        self.recorder.micro_batch(
            assign(lines_of(input_ids, attention_mask, loss_mask, advantages), self.lines, self._uses),
            input_ids=input_ids,
            attention_mask=attention_mask,
            loss_mask=loss_mask,
            logprobs=logprobs,
            advantages=advantages,
            old_logprobs=old_logprobs,
            ref_logprobs=ref_logprobs,
        )

    def end_update(self) -> None:
        self.recorder.end_update()
        self.say(f"update {self.recorder.updates_done} of {self.declared.updates}")

    def finish(self) -> NoReturn:
        """In the split phase, once the checkpoint is written; in the others, after the last update."""
        if self.session.phase == "split":
            self.recorder.checkpoint_saved()
        else:
            self._decode_heldout()
        if self.session.phase == "resume" and self._export:
            self.say("exporting and reloading the model")
            self.recorder.export(self._export(Path(self.session.scratch, "export")))
        tracer.note_imports()
        self.recorder.finish()
        # The driver ends the command. To leave first would break the connections of the processes still at work,
        # and let a wrapper script go on to its next line.
        while Path(self.session.scratch).exists():
            time.sleep(0.2)
        leave(0)

    def _remember(self, rollout: int, samples: Sequence[records.Sample]) -> None:
        masked = self.declared.objective.mask_truncated
        self.lines = {(rollout, sample.id): Line.of(sample, masked) for sample in samples} | self.lines

    def _take_over(self) -> None:
        """A trainer may bring an unfinished rollout batch back from its checkpoint."""
        split = WorkerFolder.of(self.session.folder("split"), self.rank)
        for self.rollouts in split.indices("rollout"):
            self._remember(self.rollouts, read_record(split.record("rollout", self.rollouts), records.Rollout).samples)
        for index in split.indices("update"):
            rows = read_record(split.record("update", index), records.Update).rows
            self._uses.update((row.rollout, row.sample) for row in rows)
        decoded = read_record(WorkerFolder.of(self.session.folder("continuous"), 0).record("heldout"), records.Heldout)
        self._heldout = {decode.prompt_id: decode.prompt_tokens for decode in decoded.decodes}

    def _decode_heldout(self) -> None:
        if self.rank != 0:
            self.recorder.heldout([])
            return
        self.say("decoding the held-out prompts")
        if self.session.phase == "continuous":
            with prompts.undisturbed_generators():
                self._heldout = self._choose_heldout()
        self.recorder.heldout(decode_greedily(self.model, self._heldout, self.declared.sampling))

    def _choose_heldout(self) -> dict[str, list[int]]:
        data = self._data
        if data.encode and data.heldout is not None and (own := prompts.first_distinct(data.heldout, data.encode, {})):
            return own
        if data.encode and (spare := prompts.first_distinct(data.spare, data.encode, self._trained)):
            return spare
        note = "No row was left to hold out, so the held-out prompts are training prompts with one token changed."
        self.recorder.amend(notes=[f"{note} --heldout names a packet of real ones."])
        return prompts.variations(self._trained)
