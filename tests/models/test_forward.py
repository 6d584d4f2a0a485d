import copy

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from rlqual.errors import InputError
from rlqual.models.damped import add_damped_loop
from rlqual.models.forward import forward_loops, loop_count
from rlqual.models.kernels import fast_linears, sparse_tied_embedding
from tests.models.zoo import loaded

TOKENS = torch.tensor([[0, 20, 21, 22, 23, 24], [0, 30, 31, 32, 33, 34]])
LOOPED = [("tiny", 4), ("gpt2", 2), ("bloom", 2), ("gemma3_text", 2), ("tiny-ouro", 4), ("tiny-hrm", 3)]


@pytest.mark.parametrize(("name", "loops"), LOOPED)
def test_loops_differ_and_the_last_is_the_models_own_output(name, loops):
    model, keep = loaded(name, loops), torch.tensor([1, 4])
    every = forward_loops(model, TOKENS, keep=keep, every_loop=True).logits
    assert len(every) == loop_count(model) == loops
    assert all((earlier - every[-1]).abs().max() > 1e-3 for earlier in every[:-1])
    torch.testing.assert_close(every[-1], model(TOKENS, use_cache=False).logits[:, keep])
    torch.testing.assert_close(forward_loops(model, TOKENS, keep=keep).logits, every[-1:])


@pytest.mark.parametrize("block", [(2, 3), (0, 0), (4, 5)])
def test_the_damped_loop_follows_its_formula_and_renames_nothing(block):
    plain, looped = loaded("tiny"), loaded("tiny")
    add_damped_loop(looped, 3, block)
    layers, hidden = plain.model.layers, plain.model.embed_tokens(TOKENS)
    angles = plain.model.rotary_emb(hidden, torch.arange(6)[None])

    def through(some, hidden, damping=1):
        for layer in some:
            hidden = hidden + (layer(hidden, position_embeddings=angles) - hidden) / damping
        return hidden

    hidden, expected = through(layers[: block[0]], hidden), []
    for _ in range(3):
        hidden = through(layers[block[0] : block[1] + 1], hidden, 3)
        expected.append(plain.lm_head(plain.model.norm(through(layers[block[1] + 1 :], hidden))))
    torch.testing.assert_close(forward_loops(looped, TOKENS, every_loop=True).logits, expected, atol=1e-4, rtol=0)
    assert list(looped.state_dict()) == list(plain.state_dict())


def test_a_block_outside_the_model_is_refused():
    with pytest.raises(InputError, match=r"model.loop_layers: \[4, 6\].*0 to 5"):
        add_damped_loop(loaded("tiny"), 2, (4, 6))


class EveryLoop(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self):
        return torch.stack(forward_loops(self.model, TOKENS, every_loop=True).logits)


@pytest.mark.parametrize("name", ["tiny", "tiny-ouro", "tiny-hrm"])
def test_a_copy_and_a_functional_call_use_their_own_weights(name):
    original = EveryLoop(loaded(name, 3))
    before, twin = original(), copy.deepcopy(original)
    with torch.no_grad():
        for weight in twin.parameters():
            weight.mul_(1.1)
    assert not torch.allclose(twin(), before)
    torch.testing.assert_close(torch.func.functional_call(original, dict(twin.named_parameters())), twin())
    assert torch.equal(original(), before)


@pytest.mark.parametrize(("bias", "outputs"), [(False, 300), (True, 300), (False, 5000)])
def test_fast_linears_agree_with_plain_ones_and_leave_no_trace(bias, outputs):
    layer, inputs = nn.Linear(256, outputs, bias=bias), torch.randn(2, 9, 256)[:, 2:].requires_grad_()
    plain = layer(inputs)
    with fast_linears(layer):
        fast = layer(inputs)
    with torch.no_grad(), fast_linears(layer, frozen=True):
        frozen = layer(inputs)
    slope, leaves = torch.randn_like(plain), [inputs, *layer.parameters()]
    torch.testing.assert_close([fast, frozen], [plain, plain])
    torch.testing.assert_close(torch.autograd.grad(fast, leaves, slope), torch.autograd.grad(plain, leaves, slope))
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("tied", [True, False])
def test_a_sparse_embedding_leaves_the_same_dense_gradient(tied):
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, pad_token_id=0, tie_word_embeddings=tied, **sizes))
    embedding, tokens = model.get_input_embeddings(), TOKENS.repeat(1, 2)
    (plain,) = torch.autograd.grad(model(tokens, labels=tokens).loss, embedding.weight)
    with sparse_tied_embedding(model):
        model(tokens, labels=tokens).loss.backward()
    assert not embedding.sparse
    assert not embedding.weight.grad.is_sparse
    torch.testing.assert_close(embedding.weight.grad, plain)
