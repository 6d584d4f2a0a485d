"""`rlqual run`."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.cli.flags import Accept, AllowUnmeasured, Key, Out, read_waivers
from rlqual.cli.output import JsonFlag, announced_key, conclude, interruptible, print_json
from rlqual.text import printable

if TYPE_CHECKING:
    from rlqual.evidence.layout import RunFolder
    from rlqual.evidence.records import Waivers
    from rlqual.gates.result import Judgement
    from rlqual.pipelines.interrupts import Interrupts
    from rlqual.recipe.schema import Recipe


def run(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or a shipped name.", metavar="[RECIPE]")] = "smoke",
    out: Out = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", help="Override a key in every arm, or arms.NAME.KEY in one.", metavar="KEY=VALUE"),
    ] = None,
    key: Key = None,
    plan: Annotated[
        bool, typer.Option("--plan", help="Check the inputs and print phases, memory and disk. Train nothing.")
    ] = False,
    allow_unmeasured: AllowUnmeasured = None,
    accept: Accept = None,
    as_json: JsonFlag = False,
) -> None:
    """Qualify a recipe: train briefly, restart, judge the evidence and sign a receipt.

    Shipped recipes: smoke, tiny, converge, ouro-1.4b, ouro-1.4b-converge.
    """
    with interruptible("training began; nothing was qualified") as interrupts:
        from rlqual.recipe.loading import load_recipe

        loaded = _with_waivers(load_recipe(recipe, overrides or []), read_waivers(allow_unmeasured, accept))
        if plan:
            _print_plan(loaded, out, as_json)
            return
        folder, judgement = _qualify(loaded, out, key, interrupts)
    conclude(judgement, folder.path, as_json)


def _with_waivers(recipe: "Recipe", waivers: "Waivers") -> "Recipe":
    arms = {}
    for name, arm in recipe.arms.items():
        allowed = tuple(dict.fromkeys([*arm.allow_unmeasured, *waivers.allow_unmeasured]))
        arms[name] = replace(arm, allow_unmeasured=allowed, accept=arm.accept | waivers.accept)
    return replace(recipe, arms=arms)


def _qualify(
    recipe: "Recipe", out: Path | None, key_file: Path | None, interrupts: "Interrupts"
) -> "tuple[RunFolder, Judgement]":
    from rlqual.cli.progress import ProgressDisplay
    from rlqual.pipelines.folders import check_free
    from rlqual.pipelines.qualify import Interrupted, qualify
    from rlqual.workers import RayLauncher

    check_free(out)
    key = announced_key(key_file)
    with redirect_stdout(sys.stderr), ProgressDisplay() as display, RayLauncher(recipe) as launcher:
        if address := next(iter(recipe.arms.values())).workers.address:
            display.update(f"asking the cluster at {address} for workers")
            launcher.check_cluster()
        try:
            return qualify(recipe, out, launcher=launcher, key=key, progress=display.update, ended=display.ended)
        except Interrupted as interrupted:
            return interrupted.folder, interrupted.judgement
        finally:
            interrupts.hold()  # only the workers are left to stop


def _print_plan(recipe: "Recipe", out: Path | None, as_json: bool) -> None:
    from rlqual.pipelines.estimates import describe, estimate

    with redirect_stdout(sys.stderr):
        plan = estimate(recipe, out)
    if as_json:
        print_json(plan)
    else:
        print(printable(describe(plan)))
