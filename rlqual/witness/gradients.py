"""Each trained row's own gradient, term by term, by a float32 backward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlqual.errors import Unmeasured
from rlqual.evidence.arrays import Floats, floats
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.replays import WitnessedRow, WitnessedUpdate
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.models.forward import LoopOutputs, loop_mix
from rlqual.reference import token_loss
from rlqual.reference.slopes import RowSlopes, advantage_of, row_slopes, with_logprobs
from rlqual.reference.tolerances import EPSILON, logprob_tolerance
from rlqual.witness.plain import PlainModel, RandomState, as_index, set_generators, token_logprobs
from rlqual.witness.samples import NOISE_SEQUENCES, largest_gap
from rlqual.witness.taps import Taps
from rlqual.witness.temperature import enough_for_a_fit, fit_temperature


@dataclass(frozen=True)
class DropoutDraw:
    """What it takes to draw a micro-batch's dropout masks again: its padded shape and the generator's state."""

    input_ids: Tensor
    attention_mask: Tensor
    packed_positions: Tensor | None
    rng_state: RandomState


@dataclass(frozen=True)
class TrainedUpdate:
    """One worker's share."""

    segments: Sequence[Segment]
    sample_of: Callable[[Segment], Trajectory | None]
    draws: Sequence[DropoutDraw | None]  # by micro-batch

    @property
    def has_signal(self) -> bool:
        return any(len(one.trained) and advantage_of(one, self.sample_of(one)) for one in self.segments)


@dataclass(frozen=True)
class _Finding:
    logprobs: WitnessedRow
    gradients: Floats  # [term, coordinate]: reward, KL, entropy


def witness_rows(
    plain: PlainModel, trained: TrainedUpdate, declared: Declaration, coordinates: Mapping[str, Tensor]
) -> tuple[WitnessedUpdate, Floats | None]:
    """The gradients are [term, segment, coordinate]; None where the objective cannot be replayed."""
    segments = trained.segments
    if not all(map(_has_targets_inside, segments)):
        return WitnessedUpdate([], skipped="the loss mask keeps padding"), None
    if not _can_draw_again(plain, trained):
        return WitnessedUpdate([], skipped="dropout on packed rows is replayed only in a transformers model"), None
    skipped = "" if coordinates else "no tensor is trainable"
    if any(len(one.trained) and one.logprobs is None for one in segments):  # a loss with a forward pass of its own
        scored = _Replay(plain, trained, declared, {}).run([(one, None) for one in segments], noisy=False)
        segments = [with_logprobs(one, found.logprobs) for one, found in zip(segments, scored, strict=True)]
    try:
        slopes: Sequence[RowSlopes | None] = [
            row_slopes(one, trained.sample_of(one), declared.objective) for one in segments
        ]
    except Unmeasured as reason:
        skipped = str(reason)
    if skipped:
        slopes, coordinates = [None] * len(segments), {}
    replay = _Replay(plain, trained, declared, coordinates)
    work = list(zip(segments, slopes, strict=True))
    exact = replay.run(work, noisy=False)

    # Noise is measured where it weighs most: on the largest gradients, else on the longest rows.
    sizes = [(float(np.linalg.norm(found.gradients)), len(found.logprobs.logprobs)) for found in exact]
    distinct = {size: at for at, size in enumerate(sizes)}
    chosen = [distinct[size] for size in sorted(distinct, reverse=True)[:NOISE_SEQUENCES]]
    pairs = list(zip([exact[at] for at in chosen], replay.run([work[at] for at in chosen], noisy=True), strict=True))
    error = sum(float(((found.gradients - noisy.gradients) ** 2).sum()) for found, noisy in pairs)
    size = sum(sizes[at][0] ** 2 for at in chosen)
    update = WitnessedUpdate(
        rows=[found.logprobs for found in exact],
        logprob_noise=largest_gap(*([pair[side].logprobs.logprobs for pair in pairs] for side in (0, 1))),
        gradient_noise=(error / size) ** 0.5 if size else 0.0,
        skipped=skipped,
    )
    recorded = [floats([]) if one.logprobs is None else one.logprobs for one in segments]
    gap = largest_gap(recorded, [seen.logprobs for seen in update.rows])
    if gap > logprob_tolerance(plain.dtype if plain.dtype in EPSILON else None, update.logprob_noise):
        update = replace(update, temperature=trainer_temperature(plain, trained, declared))
    gradients = np.array([found.gradients for found in exact], np.float32).reshape(len(exact), 3, replay.width)
    return update, None if skipped else gradients.transpose(1, 0, 2)


def trainer_temperature(plain: PlainModel, trained: TrainedUpdate, declared: Declaration) -> float | None:
    """Another temperature than the declared one, if it explains the trainer's log-probabilities."""
    usable = (one for one in trained.segments if one.logprobs is not None and len(one.trained))
    chosen = sorted(filter(_has_targets_inside, usable), key=lambda one: -len(one.trained))
    chosen = chosen[: enough_for_a_fit([len(one.trained) for one in chosen])]
    if not chosen or not _can_draw_again(plain, trained):
        return None
    replay = _Replay(plain, trained, declared, {})

    def last_logits(_: Taps) -> Tensor:
        return torch.cat([outputs.logits[-1][place] for outputs, place in map(replay.forward, chosen)])

    tokens = np.concatenate([one.tokens[one.trained] for one in chosen])
    recorded = np.concatenate([one.logprobs for one in chosen if one.logprobs is not None])
    logits = plain.run(last_logits, dropout=declared.model.dropout)
    return fit_temperature(logits, tokens, recorded, declared.sampling.temperature)


def _has_targets_inside(segment: Segment) -> bool:
    return bool(((segment.trained > 0) & (segment.trained < len(segment.tokens))).all())


def _can_draw_again(plain: PlainModel, trained: TrainedUpdate) -> bool:
    """A plain module takes token ids alone, so it cannot be told where a packed trajectory starts."""
    return hasattr(plain.model, "config") or all(not draw or draw.packed_positions is None for draw in trained.draws)


class _Replay:
    def __init__(
        self, plain: PlainModel, trained: TrainedUpdate, declared: Declaration, coordinates: Mapping[str, Tensor]
    ) -> None:
        self.plain, self.trained, self.coordinates, self.dropout = plain, trained, coordinates, declared.model.dropout
        self.objective, self.sampling = declared.objective, declared.sampling
        self.with_entropy = declared.objective.entropy_coef or declared.omits("objective.entropy_coef")
        self.width = sum(map(len, coordinates.values()))

    def run(self, work: Sequence[tuple[Segment, RowSlopes | None]], noisy: bool) -> list[_Finding]:
        def find_all(taps: Taps) -> list[_Finding]:
            return list(self._find(work, taps))

        return self.plain.run(find_all, coordinates=self.coordinates, noisy=noisy, dropout=self.dropout)

    def _find(self, work: Sequence[tuple[Segment, RowSlopes | None]], taps: Taps) -> Iterator[_Finding]:
        repeats: dict[object, _Finding] = {}
        for segment, slopes in work:
            if not len(segment.trained):
                yield _Finding(WitnessedRow(floats([]), floats([])), np.zeros((3, self.width)))
                continue
            inputs = [segment.tokens, segment.trained, *((slopes.reward, slopes.kl) if slopes else ())]
            is_unique = self.trained.draws[segment.micro_batch] or self.objective.score_centering
            key = id(segment) if is_unique else tuple(array.tobytes() for array in inputs)
            if key not in repeats:
                repeats[key] = self._one(segment, slopes, taps)
            yield repeats[key]

    def _one(self, segment: Segment, slopes: RowSlopes | None, taps: Taps) -> _Finding:
        temperature, sample = self.sampling.temperature, self.trained.sample_of(segment)
        outputs, place = self.forward(segment)
        logits = torch.stack([loop[place] for loop in outputs.logits]).float()  # [loop, token, vocabulary]
        tokens = as_index(segment.tokens[segment.trained])
        by_loop = token_logprobs(logits, tokens, temperature)
        unrenormalised = None
        last = logits[-1] / temperature
        head = self._head(segment, sample, logits.device)
        if head is not None and self.sampling.filtered:
            unrenormalised = floats(by_loop[-1].tolist())
            in_support = torch.zeros_like(last).scatter_add(1, head[0], head[1].isfinite().float()) > 0
            last = last.masked_fill(~in_support, torch.finfo(last.dtype).min)
            by_loop = token_logprobs(last, tokens, 1.0)[None]
        untempered = token_logprobs(logits[-1], tokens, 1.0)
        seen = WitnessedRow(floats(by_loop[-1].tolist()), floats(untempered.tolist()), unrenormalised)

        gradients = np.zeros((3, self.width))
        if slopes is None:
            return _Finding(seen, gradients)
        advantage = advantage_of(segment, sample) or 0.0
        if advantage or slopes.reward.any():
            credited = (self._loop_weights(outputs, place, by_loop) * by_loop).sum(0)
            reward = (_like(slopes.reward, credited) * credited).sum()
            if head is not None:
                reward = reward + advantage * self._centering(last, *head)
            gradients[0] = taps.gradient(reward).numpy()
        if slopes.kl.any():
            gradients[1] = taps.gradient((_like(slopes.kl, by_loop) * by_loop[-1]).sum()).numpy()
        if self.with_entropy:
            distribution = last.log_softmax(-1).clamp(min=-1e4)
            gradients[2] = taps.gradient(-(distribution.exp() * distribution).sum()).numpy()
        return _Finding(seen, gradients)

    def forward(self, segment: Segment) -> tuple[LoopOutputs, int]:
        predicting = as_index(segment.trained - 1)
        every_loop, draw = self.objective.name == "rltt", self.trained.draws[segment.micro_batch]
        if draw is None:
            return self.plain.forward(as_index(segment.tokens)[None], predicting, every_loop), 0
        set_generators(draw.rng_state)
        layout = {"attention_mask": draw.attention_mask, "position_ids": (draw.attention_mask.cumsum(1) - 1).clamp(0)}
        if draw.packed_positions is not None:  # transformers keeps packed trajectories apart only if it gets no mask
            layout = {"position_ids": draw.packed_positions}
        return self.plain.forward(draw.input_ids, predicting + segment.column, every_loop, **layout), segment.row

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

    def _loop_weights(self, outputs: LoopOutputs, place: int, by_loop: Tensor) -> Tensor:  # [loop, token or 1]
        fixed = token_loss.fixed_loop_weights(self.objective, len(by_loop))
        if fixed is not None:
            return _like(fixed, by_loop)[:, None]
        if self.objective.loop_weights == "learned":
            return (_present(loop_mix(self.plain.model)).float() / self.objective.loop_tau).softmax(0)[:, None]
        weights, staying = [], torch.ones_like(by_loop[0])
        for gate in _present(outputs.exit_gates)[:-1, place].float():
            weights.append(staying * gate)
            staying = staying * (1 - gate)
        exits = torch.stack([*weights, staying])
        return exits.detach() if self.objective.detach_exit_pdf else exits


def _like(values: Floats, other: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=other.device)


def _present(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise ValueError("the model does not give the declared loop weights")
    return tensor
