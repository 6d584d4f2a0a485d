"""Random models: of real shapes for a GPU, and small ones for the rehearsal."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlqual.models.pretrained import quietly
from rlqual.models.tiny import tiny_folder

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}


def _shape(vocabulary, *sizes, **others):
    return {"model_type": "llama", "vocab_size": vocabulary, **dict(zip(_KEYS, sizes, strict=True)), **others}


SHAPES = {
    "135M": _shape(49152, 576, 1536, 30, 9, 3),  # as SmolLM2, but untied
    "1B": _shape(32000, 2048, 8192, 16, 32, 8),  # Llama 3.2's layers; 1.1B with this vocabulary, untied
    "MoE": _shape(49152, 512, 512, 8, 8, 2, **_EXPERTS),
    "small": _shape(256, 32, 64, 4, 2, 1),
    "small-MoE": _shape(256, 32, 32, 2, 2, 1, **_EXPERTS),
}


def stop_tokens(shape):
    """So many that responses of a random model end, at uneven lengths."""
    return list(range(1, SHAPES[shape]["vocab_size"], 24))


def random_model(shape, device="cpu"):
    """With logits as spread as a trained model's."""
    config = AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=False, attention_dropout=0.1, eos_token_id=1)
    torch.manual_seed(0)
    with quietly(), torch.device(device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.lm_head.weight *= 2 / model.lm_head.weight.norm(dim=1).mean()
    return model.eval()


def model_folder(shape, folder):
    with quietly():
        random_model(shape).save_pretrained(folder)
        AutoTokenizer.from_pretrained(tiny_folder("tiny")).save_pretrained(folder)
    return folder
