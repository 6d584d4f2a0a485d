"""Decodes held-out prompts greedily: in float32 and eval mode, leaving every random generator as it was."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from rlqual.evidence.declaration import DeclaredSampling
from rlqual.evidence.records import Decode
from rlqual.witness.plain import PlainModel

MAX_NEW_TOKENS = 24

Continuation = tuple[list[int], list[float]]


def decode_greedily(model: nn.Module, prompts: Mapping[str, list[int]], sampling: DeclaredSampling) -> list[Decode]:
    if not prompts:
        return []
    plain, rows = PlainModel(model, "float32"), list(prompts.values())
    limit, stops = min(sampling.max_new_tokens or MAX_NEW_TOKENS, MAX_NEW_TOKENS), sampling.stop_tokens or []
    if hasattr(model, "generation_config"):
        continuations = plain.run(lambda _: _with_cache(plain, rows, limit, stops))
    else:
        continuations = plain.run(lambda _: [_without_cache(plain, row, limit, stops) for row in rows])
    return [Decode(name, row, *new) for (name, row), new in zip(prompts.items(), continuations, strict=True)]


def _with_cache(plain: PlainModel, prompts: Sequence[list[int]], limit: int, stops: list[int]) -> list[Continuation]:
    width = max(map(len, prompts))
    model: Any = plain.model
    output = model.generate(
        input_ids=torch.tensor([row[:1] * (width - len(row)) + row for row in prompts], device=plain.device),
        attention_mask=torch.tensor(
            [[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=plain.device
        ),
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        max_new_tokens=limit,
        eos_token_id=stops or None,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[:, width:]
    steps = zip(output.logits, tokens.T, strict=False)
    logprobs = torch.cat([logits.float().log_softmax(-1).gather(1, token[:, None]) for logits, token in steps], 1)
    continuations = []
    for row, scores in zip(tokens.tolist(), logprobs.tolist(), strict=True):
        end = next((at + 1 for at, token in enumerate(row) if token in stops), len(row))
        continuations.append((row[:end], scores[:end]))
    return continuations


def _without_cache(plain: PlainModel, prompt: list[int], limit: int, stops: list[int]) -> Continuation:
    tokens: list[int] = []
    logprobs: list[float] = []
    while len(tokens) < limit and not (tokens and tokens[-1] in stops):
        logits = plain.forward(torch.tensor([prompt + tokens]), torch.tensor([len(prompt + tokens) - 1])).logits[-1]
        best = logits[0, 0].float().log_softmax(-1).max(0)
        tokens.append(int(best.indices))
        logprobs.append(float(best.values))
    return tokens, logprobs
