"""The web app on a real port, with a small app in Dagster's place."""

import os
import socket
import threading
from http.client import HTTPConnection

import dagster as dg
import pytest
import uvicorn
from starlette.responses import PlainTextResponse
from starlette.websockets import WebSocket
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from rlqual.errors import InputError
from rlqual.pipelines.standing import web

TOKEN = "t0k+en/="
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def inner(scope, receive, send):
    if scope["type"] == "http":
        await PlainTextResponse(scope["path"])(scope, receive, send)
    else:
        channel = WebSocket(scope, receive, send)
        await channel.accept()
        await channel.send_text("runs")
        await channel.close()


@pytest.fixture
def port(lasting_instance):
    config = uvicorn.Config(web.application(inner, lasting_instance, TOKEN), lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def get(port, path, headers=()):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path, headers=dict(headers))
    with connection.getresponse() as response:
        response.text = response.read().decode()
    connection.close()
    return response


def hears(port, headers):
    try:
        with connect(f"ws://127.0.0.1:{port}/graphql", additional_headers=headers, proxy=None) as channel:
            return channel.recv() == "runs"
    except InvalidStatus:
        return False


def test_pages_and_websockets_need_the_token(port):
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer é"}, {"Cookie": f"rlqual-{port}="}):
        assert [get(port, path, headers).status for path in ("/graphql", "/reports/x", "/?token=t0k")] == [401] * 3
        assert not hears(port, headers)
    assert get(port, "/graphql", BEARER).text == "/graphql"
    assert hears(port, BEARER)


def test_the_address_logs_a_browser_in_but_not_a_page_on_another_port(port):
    first = get(port, "/runs?token=t0k%2Ben%2F%3D&tab=all")
    assert (first.status, first.headers["Location"]) == (303, f"http://127.0.0.1:{port}/runs?tab=all")
    cookie, *attributes = first.headers["Set-Cookie"].split("; ")
    assert "HttpOnly" in attributes
    assert "t0k" not in cookie

    for headers, admitted in [
        ({}, True),
        ({"Origin": f"http://127.0.0.1:{port}"}, True),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, True),  # a link in a chat message
        ({"Origin": "http://127.0.0.1:6006"}, False),
        ({"Origin": "null"}, False),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}, False),
    ]:
        assert get(port, "/graphql", {"Cookie": cookie, **headers}).status == (200 if admitted else 401), headers
        assert hears(port, {"Cookie": cookie, **headers}) == admitted, headers


def test_a_report_is_served_under_its_run_and_can_run_no_script(port, lasting_instance, tmp_path):
    run = lasting_instance.add_run(dg.DagsterRun("job", tags={"rlqual/run_dir": str(tmp_path)}))
    assert [get(port, f"/reports/{name}", BEARER).status for name in (run.run_id, "unknown")] == [404, 404]
    (tmp_path / "report.html").write_text("<h1>tiny</h1>")
    report = get(port, f"/reports/{run.run_id}", BEARER)
    assert (report.text, report.headers["Content-Security-Policy"]) == ("<h1>tiny</h1>", "sandbox")


def test_the_token_is_random_unless_set_and_leaves_the_environment(monkeypatch):
    monkeypatch.setenv("RLQUAL_UI_TOKEN", "chosen")
    assert web.take_token() == "chosen"
    assert "RLQUAL_UI_TOKEN" not in os.environ
    monkeypatch.setenv("RLQUAL_UI_TOKEN", " ")
    assert len(web.take_token()) == 48
    assert web.take_token() != web.take_token()
    monkeypatch.setenv("RLQUAL_UI_TOKEN", "two words")
    with pytest.raises(InputError, match="RLQUAL_UI_TOKEN"):
        web.take_token()
