"""reward-replay: the reward function gives each completion its recorded reward again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rlqual.evidence import Batch, PhaseEvidence, Trajectory
from rlqual.evidence.declaration import LOOP
from rlqual.evidence.replays import Rescored
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.needs import RANDOM_REWARD, ROLLOUTS
from rlqual.gates.phrases import some

TOLERANCE = 1e-6  # relative to the batch's largest reward, which may have passed through float32
# Likewise for a reward model, which is given one row at a time, and rounds otherwise than in a batch.
MODEL_TOLERANCE, NARROW_MODEL_TOLERANCE = 2e-3, 0.1

_OUTSIDE_STATE = "It may read what an environment keeps outside its object, which later episodes have changed"

Rewards = Sequence[float | None]


def no_error_is_swallowed(case: Case) -> None:
    for _, batch in case.all_batches():
        if lost := [sample for sample in batch.samples if sample.error]:
            cause = f"the reward raised for {len(lost)} of {len(batch.samples)} samples ({lost[0].error})"
            cause += ", and the trainer went on, with padding in their place"
            raise Failed(batch, cause, "Catch the error in the reward, and retry or return a score that you mean.")


def reward_replay(case: Case) -> None:
    declared = case.declared
    if declared.reward.random:
        raise Unmeasured("the reward is declared random, so a second score need not equal the first", RANDOM_REWARD)
    if keyword := next(filter(declared.omits, ("reward=", "training.replay")), None):
        raise Unmeasured("the rewards were not scored again", keyword)
    ROLLOUTS.require(case)
    by_model = MODEL_TOLERANCE if declared.reward.model_dtype == "float32" else NARROW_MODEL_TOLERANCE
    tolerance = case.measured["tolerance"] = by_model if declared.reward.model_dtype else TOLERANCE
    recorded: set[float | None] = set()
    shaped = False
    for phase in case.arm.phases:
        for batch in (batch for batch in phase.batches if not batch.shares[0].flattened):
            case.cover("completions", recorded=len(batch.samples))
            with case.check("scores"):
                replayed = _replayed(phase, batch)
                samples = [sample for own in batch.samples_by_rank for sample in own]
                if any(sample.error for sample in samples):
                    continue
                recorded |= {sample.reward for sample in samples if sample.reward is not None}
                shaped |= replayed.shaped != replayed.first
                if declared.trainer == LOOP and _is_unshaped(samples, replayed):
                    case.did_not_arise("the loop's shaping: `reward` gives the reward before it")
                    samples = [replace(sample, reward=sample.raw_reward) for sample in samples]
                unsteady = replayed.unsteady if _mismatches(replayed.first, replayed.second, tolerance) else []
                with _unless_state_is_lost(replayed, unsteady + _changed_functions(samples, replayed, tolerance)):
                    _check(batch, samples, replayed, tolerance)
                case.count("completions", len(batch.samples))
                case.cover("completions", compared=len(batch.samples))
    if not all(math.isfinite(reward or 0) for reward in recorded):
        raise Unmeasured("a reward is not finite")
    if len(recorded) < 2:
        case.did_not_arise("rewards on the wrong rows: all are equal")
    if case.declared.reward.shaping != "{}" and not shaped:
        case.did_not_arise("the length shaping: it changed no reward")


@contextmanager
def _unless_state_is_lost(replayed: Rescored, differing: list[str]) -> Iterator[None]:
    try:
        yield
    except Failed as mismatch:
        if differing and set(differing) <= set(replayed.reading_environments):
            raise Unmeasured(f"{mismatch.cause}. {_OUTSIDE_STATE}") from mismatch
        raise


def _is_unshaped(samples: list[Trajectory], replayed: Rescored) -> bool:
    raw, shaped = [sample.raw_reward for sample in samples], [sample.reward for sample in samples]
    return bool(_mismatches(shaped, replayed.shaped)) and not _mismatches(raw, replayed.shaped)


def _replayed(phase: PhaseEvidence, batch: Batch) -> Rescored:
    """Over all workers, one after the other."""
    replays = filter(None, (worker.replayed_rewards for worker in phase.workers))
    found = [rescored for replay in replays for rescored in replay.rollouts if rescored.rollout == batch.index]
    if len(found) != len(batch.shares):
        raise Unmeasured(f"the rewards of rollout {batch.index} were not scored again; that needs a phase that ends")
    for rescored in found:
        if rescored.error:
            cause = f"scored again, the reward raises an error that the trainer did not report ({rescored.error[:300]})"
            with _unless_state_is_lost(rescored, rescored.unsteady):
                raise Failed(batch, cause, "Let a reward's errors surface, or return None; never turn them into 0.")
    return Rescored(
        batch.index,
        first=[reward for rescored in found for reward in rescored.first],
        second=[reward for rescored in found for reward in rescored.second],
        shaped=[reward for rescored in found for reward in rescored.shaped],
        with_prompt=[reward for rescored in found for reward in rescored.with_prompt or rescored.first],
        functions={name: [one for own in found for one in own.functions.get(name, [])] for name in found[0].functions},
        unsteady=sorted({name for rescored in found for name in rescored.unsteady}),
        reading_environments=sorted({name for rescored in found for name in rescored.reading_environments}),
    )


def _check(batch: Batch, samples: list[Trajectory], replayed: Rescored, tolerance: float) -> None:
    if unstable := _mismatches(replayed.first, replayed.second, tolerance):
        at = unstable[0]
        raise Failed(
            batch,
            f"the reward{_which(replayed.unsteady, replayed)} is not repeatable: in two calls with the rows reordered, "
            f"sample {samples[at].id} got {_number(replayed.first[at])} and {_number(replayed.second[at])}",
            "Make it depend on the completion and its row alone, or declare it random "
            "(scoring.random: true, or `rlqual check --random-reward`).",
            "random",
        )
    recorded = [sample.reward for sample in samples]
    if wrong := _mismatches(recorded, replayed.shaped, tolerance):
        at = wrong[0]
        cause, advice = _explain(samples, replayed, wrong)
        example = f"sample {samples[at].id} has {_number(recorded[at])} for {_number(replayed.shaped[at])}"
        example += _which(_changed_functions(samples, replayed, tolerance), replayed)
        raise Failed(batch, f"{cause} ({len(wrong)} of {len(samples)} differ; {example})", advice)
    if changed := _changed_functions(samples, replayed, tolerance):
        cause = f"the total reward is right, but not what {some(f'`{name}`' for name in changed)} gave"
        raise Failed(batch, cause, "Keep each function's scores in its own column.")


def _changed_functions(samples: list[Trajectory], replayed: Rescored, tolerance: float) -> list[str]:
    known = {
        name: scores for name, scores in replayed.functions.items() if all(name in (s.rewards or {}) for s in samples)
    }
    return [
        name
        for name, scores in known.items()
        if _mismatches([(s.rewards or {})[name] for s in samples], scores, tolerance)
    ]


def _which(names: list[str], replayed: Rescored) -> str:
    return f" (of {some(f'`{name}`' for name in names)})" if names and len(replayed.functions) > 1 else ""


def _explain(samples: list[Trajectory], replayed: Rescored, wrong: list[int]) -> tuple[str, str]:
    recorded = [sample.reward for sample in samples]
    raw = [sample.reward if sample.raw_reward is None else sample.raw_reward for sample in samples]

    def holds(values: Rewards, others: Rewards) -> bool:
        return not set(wrong) & set(_mismatches(values, others))

    if all(math.isnan(replayed.shaped[at] or 0) for at in wrong):
        return "the reward function returns NaN, which the trainer passes over", "Return None where no score is meant."
    if holds(recorded, replayed.first):
        cause = "the rewards are unshaped: the length shaping was not applied"
        return cause, "Hand the shaping to every worker that scores."
    plain = [sum(score or 0 for score in scores) for scores in zip(*replayed.functions.values(), strict=True)]
    if len(replayed.functions) > 1 and holds(raw, plain) and not holds(raw, replayed.first):
        return "the functions are added up without their weights", "Multiply each function's score by its weight."
    ours, theirs = (sorted(own, key=lambda r: -math.inf if r is None else r) for own in (recorded, replayed.shaped))
    if len(wrong) > 1 and not _mismatches(ours, theirs):
        cause = "the rewards are permuted, and belong to other rows"
        return cause, "Reorder the rewards whenever the rows are reordered."
    if holds(raw, replayed.first) and any(sample.raw_reward is not None for sample in samples):
        cause = "the unshaped rewards are right, but the shaping is not the declared one"
        return cause, "Apply it once, on token counts."
    if holds(raw, replayed.with_prompt or replayed.first):
        cause = "the recorded reward is that of prompt and completion together, not of the completion alone"
        return cause, "Decode only the generated tokens for the reward."
    if all(recorded[at] == 0 and replayed.shaped[at] is None for at in wrong):
        cause = "an unscored row is counted as reward 0"
        return cause, "Keep None as None, and leave it out of its group's statistics."
    if all(recorded[at] == 0 for at in wrong):
        return "rewards were recorded as 0", "Look for a catch-all that turns the scorer's errors or timeouts into 0."
    cause = "the recorded rewards are not what the reward function gives"
    return cause, "Check which text and row fields it is handed."


def _mismatches(some: Rewards, others: Rewards, tolerance: float = TOLERANCE) -> list[int]:
    allowed = tolerance * max((abs(value) for value in others if value and math.isfinite(value)), default=0.0)
    return [
        at
        for at, (a, b) in enumerate(zip(some, others, strict=True))
        if repr(a) != repr(b) and (a is None or b is None or not abs(a - b) <= allowed)
    ]


def _number(value: float | None) -> str:
    return "None" if value is None else f"{value:.7g}"
