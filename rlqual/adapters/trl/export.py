"""Saves a trained model as for use, and loads it again."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from rlqual.capture.stored_weights import model_folder
from rlqual.errors import theirs
from rlqual.models.forward import own_class, unwrapped
from rlqual.tensors.shards import fsdp_units


def can_export(trainer: Any) -> bool:
    """Not where loading needs more than the saved folder and the unchanged base weights."""
    model = trainer.model
    adapters = getattr(model, "peft_config", {}).values()
    if not adapters:
        return getattr(unwrapped(model), "hf_quantizer", None) is None
    plain = all(a.peft_type == "LORA" and a.init_lora_weights in (True, False, "gaussian") for a in adapters)
    return plain and hasattr(model, "get_base_model") and bool(model_folder(model) or not _is_wrapped(trainer))


def export(trainer: Any, folder: Path) -> nn.Module | None:
    """Every process calls it; the first gets the model."""
    if trainer.is_fsdp_enabled:  # `save_model` writes nothing under any other type
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    theirs(trainer.save_model, str(folder))
    trainer.accelerator.wait_for_everyone()
    if not trainer.is_world_process_zero():
        return None
    if trainer.is_deepspeed_enabled:
        _undo_zero(folder)
    if not (folder / "adapter_config.json").exists():
        return _loaded(trainer, folder)
    from peft import PeftModel

    if _is_wrapped(trainer):
        bare = _loaded(trainer, model_folder(trainer.model))
    else:
        frozen = {id(weight): weight for weight in trainer.model.parameters() if not weight.requires_grad}
        bare = _without_adapters(copy.deepcopy(trainer.model.base_model, frozen))  # it shares the base's weights
    return PeftModel.from_pretrained(bare, str(folder), torch_device="cpu")


def _is_wrapped(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or fsdp_units(trainer.model))


def _loaded(trainer: Any, folder: Path | None) -> nn.Module:
    base = unwrapped(trainer.model)
    # Beside its shards and Adam's state, a GPU may have no room for the whole. A CPU has none of its kernels.
    is_spread = _is_wrapped(trainer) and trainer.args.world_size > 1
    attention = base.config._attn_implementation
    options = {"dtype": base.dtype, "attn_implementation": None if is_spread and attention != "eager" else attention}
    options |= {"use_kernels": True} if getattr(base, "use_kernels", False) and not is_spread else {}
    if quantisation := getattr(base.config, "quantization_config", None):
        options["quantization_config"] = quantisation
    model: nn.Module = own_class(base).from_pretrained(str(folder), **options)
    return model if is_spread or quantisation else model.to(base.device)


def _undo_zero(folder: Path) -> None:
    """So that one rank can load a model. Without the gathering option, ZeRO 3 saves shards, to be joined like this."""
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    if (folder / "latest").exists():
        theirs(convert_zero_checkpoint_to_fp32_state_dict, str(folder), str(folder), safe_serialization=True)


def _without_adapters(adapted: Any) -> Any:
    """PEFT's own `unload` would keep the trained copy of a module that the adapter saves whole."""
    for module in list(adapted.modules()):
        for patch in ("forward", "_original_forward"):  # TRL's and accelerate's still call the live model
            vars(module).pop(patch, None)
        for name, child in module.named_children():
            if hasattr(child, "modules_to_save"):
                setattr(module, name, getattr(child, "original_module", child))
    return adapted.unload()
