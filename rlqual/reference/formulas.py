"""What a loss and an estimator are: a function with a name, be it ours or a user's."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective, Floats, Integers

LOSS, ESTIMATOR = "objective", "estimator"
Changes = Mapping[str, Any]  # other values for keys of the objective


@dataclass(frozen=True)
class Tokens:
    """One trajectory's trained tokens. Each array is [token]."""

    logprobs: Floats
    old: Floats
    advantages: Floats
    find_ref: Callable[[], Floats]  # these two raise `Unmeasured` for what was not recorded
    find_sampler: Callable[[], Floats]
    level: str = "token"  # as `objective.ratio_level`
    kept: Floats | float = 1.0  # 0 where an entropy mask drops the reward term

    @property
    def ratio(self) -> Floats:
        return ratio_of(self.logprobs - self.old, self.level)

    @property
    def ref(self) -> Floats:
        return self.find_ref()

    @property
    def sampler(self) -> Floats:
        return self.find_sampler()


def ratio_of(log_ratios: Floats, level: str) -> Floats:
    if level == "token" or not len(log_ratios):
        return np.exp(log_ratios)
    return np.full(len(log_ratios), np.exp(log_ratios.mean() if level == "sequence" else log_ratios.sum()))


def _no_mistakes(objective: DeclaredObjective) -> Sequence[Changes]:
    return []


@dataclass(frozen=True, eq=False)
class Formula:
    kind: str
    name: str
    function: Callable[..., ArrayLike]
    mistakes: Callable[[DeclaredObjective], Sequence[Changes]] = _no_mistakes
    file: str = ""  # the user's; empty for one of ours

    def __call__(self, *arguments: Any) -> ArrayLike:
        return self.function(*arguments)

    def values(self, count: int, *arguments: Any) -> Floats:
        """Its result, which must be `count` numbers."""
        with self._blamed():
            values = np.asarray(self.function(*arguments), float)
        if values.shape != (count,):
            raise Unmeasured(f"{self} returned the shape {values.shape}, where ({count},) is due")
        if self.file and not np.isfinite(values).all():
            raise Unmeasured(f"{self} returned a value that is not finite")
        return values

    def wrong_forms(self, objective: DeclaredObjective) -> Sequence[Changes]:
        with self._blamed():
            return [changes for changes in self.mistakes(objective) if replace(objective, **changes) != objective]

    def __str__(self) -> str:
        return f"the {self.kind} `{self.name}` of {self.file or 'rlqual'}"

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """What a user's function raises says nothing of their job, nor of rlqual."""
        if not self.file:
            yield
            return
        try:
            with redirect_stdout(sys.stderr):  # stdout may carry JSON
                yield
        except Unmeasured:
            raise
        except (Exception, SystemExit) as error:
            raise Unmeasured(f"{self} raised {describe(error, self.file)}") from None


def loss(
    name: str, *, mistakes: Callable[[DeclaredObjective], Sequence[Changes]] = _no_mistakes
) -> Callable[[Callable[[Tokens, DeclaredObjective], ArrayLike]], Formula]:
    """Names a function that gives d loss / d logprob for each token, before any normaliser, KL or entropy term.

    `mistakes` gives its known wrong forms, which are tried on a loop that fails.
    """
    _require_name(name, "loss")
    return partial(Formula, LOSS, name, mistakes=mistakes)


def estimator(name: str) -> Callable[[Callable[[Floats, Integers, DeclaredObjective], ArrayLike]], Formula]:
    """Names a function from a rollout's rewards and groups to its advantages. An unscored sample's reward is NaN."""
    _require_name(name, "estimator")
    return partial(Formula, ESTIMATOR, name)


def _require_name(name: object, decorator: str) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f'`{decorator}` takes a name, as in `@{decorator}("mine")`')


def describe(error: BaseException, file: str) -> str:
    """With the last line of `file` that it passed."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    where = f" in line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{where}: {error}"
