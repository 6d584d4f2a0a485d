"""The plain, uncached forward pass of any causal language model, loop by loop."""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:  # it needs transformers, which a plain loop may lack
    from rlqual.models.damped import DampedLoop

# Every layer is full causal attention that honours a 4D mask and position ids, and the logits are the head's output.
PLAIN_ATTENTION = ("gpt2", "hrm_text", "llama", "mistral", "olmo2", "ouro", "qwen2", "qwen3", "smollm3")


@dataclass(frozen=True)
class LoopOutputs:
    logits: list[Tensor]  # each [batch, kept, vocab]; the last loop last
    exit_gates: Tensor | None = None  # [loops, batch, kept], after the sigmoid


def unwrapped(model: nn.Module) -> Any:
    """The transformers model, from under FSDP 1's wrapper and PEFT's."""
    model = model._modules.get("_fsdp_wrapped_module") or model
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def own_class(model: nn.Module) -> Any:
    """FSDP2 puts a class of its own in front."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))


def is_transformers(model: nn.Module) -> bool:
    """Any other model takes token ids alone, and returns logits."""
    return hasattr(model, "config") and hasattr(unwrapped(model), "get_output_embeddings")


def damped_loop(model: nn.Module) -> "DampedLoop | None":
    return getattr(unwrapped(model), "damped_loop", None)


def loop_count(model: nn.Module) -> int:
    config = unwrapped(model).config
    if config.model_type == "ouro":
        return int(config.total_ut_steps)
    if config.model_type == "hrm_text":
        return int(config.H_cycles)
    loop = damped_loop(model)
    return loop.loops if loop else 1


def loop_mix(model: nn.Module) -> Tensor | None:
    """[loops]: the logits of `learned` loop weights, if the model has them."""
    return getattr(unwrapped(model), "loop_mix", None)


def forward_loops(
    model: nn.Module,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    keep: Tensor | None = None,
    every_loop: bool = False,
) -> LoopOutputs:
    """Logits at the positions in `keep`, of the last loop or of each."""
    readout = _Readout(keep, every_loop, skip_head=False)
    logits = readout.run(model, input_ids, attention_mask, position_ids)
    if readout.states is None and keep is not None:  # this model does not call its head as a module
        logits = logits[:, keep]
    pieces = [logits] if len(logits) == len(input_ids) else list(logits.split(len(input_ids)))
    return LoopOutputs(pieces, readout.exit_gates())


def forward_any(
    model: nn.Module, input_ids: Tensor, keep: Tensor, every_loop: bool = False, **layout: Tensor
) -> LoopOutputs:
    """Of a plain module too. `keep` stays on the CPU, from where it can index the last layer's device."""
    device = next(model.parameters()).device
    if is_transformers(model):
        layout = {name: tensor.to(device) for name, tensor in layout.items()}
        return forward_loops(model, input_ids.to(device), keep=keep, every_loop=every_loop, **layout)
    output = model(input_ids.to(device))
    return LoopOutputs([getattr(output, "logits", output)[:, keep]], None)


def as_index(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.long)


def rows_at_once(logits: Tensor) -> int:
    """On a CPU their temporaries stay in the cache, and on a GPU the launches are few."""
    return 16 if logits.is_cpu else 256


def token_logprobs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """`logits` is [..., token, vocabulary] and `tokens` is [token]."""
    pieces, size = [], rows_at_once(logits)
    for rows, drawn in zip(logits.split(size, -2), tokens.to(logits.device).split(size), strict=True):
        logprobs = (rows.float() / temperature).log_softmax(-1)
        pieces.append(logprobs[..., torch.arange(len(drawn), device=drawn.device), drawn])
    return torch.cat(pieces, -1)


def forward_states(
    model: nn.Module, input_ids: Tensor, mask: Tensor, position_ids: Tensor | None, keep: Tensor, every_loop: bool
) -> tuple[Tensor, Tensor | None]:
    """As `forward_loops`, but stops before the output head: [loops, batch, kept, hidden], and the exit gates."""
    readout = _Readout(keep, every_loop, skip_head=True)
    readout.run(model, input_ids, mask, position_ids)
    assert readout.states is not None
    return readout.states.unflatten(0, (-1, len(input_ids))), readout.exit_gates()


def accepted(model: nn.Module, **arguments: Any) -> dict[str, Any]:
    """The arguments that the model's forward names: one with no position embedding takes no position ids."""
    names = inspect.signature(unwrapped(model).forward).parameters
    return {name: value for name, value in arguments.items() if name in names and value is not None}


class _Readout:
    """Hands the model's own head the wanted positions, with the loops stacked along the batch."""

    def __init__(self, keep: Tensor | None, every_loop: bool, skip_head: bool) -> None:
        self.keep = slice(None) if keep is None else keep
        self.every_loop = every_loop
        self.skip_head = skip_head
        self.states: Tensor | None = None
        self._loop_states: list[Tensor] = []
        self._gate_logits: list[Tensor] = []

    def run(self, model: nn.Module, input_ids: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> Any:
        inner = unwrapped(model)
        with ExitStack() as hooks:
            if (head := inner.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(self._before_head))
            if inner.config.model_type == "ouro":
                hooks.enter_context(inner.model.early_exit_gate.register_forward_hook(self._after_gate))
            elif inner.config.model_type == "hrm_text":
                hooks.enter_context(inner.model.H_module.register_forward_hook(self._after_cycle))
            elif self.every_loop and (loop := damped_loop(model)):
                hooks.enter_context(loop.reading_every_loop())
            optional = accepted(model, attention_mask=mask, position_ids=position_ids)
            return model(input_ids=input_ids, use_cache=False, **optional).logits

    def exit_gates(self) -> Tensor | None:
        return torch.stack(self._gate_logits).float().sigmoid() if self._gate_logits else None

    def _after_gate(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._loop_states.append(inputs[0])
        self._gate_logits.append(output[:, self.keep, 0])

    def _after_cycle(self, _: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> None:
        self._loop_states.append(output)

    def _before_head(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        hidden = torch.cat(self._loop_states) if self.every_loop and self._loop_states else inputs[0]
        self.states = hidden[:, self.keep]
        return self.states[:, :0] if self.skip_head else self.states


def has_plain_attention(model: nn.Module) -> bool:
    config = unwrapped(model).config
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in PLAIN_ATTENTION
        and config._attn_implementation in ("sdpa", "eager")
        and getattr(config, "sliding_window", None) is None
        and rope not in ("dynamic", "longrope")  # these depend on the longest sequence in the batch
    )
