"""Small random models of many architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlqual.models.damped import add_damped_loop
from rlqual.models.folders import TINY_MODELS, locate
from rlqual.models.pretrained import load_model

OURS = {"ouro": "tiny-ouro", "hrm_text": "tiny-hrm"}
SIZES = {"vocab_size": 112, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}
EXTRA = {
    "gpt2": {},
    "bloom": {},
    "gpt_neox": {"intermediate_size": 48},
    "mamba": {"state_size": 4},
    "mistral": LLAMA_LIKE | {"sliding_window": None},
    "gemma3_text": LLAMA_LIKE | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": LLAMA_LIKE | {"layer_types": ["conv", "full_attention"] * 2},
}


def loaded(name, loops=None, **changes):
    name = OURS.get(name, name)
    if name in TINY_MODELS:
        return load_model(locate(name), loops=loops)
    settings = SIZES | EXTRA.get(name, LLAMA_LIKE) | {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **settings | changes)).eval()
    if loops:
        add_damped_loop(model, loops, None)
    return model
