"""Each of TRL's losses and estimators qualifies as it is, and is rejected with a slip in it."""

import dataclasses
from typing import NamedTuple

import pytest
from trl import GRPOConfig, RLOOConfig

from rlqual.adapters.trl import fields
from tests.check.support import assert_trains_as_unobserved, check_script
from tests.support.marks import long_but

# Each generation is trained on twice, at a rate at which ratios move.
REUSED = {"num_iterations": 2, "learning_rate": 1e-2, "save_steps": 2, "temperature": 0.8}
TWO_REWARDS = (
    "reward = [reward, lambda completion_ids, **_: [ids[0] % 7 if ids[0] % 5 else None for ids in completion_ids]]"
)
GMPO = "from trl.experimental.gmpo import GMPOConfig as Config, GMPOTrainer as Trainer"
RLOO = "from trl import RLOOConfig as Config, RLOOTrainer as Trainer"
REWARD_MODEL = """
from transformers import AutoModelForSequenceClassification
set_seed(0)
reward = [reward, AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1)]
"""


def subclass(method, *lines):
    body = "".join(f"\n        {line}" for line in lines)
    return f"\nclass Trainer(Trainer):\n    def {method}:{body}\n"


def for_now(method, owner, **settings):
    """The settings differ only while that method runs, so that none is read back wrong."""
    patches = ", ".join(f"patch.object({owner}, {name!r}, {value!r})" for name, value in settings.items())
    lines = "from unittest.mock import patch", f"with {patches}:", f"    return super().{method}(*given)"
    return subclass(f"{method}(self, *given)", *lines)


def in_the_loss(owner="self", **settings):
    return for_now("_compute_loss", owner, **settings)


def in_the_generation(**settings):
    return for_now("_generate_and_score_completions", "self", **settings)


class Variant(NamedTuple):
    config: dict
    slip: str
    cause: str
    gate: str = "gradient-replay"
    code: str = ""
    processes: int = 1


VARIANTS = {
    "sequence ratios": Variant(
        {"importance_sampling_level": "sequence", "top_entropy_quantile": 0.5, "beta": 0.05, "epsilon": 0.05},
        in_the_loss(importance_sampling_level="token"),
        "ratio_level token",
    ),
    **{
        kind: Variant({"loss_type": kind, "max_completion_length": 24}, in_the_loss(loss_type=other), cause)
        for kind, other, cause in [
            ("dapo", "grpo", "`sample_mean`"),
            ("grpo", "dapo", "`token_mean`"),
            ("bnpo", "grpo", "`sample_mean`"),
            ("dr_grpo", "grpo", "`sample_mean`"),
        ]
    },
    "cispo": Variant({"loss_type": "cispo", "epsilon_high": 1.1}, in_the_loss(epsilon_high=1e9), "clip_high inf"),
    "sapo": Variant(
        {"loss_type": "sapo", "sapo_temperature_neg": 4.0},
        in_the_loss("self.args", sapo_temperature_neg=1.0, sapo_temperature_pos=4.0),
        "sapo_temperatures",
    ),
    "vespo": Variant({"loss_type": "vespo"}, in_the_loss("self.args", vespo_k_neg=1.0), "slopes"),
    "luspo": Variant(
        {"loss_type": "luspo", "importance_sampling_level": "sequence"}, in_the_loss(loss_type="grpo"), "`sample_mean`"
    ),
    "entropy mask": Variant(
        {"top_entropy_quantile": 0.3}, in_the_loss(top_entropy_quantile=1.0), "top_entropy_quantile 1.0", processes=2
    ),
    "off-policy mask": Variant(
        {"off_policy_mask_threshold": 0.01}, in_the_loss(off_policy_mask_threshold=None), "off_policy_threshold None"
    ),
    "normalize_then_sum": Variant(
        {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.3]},
        in_the_generation(multi_objective_aggregation="sum_then_normalize", scale_rewards="batch"),
        "the plain sum of the rewards",
        "advantage-replay",
        TWO_REWARDS,
    ),
    "gmpo": Variant(
        {"epsilon": 0.1, "beta": 0.05, "top_entropy_quantile": 0.8},
        in_the_loss(epsilon_low=1e9, epsilon_high=1e9),
        "clip_low inf",
        code=GMPO,
    ),
    "rloo": Variant(
        {"beta": 0.1, "normalize_advantages": True, "reward_clip_range": (0.0, 1.5)},
        in_the_generation(beta=0.2),
        "advantage",
        "advantage-replay",
        RLOO,
    ),
    "rloo on two workers": Variant(
        {"mask_truncated_completions": False, "epsilon": 0.1},
        in_the_loss(epsilon_low=1e9, epsilon_high=1e9),
        "clip_low inf",
        code=RLOO,
        processes=2,
    ),
    "reward model": Variant(
        {},
        # With another pad id than its tokenizer's, the model reads a short row's score off the padding.
        subclass("train(self)", "self.reward_funcs[1].config.pad_token_id = 50", "return super().train()"),
        "not what the reward function gives",
        "reward-replay",
        REWARD_MODEL,
    ),
}


@pytest.mark.parametrize("name", long_but(VARIANTS, "sequence ratios", "rloo"))
def test_it_qualifies_and_ends_on_the_same_bytes(tmp_path, name):
    variant = VARIANTS[name]
    checked = check_script(tmp_path, variant.code, processes=variant.processes, **REUSED | variant.config)
    checked.assert_healthy()
    idle = " ".join(checked.gate("gradient-replay")["not_exercised"])
    assert "on-policy" not in idle
    assert "off-policy mask" not in idle
    assert_trains_as_unobserved(checked, tmp_path, variant.processes)


@pytest.mark.parametrize("name", long_but(VARIANTS, "normalize_then_sum", "reward model"))
def test_a_slip_is_rejected(tmp_path, name):
    variant = VARIANTS[name]
    code, config = variant.code + variant.slip, REUSED | variant.config
    checked = check_script(tmp_path, code, quick=True, processes=variant.processes, **config)
    checked.assert_rejected(variant.gate, variant.cause)
    assert checked.judgement.failures[0].gate == variant.gate


@pytest.mark.parametrize("config", [GRPOConfig, RLOOConfig])
def test_every_field_is_classed_once(config):
    for name in (field.name for field in dataclasses.fields(config)):
        classes = [name in own for own in (fields.REPLAYED, fields.HARMLESS, fields.UNMEASURED)]
        assert classes.count(True) == 1, name
