"""The formulas in force: the built-in ones, and those of the file that a user gave as `--reference`."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from rlqual.errors import InputError, Unmeasured
from rlqual.evidence.records import ReferenceFile
from rlqual.reference import advantages, token_loss
from rlqual.reference.formulas import Formula, describe


@dataclass(frozen=True)
class Registry:
    formulas: tuple[Formula, ...]
    file: ReferenceFile | None = None
    path: Path | None = None  # of `file`, absolute
    remedy: str = "`--reference FILE` gives your own"  # for a name that is not here

    @property
    def source(self) -> tuple[str, str] | None:
        """What another process needs to `adopt` it."""
        return (str(self.path), self.file.sha256) if self.file else None

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(formula.name for formula in self.formulas if formula.kind == kind))

    def find(self, kind: str, name: str | None) -> Formula:
        for formula in reversed(self.formulas):  # a user's comes before ours
            if (formula.kind, formula.name) == (kind, name):
                return formula
        raise Unmeasured(f"there is no reference formula for the {kind} `{name}`; {self.remedy}")

    def for_a_run_with(self, used: ReferenceFile | None) -> "Registry":
        """The replay took its slopes from the run's own file, so no other can judge that run."""
        if used is None or (self.file and self.file.sha256 == used.sha256):
            return self
        remedy = f"pass `--reference` the file that the run was checked with, {used}"
        if self.file:
            remedy += f", and not {self.file}"
        return replace(BUILT_IN, remedy=remedy)


def _formulas_in(module: ModuleType) -> tuple[Formula, ...]:
    return tuple(dict.fromkeys(value for value in vars(module).values() if isinstance(value, Formula)))


BUILT_IN = Registry((*_formulas_in(token_loss), *_formulas_in(advantages)))
_REPLACEABLE = (token_loss.cispo, token_loss.sapo, token_loss.vespo, token_loss.gmpo)  # trainers differ on these
IN_FORCE = ContextVar("formulas", default=BUILT_IN)


@contextmanager
def using(registry: Registry) -> Iterator[None]:
    before = IN_FORCE.set(registry)
    try:
        yield
    finally:
        IN_FORCE.reset(before)


def load(path: Path | None) -> Registry:
    """Runs the file, so `path` must come from the user, and never from a run folder."""
    if path is None:
        return BUILT_IN
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: the reference cannot be read: {error.strerror}.") from None
    own = [formula for formula in _formulas_in(_run(source, path)) if formula not in BUILT_IN.formulas]
    if not own:
        raise InputError(
            f'{path}: the reference names no formula. Put `@loss("NAME")` or `@estimator("NAME")`, '
            "from rlqual.reference, above a function."
        )
    registry = BUILT_IN
    for formula in own:
        holder = registry.find(formula.kind, formula.name) if formula.name in registry.names(formula.kind) else None
        if holder and holder not in _REPLACEABLE:
            raise InputError(f"{path}: the name `{formula.name}` is taken by {holder}. Choose another.")
        registry = Registry((*registry.formulas, replace(formula, file=path.name)))
    file = ReferenceFile(path.name, hashlib.sha256(source).hexdigest())
    names = ", ".join(f"the {formula.kind} `{formula.name}`" for formula in own)
    return Registry(registry.formulas, file, path.absolute(), f"{path.name} names only {names}")


def adopt(path: Path, sha256: str) -> None:
    """For the rest of a script's process."""
    registry = load(path)
    if registry.file is None or registry.file.sha256 != sha256:
        raise InputError(f"{path}: the reference changed after the check began. Run the check again.")
    IN_FORCE.set(registry)


def _run(source: bytes, path: Path) -> ModuleType:
    module = sys.modules["own_reference_of_rlqual"] = ModuleType("own_reference_of_rlqual")  # dataclasses look it up
    module.__file__ = str(path.absolute())
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, path.name, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: the reference cannot be loaded: {describe(error, path.name)}") from None
    finally:
        sys.modules.pop(module.__name__, None)
    return module
