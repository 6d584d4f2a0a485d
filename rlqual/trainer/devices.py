"""Precision, determinism and random state, on CPU and CUDA alike."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from rlqual.errors import InputError, RlqualError


def precision(dtype: str, device: torch.device) -> torch.autocast:
    """Casts are cached only without gradient: one cached inside a model's own no_grad block would lose it."""
    cached = not torch.is_grad_enabled()
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16", cache_enabled=cached)


@contextmanager
def computing_on(name: str, *, deterministic: bool) -> Iterator[torch.device]:
    device = torch.device(name)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats itself only with a fixed one
        if not torch.cuda.is_available():
            raise InputError("workers.device: `cuda` was asked for, and torch finds no GPU. Use `cpu` or `auto`.")
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        torch.cuda.set_device(device)
    mode, filling = torch.get_deterministic_debug_mode(), torch._C._get_deterministic_fill_uninitialized_memory()
    torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield device
    except torch.OutOfMemoryError as error:
        raise RlqualError(
            f"{device} ran out of memory. Lower training.micro_batch or sampling.max_new_tokens, or use "
            f"model.dtype: bfloat16, model.lora, or workers.sharding: fsdp2 with more workers. ({str(error)[:160]})"
        ) from error
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        raise RlqualError(
            f"this model needs {str(error).split()[0]}, which has no deterministic kernel on {device}. "
            "Set training.deterministic: false."
        ) from error
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch._C._set_deterministic_fill_uninitialized_memory(filling)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def global_random_state(device: torch.device) -> dict[str, Tensor]:
    """The trainer draws from none of these, but a reward or a model may."""
    _, python_words, spare = random.getstate()
    _, numpy_words, *numpy_rest = np.random.get_state()
    state = {
        "python": torch.tensor([*python_words, torch.nan if spare is None else spare], dtype=torch.float64),
        "numpy": torch.tensor([*np.asarray(numpy_words).tolist(), *numpy_rest], dtype=torch.float64),
        "torch": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_global_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    *words, spare = state["python"].tolist()
    random.setstate((random.getstate()[0], tuple(map(int, words)), None if np.isnan(spare) else spare))
    *words, position, has_spare, spare = state["numpy"].tolist()
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), int(position), int(has_spare), spare))
    torch.set_rng_state(state["torch"].clone())
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone(), device)
