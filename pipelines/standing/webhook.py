"""Posts JSON to a URL. The URL is a secret, so no message shows it."""

import json
import time
import urllib.error
import urllib.request
from email.utils import parsedate_to_datetime as parse_date
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from rlqual.errors import InputError, RlqualError

URL_VARIABLE = "RLQUAL_WEBHOOK_URL"
_TIMEOUT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 3600


class Undelivered(RlqualError):
    def __init__(self, problem: str, pause: float = 0) -> None:
        super().__init__(problem)
        self.pause = pause  # seconds that the endpoint asked for


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST arrives as an empty GET, and would count as delivered."""

    def redirect_request(self, *request: Any) -> None:
        return None


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        usable = False
    if not usable or not url.isascii() or len(url.split()) > 1:
        raise InputError(f"{URL_VARIABLE}: must be an http or https URL, with no spaces and no `user:password@`.")


def post(url: str, document: dict[str, Any]) -> None:
    request = urllib.request.Request(url.strip(), json.dumps(document).encode(), {"Content-Type": "application/json"})
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        pause = _pause(error.headers.get("Retry-After", ""))
        raise Undelivered(f"it answered with status {error.code}", pause) from None
    except (OSError, HTTPException) as error:
        raise Undelivered(f"it could not be reached ({type(getattr(error, 'reason', error)).__name__})") from None


def _pause(retry_after: str) -> float:
    """The header holds seconds or a date."""
    try:
        seconds = int(retry_after) if retry_after.isdigit() else parse_date(retry_after).timestamp() - time.time()
    except ValueError:
        return 0
    return max(0, min(seconds, _LONGEST_PAUSE_SECONDS))
