"""`rlqual audit`: of a run folder, or of another trainer's files."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.common import Accept, AllowUnmeasured, JsonFlag, Reference, conclude, read_waivers
from rlqual.errors import InputError
from rlqual.text import printable

Resumed = Annotated[Path | None, typer.Option(help="Dumps: those of the same run, restarted.", metavar="DIR")]
ResumedAt = Annotated[int | None, typer.Option(help="Dumps: the first rollout after the restart.", metavar="N", min=0)]
Rollouts = Annotated[str | None, typer.Option(help="Dumps: judge only these rollouts.", metavar="FIRST-LAST")]
GroupSize = Annotated[int | None, typer.Option(help="Dumps: the size of a group.", metavar="N", min=1)]
RewardKey = Annotated[str | None, typer.Option(help="Dumps: the key of a reward that is a dict.", metavar="KEY")]
EstimatorName = Annotated[str | None, typer.Option(help="Dumps: as launched, or `custom` for a hook.", metavar="NAME")]
Coefficient = Annotated[float | None, typer.Option(help="Dumps: as launched; 0 if the term is off.", metavar="X")]


def audit(
    folder: Annotated[Path, typer.Argument(help="A run folder, or another trainer's dumps.", metavar="DIR")],
    allow_unmeasured: AllowUnmeasured = None,
    accept: Accept = None,
    reference: Reference = None,
    as_json: JsonFlag = False,
    resumed: Resumed = None,
    resumed_at: ResumedAt = None,
    deterministic: Annotated[
        bool | None,
        typer.Option("--deterministic/--nondeterministic", help="Dumps: whether two runs must agree bit for bit."),
    ] = None,
    rollouts: Rollouts = None,
    n_samples_per_prompt: GroupSize = None,
    reward_key: RewardKey = None,
    advantage_estimator: EstimatorName = None,
    no_std: Annotated[bool, typer.Option("--disable-grpo-std-normalization", help="Dumps: as launched.")] = False,
    no_baseline: Annotated[bool, typer.Option("--disable-rewards-normalization", help="Dumps: as launched.")] = False,
    whitened: Annotated[bool, typer.Option("--normalize-advantages", help="Dumps: as launched.")] = False,
    kl_loss_coef: Coefficient = None,
    entropy_coef: Coefficient = None,
    logprob_tolerance: Annotated[
        float | None,
        typer.Option(help="Dumps: the largest healthy mean gap between sampler and trainer.", metavar="NATS"),
    ] = None,
) -> None:
    """Evaluate the gates again from saved evidence. Nothing in DIR changes.

    DIR may also hold slime, Miles or vime dumps, torch distributed checkpoints, or verl's rollout files.
    """
    from rlqual.adapters.dumps.options import DumpOptions
    from rlqual.evidence.layout import RunFolder
    from rlqual.pipelines.audit import audit_saved, judge_by, with_waivers
    from rlqual.pipelines.folders import holds_a_run
    from rlqual.reference.registry import load

    options = DumpOptions(
        resumed=resumed,
        resumed_at=resumed_at,
        deterministic=deterministic,
        rollouts=_rollout_range(rollouts),
        samples_per_prompt=n_samples_per_prompt,
        reward_key=reward_key,
        estimator=advantage_estimator,
        disable_std_normalization=no_std,
        disable_rewards_normalization=no_baseline,
        normalize_advantages=whitened,
        kl_loss_coef=kl_loss_coef,
        entropy_coef=entropy_coef,
        logprob_tolerance=logprob_tolerance,
    )
    waivers = read_waivers(allow_unmeasured, accept)
    formulas = load(reference)
    if holds_a_run(RunFolder(folder)):
        if options != DumpOptions():
            raise InputError(f"{folder}: a run folder records all that the flags for dumps would say. Leave them out.")
        conclude(audit_saved(RunFolder(folder), waivers, formulas), folder, as_json)
    if not folder.exists():  # before torch is imported
        raise InputError(f"{folder}: no such folder, so no run.json and no dumps. Name a run folder, or one of dumps.")
    from rlqual.adapters.dumps.run import read_dumps

    dumps = read_dumps(folder, options, lambda line: print(printable(line), file=sys.stderr))
    conclude(judge_by(formulas, with_waivers(dumps, waivers)), folder, as_json)


def _rollout_range(text: str | None) -> range | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())
    chosen = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
    if not chosen:
        raise InputError(f"--rollouts {text}: give one number, or the first and the last, as in 0-9.")
    return chosen
