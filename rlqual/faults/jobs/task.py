"""What every job trains: a tiny model that has learned the format of an answer, and not yet how to subtract."""

import re
import string
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

END = "<end>"  # also the padding
Row = dict[str, Any]
Scorer = Callable[[str, Any], float | None]  # of a completion's text and its row's answer


def boxed(text: str) -> str | None:
    found = re.findall(r"\\boxed\{([^{}]*)\}", text)
    return found[-1] if found else None


class Task:
    """A case overrides what it needs, and leaves its mistake out if `self.healthy`."""

    instruction = "Use \\boxed{} for "
    samples = 8
    length = 10
    dropout = 0.0

    def __init__(self, healthy: bool) -> None:
        torch.manual_seed(0)
        self.healthy = healthy
        self.rows = [self.row(10 + number // 4, number % 4) for number in torch.randperm(100).tolist()]
        self.tokenizer = self.new_tokenizer()
        self.model = self._new_model()

    def row(self, number: int, difference: int) -> Row:
        return {"prompt": f"{self.instruction}{number + difference}-{number}=", "answer": str(difference)}

    def demonstration(self, row: Row, place: int) -> str:
        return f"{'.' * (place % 3)}\\boxed{{{row['answer']}}}"

    def scorers(self) -> list[Scorer]:
        return [self.accuracy, self.well_formed]

    def accuracy(self, text: str, answer: Any) -> float | None:
        return float(boxed(text) == answer)

    def well_formed(self, text: str, answer: Any) -> float | None:
        return 0.25 * bool(re.fullmatch(r"[^{}]*\\boxed\{[\d.]+\}", text))

    def tags(self) -> list[Any]:
        return []

    def new_tokenizer(self) -> Any:
        signs = [END, "<unknown>", *string.printable[:-3]]
        letters = Tokenizer(models.WordLevel({sign: at for at, sign in enumerate(signs)}, unk_token="<unknown>"))
        letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token=END, eos_token=END, padding_side="left")
        tokenizer.add_tokens([AddedToken("\\boxed{"), *self.tags()])
        return tokenizer

    def _new_model(self) -> Any:
        """Random weights, and a fraction of a second of supervised training."""
        sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "vocab_size": len(self.tokenizer), "attention_dropout": self.dropout}
        model = LlamaForCausalLM(LlamaConfig(bos_token_id=None, eos_token_id=0, initializer_range=0.1, **sizes))
        texts = [row["prompt"] + self.demonstration(row, place) + END for place, row in enumerate(self.rows)]
        batch = self.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for own, row in zip(labels, self.rows, strict=True):
            own[: len(self.tokenizer.encode(row["prompt"]))] = -100
        weights = list(model.parameters())
        for step, drawn in enumerate(torch.randint(len(texts), (30, 16))):  # a check would stop at an optimizer's step
            loss = model(batch.input_ids[drawn], labels=labels[drawn]).loss
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                weight.data -= 0.001 * (30 - step) * gradient.sign()
        return model

    def train(self) -> None:
        raise NotImplementedError


def start(cases: Mapping[str, Any]) -> None:
    """Trains the class that is named after the id on the command line."""
    for module in [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.")]:
        module.__name__ = module.__name__.removeprefix("rlqual.")  # else a check takes this code's errors for its own
    name, *flags = sys.argv[1:]
    cases[name.title().replace("-", "")](healthy="--healthy" in flags).train()
