"""Runs the trainer's own model on held-out prompts, with no copy of it, and leaves no trace in it or in a generator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from rlqual.capture.wrappers import unwrap_model
from rlqual.evidence.declaration import DeclaredSampling
from rlqual.evidence.records import Decode, Export, Scores
from rlqual.models.forward import as_index, forward_any, token_logprobs
from rlqual.models.kernels import fast_linears
from rlqual.models.rounding import NOISE_SEQUENCES, REPACKING, autocast, jittered, largest_gap
from rlqual.reference.tolerances import EPSILON
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.generators import devices_of
from rlqual.tensors.shards import TensorSource, dtype_name, reshard

MAX_NEW_TOKENS = 24

Result = TypeVar("Result")
Continuation = tuple[list[int], list[float]]


class Heldout:
    """In the dtype of its weights, unless its kernels need the trainer's. If it is sharded, all ranks ask together."""

    def __init__(self, source: TensorSource, forward_dtype: Callable[[], str | None], is_ours: bool) -> None:
        self._kernels = fast_linears if is_ours else nullcontext  # another's model runs as it is
        self._source, self._model, self._forward_dtype = source, source.model, forward_dtype
        self._needs_autocast = source.is_sharded  # where a failed pass could not be tried again
        self.initial: list[list[float]] = []  # so that an export which equals the initial model can be told as such

    def decode(self, prompts: Mapping[str, list[int]], sampling: DeclaredSampling) -> list[Decode]:
        """Greedily."""
        model, rows, in_step = self._model, list(prompts.values()), self._source.is_sharded
        limit, stops = min(sampling.max_new_tokens or MAX_NEW_TOKENS, MAX_NEW_TOKENS), sampling.stop_tokens or []
        if rows and hasattr(model, "generation_config") and not in_step:
            continuations = self._run(model, lambda: _with_cache(model, rows, limit, stops))
        else:
            ends = [] if in_step else stops  # a sharded model needs as many passes on every rank
            continuations = self._run(model, lambda: [_without_cache(model, row, limit, ends) for row in rows])
        return [
            Decode(name, row, *_cut(*new, stops))
            for (name, row), new in zip(prompts.items(), continuations, strict=True)
        ]

    def scores(self, prompts: Mapping[str, list[int]]) -> Scores:
        return self._with_noise([tokens for _, tokens in sorted(prompts.items())][:NOISE_SEQUENCES], "float32")

    def export(self, reloaded: nn.Module | None, stored: str, decodes: Sequence[Decode]) -> Export | None:
        """`stored` is the reloaded model's narrowest dtype."""
        ordered = sorted(decodes, key=lambda decode: decode.prompt_id)
        sequences = [decode.prompt_tokens + decode.tokens for decode in ordered]
        weights = self._source.weights()
        live, marks = self._with_noise(sequences, stored), fingerprints(weights)
        if reloaded is None:
            return None
        reloaded = unwrap_model(reloaded)
        again = dict(reloaded.named_parameters())
        is_same = (
            again.keys() == weights.keys() and fingerprints(again, {n: w.dtype for n, w in weights.items()}) == marks
        )
        if narrowest_dtype(self._model) == "float32":
            reloaded.float()
        return Export(live.dtype, live.noise, live.logprobs, self._score(reloaded, sequences), self.initial, is_same)

    def _with_noise(self, sequences: Sequence[list[int]], stored: str) -> Scores:
        scores = self._score(self._model, sequences)
        computed = self._forward_dtype() if self._needs_autocast else None
        dtype = max(stored, narrowest_dtype(self._model), computed or stored, key=lambda name: EPSILON.get(name, 0))
        with _evaluating(self._model, dtype), jittered(self._model), self._kernels(self._model):
            rounded = [_logprobs(self._model, tokens) for tokens in sequences[:NOISE_SEQUENCES]]
        return Scores(dtype, largest_gap(scores, rounded), scores)

    def _score(self, model: nn.Module, sequences: Sequence[list[int]]) -> list[list[float]]:
        with self._kernels(model):
            return self._run(model, lambda: [_logprobs(model, tokens) for tokens in sequences])

    def _run(self, model: nn.Module, work: Callable[[], Result]) -> Result:
        if not self._needs_autocast:
            try:
                with _evaluating(model, None):
                    return work()
            except Exception:  # as FlashAttention's, which refuses float32
                if self._forward_dtype() not in ("bfloat16", "float16"):
                    raise
                self._needs_autocast = True
        with _evaluating(model, self._forward_dtype()):
            return work()


def narrowest_dtype(model: nn.Module) -> str:
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return dtype_name(min(dtypes, key=lambda dtype: dtype.itemsize))


@contextmanager
def _evaluating(model: nn.Module, dtype: str | None) -> Iterator[None]:
    with ExitStack() as undo:

        def set_for_now(module: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in model.modules():
            set_for_now(module, "training", False)
            if REPACKING in vars(module):
                set_for_now(module, REPACKING, False)
            if "_original_forward" in vars(module):  # accelerate wraps `forward` in autocast
                set_for_now(module, "forward", vars(module)["_original_forward"])
        devices = devices_of(model)
        undo.callback(reshard, model)
        undo.enter_context(torch.random.fork_rng([device for device in devices if device.type == "cuda"]))
        undo.enter_context(torch.no_grad())
        undo.enter_context(autocast(devices[0], dtype))
        yield


def _logprobs(model: nn.Module, tokens: list[int]) -> list[float]:
    """Of every token after the first."""
    if len(tokens) < 2:
        return []
    logits = forward_any(model, as_index([tokens]), torch.arange(len(tokens) - 1)).logits[-1][0]
    return token_logprobs(logits, as_index(tokens[1:]), 1.0).tolist()


def _cut(tokens: list[int], logprobs: list[float], stops: list[int]) -> Continuation:
    end = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
    return tokens[:end], logprobs[:end]


def _with_cache(model: Any, prompts: Sequence[list[int]], limit: int, stops: list[int]) -> list[Continuation]:
    width, device = max(map(len, prompts)), devices_of(model)[0]
    output = model.generate(
        input_ids=torch.tensor([row[:1] * (width - len(row)) + row for row in prompts], device=device),
        attention_mask=torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=device),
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
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


def _without_cache(model: nn.Module, prompt: list[int], limit: int, stops: list[int]) -> Continuation:
    tokens: list[int] = []
    logprobs: list[float] = []
    while len(tokens) < limit and not (tokens and tokens[-1] in stops):
        logits = forward_any(model, as_index([prompt + tokens]), as_index([len(prompt + tokens) - 1])).logits[-1]
        best = logits[0, 0].float().log_softmax(-1).max(0)
        tokens.append(int(best.indices))
        logprobs.append(float(best.values))
    return tokens, logprobs
