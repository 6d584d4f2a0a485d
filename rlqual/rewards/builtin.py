"""The built-in rewards."""

import re
from collections.abc import Callable
from decimal import Decimal

from rlqual.errors import InputError

# A dash straight after a word or bracket subtracts or joins ("9-4"); anywhere else it is a sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]])[-\u2212](?:\\?[$€£])?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)"
)
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][-+]?\d{1,3}")
_DECORATION = re.compile(r"\\(?:boxed|text|mathrm)\{([^{}]*)\}|\\?[$€£%*]|\\[()\[\]]")
_WITH_UNIT = re.compile(rf"{_NUMBER.pattern}(?:[^\W\d_]|°)*[.!,]?")


def last_number(text: str, answer: str | float) -> float:
    """1 if the last number in the text equals the answer, else 0.

    The answer is a number, or a worked solution that ends with one, as in `#### 18`.
    """
    return float(_expected_number(answer) == _final_number(text))


def _expected_number(answer: object) -> Decimal:
    """Refuses what a last number would misread, such as `1/2`, `2,5`, `1 234` or `(5)`."""
    final = _after_marker(answer)
    if _SCIENTIFIC.fullmatch(final):
        return Decimal(final)
    lines = [line for line in final.replace("{,}", ",").splitlines() if re.search(r"\d", line)] or [""]
    ending = _DECORATION.sub(r"\1", re.split("=|>>", lines[-1])[-1]).strip()
    if re.search(r"[^\W\d_]", ending):
        ending = next((word for word in reversed(ending.split()) if re.search(r"\d", word)), "")
    number = _final_number(ending) if isinstance(answer, str | int | float) and _WITH_UNIT.fullmatch(ending) else None
    if number is None:
        raise InputError(
            f"the answer {final[-60:]!r} does not end with a number written as in -1,234.5, which `last-number` needs. "
            "Correct the row, or use the reward `math` or your own."
        )
    return number


def _after_marker(answer: object) -> str:
    return str(answer).rpartition("####")[2].strip()


def _final_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("{,}", ","))
    if not numbers:
        return None
    minus, digits = numbers[-1]
    return Decimal(("-" if minus else "") + digits.replace(",", ""))


def letter_share(text: str) -> float:
    """The share of characters that are lower-case ASCII letters: even a random model's samples differ in it."""
    return sum("a" <= character <= "z" for character in text) / len(text) if text else 0.0


def math_equal(text: str, answer: str | float) -> float:
    """1 if math-verify finds the text's final expression equal to the answer, else 0."""
    from math_verify import parse, verify

    final = _after_marker(answer)
    delimited = re.search(r"\\boxed|\\\(|\\\[|\$.+\$", final, re.DOTALL)
    is_prose = re.search(r"(?<![\\\w{])[A-Za-z]{2,} +[A-Za-z]{2,}", final)
    expected = parse(final if delimited or is_prose else f"${final}$") if answer is not None else []
    if not expected:
        raise InputError(f"math-verify finds no expression in the answer {final[-60:]!r}. Correct the row.")
    return float(verify(expected, parse(text)))


def score_last_number(solution_str: str, ground_truth: str | float) -> float:
    return last_number(solution_str, ground_truth)


def score_letter_share(solution_str: str) -> float:
    return letter_share(solution_str)


def score_math(solution_str: str, ground_truth: str | float) -> float:
    return math_equal(solution_str, ground_truth)


BUILT_IN: dict[str, Callable[..., float]] = {
    "last-number": score_last_number,
    "letter-share": score_letter_share,
    "math": score_math,
}
# These can neither hang nor use signals, so any thread may call them with no time limit.
INSTANT = ("last-number", "letter-share")
