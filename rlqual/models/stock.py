"""The stock model that an `Architecture` names. Whatever the record says, only classes of transformers are run."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from rlqual.errors import RlqualError
from rlqual.evidence.snapshots import Architecture

_STOCK_MODULES = ("transformers.models.", "rlqual.models.")
_LOADS_CODE = re.compile(r"^_|auto_map|_implementation$|^megatron_|^quantization_config$|^transformers_weights$")


def is_stock(kind: Any) -> bool:
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return is_model and kind.__module__.startswith(_STOCK_MODULES)


def build(architecture: Architecture, folder: Path | None = None) -> Any:
    """In float32. What the folder lacks starts at random."""
    settings = json.loads(architecture.config, object_hook=_without_code)
    if settings["model_type"] == "ouro":
        from rlqual.models.ouro import register_ouro

        register_ouro()
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    kind: Any = getattr(transformers, architecture.name, None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not is_stock(kind):
        raise RlqualError(f"{architecture.name} is no model of transformers {transformers.__version__}.")
    attention = "sdpa" if architecture.attention == "sdpa" else "eager"
    if folder is None:
        config._attn_implementation = attention
        model = kind(config)
    else:
        options: dict[str, Any] = {"dtype": torch.float32, "use_kernels": False}
        if transformers.__version__.startswith("4."):
            options = {"torch_dtype": torch.float32}
        options |= {"attn_implementation": attention, "ignore_mismatched_sizes": True, "local_files_only": True}
        model = kind.from_pretrained(folder, config=config, **options)
    if architecture.damped_loop:
        from rlqual.models.damped import add_damped_loop

        add_damped_loop(model, architecture.damped_loop[0], architecture.damped_loop[1:])
    adapted = _with_adapters(model, architecture)
    if architecture.loop_mix:
        model.loop_mix = nn.Parameter(torch.zeros(architecture.loop_mix))
    return adapted.float().eval()


def _with_adapters(model: Any, architecture: Architecture) -> Any:
    adapters = json.loads(architecture.adapters, object_hook=_without_code)
    if not adapters:
        return model
    from peft import LoraConfig, get_peft_model

    # Some ways to start an adapter change the base. All weights are loaded afterwards.
    (name, config), *others = (
        (name, LoraConfig(**settings | {"init_lora_weights": True})) for name, settings in adapters.items()
    )
    adapted: Any = get_peft_model(model, config, adapter_name=name)
    for name, config in others:
        adapted.add_adapter(name, config)
    adapted.base_model.set_adapter(architecture.active_adapters)
    return model if architecture.adapters_in_place else adapted


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _LOADS_CODE.search(key)}
