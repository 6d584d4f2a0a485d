"""Saves the model as `trainer.save_model` does for use, and loads it again."""

import copy
import re
from pathlib import Path
from typing import Any

from torch import nn

from rlqual.errors import theirs
from rlqual.models.forward import unwrapped


def can_export(model: Any) -> bool:
    """Not where loading needs more than the saved folder and the unchanged base weights."""
    if getattr(unwrapped(model), "hf_quantizer", None) is not None:
        return False
    adapters = getattr(model, "peft_config", {}).values()
    plain = all(a.peft_type == "LORA" and a.init_lora_weights in (True, False, "gaussian") for a in adapters)
    return plain and (not adapters or hasattr(model, "get_base_model"))


def export(trainer: Any, folder: Path) -> nn.Module | None:
    """Every process calls it; the first gets the model."""
    theirs(trainer.save_model, str(folder))
    if not trainer.is_world_process_zero():
        return None
    base = unwrapped(trainer.model)
    options = {"dtype": base.dtype, "attn_implementation": base.config._attn_implementation}
    options["use_kernels"] = base.use_kernels
    if (folder / "adapter_config.json").exists():
        from peft import PeftModel

        fresh = type(base).from_pretrained(
            None, config=copy.deepcopy(base.config), state_dict=_base_weights(base), **options
        )
        reloaded = PeftModel.from_pretrained(fresh, str(folder), torch_device="cpu")
    else:
        reloaded = type(base).from_pretrained(str(folder), **options)
    model: nn.Module = reloaded.to(base.device)
    return model


def _base_weights(base: nn.Module) -> dict[str, Any]:
    adapters = ("lora_", ".modules_to_save.", "trainable_tokens_")
    return {
        re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name): tensor.to("cpu", copy=True)
        for name, tensor in base.state_dict().items()
        if not any(part in name for part in adapters)
    }
