"""Profile bands: a positive reward shrinks with the response's length, down to a floor."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlqual.rewards.settings import Refusal, number, section, switch

CHANNELS = ("total", "reasoning", "answer")
_END_TOKEN = "reasoning_end_token_id"
_SWITCHES = ("enabled", *(f"profile_band_{channel}" for channel in CHANNELS))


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
