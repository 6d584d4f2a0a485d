"""Posts JSON to a URL. The URL is a secret, so no message shows it."""

import json
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from rlqual.errors import InputError, RlqualError

URL_VARIABLE = "RLQUAL_WEBHOOK_URL"
_TIMEOUT_SECONDS = 10
_PAUSES = (0, 1, 4)  # before each attempt; with the timeouts, well within a sensor's minute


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
    """Tries again after a timeout, a refused connection, 429 or a server error."""
    request = urllib.request.Request(url.strip(), json.dumps(document).encode(), {"Content-Type": "application/json"})
    problem = ""
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS):
                return
        except urllib.error.HTTPError as error:
            problem = f"it answered with status {error.code}"
            error.close()
            if error.code < 500 and error.code != 429:
                break
        except (OSError, HTTPException) as error:
            problem = f"it could not be reached ({type(getattr(error, 'reason', error)).__name__})"
    raise RlqualError(f"The webhook was not delivered: {problem}. Check {URL_VARIABLE}.") from None
