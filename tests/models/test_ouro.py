import json

import torch
from safetensors.torch import save_file
from torch import nn

from rlqual.models.forward import forward_loops, loop_count
from rlqual.models.ouro import OuroForCausalLM
from rlqual.models.pretrained import load_config, load_model

TOKENS = torch.tensor([[0, 20, 21, 22, 23, 24], [0, 30, 31, 32, 33, 34]])
PUBLISHED = {
    "model_type": "ouro",
    "architectures": ["OuroForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_ouro.OuroConfig",
        "AutoModelForCausalLM": "modeling_ouro.OuroForCausalLM",
    },
    "torch_dtype": "bfloat16",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "max_position_embeddings": 65536,
    "sliding_window": None,
    "use_sliding_window": False,
    "layer_types": ["full_attention"] * 24,
    "total_ut_steps": 4,
    "early_exit_threshold": 1.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
SMALL = PUBLISHED | {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}


def shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    layer = {f"self_attn.{part}_proj": (width, width) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {f"{where}_layernorm{side}": (width,) for where in ("input", "post_attention") for side in ("", "_2")}
    return {
        **dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (config["vocab_size"], width)),
        **{
            f"model.layers.{n}.{name}.weight": layer[name] for n in range(config["num_hidden_layers"]) for name in layer
        },
        "model.norm.weight": (width,),
        "model.early_exit_gate.weight": (1, width),
        "model.early_exit_gate.bias": (1,),
    }


def test_at_its_published_size_it_has_the_published_tensors(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))
    with torch.device("meta"):
        model = OuroForCausalLM(load_config(tmp_path))
    tensors = model.state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == shapes(PUBLISHED)
    assert (len(tensors), sum(tensor.numel() for tensor in tensors.values())) == (269, 1_434_652_673)
    assert loop_count(model) == 4


def test_a_checkpoint_in_the_published_form_loads_whole_and_follows_the_description(tmp_path):
    random = torch.Generator().manual_seed(0)
    stored = {name: (0.3 * torch.randn(shape, generator=random)).bfloat16() for name, shape in shapes(SMALL).items()}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    model, weights = load_model(tmp_path), {name: tensor.float() for name, tensor in stored.items()}
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        angle = torch.arange(6.0)[:, None] * 1e6 ** (-torch.arange(8) / 8)
        low, high = x[..., :8], x[..., 8:]
        return torch.cat([low * angle.cos() - high * angle.sin(), high * angle.cos() + low * angle.sin()], -1)

    h, logits, gates = weights["model.embed_tokens.weight"][TOKENS], [], []
    for _ in range(4):
        for at in ("model.layers.0", "model.layers.1"):
            x = norm(h, f"{at}.input_layernorm")
            q, k, v = (linear(x, f"{at}.self_attn.{part}_proj").view(2, 6, 2, 16).transpose(1, 2) for part in "qkv")
            attention = (rotate(q) @ rotate(k).mT / 4 + torch.full((6, 6), -torch.inf).triu(1)).softmax(-1)
            x = linear((attention @ v).transpose(1, 2).flatten(2), f"{at}.self_attn.o_proj")
            h = h + norm(x, f"{at}.input_layernorm_2")
            x = norm(h, f"{at}.post_attention_layernorm")
            x = nn.functional.silu(linear(x, f"{at}.mlp.gate_proj")) * linear(x, f"{at}.mlp.up_proj")
            h = h + norm(linear(x, f"{at}.mlp.down_proj"), f"{at}.post_attention_layernorm_2")
        h = norm(h, "model.norm")
        logits.append(linear(h, "lm_head"))
        gates.append((linear(h, "model.early_exit_gate")[..., 0] + weights["model.early_exit_gate.bias"]).sigmoid())
    found = forward_loops(model, TOKENS, every_loop=True)
    torch.testing.assert_close([*found.logits, *found.exit_gates], logits + gates, atol=1e-4, rtol=0)
