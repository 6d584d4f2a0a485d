"""Small models for real stacks, and checks of TRL scripts in those stacks' own environments."""

import os
from pathlib import Path

from tests.check.support import check_script
from tests.support.runs import made_once

SHIMS = Path(__file__).with_name("shims")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
_WORDS = ["<pad>", "<eos>", "<unk>", "Say", "times", "a", "e", "ae", *"0123456789", "user", "assistant", "tool"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{{ 'assistant ' if add_generation_prompt else '' }}"
)


def python_of(stack):
    return str(Path(os.environ["RLQUAL_STACKS"], stack, "bin", "python"))


def shimmed(code):
    return f"import sys\nsys.path.append({str(SHIMS)!r})\n{code}"


def word_model(tool_template=None):
    """Its heads have the least size that vLLM's attention takes. With tools, one of its few words is a whole call."""

    def save(folder):
        import torch
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

        words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_WORDS)}, unk_token="<unk>"))
        words.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Digits(True)])
        special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
        names = {"model_input_names": ["input_ids", "attention_mask"], "chat_template": _TEMPLATE}
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special, **names)
        if tool_template == "qwen3":
            from trl.chat_template_utils import qwen3_chat_template

            tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
            tokenizer.add_tokens(["<|im_start|>"])
            tokenizer.chat_template = qwen3_chat_template
        if tool_template:
            tokenizer.add_tokens([CALL])
        tokenizer.save_pretrained(folder)
        settings = Path(folder, "tokenizer_config.json")  # under the name that transformers 4 knows too
        settings.write_text(settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
        sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
        tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
        config = LlamaConfig(num_hidden_layers=2, initializer_range=0.05, bos_token_id=None, **sizes, **tokens)
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)

    return str(made_once(f"words-{tool_template}", save))


def check_in_stack(stack, folder, code="", **keywords):
    older_name = 'config["gradient_checkpointing"] = config.pop("activation_checkpointing")'
    return check_script(
        folder, shimmed(f"model = MODEL = {word_model()!r}\n{older_name}\n{code}"), python=python_of(stack), **keywords
    )
