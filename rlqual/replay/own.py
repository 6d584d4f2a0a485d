"""Replay on the trainer's own model, in its process, where no stock class has its architecture."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from rlqual.errors import RlqualError
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import REPLAY
from rlqual.evidence.records import Outcome
from rlqual.replay.phase import replay_phase
from rlqual.replay.process import reason_of
from rlqual.tensors.flat_parts import is_partitioned
from rlqual.tensors.fsdp1 import members_of
from rlqual.tensors.shards import fsdp_units, is_sharded, reshard


def replay_on_own_model(phase_folder: Path, snapshots: Path, model: nn.Module, say: Callable[[str], None]) -> None:
    """The model has done its work, and is of no use afterwards."""
    started, status, reason = time.monotonic(), "finished", ""
    try:
        _make_plain(model)
        with torch.autocast(next(model.parameters()).device.type, enabled=False):
            replay_phase(phase_folder, snapshots, own_model=model, progress=say)
    except Exception as error:  # of the user's model; what was recorded can still be judged
        traceback.print_exc()
        status, reason = "broken", reason_of(error)
    write_record(phase_folder / REPLAY / "outcome.json", Outcome(status, reason, round(time.monotonic() - started, 3)))


def _make_plain(model: nn.Module) -> None:
    """One process must run it alone. The snapshots fill a sharded model's weights."""
    if any(map(is_partitioned, model.parameters())):
        raise RlqualError("a model of the script's own cannot be replayed under ZeRO 3. Check it under stage 2.")
    if any(members_of(model)):
        raise RlqualError("a model of the job's own cannot be replayed under FSDP 1. Check it under FSDP2.")
    reshard(model)
    for unit in fsdp_units(model).values():
        state = unit._get_fsdp_state()
        state._pre_forward_hook_handle.remove()
        state._post_forward_hook_handle.remove()
        unit.__class__ = type(unit).__bases__[-1]
    whole: dict[int, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            weight.grad = None
            if is_sharded(weight):
                empty = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                setattr(module, name, whole.setdefault(id(weight), nn.Parameter(empty)))
        if vars(module).get("gradient_checkpointing"):
            vars(module)["gradient_checkpointing"] = False
        if "_original_forward" in vars(module):  # accelerate wraps `forward` in autocast
            module.forward = vars(module)["_original_forward"]
