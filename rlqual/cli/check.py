"""`rlqual check`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.flags import Accept, AllowUnmeasured, Key, Out, Reference, read_waivers, refuse_first
from rlqual.cli.output import JsonFlag, announced_key, conclude, interruptible
from rlqual.guard.stalls import STALL_SECONDS


def check(
    command: Annotated[
        list[str] | None, typer.Argument(help="What starts the job.", metavar="-- COMMAND...", show_default=False)
    ] = None,
    out: Out = None,
    key: Key = None,
    heldout: Annotated[
        str | None, typer.Option(help="Decode this packet's held-out prompts.", metavar="PACKET")
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(help="A gate that no keyword left out may waive.", metavar="GATE")
    ] = None,
    allow_unmeasured: AllowUnmeasured = None,
    accept: Accept = None,
    reference: Reference = None,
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
    with interruptible("the script began; nothing was qualified"):
        from rlqual.adapters.script.command import check_command
        from rlqual.capture.session import Options
        from rlqual.cli.progress import ProgressDisplay
        from rlqual.pipelines import check as stage
        from rlqual.pipelines.folders import check_free
        from rlqual.pipelines.qualify import Interrupted
        from rlqual.reference.registry import load

        check_command(command or [])
        prompts = stage.heldout_prompts(heldout, Path.cwd())
        options = Options(updates, split_after, not nondeterministic, random_reward, prompts)
        waivers = read_waivers(allow_unmeasured, accept, quick)
        wanted = stage.Check(command or [], options, require or [], timeout, waivers, stall_seconds, load(reference))
        refuse_first(wanted.problems())
        check_free(out)
        signer = announced_key(key)
        with redirect_stdout(sys.stderr), ProgressDisplay() as display:
            try:
                folder, judgement = stage.check(wanted, out, key=signer, progress=display.update, ended=display.ended)
            except Interrupted as interrupted:
                folder, judgement = interrupted.folder, interrupted.judgement
    conclude(judgement, folder.path, as_json)
