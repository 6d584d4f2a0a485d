"""`rlqual verify`, `rlqual verify-comparison` and `rlqual keygen`.

The first two are apart so that a 0 from `verify` always means qualified.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rlqual import receipts
from rlqual.cli.common import EXIT_REJECTED, JsonFlag, print_json
from rlqual.errors import InputError
from rlqual.receipts import Verification, statement
from rlqual.receipts.keys import ask_passphrase, generate_keys
from rlqual.text import printable

_MAX_PROBLEMS_SHOWN = 20
_Keys = Annotated[list[Path], typer.Option(help="A public key to trust. Repeat it for several.", metavar="PUB")]


def verify(
    folder: Annotated[Path, typer.Argument(help="A run folder.", metavar="DIR")],
    key: _Keys,
    require: Annotated[
        list[str] | None, typer.Option(help="A gate that must have passed in every arm.", metavar="GATE")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Every gate but convergence must have passed: none waived or accepted.")
    ] = False,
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
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="A file, folder, variable, package or option that may differ.", metavar="NAME"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a run's receipt: its signature, every file, and the verdict."""
    if overrides and recipe is None:
        raise InputError("--set changes a recipe. Name that recipe with --recipe.")
    if ignore and recipe is None and not command and not script:
        raise InputError("--ignore needs a job to compare. Name it with --recipe, or after `--`.")
    result = receipts.verify(folder, key, require or (), strict=strict)
    not_compared: list[str] = []
    # Unless it is intact, its pins could lead anywhere, and it is refused already.
    if result.intact and result.kind == "qualification" and (recipe is not None or command or script):
        from rlqual.pipelines import script_pins
        from rlqual.pipelines.differences import Differences

        found = Differences(ignore or ())
        if recipe is not None:
            from rlqual.pipelines import recipe_pins

            recipe_pins.compare_recipe(folder, result.predicate, recipe, overrides or [], found)
        if command or script:
            script_pins.compare_launch(folder, result.predicate, command or [], script, found)
        result = replace(result, problems=result.problems + list(dict.fromkeys(found.changes)))
        not_compared = list(dict.fromkeys(found.not_compared))
    elif result.accepted:
        not_compared = ["today's job, as neither `-- COMMAND` nor --recipe names it"]
    _conclude(folder, result, as_json, not_compared)


def verify_comparison(
    folder: Annotated[Path, typer.Argument(help="What `rlqual compare --out` wrote.", metavar="DIR")],
    key: _Keys,
    as_json: JsonFlag = False,
) -> None:
    """Check that a signed comparison of logs is intact, whatever it found."""
    _conclude(folder, receipts.verify(folder, key, kind="comparison"), as_json, [])


def _conclude(folder: Path, result: Verification, as_json: bool, not_compared: list[str]) -> None:
    if as_json:
        document = {
            "accepted": result.accepted,
            "problems": result.problems,
            "run_dir": str(folder),
            "kind": result.kind,
            "verdict": result.predicate.get("verdict"),
            "key_id": result.key_id,
            "files": result.files,
            "not_measured": statement.not_measured(result.predicate),
            "waived": statement.waived(result.predicate),
            "accepted_failures": statement.accepted(result.predicate),
            "caveats": result.predicate.get("caveats", []),
            "not_compared": not_compared,
        }
        print_json(document)
    else:
        accepted = [*_acceptance(folder, result), *(f"Not compared: {what}." for what in not_compared)]
        for line in accepted if result.accepted else _refusal(folder, result.problems):
            print(printable(line).replace("\n", "\\n"))  # a file's name must not be able to forge a line
    if not result.accepted:
        raise typer.Exit(EXIT_REJECTED)


def _acceptance(folder: Path, result: Verification) -> list[str]:
    intact = f"Signed by key {str(result.key_id)[:12]}; files intact: {result.files}."
    if result.kind == "comparison":
        return [f"Intact: {folder} is a comparison of logs. Its verdict is {result.predicate.get('verdict')}.", intact]
    lines = [f"Accepted: {folder} is qualified.", intact]
    if waived := statement.waived(result.predicate):
        lines.append(f"Waived: {', '.join(waived)}.")
    lines += [f"Failed, and accepted: {gate}: {why}" for gate, why in statement.accepted(result.predicate).items()]
    lines += map(str, result.predicate.get("caveats", []))
    if unmeasured := [gate for gate in statement.not_measured(result.predicate) if gate not in waived]:
        lines.append(f"Not measured: {', '.join(unmeasured)}.")
    return lines


def _refusal(folder: Path, problems: list[str]) -> list[str]:
    lines = [f"Not accepted: {folder}", *(f"  - {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN])]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append(f"  and {len(problems) - _MAX_PROBLEMS_SHOWN} more; --json lists them all")
    return lines


def keygen(
    out: Annotated[Path, typer.Option(help="The folder for rlqual.key and rlqual.pub.", metavar="DIR")],
    encrypt: Annotated[
        bool, typer.Option("--encrypt", help="Encrypt the key with RLQUAL_KEY_PASSPHRASE, or ask for a passphrase.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a key pair for signing receipts."""
    key = generate_keys(out, ask_passphrase("the new key", confirm=True) if encrypt else None)
    if as_json:
        print_json({"private_key": str(key.path), "public_key": str(key.public_path), "key_id": key.key_id})
        return
    print(f"Made the Ed25519 key {key.key_id[:12]}{', encrypted' if encrypt else ''}.")
    print(printable(f"Keep secret, and sign with: {key.path}"))
    print(printable(f"Hand out, to verify with:   {key.public_path}"))
