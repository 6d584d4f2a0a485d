"""What a deployment chooses."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo

import dagster as dg

from rlqual.errors import InputError
from rlqual.pipelines.standing import webhook
from rlqual.recipe.schema import Recipe
from rlqual.workers import Launcher, RayLauncher


def _switch(text: str) -> bool:
    return text.lower() in ("1", "true", "yes", "on")


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "recipes": ("RLQUAL_RECIPES", Path),
    "runs": ("RLQUAL_RUNS", Path),
    "automate": ("RLQUAL_AUTOMATE", _switch),
    "cron": ("RLQUAL_CRON", str),
    "timezone": ("RLQUAL_TIMEZONE", str),
    "keep_checkpoints": ("RLQUAL_KEEP_CHECKPOINTS", int),
    "report_links": ("RLQUAL_REPORT_LINKS", _switch),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipes: Path = field(default_factory=lambda: Path("recipes" if Path("recipes").is_dir() else "."))  # and checks
    runs: Path = Path("runs")
    key: Path | None = None  # None: as for `rlqual run`
    trusted_keys: Sequence[Path] = ()  # what `qualified` trusts; none: the signing key's public half
    automate: bool = False  # the schedule and the change sensor start switched on
    cron: str = "0 2 * * *"
    timezone: str = "UTC"
    sensor_seconds: int = 60
    keep_checkpoints: int = 2  # runs of each partition
    report_links: bool = False  # the web server serves the reports, as that of `rlqual ui` does
    pool: str = "rlqual_device"
    webhook_url: str | None = field(default_factory=lambda: os.environ.get(webhook.URL_VARIABLE), repr=False)
    launcher: Callable[[Recipe], Launcher] = RayLauncher

    def __post_init__(self) -> None:
        for name in ("recipes", "runs"):
            object.__setattr__(self, name, Path(getattr(self, name)).expanduser().absolute())
        if not self.recipes.is_dir():
            raise InputError(f"{self.recipes}: not a folder. Name the folder that holds your recipes and checks.")
        if self.keep_checkpoints < 0:
            raise InputError("the number of runs that keep their checkpoints must be 0 or more.")
        if self.webhook_url:
            webhook.check_url(self.webhook_url)
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise InputError(f"`{self.timezone}` is not a time zone. Name one such as Europe/Paris.") from None
        try:
            dg.ScheduleDefinition(name="trial", job_name="trial", cron_schedule=self.cron)
        except dg.DagsterInvalidDefinitionError:
            raise InputError(f"`{self.cron}` is not a cron schedule. It has five fields, as in '0 2 * * *'.") from None

    @classmethod
    def from_environment(cls, **chosen: Any) -> Self:
        """Each of `chosen` that is not None wins over its variable."""
        values = {}
        for name, (variable, parse) in _VARIABLES.items():
            if text := os.environ.get(variable, "").strip():
                try:
                    values[name] = parse(text)
                except ValueError:
                    raise InputError(f"{variable}: `{text[:40]}` is not a whole number.") from None
        return cls(**values | {name: value for name, value in chosen.items() if value is not None})

    def to_environment(self) -> dict[str, str]:
        variables = {variable: str(getattr(self, name)) for name, (variable, _) in _VARIABLES.items()}
        return variables | ({"RLQUAL_SIGNING_KEY": str(self.key.absolute())} if self.key else {})
