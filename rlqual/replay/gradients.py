"""Each replayed row's own gradient, term by term, by a float32 backward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.errors import Unmeasured
from rlqual.evidence.arrays import Floats, floats
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.replays import ReplayedRow, ReplayedUpdate
from rlqual.evidence.snapshots import DropoutDraw
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.models.forward import LoopOutputs, as_index, forward_any, loop_mix, rows_at_once, token_logprobs
from rlqual.models.rounding import NOISE_SEQUENCES, gaps, largest_gap
from rlqual.reference import token_loss
from rlqual.reference.slopes import RowSlopes, advantage_of, clipped_as_recorded, loss_epsilon, with_logprobs
from rlqual.reference.tolerances import EPSILON, logprob_tolerance
from rlqual.replay.plain import PlainModel
from rlqual.replay.rivals import hidden_token
from rlqual.replay.samples import within
from rlqual.replay.taps import RowsMixed, Taps
from rlqual.replay.temperature import enough_for_a_fit, fit_temperature
from rlqual.tensors.generators import generators_sha256, set_generators

ROUTED_NOISE_SEQUENCES = 16  # rounding sends a token to another expert only now and then

Row = tuple[Segment, RowSlopes | None]
Work = Sequence[Row]


@dataclass(frozen=True)
class TrainedRows:
    """Of one worker in one update."""

    segments: Sequence[Segment]
    sample_of: Callable[[Segment], Trajectory | None]
    draws: Mapping[int, DropoutDraw]  # by micro-batch, where dropout was active


@dataclass(frozen=True)
class _Finding:
    logprobs: ReplayedRow
    gradients: Floats  # [term, coordinate]: reward, KL, entropy


def replay_rows(
    plain: PlainModel, trained: TrainedRows, declared: Declaration, coordinates: Mapping[str, Tensor]
) -> tuple[ReplayedUpdate, Floats | None]:
    """The gradients are [term, segment, coordinate]; None where the objective cannot be replayed."""
    segments = trained.segments
    if not all(map(_has_targets_inside, segments)):
        return ReplayedUpdate([], skipped="the loss mask keeps padding"), None
    if not _can_draw_again(plain, trained):
        return ReplayedUpdate([], skipped="dropout on packed rows is replayed only in a transformers model"), None
    scoring = _Replay(plain, trained, declared, {})
    if any(len(one.trained) and one.logprobs is None for one in segments):  # a loss with a forward pass of its own
        segments = list(map(with_logprobs, segments, scoring.logprobs(segments)))
    slopes, skipped = _slopes(segments, trained, declared)
    skipped = skipped if coordinates else "no tensor is trainable"
    replay = _Replay(plain, trained, declared, {} if slopes is None else coordinates)
    work = list(zip(segments, slopes if slopes and coordinates else [None] * len(segments), strict=True))
    exact = replay.run(work)
    update = replace(_noise(replay, work, exact), skipped=skipped, by_recorded_slopes=bool(skipped and slopes))

    recorded = [floats([]) if one.logprobs is None else one.logprobs for one in segments]
    gap = largest_gap(recorded, [found.logprobs.logprobs for found in exact])
    if gap > (limit := logprob_tolerance(plain.dtype if plain.dtype in EPSILON else None, update.logprob_noise)):
        at = int(
            np.argmax([largest_gap([own], [one.logprobs.logprobs]) for own, one in zip(recorded, exact, strict=True)])
        )
        hidden = hidden_token(plain, segments[at].tokens, segments[at].trained, recorded[at], declared.sampling, limit)
        update = replace(update, temperature=trainer_temperature(plain, trained, declared), hidden_token=hidden)
        if not (replay.drew_alike or update.temperature):
            undropped = _Replay(plain, replace(trained, draws={}), declared, {}).logprobs(segments)
            lost = "the dropout masks could not be drawn again, as the trainer draws them in another way"
            return replace(update, rows=list(undropped), skipped=lost, masks_lost=True), None
    gradients = np.array([found.gradients for found in exact], np.float32).reshape(len(exact), 3, replay.width)
    return update, gradients.transpose(1, 0, 2) if replay.width and slopes is not None else None


def _slopes(
    segments: Sequence[Segment], trained: TrainedRows, declared: Declaration
) -> tuple[list[RowSlopes] | None, str]:
    """The declared objective's. Else the recorded ones, if they tell all of a row, and why."""
    try:
        epsilon = loss_epsilon(segments) or 0.0
        return [clipped_as_recorded(one, trained.sample_of(one), declared.objective, epsilon) for one in segments], ""
    except Unmeasured as reason:
        recorded = [one.slopes[0] for one in segments if one.slopes is not None and len(one.slopes) == 1]
        if len(recorded) < len(segments) or declared.objective.score_centering or declared.objective.entropy_coef:
            return None, str(reason)
        return [RowSlopes(own, np.zeros_like(own)) for own in recorded], str(reason)


def _noise(replay: "_Replay", work: Work, exact: list[_Finding]) -> ReplayedUpdate:
    """Measured where it weighs most: on the largest gradients, else on the longest rows. Dropout is no noise."""
    plain, rows = replay.plain, [found.logprobs for found in exact]
    sizes = {(float(np.linalg.norm(one.gradients)), len(one.logprobs.logprobs)): at for at, one in enumerate(exact)}
    most = ROUTED_NOISE_SEQUENCES if plain.is_routed else NOISE_SEQUENCES
    chosen = [sizes[size] for size in sorted(sizes, reverse=True)[:most]]
    work, exact = [work[at] for at in chosen], [exact[at] for at in chosen]
    if replay.trained.draws:
        replay = _Replay(plain, replace(replay.trained, draws={}), replay.declared, replay.coordinates)
        exact = replay.run(work)
    noisy = replay.run(work, rounding=plain.dtype or "float32", jitter=True)
    error = sum(float(((one.gradients - other.gradients) ** 2).sum()) for one, other in zip(exact, noisy, strict=True))
    size = sum(float((found.gradients**2).sum()) for found in exact)
    moved = gaps(*([found.logprobs.logprobs for found in side] for side in (exact, noisy)))
    return ReplayedUpdate(
        rows=list(rows),
        logprob_noise=float(moved.max(initial=0)),
        gradient_noise=(error / size) ** 0.5 if size else 0.0,
        mean_noise=float(moved.mean()) if plain.is_routed and len(moved) else None,
    )


def trainer_temperature(plain: PlainModel, trained: TrainedRows, declared: Declaration) -> float | None:
    """Another temperature than the declared one, if it explains the trainer's log-probabilities."""
    usable = (one for one in trained.segments if one.logprobs is not None and len(one.trained))
    chosen = sorted(filter(_has_targets_inside, usable), key=lambda one: -len(one.trained))
    chosen = chosen[: enough_for_a_fit([len(one.trained) for one in chosen])]
    if not chosen or not _can_draw_again(plain, trained):
        return None
    replay = _Replay(plain, trained, declared, {})
    with plain.running(**replay.how):
        logits = torch.cat([replay.forward([one])[0].logits[-1] for one in chosen])
    tokens = np.concatenate([one.tokens[one.trained] for one in chosen])
    recorded = np.concatenate([one.logprobs for one in chosen if one.logprobs is not None])
    return fit_temperature(logits, tokens, recorded, declared.sampling.temperature)


def _has_targets_inside(segment: Segment) -> bool:
    return bool(((segment.trained > 0) & (segment.trained < len(segment.tokens))).all())


def _can_draw_again(plain: PlainModel, trained: TrainedRows) -> bool:
    """A plain module takes token ids alone, so it cannot be told where a packed trajectory starts."""
    return plain.takes_layout or all(draw.packed_positions is None for draw in trained.draws.values())


class _Replay:
    def __init__(
        self, plain: PlainModel, trained: TrainedRows, declared: Declaration, coordinates: Mapping[str, Tensor]
    ) -> None:
        self.plain, self.trained, self.declared, self.coordinates = plain, trained, declared, coordinates
        self.objective, self.sampling = declared.objective, declared.sampling
        self.with_entropy = declared.objective.entropy_coef or declared.omits("objective.entropy_coef")
        self.width = sum(map(len, coordinates.values()))
        # A GPU's dropout masks depend on the dtype and the kernel, so there even equal draws prove nothing.
        on_a_gpu = bool(trained.draws) and plain.devices[0].type != "cpu"
        self.how: dict[str, Any] = {"dropout": bool(trained.draws), "rounding": plain.dtype if on_a_gpu else None}
        self.drew_alike = not on_a_gpu

    def logprobs(self, segments: Sequence[Segment]) -> list[ReplayedRow]:
        return [found.logprobs for found in self.run([(one, None) for one in segments])]

    def run(self, work: Work, **how: Any) -> list[_Finding]:
        keys = [self._key(*row) for row in work]
        distinct = {key: row for key, row in zip(keys, work, strict=True) if len(row[0].trained)}
        found: dict[object, _Finding] = {}
        if not (how or self.trained.draws):
            with suppress(RowsMixed):
                for stack in _stacks(self.plain, distinct):
                    with self.plain.running(self.coordinates, rows=len(stack)) as taps:
                        found.update(zip(stack, self._find([distinct[key] for key in stack], taps), strict=True))
        with self.plain.running(self.coordinates, **self.how | how) as taps:
            found |= {key: self._find([row], taps)[0] for key, row in distinct.items() if key not in found}
        untrained = _Finding(ReplayedRow(floats([]), floats([])), np.zeros((3, self.width)))
        return [found.get(key, untrained) for key in keys]

    def _key(self, segment: Segment, slopes: RowSlopes | None) -> object:
        """Rows of one key give one finding."""
        if segment.micro_batch in self.trained.draws or self.objective.score_centering or self.objective.renormalised:
            return id(segment)
        inputs = [segment.tokens, segment.trained, *((slopes.reward, slopes.kl) if slopes else ())]
        return tuple(array.tobytes() for array in inputs)

    def _find(self, stack: Work, taps: Taps) -> list[_Finding]:
        forwards = self.forward([segment for segment, _ in stack])
        read = [self._read(*row, outputs) for row, outputs in zip(stack, forwards, strict=True)]
        gradients = np.zeros((len(stack), 3, self.width))
        for term in range(3):
            if scalars := [terms[term] for _, terms in read if term in terms]:
                gradients[:, term] = taps.gradient(torch.stack(scalars).sum()).numpy()
        return [_Finding(seen, own) for (seen, _), own in zip(read, gradients, strict=True)]

    def _read(
        self, segment: Segment, slopes: RowSlopes | None, outputs: LoopOutputs
    ) -> tuple[ReplayedRow, dict[int, Tensor]]:
        """Its log-probabilities, and those terms of its loss that have a gradient, by their place in `_Finding`."""
        temperature, sample, logits = self.sampling.temperature, self.trained.sample_of(segment), outputs.logits
        tokens = as_index(segment.tokens[segment.trained])
        by_loop = torch.stack([token_logprobs(loop, tokens, temperature) for loop in logits])
        unrenormalised = None
        last = logits[-1]
        head = self._head(segment, sample, last.device)
        if (support := self._support(segment, sample)) is not None:
            unrenormalised, last = floats(by_loop[-1].tolist()), within(last.float(), support)
            by_loop = token_logprobs(last, tokens, temperature)[None]
        untempered = token_logprobs(logits[-1].detach(), tokens, 1.0)
        seen = ReplayedRow(floats(by_loop[-1].tolist()), floats(untempered.tolist()), unrenormalised)
        if segment.entropies is not None:
            seen = replace(seen, entropies=floats(_entropies(last.detach(), temperature).tolist()))

        terms: dict[int, Tensor] = {}
        if slopes is None:
            return seen, terms
        advantage = advantage_of(segment, sample) or 0.0
        if advantage or slopes.reward.any():
            credited = (self._loop_weights(outputs, by_loop) * by_loop).sum(0)
            terms[0] = (_like(slopes.reward, credited) * credited).sum()
            if head is not None:
                terms[0] = terms[0] + advantage * self._centering(last.float() / temperature, *head)
        if slopes.kl.any():
            terms[1] = (_like(slopes.kl, by_loop) * by_loop[-1]).sum()
        if self.with_entropy:
            terms[2] = _entropies(last, temperature).sum()
        return seen, terms

    def forward(self, stack: Sequence[Segment]) -> list[LoopOutputs]:
        """Of rows of one shape, each without the batch axis."""
        segment = stack[0]
        predicting = as_index(segment.trained - 1)
        every_loop, draw = self.objective.name == "rltt", self.trained.draws.get(segment.micro_batch)
        model, devices = self.plain.model, self.plain.devices
        if draw is None:
            tokens = as_index(np.stack([one.tokens for one in stack]))
            return _by_row(forward_any(model, tokens, predicting, every_loop))
        if len(draw.generators) == len(devices):
            set_generators(devices, [torch.tensor(state, dtype=torch.uint8) for state in draw.generators])
        attended = as_index(draw.attention_mask)
        layout = {"attention_mask": attended, "position_ids": (attended.cumsum(1) - 1).clamp(0)}
        if draw.packed_positions is not None:  # transformers keeps packed trajectories apart only if it gets no mask
            layout = {"position_ids": as_index(draw.packed_positions)}
        outputs = forward_any(model, as_index(draw.input_ids), predicting + segment.column, every_loop, **layout)
        self.drew_alike &= generators_sha256(devices) == draw.generators_after
        return [_by_row(outputs)[segment.row]]

    def _support(self, segment: Segment, sample: Trajectory | None) -> Tensor | None:
        """What the sampler's filter kept, where the trainer renormalises over that."""
        renormalises = self.objective.renormalised or (self.objective.score_centering and self.sampling.filtered)
        offsets = segment.offsets_in(sample)
        if not renormalises or sample is None or offsets is None or sample.candidate_ids is None:
            return None
        return as_index(sample.candidate_ids[offsets])

    def _head(self, segment: Segment, sample: Trajectory | None, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """The sampler's candidates and their log-probabilities, [token, candidate], for score centering."""
        offsets = segment.offsets_in(sample)
        if self.objective.score_centering is None or sample is None or offsets is None:
            return None
        if sample.candidate_ids is None or sample.candidate_logprobs is None:
            return None
        ids, logprobs = as_index(sample.candidate_ids[offsets]), torch.tensor(sample.candidate_logprobs[offsets])
        return ids.clamp(min=0).to(device), logprobs.to(device)

    def _centering(self, logits: Tensor, ids: Tensor, sampler: Tensor) -> Tensor:
        trainer = logits.log_softmax(-1).gather(1, ids).masked_fill(~sampler.isfinite(), 0.0)
        coefficients = token_loss.centering_coefficients(
            trainer.detach().double().cpu().numpy(),
            sampler.double().cpu().numpy(),
            self.objective,
            self.sampling.filtered,
        )
        return (_like(coefficients, trainer) * trainer).sum()

    def _loop_weights(self, outputs: LoopOutputs, by_loop: Tensor) -> Tensor:  # [loop, token or 1]
        fixed = token_loss.fixed_loop_weights(self.objective, len(by_loop))
        if fixed is not None:
            return _like(fixed, by_loop)[:, None]
        if self.objective.loop_weights == "learned":
            return (_present(loop_mix(self.plain.model)).float() / self.objective.loop_tau).softmax(0)[:, None]
        weights, staying = [], torch.ones_like(by_loop[0])
        for gate in _present(outputs.exit_gates)[:-1].float():
            weights.append(staying * gate)
            staying = staying * (1 - gate)
        exits = torch.stack([*weights, staying])
        return exits.detach() if self.objective.detach_exit_pdf else exits


def _stacks(plain: PlainModel, rows: Mapping[object, Row]) -> Iterator[list[object]]:
    """The keys of short rows that need no padding to run together, and the same backward passes."""
    alike = defaultdict(list)
    for key, (segment, slopes) in rows.items():
        terms = slopes and (bool(slopes.reward.any()), bool(slopes.kl.any()))
        alike[len(segment.tokens), segment.trained.tobytes(), terms].append(key)
    for (length, *_), keys in alike.items():
        size = plain.rows_at_once(length)
        yield from (stack for at in range(0, len(keys), size) if len(stack := keys[at : at + size]) > 1)


def _by_row(outputs: LoopOutputs) -> list[LoopOutputs]:
    # Unbinding a batch of one would cost a copy in the backward pass.
    loops = [[loop.squeeze(0)] if len(loop) == 1 else loop.unbind() for loop in outputs.logits]
    return [
        LoopOutputs(list(logits), None if outputs.exit_gates is None else outputs.exit_gates[:, row])
        for row, logits in enumerate(zip(*loops, strict=True))
    ]


def _entropies(logits: Tensor, temperature: float) -> Tensor:
    slices = logits.split(rows_at_once(logits))
    pieces = ((rows.float() / temperature).log_softmax(-1).clamp(min=-1e4) for rows in slices)
    return torch.cat([-(logprobs.exp() * logprobs).sum(-1) for logprobs in pieces])


def _like(values: Floats, other: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=other.device)


def _present(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise ValueError("the model does not give the declared loop weights")
    return tensor
