"""Length shaping of training rewards: profile bands first, then the overlong penalty or truncation scaling."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rlqual.rewards.bands import LengthBonus, parse_length_bonus, read_row
from rlqual.rewards.completion import Completion
from rlqual.rewards.settings import Refusal, number, section, switch

_OVERLONG = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")
_TRUNCATION = "stop_properly_penalty_coef"


@dataclass(frozen=True)
class Overlong:
    """DAPO's penalty, which grows over the last `overlong_buffer_length` tokens."""

    max_response_length: float
    overlong_buffer_length: float
    overlong_buffer_penalty: float
    clamp: bool

    def penalty(self, generated: int) -> float:
        free = self.max_response_length - self.overlong_buffer_length
        depth = max(generated - free, 0) / self.overlong_buffer_length
        return self.overlong_buffer_penalty * (min(depth, 1) if self.clamp else depth)


@dataclass(frozen=True)
class Shaping:
    """A checked `shaping:` section. Make one with `parse_shaping`."""

    length_bonus: LengthBonus | None = None
    overlong: Overlong | None = None
    truncation_scale: float | None = None

    def apply(self, reward: float | None, completion: Completion) -> float | None:
        """The reward to train on. An unscored completion stays unscored."""
        if reward is None:
            return None
        if self.length_bonus is not None and reward > 0:
            reward *= self.length_bonus.multiplier(completion.token_ids, completion.fields)
        if self.overlong is not None:
            reward -= self.overlong.penalty(len(completion.token_ids))
        if self.truncation_scale is not None and completion.truncated:
            reward *= self.truncation_scale
        return reward

    def check_row(self, fields: Mapping[str, Any]) -> None:
        """Refuses a row whose `agent` or `profile_band` could not be applied."""
        if self.length_bonus is not None:
            read_row(fields)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that parses to an equal Shaping. An unset switch stays absent, which is not the same as false."""
        config = asdict(self.overlong) if self.overlong is not None else {}
        if self.length_bonus is not None:
            config["length_bonus"] = copy.deepcopy(self.length_bonus.config)
        if self.truncation_scale is not None:
            config[_TRUNCATION] = self.truncation_scale
        return config


def parse_shaping(config: Mapping[str, Any] | None) -> Shaping:
    """Checks a recipe's `shaping:` section. An empty one leaves rewards as they are."""
    given = section(config, "shaping", ("length_bonus", *_OVERLONG, "clamp", _TRUNCATION))
    bonus = parse_length_bonus(given["length_bonus"], "shaping.length_bonus") if "length_bonus" in given else None
    scale = _parse_truncation(given)
    return Shaping(bonus, _parse_overlong(given), scale)


def _parse_truncation(given: dict[str, Any]) -> float | None:
    if _TRUNCATION not in given:
        return None
    field = f"shaping.{_TRUNCATION}"
    if clashing := [key for key in _OVERLONG if key in given]:
        raise Refusal(field, "conflicting_shapers", f"it cannot be combined with {clashing[0]}. Keep one of the two.")
    scale = number(given[_TRUNCATION], field, "bad_coefficient")
    if not 0 <= scale <= 1:
        raise Refusal(field, "bad_coefficient", f"must be from 0 to 1, not {scale}.")
    return scale


def _parse_overlong(given: dict[str, Any]) -> Overlong | None:
    clamp = switch(given.get("clamp", False), "shaping.clamp")
    if not clamp and given.keys().isdisjoint(_OVERLONG):
        return None
    if missing := [key for key in _OVERLONG if key not in given]:
        raise Refusal(f"shaping.{missing[0]}", "missing_field", f"the overlong penalty needs {', '.join(_OVERLONG)}.")
    limit = number(given["max_response_length"], "shaping.max_response_length", "bad_buffer")
    buffer = number(given["overlong_buffer_length"], "shaping.overlong_buffer_length", "bad_buffer")
    penalty = number(given["overlong_buffer_penalty"], "shaping.overlong_buffer_penalty", "bad_coefficient")
    if not 0 < buffer <= limit:
        problem = f"must be above 0 and at most max_response_length = {limit}, not {buffer}."
        raise Refusal("shaping.overlong_buffer_length", "bad_buffer", problem)
    if penalty < 0:
        raise Refusal("shaping.overlong_buffer_penalty", "bad_coefficient", f"must be 0 or more, not {penalty}.")
    return Overlong(limit, buffer, penalty, clamp)
