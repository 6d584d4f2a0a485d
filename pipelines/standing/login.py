"""Lets a request through only with the UI's token: as a bearer token, or once in the address and then as a cookie."""

import os
import re
import secrets
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from rlqual.errors import InputError

TOKEN_VARIABLE = "RLQUAL_UI_TOKEN"
_REFUSAL = "Open the address that `rlqual ui` printed, with its token, or send `Authorization: Bearer TOKEN`.\n"


def take_token() -> str:
    """Out of the environment, which workers and checked scripts inherit."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip() or secrets.token_hex(24)
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"{TOKEN_VARIABLE}: a token is printable ASCII with no spaces. Unset it for a random one.")
    return token


class Login:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._session = secrets.token_hex(24)  # what a browser keeps is not the token, and ends with this server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._route(HTTPConnection(scope))(scope, receive, send)

    def _route(self, request: HTTPConnection) -> ASGIApp:
        is_http = request.scope["type"] == "http"
        cookie = f"rlqual-{request.url.port}"  # a browser shares cookies among a host's ports
        if is_http and _equal(request.query_params.get("token", ""), self._token):
            return self._begin_session(request, cookie)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _equal(bearer.strip(), self._token):
            return self._app
        if _equal(request.cookies.get(cookie, ""), self._session) and not _from_another_page(request):
            return self._app
        return PlainTextResponse(_REFUSAL, 401, {"WWW-Authenticate": "Bearer"}) if is_http else WebSocketClose()

    def _begin_session(self, request: HTTPConnection, cookie: str) -> Response:
        """The redirect takes the token out of the address bar."""
        response = RedirectResponse(request.url.remove_query_params("token"), 303)
        response.set_cookie(cookie, self._session, httponly=True, samesite="lax")
        return response


def _equal(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


def _from_another_page(request: HTTPConnection) -> bool:
    """A page on another local port is the same site, so its requests carry the cookie. It may only link here."""
    headers = request.headers
    if "origin" in headers:
        return urlsplit(headers["origin"]).netloc != headers.get("host")
    return headers.get("sec-fetch-site", "same-origin") != "same-origin" and headers.get("sec-fetch-dest") != "document"
