"""`rlqual check`."""

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.cli.audit import conclude
from rlqual.cli.output import EXIT_INCONCLUSIVE, JsonFlag
from rlqual.errors import InputError
from rlqual.text import printable, suggest

if TYPE_CHECKING:
    from rlqual.evidence.layout import RunFolder
    from rlqual.gates.result import Judgement
    from rlqual.pipelines.check import Check


def check(
    command: Annotated[
        list[str] | None, typer.Argument(help="What starts the job.", metavar="-- COMMAND...", show_default=False)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. By default, a new one under runs/.", metavar="DIR")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="The private key that signs the receipt.", metavar="FILE")] = None,
    heldout: Annotated[
        str | None, typer.Option(help="Decode this packet's held-out prompts.", metavar="PACKET")
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(help="A gate that must pass, beside the chain.", metavar="GATE")
    ] = None,
    updates: Annotated[
        int | None, typer.Option(min=2, help="Stop after this many updates. The schedule stays.", metavar="N")
    ] = None,
    split_after: Annotated[
        int | None, typer.Option(min=1, help="Restart after this update. By default, as the job would.", metavar="K")
    ] = None,
    nondeterministic: Annotated[
        bool, typer.Option("--nondeterministic", help="Do not expect two runs to agree bit for bit.")
    ] = False,
    random_reward: Annotated[
        bool, typer.Option("--random-reward", help="Do not expect a reward to give the same score twice.")
    ] = False,
    timeout: Annotated[float | None, typer.Option(help="Stop a phase that takes longer.", metavar="SECONDS")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Qualify your own training script: a TRL GRPO script as it is, or a loop that calls rlqual.recorder.

    For example: rlqual check -- torchrun --nproc-per-node 2 train.py --lr 1e-6
    """
    from rlqual.adapters.script.command import check_command
    from rlqual.pipelines.interrupts import Interrupts

    check_command(command or [])
    _check_flags(require or [], updates, split_after, timeout)
    try:
        with Interrupts():
            from rlqual.packets import load_packet, locate_packet
            from rlqual.pipelines.check import Check
            from rlqual.recorder.session import Options

            rows = load_packet(locate_packet(heldout, Path.cwd())).heldout if heldout is not None else []
            prompts = [{**row.fields, "prompt": row.prompt} for row in rows]
            options = Options(updates, split_after, not nondeterministic, random_reward, prompts)
            folder, judgement = _check(Check(command or [], options, require or [], timeout), out, key)
    except KeyboardInterrupt:
        print("rlqual: interrupted before the script began; nothing was qualified.", file=sys.stderr)
        raise typer.Exit(EXIT_INCONCLUSIVE) from None
    conclude(judgement, folder.path, as_json)


def _check_flags(require: list[str], updates: int | None, split_after: int | None, timeout: float | None) -> None:
    from rlqual.gates.names import GATE_NAMES

    for gate in require:
        if gate not in GATE_NAMES:
            hint = suggest(gate, GATE_NAMES) or f" The gates are {', '.join(GATE_NAMES)}."
            raise InputError(f"--require {gate}: there is no such gate.{hint}")
        if gate == "convergence":
            raise InputError(
                "--require convergence: a check is too short to measure it. Use a recipe and `rlqual run`."
            )
    if updates and split_after and split_after >= updates:
        raise InputError(
            f"--split-after {split_after}: an update must follow it. Make it less than --updates {updates}."
        )
    if timeout is not None and not (timeout > 0 and math.isfinite(timeout)):
        raise InputError(f"--timeout {timeout:g}: must be a number of seconds above 0.")


def _check(wanted: "Check", out: Path | None, key_file: Path | None) -> "tuple[RunFolder, Judgement]":
    from rlqual.cli.progress import ProgressDisplay
    from rlqual.pipelines.check import check
    from rlqual.pipelines.folders import check_free
    from rlqual.pipelines.qualify import Interrupted
    from rlqual.receipts import signing_key

    check_free(out)
    key = signing_key(key_file)
    if key.created:
        print(printable(f"Made a signing key: {key.path}. Verify with {key.public_path}."), file=sys.stderr)
    with redirect_stdout(sys.stderr), ProgressDisplay() as display:

        def show(text: str) -> None:
            (display.say if "\n" in text else display.update)(text)  # the script's own error must stay on the screen

        try:
            return check(wanted, out, key=key, progress=show, ended=display.ended)
        except Interrupted as interrupted:
            return interrupted.folder, interrupted.judgement
