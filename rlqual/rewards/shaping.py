"""Length shaping of training rewards: profile bands first, then the overlong penalty or truncation scaling."""

import copy
import math
import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlqual.errors import InputError
from rlqual.rewards.styles import Completion
from rlqual.text import suggest

CHANNELS = ("total", "reasoning", "answer")
_END_TOKEN = "reasoning_end_token_id"
_SWITCHES = ("enabled", *(f"profile_band_{channel}" for channel in CHANNELS))

_OVERLONG = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")
_TRUNCATION = "stop_properly_penalty_coef"


@dataclass(eq=False)
class Refusal(InputError):
    """Of a `shaping:` section, with the field and the rule that it breaks."""

    field: str
    rule: str
    problem: str

    def __str__(self) -> str:
        return f"{self.field}: {self.problem} [{self.rule}]"


def section(value: object, field: str, known: Collection[str] | None, rule: str = "bad_type") -> dict[str, Any]:
    """The keys that are set. A null counts as unset, which is also how Parquet stores an absent key."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise Refusal(field, rule, f"expected a mapping, found {reprlib.repr(value)}.")
    for key in value:
        if known is not None and key not in known:
            problem = f"unknown key; the keys here are {', '.join(known)}.{suggest(str(key), known)}"
            raise Refusal(f"{field}.{key}", "unknown_key", problem)
        if not isinstance(key, str):
            raise Refusal(f"{field}.{key}", "bad_type", "a name must be text. Put it in quotes.")
    return {key: item for key, item in value.items() if item is not None}


def number(value: object, field: str, rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        found = "nothing" if value is None else reprlib.repr(value)
        raise Refusal(field, rule, f"expected a finite number, found {found}.")
    return value


def switch(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise Refusal(field, "bad_type", f"expected true or false, found {reprlib.repr(value)}.")
    return value


@dataclass(frozen=True)
class Lengths:
    reasoning: int
    answer: int
    generated: int

    @property
    def total(self) -> int:
        """Less than `generated` by the tokens that end the reasoning."""
        return self.reasoning + self.answer


def count_lengths(turns: Iterable[Sequence[int]], reasoning_end_token_id: int | None) -> Lengths:
    """`turns` are the policy's own turns: no prompt, history or tool output. Unfinished reasoning counts in full."""
    reasoning = answer = generated = 0
    for turn in turns:
        generated += len(turn)
        end = turn.index(reasoning_end_token_id) if reasoning_end_token_id in turn else len(turn)
        reasoning += end
        answer += len(turn[end + 1 :])
    return Lengths(reasoning, answer, generated)


@dataclass(frozen=True)
class Band:
    """Free up to length `a`; from there the multiplier falls in a line to `f` at length `b`, and stays there."""

    a: float
    b: float
    f: float

    def multiplier(self, length: int) -> float:
        return 1 - (1 - self.f) * min(max((length - self.a) / (self.b - self.a), 0), 1)


@dataclass(frozen=True)
class Profile:
    """What holds for one agent's rows, once the global and agent levels are merged."""

    end_token: int | None
    active: tuple[str, ...]
    bands: dict[str, Band]


@dataclass(frozen=True)
class LengthBonus:
    config: dict[str, Any]
    default: Profile
    agents: dict[str, Profile]

    def multiplier(self, token_ids: Sequence[int], fields: Mapping[str, Any]) -> float:
        agent, row_bands = read_row(fields)
        profile = self.default if agent is None else self.agents.get(agent, self.default)
        bands = profile.bands | row_bands
        lengths = count_lengths([token_ids], profile.end_token)
        return math.prod(bands[name].multiplier(getattr(lengths, name)) for name in profile.active if name in bands)


def read_row(fields: Mapping[str, Any]) -> tuple[str | None, dict[str, Band]]:
    agent = fields.get("agent")
    if isinstance(agent, list | Mapping):
        raise Refusal("the row's agent", "bad_type", f"expected a name, found {reprlib.repr(agent)}.")
    bands = _parse_bands(fields.get("profile_band"), "the row's profile_band")
    return None if agent is None else str(agent), bands


def parse_length_bonus(value: object, field: str) -> LengthBonus:
    given = section(value, field, ("default", "profile_band", "agent_overrides"))
    default = _parse_settings(given.get("default"), f"{field}.default")
    block = section(given.get("profile_band"), f"{field}.profile_band", ("enabled", "defaults"))
    enabled = switch(block.get("enabled", False), f"{field}.profile_band.enabled")
    declared = _parse_bands(block.get("defaults"), f"{field}.profile_band.defaults")
    global_bands = declared if enabled else {}
    default_profile = _merge(default, global_bands, f"{field}.default")
    agents, overrides = {}, {}
    for agent, override in section(given.get("agent_overrides"), f"{field}.agent_overrides", None).items():
        where = f"{field}.agent_overrides.{agent}"
        settings = _parse_settings(override, where, "profile_band")
        bands = _parse_bands(settings.get("profile_band"), f"{where}.profile_band")
        agents[agent] = _merge(default | settings, global_bands | bands, where)
        overrides[agent] = settings | {"profile_band": _as_config(bands)}
    config = {
        "default": default,
        "profile_band": {"enabled": enabled, "defaults": _as_config(declared)},
        "agent_overrides": overrides,
    }
    return LengthBonus(config, default_profile, agents)


def _as_config(bands: dict[str, Band]) -> dict[str, Any]:
    return {channel: asdict(band) for channel, band in bands.items()}


def _parse_settings(value: object, field: str, *more_keys: str) -> dict[str, Any]:
    settings = section(value, field, (*_SWITCHES, _END_TOKEN, *more_keys))
    for key in _SWITCHES:
        switch(settings.get(key, False), f"{field}.{key}")
    token = settings.get(_END_TOKEN, 0)
    if type(token) is not int or token < 0:
        problem = f"expected a token id, a whole number from 0 up; found {reprlib.repr(token)}."
        raise Refusal(f"{field}.{_END_TOKEN}", "bad_end_token", problem)
    return settings


def _merge(settings: dict[str, Any], bands: dict[str, Band], field: str) -> Profile:
    wanted = tuple(channel for channel in CHANNELS if settings.get(f"profile_band_{channel}", channel in bands))
    active = wanted if settings.get("enabled", True) else ()
    if _END_TOKEN not in settings and (split := [channel for channel in active if channel != "total"]):
        problem = f"the {split[0]} channel is active, so set this to the id of the token that ends the reasoning."
        raise Refusal(f"{field}.{_END_TOKEN}", "missing_end_token", problem)
    return Profile(settings.get(_END_TOKEN), active, bands)


def _parse_bands(value: object, field: str) -> dict[str, Band]:
    channels = section(value, field, CHANNELS, "bad_band")
    return {channel: _parse_band(band, f"{field}.{channel}") for channel, band in channels.items()}


def _parse_band(value: object, field: str) -> Band:
    given = section(value, field, ("a", "b", "f"), "bad_band")
    a, b, f = (number(given.get(key), f"{field}.{key}", "bad_band") for key in "abf")
    if a < 0:
        raise Refusal(f"{field}.a", "bad_band", f"the free length must be 0 or more, not {a}.")
    if b <= a:
        raise Refusal(f"{field}.b", "bad_band", f"the upper bound must exceed a = {a}, and is {b}.")
    if not 0 <= f <= 1:
        raise Refusal(f"{field}.f", "bad_band", f"the floor must be from 0 to 1, not {f}.")
    return Band(a, b, f)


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
