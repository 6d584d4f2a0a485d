"""Dagster's web app and each run's report, behind a token. Run as `web WORKSPACE SOCKET_DESCRIPTOR TOKEN_FILE`."""

import os
import re
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import dagster as dg
import uvicorn
from starlette.applications import Starlette
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from rlqual.errors import InputError
from rlqual.pipelines.standing import ledger

TOKEN_VARIABLE = "RLQUAL_UI_TOKEN"
_REFUSAL = "Open the address that `rlqual ui` printed, with its token, or send `Authorization: Bearer TOKEN`.\n"
# The page needs no script, and one that was put into the file must not act with the reader's login.
_REPORT_HEADERS = {"Content-Security-Policy": "sandbox", "Cache-Control": "no-store"}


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


def application(dagster: ASGIApp, instance: dg.DagsterInstance, token: str) -> ASGIApp:
    def report(request: Request) -> Response:
        folder = ledger.folder_of(instance, request.path_params["run_id"])
        with suppress(OSError):
            if folder:
                return HTMLResponse((folder.path / "report.html").read_bytes(), headers=_REPORT_HEADERS)
        return PlainTextResponse("This run has no report. One is written when the run ends.\n", 404)

    return Login(Starlette(routes=[Route(ledger.REPORT_PATH, report), Mount("", dagster)]), token)


def _serve(workspace: str, descriptor: str, token_file: str) -> None:
    """Dagster has no public way to wrap its app. Should these names move, the server does not start."""
    from dagster._core.workspace.context import WorkspaceProcessContext
    from dagster._core.workspace.load_target import WorkspaceFileTarget
    from dagster_webserver.app import create_app_from_workspace_process_context

    token = Path(token_file).read_text()
    Path(token_file).unlink()
    with (
        dg.DagsterInstance.get() as instance,
        WorkspaceProcessContext(instance, WorkspaceFileTarget(paths=[workspace]), version=dg.__version__) as context,
    ):
        app = application(create_app_from_workspace_process_context(context, live_data_poll_rate=2000), instance, token)
        config = uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve(*sys.argv[1:])
