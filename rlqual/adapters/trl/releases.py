"""What differs between the releases of TRL, and which of its trainers a script uses."""

import re
import sys
from typing import Any

import transformers
import trl

TESTED = {"TRL": ("0.19", "0.24", "0.29", "1.0", "1.20"), "transformers": ("4.57", "5.19", "5.27")}
_LAST_OLD, _FIRST_NEW = (1, 0), (1, 20)


def release(package: Any = trl) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", package.__version__)[:2])


def has_old_losses() -> bool | None:
    """Some formulas changed between two tested releases. None for one that lies between them."""
    return release() <= _LAST_OLD if not _LAST_OLD < release() < _FIRST_NEW else None


def untested_versions() -> list[str]:
    return [
        f"{name} {package.__version__} is an untested version: the check is tested with {', '.join(TESTED[name])}, and "
        "judges by their formulas."
        for name, package in (("TRL", trl), ("transformers", transformers))
        if ".".join(map(str, release(package))) not in TESTED[name]
    ]


def is_rloo(trainer: Any) -> bool:
    return isinstance(trainer, getattr(sys.modules.get("trl.trainer.rloo_trainer"), "RLOOTrainer", ()))


def own_loss_of(trainer: Any) -> str:
    """The name of TRL's subclass whose loss this is, if it is not `GRPOTrainer`'s or `RLOOTrainer`'s."""
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and {"compute_loss", "_compute_loss"} & vars(kind).keys():
            is_usual = kind.__module__ in ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
            return "" if is_usual else f"{kind.__module__.split('.')[-2]}.{kind.__name__}"
    return ""
