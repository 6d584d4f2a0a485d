"""`rlqual verify`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.cli.output import EXIT_REJECTED, JsonFlag, print_json
from rlqual.errors import InputError
from rlqual.text import printable

if TYPE_CHECKING:
    from rlqual.receipts import Verification

_MAX_PROBLEMS_SHOWN = 20


def verify(
    folder: Annotated[Path, typer.Argument(help="A run folder.", metavar="DIR")],
    key: Annotated[list[Path], typer.Option(help="A public key to trust. Repeat it for several.", metavar="PUB")],
    require: Annotated[
        list[str] | None, typer.Option(help="A gate that must have passed in every arm.", metavar="GATE")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option("--recipe", help="The receipt must be for this recipe as it is today.", metavar="RECIPE"),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="Override a key of --recipe, as for run.", metavar="KEY=VALUE")
    ] = None,
    script: Annotated[
        Path | None, typer.Option(help="The receipt must be for this script as it is today.", metavar="FILE")
    ] = None,
    command: Annotated[
        list[str] | None,
        typer.Argument(help="The receipt must be for this command, and its files.", metavar="[-- COMMAND...]"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a run's receipt: its signature, every file, and the verdict."""
    from rlqual import receipts

    if overrides and recipe is None:
        raise InputError("--set changes a recipe. Name that recipe with --recipe.")
    result = receipts.verify(folder, key, require or ())
    if recipe is not None:
        result = replace(result, problems=result.problems + _recipe_problems(result, recipe, overrides or []))
    if command or script:
        result = replace(result, problems=result.problems + _script_problems(result, folder, command or [], script))
    if as_json:
        print_json(
            {
                "accepted": result.accepted,
                "problems": result.problems,
                "run_dir": str(folder),
                "kind": result.kind,
                "verdict": result.predicate.get("verdict"),
                "key_id": result.key_id,
                "files": result.files,
                "not_measured": _not_measured(result),
            }
        )
    else:
        for line in _acceptance(folder, result) if result.accepted else _refusal(folder, result.problems):
            print(printable(line).replace("\n", "\\n"))  # a file's name must not be able to forge a line
    if not result.accepted:
        raise typer.Exit(EXIT_REJECTED)


def _recipe_problems(result: "Verification", recipe: str, overrides: list[str]) -> list[str]:
    if result.kind is None:
        return []  # nothing in an untrusted receipt is worth comparing, and it is refused already
    if result.kind != "qualification":
        return [f"this is a signed {result.kind}: it qualifies no recipe, so it cannot meet --recipe"]
    from rlqual.pipelines.pins import changes_since

    return changes_since(result.predicate, recipe, overrides)


def _script_problems(result: "Verification", folder: Path, command: list[str], script: Path | None) -> list[str]:
    if result.kind is None:
        return []
    if result.kind != "qualification":
        return [f"this is a signed {result.kind}: it qualifies no script"]
    from rlqual.pipelines.check_pins import changes_since

    return changes_since(folder, result.predicate, command, script)


def _not_measured(result: "Verification") -> list[str]:
    gates = result.predicate.get("gates") if result.kind == "qualification" else None
    if not isinstance(gates, list):
        return []
    unmeasured = [each for each in gates if isinstance(each, dict) and each.get("status") == "unmeasured"]
    return list(dict.fromkeys(str(each.get("gate")) for each in unmeasured))


def _acceptance(folder: Path, result: "Verification") -> list[str]:
    intact = f"Signed by key {str(result.key_id)[:12]}; files intact: {result.files}."
    if result.kind != "qualification":
        return [f"Intact: {folder} is a signed {result.kind}. It qualifies nothing.", intact]
    lines = [f"Accepted: {folder} is qualified.", intact]
    if not_measured := _not_measured(result):
        lines.append(f"Not measured: {', '.join(not_measured)}.")
    return lines


def _refusal(folder: Path, problems: list[str]) -> list[str]:
    lines = [f"Not accepted: {folder}", *(f"  - {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN])]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append(f"  and {len(problems) - _MAX_PROBLEMS_SHOWN} more; --json lists them all")
    return lines
