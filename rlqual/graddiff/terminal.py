"""The comparison, for a terminal."""

from collections.abc import Iterator, Sequence

from rlqual.gates.phrases import short, some
from rlqual.graddiff.comparison import Comparison, Gradients, Pair
from rlqual.graddiff.reward_curves import Estimate, Learning
from rlqual.text import printable

LONG_RUN = 8  # updates; a shorter run's curve is shown only if it has several seeds
PAIRS_WITH_LAYERS = 2
_SETTINGS_SHOWN = 12


def as_text(comparison: Comparison) -> str:
    blocks = [[_headline(comparison)]]
    blocks += [list(_pair(pair, number < PAIRS_WITH_LAYERS)) for number, pair in enumerate(comparison.pairs)]
    worth = [own for own in comparison.learning if own.updates >= LONG_RUN or max(map(len, own.sides)) > 1]
    blocks += [*(list(_learning(own)) for own in worth), comparison.notes]
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def _headline(comparison: Comparison) -> str:
    doubt = "" if comparison.conclusive else " Inconclusive: some evidence is missing or damaged."
    if first := comparison.first:
        return f"First difference: {first.stage}, in update {first.update}.{doubt}"
    if doubt:
        return f"No difference in what could be compared.{doubt}"
    rounding = any(pair.first_rounding for pair in comparison.pairs)
    return "First difference: none, beyond rounding." if rounding else "First difference: none."


def _pair(pair: Pair, with_layers: bool) -> Iterator[str]:
    first, rounding = pair.first, pair.first_rounding
    settings = [f"{key}: {short(one)} against {short(other)}" for key, (one, other) in pair.settings.items()]
    if len(settings) > _SETTINGS_SHOWN:
        settings[_SETTINGS_SHOWN:] = [f"and {len(settings) - _SETTINGS_SHOWN} more"]
    parting = [f"{first.stage}, update {first.update}: {first.detail}"] if first else []
    if first and rounding and rounding.update < first.update:
        parting.append("the weights had drifted by rounding before, which can grow into this")
    alike = f"nowhere in {pair.updates_alike} updates" + ("" if rounding else ", bit for bit")
    aggregations = zip(pair.arms, pair.aggregations, strict=True)
    facts = {
        "settings": settings or ["the same"],
        "prompts": [pair.prompts],
        "they part": parting or [alike],
        "rounding": [f"{rounding.stage}, update {rounding.update}: {rounding.detail}"] if rounding else [],
        "aggregation": [f"{arm}: {own.sentence} [{own.found.verdict}]" for arm, own in aggregations],
        "problems": pair.problems,
        "notes": pair.notes,
    }
    yield f"{pair.arms[0]} against {pair.arms[1]}"
    for title, lines in facts.items():
        yield from (f"  {'' if number else title:<12} {line}" for number, line in enumerate(lines))
    if pair.gradients and (first or rounding):
        yield from _gradients(pair.gradients, with_layers)


def _gradients(gradients: Gradients, with_layers: bool) -> Iterator[str]:
    samples = "the same" if gradients.same_samples else "different"
    yield f"  {'gradient':<12} update {gradients.update}, on {samples} samples; scale = second norm / first norm"
    rows = [
        (layer.name, *("-" if value is None else f"{value:.6f}" for value in (layer.cosine, layer.scale)))
        for layer in (gradients.layers if with_layers else gradients.layers[-1:])
    ]
    yield from _table([("layer", "cosine", "scale"), *rows], indent=15)


def _learning(learning: Learning) -> Iterator[str]:
    yield f"Learning over {learning.updates} updates, in windows of {learning.window}; rewards are before shaping"
    for title, arms in zip(("first", "second"), learning.sides, strict=True):
        yield f"  {title:<12} {some(arms, 6)}"
    yield f"  {'differ in':<12} {some(learning.settings, 6) or 'no recorded setting'}"
    yield from (f"  {'left out':<12} {reason}" for reason in learning.left_out)
    rows = [
        (name.replace("_", " "), _estimate(own.first), _estimate(own.second), _estimate(own.difference, "+"))
        for name, own in learning.measures.items()
    ]
    yield from _table([("", "first", "second", "second - first"), *rows], indent=2)
    yield f"  {learning.sentence}"


def _estimate(estimate: Estimate, sign: str = "") -> str:
    interval = " [{:{sign}.3f}, {:{sign}.3f}]".format(*estimate.interval, sign=sign) if estimate.interval else ""
    return f"{estimate.mean:{sign}.3f}{interval}"


def _table(rows: Sequence[Sequence[str]], indent: int) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield (" " * indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))).rstrip()
