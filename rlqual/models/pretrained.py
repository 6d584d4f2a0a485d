"""Loading a model folder. Nothing in it is executed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from rlqual.errors import InputError
from rlqual.models.damped import add_damped_loop
from rlqual.models.ouro import register_ouro

LOOPED_BY_DESIGN = ("ouro", "hrm_text")

# A process's first load builds transformers' table of renamed weights. Built on import, forked workers inherit it.
with suppress(ImportError):  # the table is no public part of the library
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")


def load_config(folder: Path) -> Any:
    with _reading(folder, "configuration"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def load_tokenizer(folder: Path) -> Any:
    with _reading(folder, "tokenizer"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_model(folder: Path, *, loops: int | None = None, loop_layers: tuple[int, int] | None = None) -> Any:
    """In float32 on the CPU, with dropout off. `loops` gives a model that has none of its own the damped loop."""
    config = load_config(folder)
    if config.model_type in LOOPED_BY_DESIGN:
        if loop_layers is not None:
            raise InputError(f"model.loop_layers: {config.model_type} loops all its layers. Remove the key.")
        if loops is not None and config.model_type == "ouro":
            config.total_ut_steps = loops
        elif loops is not None:
            config.num_hidden_layers = config.num_hidden_layers // config.H_cycles * loops  # it counts cache slots
            config.H_cycles = loops
    with _reading(folder, "weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would fetch unpinned ones from the hub
            output_loading_info=True,
        )
    model, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"model.name: {folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}, which would "
            "start at random. Use a checkpoint of the whole causal language model."
        )
    if config.model_type not in LOOPED_BY_DESIGN and loops is not None and loops > 1:
        add_damped_loop(model, loops, loop_layers)
    return model.eval()


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps the library's progress bars and advice out of our own progress."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _reading(folder: Path, what: str) -> Iterator[None]:
    register_ouro()
    try:
        with quietly():
            yield
    except MemoryError:
        raise
    except Exception as error:  # a damaged or foreign folder fails in many libraries, each with its own errors
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(
            f"model.name: cannot load the {what} in {folder}: {reason} "
            "(rlqual loads causal language models that transformers knows, and runs no remote code.)"
        ) from error
