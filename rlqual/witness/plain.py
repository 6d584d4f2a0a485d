"""The model's plain forward, on borrowed weights, leaving no trace in the model or in any random generator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from rlqual.evidence.arrays import Integers
from rlqual.models.forward import LoopOutputs, forward_loops
from rlqual.witness.taps import Jitter, Taps

Result = TypeVar("Result")
RandomState = dict[torch.device, Tensor]  # of the global generators; a model may be split over several GPUs

_LOW_PRECISION = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class PlainModel:
    def __init__(self, model: nn.Module, dtype: str | None) -> None:
        self.model = model
        self.dtype = dtype  # of the trainer's forward pass
        self.device = next(model.parameters()).device

    def run(
        self,
        work: Callable[[Taps], Result],
        *,
        weights: Mapping[str, Tensor] | None = None,
        coordinates: Mapping[str, Tensor] | None = None,
        noisy: bool = False,
        dropout: bool = False,
    ) -> Result:
        """Calls `work` while the model runs in float32, or, if `noisy`, rounds as the trainer's may.

        `weights` stand in for the model's own. Gradients are on at the `coordinates`, if there are any.
        """
        coordinates = coordinates or {}
        borrowed = {}
        for name, own in self.model.named_parameters():
            weight = (weights or {}).get(name, own).detach().to(own.device)
            widen = weight.is_floating_point() and not noisy
            borrowed[name] = (weight.float() if widen else weight).requires_grad_(name in coordinates)
        taps = Taps(borrowed, coordinates, quick=not noisy)  # so the two runs also differ in their kernels
        low = _LOW_PRECISION.get(self.dtype or "") if noisy else None
        with ExitStack() as stack:
            stack.enter_context(self._undisturbed(dropout))
            stack.enter_context(torch.set_grad_enabled(bool(coordinates)))
            stack.enter_context(torch.autocast(self.device.type, dtype=low, enabled=low is not None))
            if not noisy:
                stack.enter_context(_full_float32())
            if coordinates or not noisy:
                stack.enter_context(taps)
            if noisy:
                stack.enter_context(Jitter())
            # In training mode a module may keep statistics in its buffers.
            buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()} if dropout else {}
            prefixed = {f"model.{name}": tensor for name, tensor in (borrowed | buffers).items()}
            return cast(Result, torch.func.functional_call(_Caller(self.model), prefixed, (lambda: work(taps),)))

    def forward(self, input_ids: Tensor, keep: Tensor, every_loop: bool = False, **padded: Tensor) -> LoopOutputs:
        """`keep` stays on the CPU, from where it can index the last layer's device, whichever that is."""
        input_ids = input_ids.to(self.device)
        if hasattr(self.model, "config"):
            padded = {name: tensor.to(self.device) for name, tensor in padded.items()}
            return forward_loops(self.model, input_ids, keep=keep, every_loop=every_loop, **padded)
        output = self.model(input_ids)  # not a Hugging Face model: token ids in, logits out
        return LoopOutputs([getattr(output, "logits", output)[:, keep]], None)

    def logits(self, tokens: Integers, targets: Integers) -> Tensor:  # [target, vocabulary]
        """What predicts the tokens at the positions `targets`."""
        outputs = self.forward(as_index(tokens)[None], as_index(targets - 1))
        return outputs.logits[-1][0].float()

    @contextmanager
    def _undisturbed(self, dropout: bool) -> Iterator[None]:
        with ExitStack() as undo:

            def set_for_now(module: nn.Module, name: str, value: object) -> None:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

            for module in self.model.modules():
                if not dropout:
                    set_for_now(module, "training", False)
                if vars(module).get("gradient_checkpointing"):
                    set_for_now(module, "gradient_checkpointing", False)
                if "_original_forward" in vars(module):  # accelerate wraps `forward` in autocast
                    set_for_now(module, "forward", vars(module)["_original_forward"])
            undo.enter_context(torch.random.fork_rng([on for on in devices_of(self.model) if on.type == "cuda"]))
            yield


def devices_of(model: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(weight.device for weight in model.parameters()))


def read_generators(devices: list[torch.device]) -> RandomState:
    return {on: torch.cuda.get_rng_state(on) if on.type == "cuda" else torch.get_rng_state() for on in devices}


def set_generators(states: RandomState) -> None:
    for device, state in states.items():
        if device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)


def as_index(values: Integers) -> Tensor:
    return torch.tensor(values, dtype=torch.long)


def token_logprobs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """`logits` is [..., token, vocabulary] and `tokens` is [token]."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs[..., torch.arange(len(tokens), device=logits.device), tokens.to(logits.device)]


@contextmanager
def _full_float32() -> Iterator[None]:
    """A trainer may have let float32 products round to TF32; the noisy run keeps that."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class _Caller(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
