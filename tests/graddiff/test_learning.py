import random

import numpy as np
import pytest

from rlqual.errors import InputError
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder, WorkerFolder
from rlqual.evidence.records import Done, Outcome, Plan, Rollout, RunHeader, Update
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.graddiff.comparison import compare_runs
from rlqual.graddiff.reward_curves import difference_of, mean_of, t_quantile
from rlqual.graddiff.terminal import as_text


def write_run(path, arms, updates=9):
    """`arms` gives each name a rate and a seed. Reward rises by the rate, from a level that the seed sets."""
    folder = RunFolder(path)
    recipes = {name: {"optimizer": {"lr": lr}, "training": {"seed": seed}} for name, (lr, seed) in arms.items()}
    write_record(folder.header, RunHeader("test", list(arms), "", {"arms": recipes}))
    for name, (lr, seed) in arms.items():
        worker = WorkerFolder.of(folder.phase(name, "continuous"), 0)
        for index in range(1, updates + 1):
            raw = random.Random(seed).random() / 10 + lr * index
            sample = Trajectory.of([1], [seed] * index, reward=raw / 2, raw_reward=raw)
            write_record(worker.record("rollout", index), Rollout(index, index - 1, index - 1))
            write_record(worker.record("trajectories", index), [sample])
            write_record(worker.record("segments", index), [Segment(index, 0, sample.tokens, sample.sampled)])
            write_record(worker.record("update", index), Update(index, []))
        write_record(worker.record("done"), Done({}))
        write_record(folder.plan(name), Plan())
        write_record(folder.outcome(name, "continuous"), Outcome("finished"))
    return path


def sides(lr, seeds=(1, 2, 3)):
    return {f"{name}-{seed}": (rate, seed) for name, rate in (("slow", 0.01), ("fast", lr)) for seed in seeds}


@pytest.mark.parametrize(("freedom", "quantile"), [(2, 4.302653), (4, 2.776445), (10, 2.228139), (120, 1.979930)])
def test_t_quantiles_are_those_of_the_tables(freedom, quantile):
    assert t_quantile(freedom) == pytest.approx(quantile, abs=1e-5)


def test_an_interval_by_hand():
    assert mean_of([1, 2, 3]).interval == pytest.approx((2 - 4.302653 / 3**0.5, 2 + 4.302653 / 3**0.5), abs=1e-4)
    assert difference_of([1, 2, 3], [6, 7, 8]).interval[0] == pytest.approx(5 - 2.776445 * (2 / 3) ** 0.5, abs=1e-4)


def test_seeds_alone_are_called_a_difference_at_most_one_time_in_twenty():
    draws = np.random.default_rng(0).normal(size=(1000, 2, 3))
    intervals = [difference_of(one, other).interval for one, other in draws]
    assert 0.01 < np.mean([low > 0 or high < 0 for low, high in intervals]) <= 0.05


def test_arms_that_are_equal_but_for_the_seed_form_a_side(tmp_path):
    comparison = compare_runs([write_run(tmp_path, sides(0.06))])
    (learning,) = comparison.learning
    assert [pair.arms for pair in comparison.pairs] == [(f"slow-{n}", f"fast-{n}") for n in (1, 2, 3)]
    assert (learning.verdict, learning.window, learning.settings) == ("beyond_seed_noise", 3, ["optimizer.lr"])
    differences = {name: measure.difference.mean for name, measure in learning.measures.items()}
    assert differences == pytest.approx({"early_reward": 0.1, "late_reward": 0.4, "gain": 0.3, "final_length": 0})
    assert learning.measures["final_length"].first.mean == 8
    assert "beyond seed noise" in as_text(comparison)


@pytest.mark.parametrize(
    ("arms", "verdict"), [(sides(0.011), "within_seed_noise"), (sides(0.5, (1, 2)), "too_few_seeds")]
)
def test_a_gap_that_seeds_could_make_is_not_claimed(tmp_path, arms, verdict):
    assert compare_runs([write_run(tmp_path, arms)]).learning[0].verdict == verdict


def test_a_repeated_seed_and_a_broken_run_do_not_count(tmp_path):
    write_run(tmp_path, sides(0.5) | {"fast-again": (0.5, 1)})
    RunFolder(tmp_path).outcome("fast-3", "continuous").unlink()
    (learning,) = compare_runs([tmp_path]).learning
    assert (learning.verdict, learning.sides[1], len(learning.left_out)) == ("too_few_seeds", ["fast-1", "fast-2"], 2)


@pytest.mark.parametrize("seeds_by_folder", [[(1,), (2,), (3,)], [(1, 2), (3, 4)]])
def test_seeds_may_lie_in_several_folders(tmp_path, seeds_by_folder):
    folders = [
        write_run(tmp_path / str(seeds[0]), dict(zip("abcd", sides(0.06, seeds).values(), strict=False)))
        for seeds in seeds_by_folder
    ]
    assert [learning.verdict for learning in compare_runs(folders).learning] == ["beyond_seed_noise"]


def test_each_side_may_be_a_folder(tmp_path):
    folders = [write_run(tmp_path / str(lr), {f"s{n}": (lr, n) for n in (1, 2, 3)}) for lr in (0.01, 0.06)]
    assert [learning.verdict for learning in compare_runs(folders).learning] == ["beyond_seed_noise"]


def test_sides_and_windows_may_be_chosen(tmp_path):
    write_run(tmp_path, sides(0.06))
    (learning,) = compare_runs([tmp_path], ("fast-*", "slow-*"), window=1).learning
    assert learning.measures["late_reward"].difference.mean == pytest.approx(-0.45)
    for arguments, words in [
        ((("fast-1", "slow"),), "Did you mean"),
        ((("*", "fast-1"),), "same arm"),
        ((None, 5), "at most 4"),
    ]:
        with pytest.raises(InputError, match=words):
            compare_runs([tmp_path], *arguments)
