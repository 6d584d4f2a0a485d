"""The replay's cheap gradient against plain autograd, on architectures that use their weights in different ways."""

import numpy as np
import pytest
import torch
import transformers

from rlqual.models.damped import add_damped_loop
from rlqual.models.forward import forward_any, token_logprobs
from rlqual.replay.plain import PlainModel
from rlqual.replay.taps import RowsMixed

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 3}
CONFIGS = {
    "tied, with a padding row": transformers.LlamaConfig(**SIZES, intermediate_size=8, tie_word_embeddings=True),
    "wide, with biases": transformers.Qwen2Config(
        **SIZES | {"hidden_size": 256}, intermediate_size=256, num_key_value_heads=2
    ),
    "no nn.Linear, and dropout": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "scaled and soft-capped": transformers.Gemma2Config(
        **SIZES, intermediate_size=8, num_key_value_heads=1, head_dim=8
    ),
}
TOKENS = [1, 3, 7, 7, 3, 12, 5]


@pytest.mark.parametrize("name", CONFIGS)
def test_tapped_gradients_equal_autograds(name, monkeypatch):
    monkeypatch.setattr("rlqual.replay.taps.SMALLEST_TAPPED", 0)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).train()
    coordinates = {key: torch.randperm(weight.numel())[:400] for key, weight in model.named_parameters()}
    plain = PlainModel(model, "float32")

    def total(logits):
        return token_logprobs(logits, torch.tensor(TOKENS[2:]), 0.7).sum()

    with plain.running(coordinates) as taps:
        tapped = taps.gradient(total(plain.logits(np.array(TOKENS), np.arange(2, 7))))[0]
    assert all(weight.grad is None for weight in model.parameters())

    total(model.eval()(torch.tensor([TOKENS])).logits[0, 1:-1]).backward()
    dense = torch.cat([weight.grad.flatten()[coordinates[key]] for key, weight in model.named_parameters()])
    torch.testing.assert_close(tapped, dense, atol=1e-5, rtol=1e-4)


def stacked_and_alone(config, loops=1):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if loops > 1:
        add_damped_loop(model, loops, (0, 0))
    coordinates = {key: torch.randperm(weight.numel())[:400] for key, weight in model.named_parameters()}
    plain, rows = PlainModel(model, "float32"), torch.randint(20, (3, 7))

    def gradient(stack):
        with plain.running(coordinates, rows=len(stack)) as taps:
            logits = torch.stack(forward_any(model, stack, torch.arange(1, 6), every_loop=True).logits)
            return taps.gradient(sum(token_logprobs(logits[:, at], row[2:], 0.7).sum() for at, row in enumerate(stack)))

    return gradient(rows), torch.cat([gradient(row[None]) for row in rows])


@pytest.mark.parametrize("loops", [1, 3])
@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["tied, with a padding row"],
        CONFIGS["wide, with biases"],
        transformers.Qwen3Config(**SIZES, intermediate_size=8, num_key_value_heads=1, head_dim=8),
    ],
    ids=["llama", "biases", "a norm for each head"],
)
def test_stacked_rows_keep_their_own_gradients(config, loops):
    stacked, alone = stacked_and_alone(config, loops)
    assert not torch.allclose(alone[0], alone[1], atol=1e-3)
    torch.testing.assert_close(stacked, alone, atol=1e-5 * float(alone.abs().max()), rtol=1e-4)


def test_a_weight_that_no_tap_follows_refuses_stacked_rows():
    with pytest.raises(RowsMixed):
        stacked_and_alone(CONFIGS["no nn.Linear, and dropout"])
