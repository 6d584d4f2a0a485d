"""One phase of someone else's script: when it saves, what it holds out, and how its process ends."""

import dataclasses
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from rlqual.capture import RECORDING_VARIABLE, prompts
from rlqual.capture.door import Capture
from rlqual.capture.pace import Pace
from rlqual.capture.replay_plan import ReplayRequest
from rlqual.capture.rewards import Scorer
from rlqual.capture.roll_call import call_the_roll
from rlqual.capture.session import Options, Session, leave
from rlqual.evidence import records
from rlqual.evidence.codec import read_record
from rlqual.evidence.declaration import SAVE, Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.guard import tracer
from rlqual.redaction import redact_command, without_secrets
from rlqual.tensors.ranks import from_every_rank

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


class ScriptPhase:
    """Make it when the initial weights are loaded, before any checkpoint is."""

    def __init__(
        self,
        session: Session,
        declared: Declaration,
        model: nn.Module,
        data: Data,
        *,
        scorer: Scorer | None,
        export: Callable[[Path], nn.Module | None] | None,
        tokenizer: Any = None,
        own_model: str = "",  # a reason why no stock model could stand in for this one
        hashes: dict[str, str] | None = None,  # of what defines the job, if no script does
    ) -> None:
        os.environ[RECORDING_VARIABLE] = "1"
        call_the_roll(session)
        self.session, self._data, self._export = session, data, export
        declared = as_the_user_asks(declared, session.options)
        self._heldout: dict[str, list[int]] = {}
        if session.phase != "continuous":
            decoded = read_record(WorkerFolder.of(session.folder("continuous"), 0).record("heldout"), records.Heldout)
            self._heldout = {decode.prompt_id: decode.prompt_tokens for decode in decoded.decodes}
        tracer.note_imports()
        hashes = (hashes or {"script": _script_sha256()}) | ({"data": data.sha256} if data.sha256 else {})
        own_model = "--own-model asks for it" if session.options.own_model else own_model
        tokens = session.options.replay_tokens
        self.capture = Capture(
            session.folder(),
            session.phase,
            declared,
            model,
            inputs=records.Inputs(hashes),
            heldout=self._heldout,
            encode=data.encode,
            tokenizer=tokenizer,
            replay=ReplayRequest(Path(session.snapshots), tokens, own_model) if session.snapshots else None,
            scorer=scorer,
            say=self._say,
        )
        self._pace = Pace(session, declared, self._say)

    @property
    def wants_checkpoint(self) -> bool:
        return self.session.phase == "split" and self.capture.updates_done == self.capture.declared.split_after

    @property
    def wants_save(self) -> bool:
        """The continuous phase saves too, and goes on, as the real job does."""
        declared = self.capture.declared
        goes_on = self.session.phase == "continuous" and self.capture.updates_done in declared.events.get(SAVE, [])
        return self.wants_checkpoint or goes_on

    @property
    def is_complete(self) -> bool:
        return self.session.phase != "split" and self.capture.updates_done >= self.capture.declared.updates

    def end_update(self) -> None:
        self.capture.end_update()
        self._pace.tell(self.capture.updates_done, self.capture.seconds)

    def finish(self) -> NoReturn:
        """In the split phase, once the checkpoint is written; in the others, after the last update."""
        if self.session.phase == "split":
            self.capture.checkpoint_saved()
        else:
            self.capture.heldout(self._decode_heldout() if self.capture.runs_heldout else [])
        if self.session.phase == "resume" and self._export:
            self._say("exporting and reloading the model")
            self.capture.export(self._export(Path(self.session.scratch, "export")))
        tracer.note_imports()
        self.capture.finish()
        wait_for_the_end(self.session)

    def _say(self, text: str) -> None:
        if self.capture.rank == 0:
            self.session.say(text)

    def _decode_heldout(self) -> list[records.Decode]:
        self._say("decoding the held-out prompts")
        if self.session.phase == "continuous":
            with prompts.undisturbed_generators():
                self._heldout = self._choose_heldout()
            if self.capture.source.is_sharded:
                self._heldout = from_every_rank(self._heldout)[0]
        return self.capture.decode(self._heldout)

    def _choose_heldout(self) -> dict[str, list[int]]:
        data = self._data
        if data.encode and data.heldout is not None and (own := prompts.first_distinct(data.heldout, data.encode, {})):
            return own
        trained = {sample.prompt_id: sample.prompt.tolist() for sample in self.capture.ledger.samples.values()}
        if data.encode and (spare := prompts.first_distinct(data.spare, data.encode, trained)):
            return spare
        note = "No row was left to hold out, so the held-out prompts are training prompts with one token changed."
        self.capture.start.add_notes([f"{note} --heldout names a packet of real ones."])
        return prompts.variations(trained)


def as_the_user_asks(declared: Declaration, options: Options) -> Declaration:
    return dataclasses.replace(
        declared,
        deterministic=options.deterministic is not False,
        assumed=[*declared.assumed, *(["deterministic"] if options.deterministic is None else [])],
        reward=dataclasses.replace(declared.reward, random=declared.reward.random or options.random_reward),
        advice=_ADVICE | declared.advice,
    )


def wait_for_the_end(session: Session) -> NoReturn:
    """The driver ends the command. To leave first would break the connections of the processes still at work, and let
    a wrapper script go on to its next line.
    """
    while Path(session.scratch).exists():
        time.sleep(0.2)
    leave(0)


def _script_sha256() -> str:
    """Without its secrets, as it is published."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if not (isinstance(name, str) and Path(name).is_file()):  # as under `python -c`
        return hashlib.sha256(repr(redact_command(sys.orig_argv)).encode()).hexdigest()
    for kind in ("script", "read"):
        tracer.note(kind, os.path.abspath(name))  # noqa: PTH100 (a link may be pointed elsewhere)
    return hashlib.sha256(without_secrets(name, Path(name).read_bytes())).hexdigest()
