"""TRL's `trainer_state.json`, and the dicts that it prints."""

import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from rlqual.launchlogs import metrics
from rlqual.launchlogs.launch import Launch, Setting
from rlqual.launchlogs.ledger import Ledger, Record
from rlqual.launchlogs.writers import Writer

_SETTINGS = {"max_steps", "train_batch_size", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"}
_STATE_KEY = re.compile(r'"(?:log_history|best_model_checkpoint|global_step)"\s*:')
_BETWEEN = re.compile(r"[\s,:]*")
_UNNUMBERED = "the console shows no step numbers, so steps count its entries, each of `logging_steps` steps"


def is_trainer_state(start: str) -> bool:
    opening = start[:4096].lstrip()
    return opening.startswith("{") and not opening.startswith('{"step"') and bool(_STATE_KEY.search(opening))


def read_trainer_state(text: str) -> Launch:
    launch = Launch("trl", 1, text.count("\n") + (not text.endswith("\n")), source="trainer-state")
    line, counted = 1, 0
    try:
        for key, value, at in _members(text):
            line, counted = line + text.count("\n", counted, at), at
            if key == "log_history" and isinstance(value, dict) and type(value.get("step")) is int:
                if abs(step := value.pop("step")) < 1 << 62:
                    launch.steps.add(step, line, *metrics.from_mapping(value))
            elif key in _SETTINGS and not isinstance(value, list | dict):
                launch.config[key] = Setting(value, line)
            elif key == "global_step" and type(value) is int:
                launch.facts[key] = Setting(value, line)
    except (ValueError, RecursionError):
        launch.damage.append(f"the JSON is cut off or garbled after line {line}")
    return launch


def _members(text: str) -> Iterator[tuple[Any, Any, int]]:
    """Each key, value and position, with the history entry by entry, so that a cut-off file yields what it has."""
    decode = json.JSONDecoder().raw_decode

    def skip(at: int) -> int:
        between = _BETWEEN.match(text, at)
        return between.end() if between else at

    def member(key: Any, at: int) -> Generator[tuple[Any, Any, int], None, int]:
        value, end = decode(text, at)
        if end == len(text) or not isinstance(key, str):
            raise ValueError("a number at the very end may be cut short")
        yield key, value, at
        return skip(end)

    at = skip(text.index("{") + 1)
    while not text.startswith("}", at):
        key, at = decode(text, at)
        at = skip(at)
        if key == "log_history" and text.startswith("[", at):
            at = skip(at + 1)
            while not text.startswith("]", at):
                at = yield from member(key, at)
            at = skip(at + 1)
        else:
            at = yield from member(key, at)


def _console(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if any(launch.framework != "trl" for launch in ledger.launches[-1:]):
        return
    launch = ledger.owner("trl", writer, line)
    launch.notes = [_UNNUMBERED]
    ledger.step(launch, launch.steps.added + 1, line, metrics.from_dict(found[0]))


def _end(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if (launch := ledger.of(writer)) and launch.framework == "trl":
        ledger.release(writer)


RECORDS = [
    Record(("'learning_rate': ",), re.compile(r"\{'loss': (?=[^{}]*'learning_rate': )[^{}]*+\}"), _console),
    Record(("{'train_runtime': ",), re.compile(r"\{'train_runtime': "), _end),
]
