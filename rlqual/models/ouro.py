"""Ouro, whose whole stack of layers runs `total_ut_steps` times. Its checkpoints load here with no remote code."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Cache, DynamicCache, LlamaConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding, apply_rotary_pos_emb


class OuroConfig(LlamaConfig):
    model_type = "ouro"
    total_ut_steps: int = 4


class OuroAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.grouped = config.num_key_value_heads != config.num_attention_heads
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor, angles: tuple[Tensor, Tensor], mask: Tensor, cache: Any, slot: int) -> Any:
        query, key, value = (
            projection(hidden).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = apply_rotary_pos_emb(query, key, *angles)
        if cache is not None:
            key, value = cache.update(key, value, slot)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, enable_gqa=self.grouped)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class OuroLayer(nn.Module):
    """Each branch is normalised going in and coming out."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.self_attn = OuroAttention(config)
        self.mlp = LlamaMLP(config)
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.input_layernorm_2 = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, angles: tuple[Tensor, Tensor], mask: Tensor, cache: Any, slot: int) -> Any:
        attended = self.self_attn(self.input_layernorm(hidden), angles, mask, cache, slot)
        hidden = hidden + self.input_layernorm_2(attended)
        return hidden + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(hidden)))


class OuroStack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(OuroLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)
        self.rotary_emb = LlamaRotaryEmbedding(config)

    def forward(self, input_ids: Tensor, position_ids: Tensor, mask: Tensor, cache: Cache | None, loops: int) -> Any:
        hidden = self.embed_tokens(input_ids)
        angles = self.rotary_emb(hidden, position_ids)
        for loop in range(loops):
            for index, layer in enumerate(self.layers):
                hidden = layer(hidden, angles, mask, cache, loop * len(self.layers) + index)
            hidden = self.norm(hidden)
            self.early_exit_gate(hidden)  # `forward_loops` reads it; the logits are the last loop's whatever it says
        return hidden


class OuroForCausalLM(PreTrainedModel):
    config_class = OuroConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.model = OuroStack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutput:
        """`attention_mask` is [batch, key] for padding, or a whole [batch, 1, query, key] mask."""
        seen = cache.get_seq_length() if cache is not None else 0
        keys = torch.arange(seen + input_ids.shape[1], device=input_ids.device)
        queries = keys[seen:, None]
        if attention_mask is None:
            attention_mask = keys <= queries
        elif attention_mask.ndim == 2:  # padding attends to itself, as a row with no key has no softmax
            attention_mask = (attention_mask.bool()[:, None, None] & (keys <= queries)) | (keys == queries)
        if position_ids is None:
            position_ids = queries.T
        hidden = self.model(input_ids, position_ids, attention_mask, cache, self.config.total_ut_steps)
        return CausalLMOutput(logits=self.lm_head(hidden[:, -logits_to_keep:]))


def register_ouro() -> None:
    AutoConfig.register("ouro", OuroConfig, exist_ok=True)
    AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM, exist_ok=True)
