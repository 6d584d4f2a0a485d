"""`rlqual check`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.cli.audit import conclude
from rlqual.cli.output import EXIT_INCONCLUSIVE, JsonFlag, announced_key
from rlqual.cli.waivers import Accept, AllowUnmeasured, read_waivers
from rlqual.guard.stalls import STALL_SECONDS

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
        list[str] | None, typer.Option(help="A gate that no keyword left out may waive.", metavar="GATE")
    ] = None,
    allow_unmeasured: AllowUnmeasured = None,
    accept: Accept = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Launch once. This waives resume-recovery and heldout-equality.")
    ] = False,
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
    stall_seconds: Annotated[
        float, typer.Option(help="Stop a phase that makes no progress for so long.", metavar="SECONDS")
    ] = STALL_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Qualify your own training script: a TRL GRPO script as it is, or a loop that calls rlqual.recorder.

    For example: rlqual check -- torchrun --nproc-per-node 2 train.py --lr 1e-6
    """
    from rlqual.adapters.script.command import check_command
    from rlqual.pipelines.interrupts import Interrupts

    check_command(command or [])
    _check_flags(require or [], updates, split_after, {"--timeout": timeout, "--stall-seconds": stall_seconds})
    waivers = read_waivers(allow_unmeasured, accept, quick)
    try:
        with Interrupts():
            from rlqual.capture.session import Options
            from rlqual.pipelines.check import Check, heldout_prompts

            prompts = heldout_prompts(heldout, Path.cwd())
            options = Options(updates, split_after, not nondeterministic, random_reward, prompts)
            wanted = Check(command or [], options, require or [], timeout, waivers, stall_seconds)
            folder, judgement = _check(wanted, out, key)
    except KeyboardInterrupt:
        print("rlqual: interrupted before the script began; nothing was qualified.", file=sys.stderr)
        raise typer.Exit(EXIT_INCONCLUSIVE) from None
    conclude(judgement, folder.path, as_json)


def _check_flags(
    require: list[str], updates: int | None, split_after: int | None, limits: dict[str, float | None]
) -> None:
    from rlqual.pipelines import check_rules

    for gate in require:
        check_rules.check_required_gate(gate, "--require")
    check_rules.check_split(split_after, updates, f"--split-after {split_after}")
    for flag, seconds in limits.items():
        if seconds is not None:
            check_rules.check_timeout(seconds, f"{flag} {seconds:g}")


def _check(wanted: "Check", out: Path | None, key_file: Path | None) -> "tuple[RunFolder, Judgement]":
    from rlqual.cli.progress import ProgressDisplay
    from rlqual.pipelines.check import check
    from rlqual.pipelines.folders import check_free
    from rlqual.pipelines.qualify import Interrupted

    check_free(out)
    key = announced_key(key_file)
    with redirect_stdout(sys.stderr), ProgressDisplay() as display:

        def show(text: str) -> None:
            (display.say if "\n" in text else display.update)(text)  # the script's own error must stay on the screen

        try:
            return check(wanted, out, key=key, progress=show, ended=display.ended)
        except Interrupted as interrupted:
            return interrupted.folder, interrupted.judgement
