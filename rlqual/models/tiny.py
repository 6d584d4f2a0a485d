"""Small random models, built on the spot, with the awkward traits of real ones.

The pad token is the end token, the template and the tokenizer each add a BOS, some strings have two encodings, and
the folder ships a dropout rate and a sampling temperature that a trainer must not pick up.
"""

import hashlib
import os
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from rlqual.errors import RlqualError
from rlqual.models.ouro import register_ouro
from rlqual.models.pretrained import quietly

BOS, EOS, STOP, UNKNOWN = "<s>", "</s>", "<stop>", "<unk>"

_COMMON = "aeot"
_MERGES = [(left, right) for left in _COMMON for right in _COMMON if left != right]
_TOKENS = [BOS, EOS, STOP, UNKNOWN, "\n", " ", *string.digits, *string.ascii_letters, *string.punctuation]
_TOKENS += [left + right for left, right in _MERGES]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'][0] }}:{{ message['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_LOGIT_OFFSETS = {EOS: 3.7, STOP: 2.0, BOS: -6.0, UNKNOWN: -6.0} | dict.fromkeys(_COMMON, 2.0)
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "tiny": {
        "model_type": "llama",
        "num_hidden_layers": 6,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "attention_dropout": 0.1,
    },
    "tiny-ouro": {"model_type": "ouro", "num_hidden_layers": 2, "total_ut_steps": 3, "tie_word_embeddings": False},
    "tiny-hrm": {"model_type": "hrm_text", "num_hidden_layers": 1, "L_cycles": 2, "embedding_scale": 1.0},
}
# A seed, and the divisor of the offsets with which most responses, but not all, end within 12 tokens.
_DRAWS = {"tiny": (2, 2.4), "tiny-ouro": (0, 1.3), "tiny-hrm": (0, 3.3)}


def tiny_folder(name: str) -> Path:
    """The model's folder in the user's cache. It appears whole, and another release's is never mistaken for it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlqual" / "models"
    folder = cache / f"{name}-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=cache))
        try:
            build_tiny(name, partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        if not folder.is_dir():  # else another process built it meanwhile
            raise RlqualError(
                f"cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
            ) from None
    return folder


def build_tiny(name: str, folder: Path) -> None:
    register_ouro()
    special: dict[str, Any] = {"bos_token_id": _TOKENS.index(BOS), "eos_token_id": _TOKENS.index(EOS)}
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}
    with quietly(), torch.random.fork_rng(devices=[]), torch.no_grad():
        config = AutoConfig.for_model(
            **_ARCHITECTURES[name], **sizes, **special, vocab_size=len(_TOKENS), max_position_embeddings=2048
        )
        model = AutoModelForCausalLM.from_config(config)
        _draw_weights(model, *_DRAWS[name])
        model.save_pretrained(folder)
        generation = GenerationConfig(do_sample=True, temperature=0.1, pad_token_id=_TOKENS.index(EOS), **special)
        generation.save_pretrained(folder)
        _tokenizer().save_pretrained(folder)


def _draw_weights(model: Any, seed: int, divisor: float) -> None:
    """No layer writes to channel 0, so the head's first column acts as a bias that makes some tokens likely."""
    random = np.random.RandomState(seed)  # its stream is the same in every NumPy release
    for name, weight in sorted(model.named_parameters(), key=lambda named: named[0]):
        drawn = torch.from_numpy(random.standard_normal(tuple(weight.shape)))
        if "norm" in name:
            weight.copy_(0.1 * drawn + (0.3 if "layernorm_2" in name else 1.0))
        elif weight.ndim == 1:
            weight.copy_(0.1 * drawn)
        elif "embed_tokens" in name or "lm_head" in name:
            weight.copy_(0.25 * drawn)
            weight[:, 0] = 1.0
        else:
            writes = name.endswith(("o_proj.weight", "down_proj.weight"))
            weight.copy_(drawn * (0.3 if writes else 1.0) / weight.shape[1] ** 0.5)
            weight[:, 0] = 0
            if writes:
                weight[0] = 0
    if model.config.tie_word_embeddings:  # or each token would mostly predict itself
        model.model.norm.weight[1::2] *= -1
    for token, offset in _LOGIT_OFFSETS.items():
        model.get_output_embeddings().weight[_TOKENS.index(token), 0] += offset / divisor


def _tokenizer() -> Any:
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, _MERGES, unk_token=UNKNOWN))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, _TOKENS.index(BOS))])
    core.add_special_tokens([BOS, EOS, STOP, UNKNOWN])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=BOS,
        eos_token=EOS,
        pad_token=EOS,
        unk_token=UNKNOWN,
        extra_special_tokens=[STOP],
        chat_template=_TEMPLATE,
    )
