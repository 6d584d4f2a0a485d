"""Comparisons get pasted and signed, and frameworks print their tokens. Secrets are compared, and never shown."""

import re
from collections.abc import Sequence
from typing import Any

from rlqual.launchlogs import Log, Origin, Setting
from rlqual.redaction import HIDDEN, seal
from rlqual.redaction.hiding import SHORTEST_FOUND, Redactor, hide_in_key
from rlqual.redaction.sealing import is_guessable
from rlqual.redaction.sources import of_setting

_MASK = re.compile(r"(?i)\*{3,}|<redacted>|\[(?:masked|filtered)\]")


def hide_secrets(logs: Sequence[Log]) -> None:
    """Leaves nothing in the logs that would show a secret, or let one be guessed."""
    secrets: set[str] = set()
    values: dict[tuple[str, str], Any] = {}
    for log in logs:
        # Launches repeat most of their settings, and each is looked at once.
        own = {(key, repr(s.value)): s.value for launch in log.launches for key, s in launch.config.items()}
        found = {secret for (key, _), value in own.items() for secret in of_setting(key, value)}
        found |= {secret for key, _ in own for secret in of_setting("", key)}
        if any(map(is_guessable, found | log.secrets)):
            log.sha256 = seal(log.sha256)
            log.notes.append("it holds a secret that its SHA-256 could give away, so the digest is sealed")
        secrets |= found | {secret for secret in log.secrets if len(secret) >= SHORTEST_FOUND}
        values |= own
    redactor = Redactor(secrets)
    shown = {(key, text): (hide_in_key(key), redactor.setting(key, value)) for (key, text), value in values.items()}
    for launch in (launch for log in logs for launch in log.launches):
        config, launch.config = launch.config, {}
        launch.damage = [hide_in_key(reason) for reason in launch.damage]
        for key, setting in config.items():
            name, value = shown[key, repr(setting.value)]
            origin = Origin.UNKNOWN if _was_masked(key, setting.value) else setting.origin
            launch.config[name] = Setting(value, setting.line, origin)


def _was_masked(key: str, value: Any) -> bool:
    """By whoever wrote the file, so two that look alike may differ. transformers masks any field named `*_token`."""
    if not isinstance(value, str):
        return isinstance(value, list) and HIDDEN in str(value)
    by_transformers = key.endswith("_token") and not key.endswith("hub_token") and value == f"<{key.upper()}>"
    return by_transformers or HIDDEN in value or bool(_MASK.fullmatch(value))
