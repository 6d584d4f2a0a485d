"""Seeded random recipes for the tiny model, all of them healthy."""

import json
import random

REWARD = """
def reward(completions, completion_ids, **fields):
    shares = [sum(map(str.islower, turns[0]["content"])) / len(ids) for turns, ids in zip(completions, completion_ids)]
    unscored = [{unscored} and sum(ids) % 5 == 0 for ids in completion_ids]
    return [None if none else {offset} + {scale} * share for share, none in zip(shares, unscored)]
"""


def random_overrides(seed, folder):
    """`--set` arguments for the recipe `tiny`; the reward's file is written to `folder`."""
    draw = random.Random(seed)
    pick, sometimes = draw.choice, lambda share=0.25: draw.random() < share
    updates, per_rollout = pick([3, 3, 4, 6]), pick([1, 1, 2, 3])
    reward = folder / "reward.py"
    reward.write_text(REWARD.format(unscored=sometimes(), offset=pick([0, 0, -3, 0.7]), scale=pick([1, 1, 0.01, 100])))
    keys = {
        "arms": None,
        "reward": f"{reward}:reward",
        "model.dtype": pick(["float32", "float32", "bfloat16"]),
        "sampling.samples_per_prompt": pick([3, 4, 5, 8]),
        "sampling.temperature": pick([0.6, 0.9, 1.0, 1.3]),
        "sampling.top_p": pick([1.0, 1.0, 0.95, 0.8]),
        "sampling.top_k": pick([0, 0, 8, 40]),
        "sampling.max_new_tokens": pick([8, 12, 24]),
        "sampling.own_weights": sometimes(),
        "sampling.lag": pick([0, 0, 0, 1, 2]),
        "training.updates": updates,
        "training.split_after": draw.randrange(1, updates),
        "training.prompts_per_update": pick([2, 3, 5]),
        "training.updates_per_rollout": per_rollout,
        "training.micro_batch": pick([1, 3, 4, 64]),
        "training.shuffle": sometimes(0.5),
        "training.layout": pick(["auto", "padded"]),
        "training.seed": seed,
        "optimizer.lr": pick([1e-6, 1e-5, 1e-4, 1e-3]),
        "optimizer.betas": pick([[0.9, 0.999], [0.8, 0.95], [0.0, 0.99]]),
        "optimizer.eps": pick([1e-8, 1e-8, 1e-6]),
        "optimizer.weight_decay": pick([0.0, 0.03, 0.1]),
        "optimizer.clip_norm": pick([None, 0.1, 1.0]),
        "optimizer.schedule": pick(["constant", "linear", "cosine"]),
        "optimizer.warmup_updates": pick([0, 0, 1, 2]),
        "objective.aggregation": pick(
            ["token_mean", "sample_mean", "prompt_mean", "constant", "microbatch_token_mean"]
        ),
        "objective.baseline": pick(["group_mean", "leave_one_out"]),
        "objective.std": pick(["group_sample", "group_population", "batch_sample", "leave_one_out_sample", "none"]),
        "objective.std_eps": pick([1e-6, 1e-4]),
        "objective.kl_beta": pick([0.0, 0.001, 0.04]),
        "objective.kl_estimator": pick(["k1", "k2", "k3", "k3"]),
        "objective.kl_times_ratio": sometimes(),
        "objective.clip_high": pick([0.2, 0.28]),
        "objective.dual_clip": pick([None, 3.0]),
        "objective.entropy_coef": pick([0.0, 0.0, 0.01]),
        "objective.client_weighting": sometimes(0.1),
        "workers.count": pick([1, 1, 2, 3]),
    }
    filtered = keys["sampling.top_k"] or keys["sampling.top_p"] < 1
    # Under a narrow filter the tiny model may never stop, and a run with every row masked is not healthy.
    keys["objective.mask_truncated"] = not filtered and sometimes()
    if sometimes(0.3):
        keys["model.lora"] = {"rank": pick([1, 4]), "alpha": pick([4, 16])}
    if sometimes(0.2):
        keys["shaping"] = {
            "length_bonus": {"profile_band": {"enabled": True, "defaults": {"total": {"a": 2, "b": 9, "f": 0.5}}}}
        }
    if sometimes(0.3):
        weights = pick(["uniform", "progressive", "last", "learned"])
        keys |= {"objective.name": "rltt", "model.loops": pick([2, 4]), "objective.loop_weights": weights}
    elif sometimes():
        keys |= {"objective.score_centering": pick(["none", "tis", "mis"]), "sampling.candidates": 64}
        keys |= {"sampling.top_k": keys["sampling.top_k"] or 40, "objective.kl_beta": 0.0} if filtered else {}
    elif sometimes():
        modes = ["token_truncate", "sequence_truncate"] + ["token_mask", "sequence_mask"] * (not filtered)
        keys["objective.importance"] = pick(modes)
    return [f"{key}={json.dumps(value)}" for key, value in keys.items()]
