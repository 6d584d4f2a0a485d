"""Other ways to run the model or the sampler, tried on log-probabilities that the declared way does not give."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlqual.evidence.arrays import Floats, Integers
from rlqual.evidence.declaration import DeclaredSampling
from rlqual.evidence.trajectories import Trajectory
from rlqual.models.forward import as_index, forward_any, token_logprobs, unwrapped
from rlqual.reference.filters import COMMON_TOP_K, COMMON_TOP_P
from rlqual.replay.plain import PlainModel

_MOST_TOKENS = 64
_TOP_K = sorted({*COMMON_TOP_K, *range(2, 17), 25, 30, 32, 128, 200, 256})
_TOP_P = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.97, 0.98, 0.99)
_MIN_P = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.5)
_PENALTIES = (1.01, 1.02, 1.03, 1.05, 1.08, 1.1, 1.15, 1.2, 1.25, 1.3, 1.5, 2.0)


def hidden_token(
    plain: PlainModel, tokens: Integers, targets: Integers, recorded: Floats, sampling: DeclaredSampling, limit: float
) -> int | None:
    """A token of the prompt that was masked as if it were padding."""
    if not (plain.takes_layout and len(targets)):
        return None
    config, prompt = unwrapped(plain.model).config, set(tokens[: targets[0]].tolist())
    special = [getattr(config, f"{name}_token_id", None) for name in ("pad", "eos", "bos")]
    suspects = {token for ids in (*special, sampling.stop_tokens, 0) if ids is not None for token in np.ravel(ids)}
    ids = as_index(tokens)[None]
    for token in sorted(suspects & prompt):
        mask = ((ids != token) | (torch.arange(len(tokens)) >= targets[0])).long()
        for layout in ({}, {"position_ids": (mask.cumsum(1) - 1).clamp(0)}):
            with plain.running():
                logits = forward_any(plain.model, ids, as_index(targets - 1), attention_mask=mask, **layout).logits[-1]
            found = token_logprobs(logits[0], as_index(tokens[targets]), sampling.temperature).cpu().numpy()
            if abs(found - recorded).max() <= limit:
                return int(token)
    return None


def sampler_filter(plain: PlainModel, samples: Sequence[Trajectory], temperature: float, limit: float) -> str:
    """A filter or penalty that gives nearly all of the sampler's first log-probabilities; else empty."""
    with plain.running():
        logits = torch.cat([plain.logits(one.tokens, one.sampled[:_MOST_TOKENS]).cpu() for one in samples])
    tokens = as_index(np.concatenate([one.tokens[one.sampled[:_MOST_TOKENS]] for one in samples]))
    recorded = torch.cat([torch.tensor(one.logprobs[:_MOST_TOKENS]) for one in samples if one.logprobs is not None])
    rivals = dict(_filtered(logits / temperature, tokens))
    earlier = torch.zeros_like(logits, dtype=torch.bool)
    for row, prefix in enumerate(one.tokens[:at] for one in samples for at in one.sampled[:_MOST_TOKENS]):
        earlier[row, as_index(prefix)] = True
    for penalty in _PENALTIES:
        penalised = torch.where(earlier, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        rivals[f"repetition_penalty {penalty}"] = token_logprobs(penalised, tokens, temperature)
    errors = {name: (values - recorded).abs() for name, values in rivals.items()}
    best = min(errors, key=lambda name: float(errors[name].mean()))
    unfiltered = (token_logprobs(logits, tokens, temperature) - recorded).abs()
    is_near = (errors[best] <= limit).float().mean() >= 0.9 and errors[best].mean() < 0.2 * unfiltered.mean()
    return best if is_near else ""


def _filtered(logits: Tensor, tokens: Tensor) -> Iterator[tuple[str, Tensor]]:
    own, falling = token_logprobs(logits, tokens, 1.0), logits.softmax(-1).sort(descending=True).values
    mass = falling.cumsum(-1)

    def of_the_first(counts: Tensor) -> Tensor:  # [token, 1]
        return own - mass.gather(1, counts.clamp(1, mass.shape[1]) - 1)[:, 0].log()

    def nucleus(share: float, top_k: int) -> Tensor:
        return (mass < share * mass[:, :top_k][:, -1:]).sum(1, keepdim=True) + 1

    yield from ((f"top_k {k}", of_the_first(torch.full((len(own), 1), k))) for k in _TOP_K)
    yield from ((f"top_p {p}", of_the_first(nucleus(p, mass.shape[1]))) for p in _TOP_P)
    yield from ((f"min_p {p}", of_the_first((falling >= p * falling[:, :1]).sum(1, keepdim=True))) for p in _MIN_P)
    yield from ((f"top_k {k} and top_p {p}", of_the_first(nucleus(p, k))) for k in COMMON_TOP_K for p in COMMON_TOP_P)
