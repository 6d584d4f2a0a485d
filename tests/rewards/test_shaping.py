import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.errors import InputError
from rlqual.rewards import Completion
from rlqual.rewards.shaping import count_lengths, parse_shaping

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/length-reward.json").read_text())
CONFIGS = VECTORS["profile_bands"]["configs"]


def close(expected):
    return pytest.approx(expected, rel=1e-10, abs=1e-10)


def sample(token_ids, truncated=False, **fields):
    return Completion("p", "", token_ids, fields, truncated)


def total_band(band):
    return {"length_bonus": {"profile_band": {"enabled": True, "defaults": {"total": band}}}}


def shape(config, rewards, lengths):
    shaping = parse_shaping(config)
    return [shaping.apply(reward, sample([1] * length)) for reward, length in zip(rewards, lengths, strict=True)]


@pytest.mark.parametrize("case", VECTORS["band_multiplier"])
def test_band_multiplier(case):
    assert shape(total_band(case["band"]), [1] * len(case["lengths"]), case["lengths"]) == close(case["expected"])


@pytest.mark.parametrize("case", VECTORS["lengths"], ids=lambda case: case["name"])
def test_lengths(case):
    turns = [turn["token_ids"] for turn in case["messages"][case["prompt_messages"] :] if turn["role"] == "assistant"]
    lengths = count_lengths(turns, case["reasoning_end_token_id"])
    assert {name: getattr(lengths, name) for name in case["expected"]} == case["expected"]


@pytest.mark.parametrize("case", VECTORS["profile_bands"]["cases"], ids=lambda case: case["name"])
def test_profile_bands_hold_after_a_trip_to_a_worker(case):
    shaping = parse_shaping({"length_bonus": CONFIGS[case["config"]]})
    copies = [shaping, parse_shaping(json.loads(json.dumps(shaping.to_dict()))), pickle.loads(pickle.dumps(shaping))]
    tokens = [1] * case["lengths"]["reasoning"] + [13] + [1] * case["lengths"]["answer"]
    completion = sample(tokens, agent=case["agent"], profile_band=case["row_profile_band"])
    for copy in copies:
        assert copy == shaping
        assert copy.apply(case["env_reward"], completion) == close(case["expected"]["reward"])


@pytest.mark.parametrize("case", VECTORS["overlong"])
def test_overlong(case):
    config = {key: value for key, value in case.items() if not isinstance(value, list)}
    assert shape(config, case["rewards"], case["generated_lengths"]) == close(case["expected"])
    assert parse_shaping(config).to_dict() == config


@pytest.mark.parametrize("case", VECTORS["truncation_scaling"])
def test_truncation_scaling(case):
    config = {"stop_properly_penalty_coef": case["stop_properly_penalty_coef"]}
    shaping = parse_shaping(config)
    shaped = [shaping.apply(r, sample([1], cut)) for r, cut in zip(case["rewards"], case["truncated"], strict=True)]
    assert shaped == close(case["expected"])
    assert shaping.to_dict() == config


VALIDATION = (
    [(total_band(case["band"]), case["error"]) for case in VECTORS["validation"]["band"]]
    + [({"length_bonus": case["config"]}, case["error"]) for case in VECTORS["validation"]["length_bonus"]]
    + [(case["config"], case["error"]) for case in VECTORS["validation"]["reward_shaping"]]
    + [(total_band({"a": 0, "b": bad, "f": 0}), "bad_band") for bad in (math.inf, math.nan, 10**400)]
    + [({"clamp": "yes"}, "bad_type"), ({"length_bonus": []}, "bad_type"), ({"overlong": {}}, "unknown_key")]
)


@pytest.mark.parametrize(("config", "error"), VALIDATION)
def test_validation(config, error):
    if error is None:
        assert parse_shaping(parse_shaping(config).to_dict()) == parse_shaping(config)
    else:
        with pytest.raises(InputError, match=rf"^shaping\.\S+: .*\[{error}\]$"):
            parse_shaping(config)


def test_bands_come_before_the_overlong_penalty_all_the_way_to_the_gradient():
    case = VECTORS["reward_to_gradient"]
    expected = case["expected"]

    def shaped(config):
        pairs = zip(case["env_rewards"], case["token_ids"], strict=True)
        return np.array([parse_shaping(config).apply(reward, sample(tokens)) for reward, tokens in pairs])

    assert shaped({"length_bonus": case["config"]}) == close(expected["after_bands"])
    rewards = shaped({"length_bonus": case["config"], **case["reward_shaping"]})
    assert rewards == close(expected["after_overlong"])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
    assert advantages == close(expected["advantages"])
    tokens = np.concatenate(case["token_ids"])
    weights = np.repeat(advantages, [len(ids) for ids in case["token_ids"]]) / len(tokens)
    odds = np.exp(case["logits"])
    gradient = weights[:, None] * (odds / odds.sum(1, keepdims=True) - np.eye(3)[tokens])
    assert -weights.sum() == close(expected["loss"])
    assert gradient == close(np.array(expected["grad_logits"]))


def test_an_all_correct_group_gets_a_signal_from_length_alone():
    case = VECTORS["all_correct_group"]
    rewards = np.array(shape(total_band(case["band"]), case["env_rewards"], case["lengths"]))
    centred = rewards - rewards.mean()
    assert rewards == close(case["expected"]["rewards"])
    assert centred == close(case["expected"]["advantages_no_std"])
    assert centred / (rewards.std(ddof=1) + 1e-6) == close(case["expected"]["advantages_sample_std_eps_1e-6"])


def test_no_shaping_and_no_reward_pass_through():
    assert parse_shaping({}).apply(0.3, sample([1] * 99, True)) == 0.3
    assert parse_shaping({}).to_dict() == {}
    assert parse_shaping({"stop_properly_penalty_coef": 0}).apply(None, sample([1], True)) is None
    assert math.isnan(parse_shaping({"stop_properly_penalty_coef": 0}).apply(math.nan, sample([1], True)))


def test_a_rows_malformed_band_is_refused_even_on_an_inactive_channel():
    with pytest.raises(InputError, match=r"profile_band\.answer\.b"):
        parse_shaping({"length_bonus": CONFIGS["global"]}).check_row(
            {"profile_band": {"answer": {"a": 2, "b": 1, "f": 0}}}
        )


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 50), st.integers(1, 50), st.floats(0, 1), st.integers(0, 200))
def test_a_longer_response_never_earns_more_nor_falls_below_the_floor(free, ramp, floor, length):
    shorter, longer = shape(total_band({"a": free, "b": free + ramp, "f": floor}), [1, 1], [length, length + 1])
    assert 1 >= shorter >= longer >= floor - 1e-15
