"""Dagster's web app and each run's report, behind the token. Run as `web WORKSPACE SOCKET_DESCRIPTOR TOKEN_FILE`."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

import dagster as dg
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from rlqual.pipelines.standing import ledger
from rlqual.pipelines.standing.login import Login

# The page needs no script, and one that was put into the file must not act with the reader's login.
_REPORT_HEADERS = {"Content-Security-Policy": "sandbox", "Cache-Control": "no-store"}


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
