"""Saves `training_args.bin` without its secrets. A resume never reads the file, and the script keeps its values."""

import copyreg
import functools
import pickle
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME

from rlqual.redaction.redactor import Redactor
from rlqual.redaction.sources import of_setting


@functools.cache  # once in a process
def save_without_secrets() -> None:
    """At `torch.save`, which a subclass's own way to save calls too; no file holds them even for a moment."""
    save = torch.save

    @functools.wraps(save)
    def redacting_save(obj: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
        if str(f).endswith(TRAINING_ARGS_NAME) and not arguments:
            redactor = Redactor(of_setting("", getattr(obj, "__dict__", obj)))
            obj, keywords["pickle_module"] = redactor.setting("", obj), _redacting_pickle(redactor)
        save(obj, f, *arguments, **keywords)

    torch.save = redacting_save


def _redacting_pickle(redactor: Redactor) -> ModuleType:
    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            """Called for every object that is not plain data, however deep it lies."""
            if isinstance(obj, type | FunctionType | Enum | str) or type(obj) in copyreg.dispatch_table:
                return NotImplemented
            reduced = obj.__reduce_ex__(2)
            if isinstance(reduced, str):
                return reduced
            build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
            arguments, state = redactor.setting("", arguments), redactor.setting("", state)
            items = items and iter(redactor.setting("", list(items)))
            return build, arguments, state, items, pairs and iter(redactor.setting("", dict(pairs)).items())

    module = ModuleType("redacting_pickle")
    vars(module)["Pickler"] = Pickler
    return module
