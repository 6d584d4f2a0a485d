"""Comparisons get pasted and signed, and frameworks print their tokens. Secrets are compared, and never shown."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from rlqual.launchlogs import Log, Origin, Setting
from rlqual.redaction import HIDDEN, seal
from rlqual.redaction.hiding import SHORTEST_FOUND, Redactor, hide_in_key
from rlqual.redaction.sealing import is_guessable
from rlqual.redaction.sources import of_setting

_MASK = re.compile(r"(?i)\*{3,}|<redacted>|\[(?:masked|filtered)\]")


def hide_secrets(logs: Sequence[Log]) -> None:
    """Leaves nothing in the logs that would show a secret, or let one be guessed."""
    secrets = set()
    for log in logs:
        settings = [item for launch in log.launches for item in launch.config.items()]
        own = {secret for key, setting in settings for secret in of_setting(key, setting.value)}
        own |= {secret for key in dict(settings) for secret in of_setting("", key)}
        secrets |= own | {secret for secret in log.secrets if len(secret) >= SHORTEST_FOUND}
        if any(map(is_guessable, own | log.secrets)):
            log.sha256 = seal(log.sha256)
            log.notes.append("it holds a secret that its SHA-256 could give away, so the digest is sealed")
    redactor, shown_key = Redactor(secrets), cache(hide_in_key)
    for launch in (launch for log in logs for launch in log.launches):
        launch.damage = [hide_in_key(reason) for reason in launch.damage]
        launch.config = {
            shown_key(key): Setting(
                redactor.setting(key, setting.value),
                setting.line,
                Origin.UNKNOWN if _was_masked(key, setting.value) else setting.origin,
            )
            for key, setting in launch.config.items()
        }


def _was_masked(key: str, value: Any) -> bool:
    """By whoever wrote the file, so two that look alike may differ. transformers masks any field named `*_token`."""
    if not isinstance(value, str):
        return isinstance(value, list) and HIDDEN in str(value)
    by_transformers = key.endswith("_token") and not key.endswith("hub_token") and value == f"<{key.upper()}>"
    return by_transformers or HIDDEN in value or bool(_MASK.fullmatch(value))
