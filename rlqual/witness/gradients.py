"""Each trained row's own gradient, term by term, by a float32 backward pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlqual.errors import Unmeasured
from rlqual.evidence.arrays import Floats
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.replays import WitnessedRow, WitnessedUpdate
from rlqual.models.forward import LoopOutputs, loop_mix
from rlqual.reference import token_loss
from rlqual.reference.slopes import RowSlopes, advantage_of, completion_offsets, row_slopes, with_logprobs
from rlqual.reference.tolerances import EPSILON, logprob_tolerance
from rlqual.witness.generators import RandomState, set_generators
from rlqual.witness.plain import PlainModel, token_logprobs
from rlqual.witness.samples import NOISE_SEQUENCES, largest_gap
from rlqual.witness.taps import Taps
from rlqual.witness.temperature import enough_for_a_fit, fit_temperature


@dataclass(frozen=True)
class DropoutDraw:
    """What it takes to draw a micro-batch's dropout masks again: its padded shape and the generator's state."""

    input_ids: Tensor
    attention_mask: Tensor
    rng_state: RandomState


@dataclass(frozen=True)
class Subject:
    row: TrainedRow
    sample: Sample | None
    draw: DropoutDraw | None = None
    place: int = 0  # in the draw's batch


@dataclass(frozen=True)
class _Finding:
    logprobs: WitnessedRow
    gradients: Floats  # [term, coordinate]: reward, KL, entropy


def witness_rows(
    plain: PlainModel, subjects: Sequence[Subject], declared: Declaration, coordinates: Mapping[str, Tensor]
) -> tuple[WitnessedUpdate, Floats | None]:
    """The gradients are [term, row, coordinate]; None where the objective cannot be replayed."""
    if any(not 0 < position < len(s.row.tokens) for s in subjects for position in s.row.trained):
        return WitnessedUpdate([], skipped="the loss mask keeps padding"), None
    skipped = "" if coordinates else "no tensor is trainable"
    rows = [subject.row for subject in subjects]
    if any(row.trained and row.logprobs is None for row in rows):  # a loss that ran a forward pass of its own
        scored = _Replay(plain, declared, {}).run([(subject, None) for subject in subjects], noisy=False)
        rows = [with_logprobs(row, found.logprobs) for row, found in zip(rows, scored, strict=True)]
    try:
        slopes: Sequence[RowSlopes | None] = [
            row_slopes(row, subject.sample, declared.objective) for row, subject in zip(rows, subjects, strict=True)
        ]
    except Unmeasured as reason:
        skipped = str(reason)
    if skipped:
        slopes, coordinates = [None] * len(subjects), {}
    replay = _Replay(plain, declared, coordinates)
    work = list(zip(subjects, slopes, strict=True))
    exact = replay.run(work, noisy=False)

    # Noise is measured where it weighs most: on the largest gradients, else on the longest rows.
    sizes = [(float(np.linalg.norm(found.gradients)), len(found.logprobs.logprobs)) for found in exact]
    distinct = {size: row for row, size in enumerate(sizes)}
    chosen = [distinct[size] for size in sorted(distinct, reverse=True)[:NOISE_SEQUENCES]]
    noisy = replay.run([work[row] for row in chosen], noisy=True)
    error = sum(
        float(((exact[row].gradients - found.gradients) ** 2).sum()) for row, found in zip(chosen, noisy, strict=True)
    )
    size = sum(sizes[row][0] ** 2 for row in chosen)
    update = WitnessedUpdate(
        rows=[found.logprobs for found in exact],
        logprob_noise=largest_gap(
            [exact[row].logprobs.logprobs for row in chosen], [f.logprobs.logprobs for f in noisy]
        ),
        gradient_noise=(error / size) ** 0.5 if size else 0.0,
        skipped=skipped,
    )
    gap = largest_gap([row.logprobs or [] for row in rows], [row.logprobs for row in update.rows])
    if gap > logprob_tolerance(plain.dtype if plain.dtype in EPSILON else None, update.logprob_noise):
        update = replace(update, temperature=trainer_temperature(plain, subjects, declared))
    gradients = np.array([found.gradients for found in exact], np.float32).reshape(len(exact), 3, replay.width)
    return update, None if skipped else gradients.transpose(1, 0, 2)


def trainer_temperature(plain: PlainModel, subjects: Sequence[Subject], declared: Declaration) -> float | None:
    """Another temperature than the declared one, if it explains the trainer's log-probabilities."""
    usable = (s for s in subjects if s.row.logprobs and all(0 < at < len(s.row.tokens) for at in s.row.trained))
    chosen = sorted(usable, key=lambda subject: -len(subject.row.trained))
    chosen = chosen[: enough_for_a_fit([len(subject.row.trained) for subject in chosen])]
    if not chosen:
        return None
    replay = _Replay(plain, declared, {})

    def last_logits(_: Taps) -> Tensor:
        return torch.cat([outputs.logits[-1][place] for outputs, place in map(replay.forward, chosen)])

    tokens = [subject.row.tokens[at] for subject in chosen for at in subject.row.trained]
    recorded = [value for subject in chosen for value in subject.row.logprobs or []]
    logits = plain.run(last_logits, dropout=declared.model.dropout)
    return fit_temperature(logits, tokens, recorded, declared.sampling.temperature)


class _Replay:
    def __init__(self, plain: PlainModel, declared: Declaration, coordinates: Mapping[str, Tensor]) -> None:
        self.plain, self.coordinates, self.dropout = plain, coordinates, declared.model.dropout
        self.objective, self.sampling = declared.objective, declared.sampling
        self.with_entropy = declared.objective.entropy_coef or declared.omits("objective.entropy_coef")
        self.width = sum(map(len, coordinates.values()))

    def run(self, work: Sequence[tuple[Subject, RowSlopes | None]], noisy: bool) -> list[_Finding]:
        def find_all(taps: Taps) -> list[_Finding]:
            return list(self._find(work, taps))

        return self.plain.run(find_all, coordinates=self.coordinates, noisy=noisy, dropout=self.dropout)

    def _find(self, work: Sequence[tuple[Subject, RowSlopes | None]], taps: Taps) -> Iterator[_Finding]:
        repeats: dict[object, _Finding] = {}
        for subject, slopes in work:
            row = subject.row
            if not row.trained:
                yield _Finding(WitnessedRow([], []), np.zeros((3, self.width)))
                continue
            inputs = (row.tokens, row.trained, slopes and (slopes.reward.tolist(), slopes.kl.tolist()))
            key = id(subject) if subject.draw or self.objective.score_centering else repr(inputs)
            if key not in repeats:
                repeats[key] = self._one(subject, slopes, taps)
            yield repeats[key]

    def _one(self, subject: Subject, slopes: RowSlopes | None, taps: Taps) -> _Finding:
        row, temperature = subject.row, self.sampling.temperature
        outputs, place = self.forward(subject)
        logits = torch.stack([loop[place] for loop in outputs.logits]).float()  # [loop, token, vocabulary]
        tokens = torch.tensor([row.tokens[position] for position in row.trained])
        by_loop = token_logprobs(logits, tokens, temperature)
        unrenormalised = None
        last = logits[-1] / temperature
        head = self._head(subject, logits.device)
        if head is not None and self.sampling.filtered:
            unrenormalised = by_loop[-1].tolist()
            in_support = torch.zeros_like(last).scatter_add(1, head[0], head[1].isfinite().float()) > 0
            last = last.masked_fill(~in_support, torch.finfo(last.dtype).min)
            by_loop = token_logprobs(last, tokens, 1.0)[None]
        seen = WitnessedRow(by_loop[-1].tolist(), token_logprobs(logits[-1], tokens, 1.0).tolist(), unrenormalised)

        gradients = np.zeros((3, self.width))
        if slopes is None:
            return _Finding(seen, gradients)
        advantage = advantage_of(row, subject.sample) or 0.0
        if advantage:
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

    def forward(self, subject: Subject) -> tuple[LoopOutputs, int]:
        predicting = torch.tensor(subject.row.trained) - 1
        every_loop, draw = self.objective.name == "rltt", subject.draw
        if draw is None:
            return self.plain.forward(torch.tensor([subject.row.tokens]), predicting, every_loop), 0
        set_generators(draw.rng_state)
        positions = (draw.attention_mask.cumsum(1) - 1).clamp(min=0)
        keep = predicting + subject.row.left_padding
        outputs = self.plain.forward(
            draw.input_ids, keep, every_loop, attention_mask=draw.attention_mask, position_ids=positions
        )
        return outputs, subject.place

    def _head(self, subject: Subject, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """The sampler's candidates and their log-probabilities, [token, candidate], for score centering."""
        sample, offsets = subject.sample, completion_offsets(subject.row, subject.sample)
        if self.objective.score_centering is None or not (offsets and sample):
            return None
        if not (sample.candidate_ids and sample.candidate_logprobs):
            return None
        pad = torch.nn.utils.rnn.pad_sequence
        ids = pad([torch.tensor(sample.candidate_ids[offset]) for offset in offsets], True, -1)
        logprobs = pad([torch.tensor(sample.candidate_logprobs[offset]) for offset in offsets], True, -torch.inf)
        return ids.clamp(min=0).to(device), logprobs.masked_fill(ids < 0, -torch.inf).to(device)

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
