"""`rlqual audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from rlqual.cli import audit_dumps as dumps
from rlqual.cli.output import EXIT_INCONCLUSIVE, EXIT_REJECTED, JsonFlag, print_json
from rlqual.cli.waivers import Accept, AllowUnmeasured, read_waivers

if TYPE_CHECKING:
    from rlqual.gates.result import Judgement

_EXIT_STATUS = {"qualified": 0, "rejected": EXIT_REJECTED, "inconclusive": EXIT_INCONCLUSIVE}


def audit(
    folder: Annotated[Path, typer.Argument(help="A run folder, or another trainer's dumps.", metavar="DIR")],
    allow_unmeasured: AllowUnmeasured = None,
    accept: Accept = None,
    as_json: JsonFlag = False,
    resumed: dumps.Resumed = None,
    resumed_at: dumps.ResumedAt = None,
    deterministic: dumps.Deterministic = None,
    rollouts: dumps.Rollouts = None,
    n_samples_per_prompt: dumps.GroupSize = None,
    reward_key: dumps.RewardKey = None,
    advantage_estimator: dumps.EstimatorName = None,
    no_std: dumps.NoStd = False,
    no_baseline: dumps.NoBaseline = False,
    whitened: dumps.Whitened = False,
    kl_loss_coef: dumps.Coefficient = None,
    entropy_coef: dumps.Coefficient = None,
    logprob_tolerance: dumps.Tolerance = None,
) -> None:
    """Evaluate the gates again from saved evidence. Nothing in DIR changes.

    DIR may also hold slime, Miles or vime dumps, torch distributed checkpoints, or verl's rollout files.
    """
    from rlqual.adapters.dumps.options import DumpOptions
    from rlqual.evidence.layout import RunFolder
    from rlqual.gates.judgement import judge
    from rlqual.pipelines.audit import audit_saved, with_waivers

    options = DumpOptions(
        resumed=resumed,
        resumed_at=resumed_at,
        deterministic=deterministic,
        rollouts=dumps.rollout_range(rollouts),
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
    if dumps.holds_a_run(folder, options):
        conclude(audit_saved(RunFolder(folder), waivers), folder, as_json)
    conclude(judge(with_waivers(dumps.read(folder, options), waivers)), folder, as_json)


def conclude(judgement: "Judgement", folder: Path, as_json: bool) -> NoReturn:
    """Prints a judgement, and exits with its verdict's status."""
    if as_json:
        print_json({"verdict": judgement.verdict.value, "run_dir": str(folder), **judgement.to_json()})
    else:
        from rich.console import Console

        from rlqual.report.terminal import print_judgement

        print_judgement(judgement, folder, Console())
    raise typer.Exit(_EXIT_STATUS[judgement.verdict.value])
