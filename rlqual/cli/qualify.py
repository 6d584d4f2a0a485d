"""`rlqual run` and `rlqual check`: the commands that qualify a job."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rlqual.capture import JOIN_SECONDS, REPLAY_TOKENS
from rlqual.cli import common
from rlqual.cli.common import Accept, AllowUnmeasured, JsonFlag, Key, Out, Reference
from rlqual.guard.stalls import STALL_SECONDS
from rlqual.text import printable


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
    with common.interruptible("training began; nothing was qualified") as interrupts:
        from rlqual.recipe.loading import load_recipe

        loaded, waivers = load_recipe(recipe, overrides or []), common.read_waivers(allow_unmeasured, accept)
        arms = {}
        for name, arm in loaded.arms.items():
            allowed = tuple(dict.fromkeys([*arm.allow_unmeasured, *waivers.allow_unmeasured]))
            arms[name] = replace(arm, allow_unmeasured=allowed, accept=arm.accept | waivers.accept)
        loaded = replace(loaded, arms=arms)
        if plan:
            from rlqual.pipelines.plans import describe, estimate

            with redirect_stdout(sys.stderr):
                sizes = estimate(loaded, out)
            if as_json:
                common.print_json(sizes)
            else:
                print(printable(describe(sizes)))
            return

        from rlqual.cli.progress import ProgressDisplay
        from rlqual.pipelines.folders import check_free
        from rlqual.pipelines.qualify import Interrupted, qualify
        from rlqual.workers import RayLauncher

        check_free(out)
        signer = common.announced_key(key)
        with redirect_stdout(sys.stderr), ProgressDisplay() as display, RayLauncher(loaded) as launcher:
            if address := next(iter(arms.values())).workers.address:
                display.update(f"asking the cluster at {address} for workers")
                launcher.check_cluster()
            try:
                folder, judgement = qualify(
                    loaded, out, launcher=launcher, key=signer, progress=display.update, ended=display.ended
                )
            except Interrupted as interrupted:
                folder, judgement = interrupted.folder, interrupted.judgement
            finally:
                interrupts.hold()  # only the workers are left to stop
    common.conclude(judgement, folder.path, as_json)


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
    deterministic: Annotated[
        bool | None,
        typer.Option(
            "--deterministic/--nondeterministic",
            help="Demand that two launches agree bit for bit, or do not ask. By default it is measured.",
        ),
    ] = None,
    own_model: Annotated[
        bool, typer.Option("--own-model", help="Replay on the script's own model, and trust its architecture.")
    ] = False,
    replay_tokens: Annotated[
        int, typer.Option(min=1, help="Replay at most so many tokens of an update, or one pass.", metavar="N")
    ] = REPLAY_TOKENS,
    random_reward: Annotated[
        bool, typer.Option("--random-reward", help="Do not expect a reward to give the same score twice.")
    ] = False,
    timeout: Annotated[float | None, typer.Option(help="Stop a phase that takes longer.", metavar="SECONDS")] = None,
    stall_seconds: Annotated[
        float, typer.Option(help="Stop a phase that makes no progress for so long.", metavar="SECONDS")
    ] = STALL_SECONDS,
    join_seconds: Annotated[
        float, typer.Option(help="Stop a phase in which a rank does not report for so long.", metavar="SECONDS")
    ] = JOIN_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Qualify your own training job: a verl job or a TRL script as it is, or a loop that calls rlqual.recorder.

    For example: rlqual check -- torchrun --nproc-per-node 2 train.py --lr 1e-6
    """
    with common.interruptible("the script began; nothing was qualified"):
        from rlqual.adapters.script.command import check_command
        from rlqual.capture.session import Options
        from rlqual.cli.progress import ProgressDisplay
        from rlqual.pipelines import check as stage
        from rlqual.pipelines.folders import check_free
        from rlqual.pipelines.qualify import Interrupted
        from rlqual.reference.registry import load

        check_command(command or [])
        prompts = stage.heldout_prompts(heldout, Path.cwd())
        options = Options(
            updates, split_after, deterministic, random_reward, prompts, own_model, replay_tokens, join_seconds
        )
        waivers = common.read_waivers(allow_unmeasured, accept, quick)
        wanted = stage.Check(command or [], options, require or [], timeout, waivers, stall_seconds, load(reference))
        common.refuse_first(wanted.problems())
        check_free(out)
        signer = common.announced_key(key)
        with redirect_stdout(sys.stderr), ProgressDisplay() as display:
            try:
                folder, judgement = stage.check(wanted, out, key=signer, progress=display.update, ended=display.ended)
            except Interrupted as interrupted:
                folder, judgement = interrupted.folder, interrupted.judgement
    common.conclude(judgement, folder.path, as_json)
