"""One tensor's recorded AdamW step against the reference's, and the known ways in which such a step goes wrong."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.gates.phrases import some
from rlqual.gates.probes import ProbedTensor
from rlqual.reference.adamw import AdamSettings, adam_moments, adam_weight
from rlqual.reference.tolerances import SMALLEST_NORMAL, epsilon

WEIGHT_ULPS = 2.0
SIGNED_MEAN_ULPS = 0.85  # rounding the decay's factor to float32 alone can shift the mean by about 0.65
ARITHMETIC = 1e-4  # relative; a kernel may round 1 - beta2 to float32


@dataclass(frozen=True)
class Stepped:
    tensor: ProbedTensor
    settings: AdamSettings

    def expected_weight(self) -> Floats:
        return adam_weight(self.tensor.before.weight, self.tensor.after.first, self.tensor.after.second, self.settings)

    def errors(self) -> tuple[Floats, Floats]:
        """In units in the last place, positive away from zero; and what the step's own rounding explains."""
        tensor, expected = self.tensor, self.expected_weight()
        own = (ARITHMETIC + 4 * epsilon(tensor.record.dtype)) * abs(expected - tensor.before.weight)
        away = np.where(tensor.before.weight < 0, -1, 1)
        return (tensor.after.weight - expected) * away / tensor.ulp, own / tensor.ulp

    def moments_hold(self) -> bool:
        tensor, (beta1, _) = self.tensor, self.settings.betas
        first, second = adam_moments(tensor.before, tensor.clipped, self.settings)
        relative = ARITHMETIC + 4 * epsilon(tensor.record.dtype)
        underflow = SMALLEST_NORMAL.get(tensor.record.dtype, 2.0**-126)
        fed = abs(tensor.clipped) + (
            0 if self.settings.decoupled else self.settings.weight_decay * abs(tensor.before.weight)
        )
        first_holds = (
            abs(tensor.after.first - first) <= relative * (abs(tensor.before.first) + (1 - beta1) * fed) + underflow
        )
        second_holds = (
            abs(tensor.after.second - second)
            <= relative * second + epsilon(tensor.record.dtype) * (fed**2 + tensor.before.second) + underflow
        )
        return bool((first_holds & second_holds).all())


@dataclass(frozen=True)
class WeightErrors:
    """In units in the last place."""

    worst: float
    signed_mean: float | None  # None: every step is so large that its own rounding hides a bias
    mean_allowed: float

    @property
    def hold(self) -> bool:
        return self.worst <= WEIGHT_ULPS and abs(self.signed_mean or 0) <= self.mean_allowed


def weight_errors(stepped: list[Stepped]) -> WeightErrors:
    errors, own = (np.concatenate(parts) for parts in zip(*(one.errors() for one in stepped), strict=True))
    telling = errors[own < 0.25]
    chance = 2 / np.sqrt(len(telling)) if 0 < len(telling) < 200 else 0.0  # in a mean of few roundings
    mean = float(telling.mean()) if len(telling) else None
    return WeightErrors(float((abs(errors) - own).max(initial=0)), mean, SIGNED_MEAN_ULPS + float(chance))


def explain_moments(one: Stepped) -> tuple[str, str]:
    record, cause = one.tensor.record, f"the moments of {one.tensor.record.name} do not follow from its gradient"
    coupled = dataclasses.replace(one.settings, decoupled=not one.settings.decoupled)
    if Stepped(one.tensor, coupled).moments_hold():
        return (
            f"{cause}; they match weight decay {'kept out of' if coupled.decoupled else 'added to'} the gradient",
            "Use AdamW.",
        )
    if record.betas and Stepped(one.tensor, dataclasses.replace(one.settings, betas=record.betas)).moments_hold():
        return (
            f"{cause}; they match the betas {record.betas}, and {one.settings.betas} are declared",
            "Pass the betas on.",
        )
    return cause, "Check that the optimizer is plain AdamW, and keeps its moments in the weights' dtype."


def explain_weights(stepped: list[Stepped], errors: WeightErrors) -> tuple[str, str]:
    off = [one for one in stepped if not weight_errors([one]).hold] or stepped
    cause = f"the new weights are off by up to {errors.worst:.3g} units in the last place (allowed: {WEIGHT_ULPS:g})"
    if errors.signed_mean is not None:
        cause += f" and {errors.signed_mean:+.2g} on average (allowed: {errors.mean_allowed:.2g})"
    cause += f", in {some((one.tensor.record.name for one in off), 1)}"
    if all((one.tensor.after.weight == one.tensor.before.weight).all() for one in off):
        return f"{cause}; they did not move at all", "Check that the optimizer steps the tensors that the model runs."
    worst_off = max(off, key=lambda one: weight_errors([one]).worst)
    fits = [
        name
        for name, settings in _other_settings(worst_off)
        if settings != worst_off.settings and weight_errors([Stepped(worst_off.tensor, settings)]).hold
    ]
    found = f"they match {fits[0]}" if fits else "no known formula fits"
    return f"{cause}; {found}", "Step with plain AdamW, built with the declared settings."


def _other_settings(one: Stepped) -> Iterator[tuple[str, AdamSettings]]:
    """The plainest explanation first."""
    tensor, settings, replace = one.tensor, one.settings, dataclasses.replace
    yield "a step with no weight decay", replace(settings, weight_decay=0.0)
    yield f"the live epsilon of {tensor.record.eps}", replace(settings, eps=tensor.record.eps or 0.0)
    yield "a step with no bias correction", replace(settings, bias_correction=False)
    yield "epsilon inside the square root", replace(settings, eps_inside_root=True)
    weight, expected = tensor.before.weight, one.expected_weight()
    if settings.lr and weight.any():
        decay = settings.weight_decay + (expected - tensor.after.weight) @ weight / (weight @ weight) / settings.lr
        name = f"a weight decay of {decay:.3g} at this rate, and {settings.weight_decay:g} is declared"
        yield name, replace(settings, weight_decay=float(decay))
    if (step := expected - weight).any():
        lr = float(settings.lr * ((tensor.after.weight - weight) @ step) / (step @ step))
        yield f"a rate of {lr:.3g}, and {settings.lr:g} is declared", replace(settings, lr=lr)
