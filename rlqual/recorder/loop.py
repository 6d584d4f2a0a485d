"""The calls of a PyTorch loop while it is being checked."""

import atexit
import dataclasses
import hashlib
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlqual.capture import RECORDING_VARIABLE, prompts
from rlqual.capture.generate_tap import Generated, watch_generate
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.sampler import watch_sampler
from rlqual.capture.script_phase import Data, ScriptPhase
from rlqual.capture.session import Session
from rlqual.capture.wrappers import unwrap_model, unwrap_optimizer
from rlqual.errors import RecorderError, theirs
from rlqual.evidence.declaration import DeclaredSampling
from rlqual.evidence.trajectories import Trajectory
from rlqual.guard import tracer
from rlqual.recorder import arguments
from rlqual.recorder.declaration import declare
from rlqual.recorder.rewards import LoopScorer, Reward
from rlqual.recorder.run import Own, Run
from rlqual.tensors.ranks import from_every_rank
from rlqual.tensors.shards import is_sharded

_READY = "call ready() once, after any checkpoint is loaded and before the first rollout"


@dataclass(frozen=True)
class Loop:
    """As `start` got them."""

    rows: Sequence[Any] | None
    encode: Callable[[Any], Any] | None
    reward: Reward | Mapping[str, Reward] | None
    heldout: Sequence[Any] | None
    export: Callable[[Path], nn.Module] | None
    tokenizer: Any


class RecordedRun(Run):
    checking = True

    def __init__(self, model: nn.Module, optimizer: Any, scheduler: Any, loop: Loop, given: Mapping[str, Any]) -> None:
        session = Session.current()
        _check_start(model, optimizer, loop, bool(session.options.heldout))
        self._optimizer, self._scheduler, self._loop = optimizer, scheduler, loop
        with prompts.undisturbed_generators():
            names = None if loop.rows is None else [prompts.name_of(row) for row in loop.rows]
        data = Data(
            hashlib.sha256(prompts.canonical(names)).hexdigest() if names else None,
            (lambda row: arguments.token_ids("encode", theirs(encode, row))) if (encode := loop.encode) else None,
            session.options.heldout or loop.heldout,
            [] if loop.rows is None else loop.rows,
        )
        declared = declare(given, names or None, session.options, scheduler is not None)
        if names and loop.heldout is not None:
            with prompts.undisturbed_generators():
                overlap = prompts.overlap(map(prompts.name_of, loop.heldout), names)
            declared = dataclasses.replace(
                declared, data=dataclasses.replace(declared.data, evaluation_overlap=overlap)
            )
        self._rows: dict[str, Any] = {}
        keywords = [f"{name}=" for name, value in vars(loop).items() if value is None]
        self._phase = ScriptPhase(
            session,
            dataclasses.replace(declared, left_out=[*declared.left_out, *keywords]),
            model,
            data,
            scorer=None
            if loop.reward is None
            else LoopScorer(loop.reward, declared.reward.weights, self._rows, loop.tokenizer),
            export=self._export if loop.export else None,
            tokenizer=loop.tokenizer,
        )
        self._capture = self._phase.capture
        self._generated = Generated()
        self._asked_where = self._is_ready = self._has_gradient = self._has_stepped = False
        self._micro_batches = 0
        unwrap_optimizer(optimizer).register_step_post_hook(lambda *_: setattr(self, "_has_stepped", True))
        atexit.register(self._ended_by_itself)

    def resume_from(self, own: Own) -> Own | Path | None:
        self._asked_where = True
        if own and isinstance(own, str | Path):  # the check does not load it, and the real job must
            _require(Path(own).exists(), f"the real job could not start: there is no checkpoint {own}")
            tracer.note("named", str(Path(own).absolute()))
        session = self._phase.session
        return Path(session.checkpoints) if session.phase == "resume" else None

    def ready(
        self, updates_done: int = 0, *, reference: Any = None, state: Callable[[], Mapping[str, Any]] = dict
    ) -> None:
        _require(not self._is_ready, _READY)
        _require(self._asked_where, "before ready(), load the checkpoint that resume_from() names, if it names one")
        _require(callable(state), "`state` must be a function that returns a dict, as it is read after every update")
        fresh = self._phase.session.phase != "resume"
        _require(
            not (fresh and updates_done), f"ready() got {updates_done} updates done, but nothing was to be resumed"
        )
        self._is_ready, self._has_stepped = True, False  # torch.distributed.checkpoint steps to make Adam's state
        self._capture.ready(int(updates_done), self._optimizer, self._scheduler, reference=reference, state=state)

    @contextmanager
    def sampling(self, model: Any) -> Iterator[None]:
        _require(isinstance(model, nn.Module), "sampling() takes the torch.nn.Module that samples")
        with watch_generate(unwrap_model(model)) as generated, watch_sampler(model) as report:
            yield
        self._generated.drawn += generated.drawn
        self._generated.note(generated.report or report)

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
        _require(self._is_ready, _READY)
        _require(
            not self._has_stepped, "the optimizer has stepped; call gradient() before that, and end_update() after"
        )
        count = len(completions)
        own_rows = self._named(rows, count)
        samples = arguments.trajectories(
            arguments.unpadded("prompts", prompts, prompt_mask, count),
            arguments.unpadded("completions", completions, completion_mask, count),
            completion_mask,
            sampled_mask,
            logprobs,
            advantages,
        )
        scores = arguments.numbers("rewards", rewards, count)
        raw = [math.nan] * count if raw_rewards is None else arguments.numbers("raw_rewards", raw_rewards, count)
        reasons = None if finish is None else arguments.finish_reasons(finish, count)
        first_id, numbers = self._number([name for name, _ in own_rows], groups)
        generated, self._generated = self._generated, Generated()
        shown = from_every_rank(generated.report.settings if generated.report else {})
        self._capture.start.infer(max(shown, key=len))
        sampling = self._capture.declared.sampling
        samples = [
            dataclasses.replace(
                sample,
                id=first_id + at,
                group=numbers[at],
                prompt_id=own_rows[at][0],
                reward=None if math.isnan(scores[at]) else scores[at],
                raw_reward=None if math.isnan(raw[at]) else raw[at],
                finish=reasons[at] if reasons else _finish_reason(sample, sampling),
            )
            for at, sample in enumerate(generated.as_drawn(samples, sampling))
        ]
        self._capture.rollout(samples, generated.report, rows=dict(own_rows), policy_version=policy_version)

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
        _require(self._is_ready, _READY)
        has_rollout = self._capture.ledger.last_rollout > 0
        _require(has_rollout, "call rollout() with the samples before micro_batch() trains on them")
        _require(not self._has_gradient, "micro_batch() came after gradient(); call end_update() after each step")
        ids, kept = arguments.matrix("input_ids", input_ids), arguments.matrix("loss_mask", loss_mask)
        _require(
            len(ids) == len(kept) and kept.shape[1] <= ids.shape[1],
            f"`loss_mask` {list(kept.shape)} must cover the last columns of `input_ids` {list(ids.shape)}",
        )

        def optional(name: str, values: Any, like: torch.Tensor) -> torch.Tensor | None:
            return None if values is None else arguments.matrix(name, values, like)

        self._micro_batches += 1
        batch = MicroBatch(
            ids,
            kept,
            arguments.matrix("logprobs", logprobs, kept),
            attention_mask=optional("attention_mask", attention_mask, ids),
            position_ids=optional("position_ids", position_ids, ids),
            advantages=None if advantages is None else arguments.advantages(advantages),
            old_logprobs=optional("old_logprobs", old_logprobs, kept),
            ref_logprobs=optional("ref_logprobs", ref_logprobs, kept),
        )
        self._capture.micro_batch(batch)

    def gradient(self) -> None:
        _require(self._is_ready, _READY)
        _require(not self._has_gradient, "call gradient() once in each update, and end_update() after the step")
        anywhere = any(from_every_rank(self._micro_batches))
        _require(anywhere, "call micro_batch() before each backward pass, and gradient() after the last")
        self._has_gradient = True
        self._capture.gradient()

    def end_update(self, save: Callable[[Path], object]) -> None:
        _require(
            self._has_gradient, "call gradient() after the last backward pass and before clipping, in every update"
        )
        _require(callable(save), "end_update() takes a function that writes a checkpoint into the folder it is given")
        self._has_gradient, self._has_stepped, self._micro_batches = False, False, 0
        phase = self._phase
        phase.end_update()
        if phase.wants_save:
            session = phase.session
            folder = Path(session.checkpoints) if phase.wants_checkpoint else Path(session.scratch, "checkpoint")
            folder.mkdir(parents=True, exist_ok=True)
            theirs(save, folder)
            _require(
                any(from_every_rank(any(folder.iterdir()))),
                "the function given to end_update() saved nothing in its folder",
            )
        if phase.wants_checkpoint or phase.is_complete:
            phase.finish()

    def _named(self, rows: Sequence[Any], count: int) -> list[tuple[str, Any]]:
        _require(
            len(rows) == count,
            f"`rows` has {len(rows)} entries for {count} completions; repeat each row for each of its completions",
        )
        named = [(prompts.name_of(row), row) for row in rows]
        self._rows.update(named)
        return named

    def _number(self, names: list[str], groups: Any) -> tuple[int, list[int]]:
        """This process's first sample id, and its samples' groups: by default, runs through each row's samples."""
        given = None if groups is None else [int(group) for group in arguments.numbers("groups", groups, len(names))]
        shares = from_every_rank(names)
        first = sum(map(len, shares[: self._capture.rank]))
        counts = Counter(name for share in shares for name in share).values()
        fewest = min(counts, default=1)  # a row that was drawn twice makes two groups
        usual = fewest if fewest > 1 and not any(count % fewest for count in counts) else sys.maxsize
        size, seen = self._capture.declared.sampling.samples_per_prompt or usual, Counter[str]()
        numbers: dict[tuple[str, int], int] = {}
        everyone = []
        for name in (name for share in shares for name in share):
            everyone.append(numbers.setdefault((name, seen[name] // size), len(numbers)))
            seen[name] += 1
        return first, given or everyone[first : first + len(names)]

    def _export(self, folder: Path) -> nn.Module | None:
        if not self._capture.runs_heldout or self._loop.export is None:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        reloaded = theirs(self._loop.export, folder)
        if self._capture.rank != 0:
            return None
        _require(isinstance(reloaded, nn.Module), "`export` must return the model as loaded again from its folder")
        _require(
            unwrap_model(reloaded) is not self._capture.model, "`export` returned the live model, not a reloaded one"
        )
        _require(
            not any(map(is_sharded, reloaded.parameters())),
            "`export` must return a model that is not sharded, as rank 0 runs it alone",
        )
        return reloaded

    def _ended_by_itself(self) -> None:
        """A resumed loop that finds nothing left to do is evidence, not a breakage."""
        crashed = hasattr(sys, "last_value")
        if self._phase.session.phase == "resume" and self._is_ready and not crashed:
            self._phase.finish()


def _finish_reason(sample: Trajectory, sampling: DeclaredSampling) -> str:
    """As far as its tokens tell. An episode that ends on a tool's result was not cut off, unless it is at the limit."""
    ends_on_a_draw = not len(sample.sampled) or sample.sampled[-1] == len(sample.tokens) - 1
    if sampling.stops is not None and ends_on_a_draw:
        return "stop" if sampling.is_stopped(sample.completion) else "length"
    return "length" if len(sample.completion) == sampling.max_new_tokens else "stop"


def _check_start(model: Any, optimizer: Any, loop: Loop, has_packet: bool) -> None:
    _require(RECORDING_VARIABLE not in os.environ, "recorder.start was called twice; a check follows one training run")
    _require(isinstance(model, nn.Module), f"`model` must be a torch.nn.Module, and is {type(model).__name__}")
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    _require(is_optimizer, f"`optimizer` must be a torch.optim.Optimizer, and is {type(optimizer).__name__}")
    for name in ("encode", "export"):
        _require(getattr(loop, name) is None or callable(getattr(loop, name)), f"`{name}` must be a function")
    is_tokenizer = loop.tokenizer is None or hasattr(loop.tokenizer, "added_tokens_decoder")
    _require(is_tokenizer, f"`tokenizer` must be one of transformers, and is {type(loop.tokenizer).__name__}")
    for name in ("rows", "heldout"):
        _require(
            getattr(loop, name) is None or hasattr(getattr(loop, name), "__len__"),
            f"`{name}` must be a list or the like, not an iterator",
        )
    needs_encoding = has_packet or loop.heldout is not None
    _require(
        loop.encode is not None or not needs_encoding, "held-out rows need `encode`, which gives a row's token ids"
    )


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RecorderError(f"{otherwise}.")
