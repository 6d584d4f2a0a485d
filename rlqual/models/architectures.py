"""Which models the fast paths fit."""

from torch import nn

from rlqual.models.forward import unwrapped

# Every layer is full causal attention that honours a 4D mask and position ids, and the logits are the head's output.
PLAIN_ATTENTION = ("gpt2", "hrm_text", "llama", "mistral", "olmo2", "ouro", "qwen2", "qwen3", "smollm3")


def has_plain_attention(model: nn.Module) -> bool:
    config = unwrapped(model).config
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in PLAIN_ATTENTION
        and config._attn_implementation in ("sdpa", "eager")
        and getattr(config, "sliding_window", None) is None
        and rope not in ("dynamic", "longrope")  # these depend on the longest sequence in the batch
    )
