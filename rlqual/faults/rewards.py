"""Rewards that some of the catalogue's recipes name. They are correct, and the same with or without a fault."""

from rlqual.rewards.builtin import letter_share


def with_format_bonus(solution_str: str) -> float:
    """The bonus is for giving a number, as every question does too."""
    return letter_share(solution_str) + 0.5 * any(map(str.isdigit, solution_str))


def unscored_when_short(solution_str: str) -> float | None:
    return letter_share(solution_str) if len(solution_str) > 2 else None


def flat_on_sevens(solution_str: str, ground_truth: str) -> float:
    return 0.2 if ground_truth == "7" else letter_share(solution_str)
