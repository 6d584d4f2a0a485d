"""A comparison of launch logs as a Dagster asset."""

from collections.abc import Iterator
from pathlib import Path

import dagster as dg

from rlqual.compare.as_text import markdown
from rlqual.compare.comparison import Options
from rlqual.compare.conclusion import Verdict
from rlqual.errors import RlqualError
from rlqual.pipelines.comparison import compare


class ComparisonConfig(dg.Config):
    logs: list[str]
    intended: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    labels: list[str] = []  # noqa: RUF012
    window: int = Options.window
    out: str | None = None  # each materialization is signed in a folder under this one, named for its run
    key: str | None = None


def comparison_asset(name: str = "comparison", blocking: bool = False) -> dg.AssetsDefinition:
    """Its check, `controlled`, passes only if the launches differ only as intended. `blocking` stops what follows."""

    @dg.asset(
        name=name,
        description="What differs between launches, from their logs.",
        check_specs=[dg.AssetCheckSpec("controlled", asset=name, blocking=blocking)],
    )
    def comparison(
        context: dg.AssetExecutionContext, config: ComparisonConfig
    ) -> Iterator[dg.Output[None] | dg.AssetCheckResult]:
        out = Path(config.out) / context.run.run_id if config.out else None
        options = Options(config.intended, config.labels, window=config.window)
        try:
            result = compare([Path(log) for log in config.logs], options, out, Path(config.key) if config.key else None)
        except RlqualError as error:
            raise dg.Failure(str(error), allow_retries=False) from None
        verdict = result.conclusion.verdict
        yield dg.Output(
            None,
            metadata={
                "verdict": verdict.value,
                "report": dg.MetadataValue.md(markdown(result)),
                "sha256": dg.MetadataValue.json({run.file: run.log.sha256 for run in result.first_of_each_log}),
                **({"folder": dg.MetadataValue.path(out)} if out else {}),
            },
        )
        yield dg.AssetCheckResult(
            passed=verdict is Verdict.CONTROLLED,
            description=" ".join(result.conclusion.sentences),
            metadata={"verdict": verdict.value},
        )

    return comparison
