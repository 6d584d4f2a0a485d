"""The real UI and the real report, in headless Chromium."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from rlqual.evidence import read_run
from rlqual.gates.judgement import judge
from rlqual.gates.table import GATE_NAMES
from rlqual.report.files import write_reports
from tests.dagster_ui.serving import PATIENCE, serving
from tests.dagster_ui.support import FAULTY, settings_in, webhook_server
from tests.support.runs import run_tiny

pytestmark = pytest.mark.long
playwright = pytest.importorskip("playwright.sync_api")

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture
def page():
    """Any dialog, and any request that leaves loopback, fails the test."""
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page, unwanted = browser.new_page(viewport={"width": 1400, "height": 1200}), []
        page.set_default_timeout(PATIENCE * 200)
        local = ("http://127.0.0.1:", "file:", "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(local) or unwanted.append(request.url))
        page.on("dialog", lambda dialog: unwanted.append(dialog.message) or dialog.dismiss())
        yield page
        browser.close()
    assert not unwanted


def materialize(page, server, partition):
    page.goto(f"{server.url}/locations/rlqual.pipelines.definitions/jobs/rlqual_qualify")
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_text("Select a partition or create one").click()
    page.get_by_text(partition, exact=True).first.click()
    page.get_by_text("Launch runs to materialize").click()  # closes the list
    page.get_by_role("button", name="Launch 1 run").click()
    page.get_by_role("dialog").wait_for(state="hidden")
    page.goto("about:blank")  # an open page polls, and takes the run's CPU
    return server.ended_run(partition=partition)


def expect_checks(page, server, words):
    """The word under each of these gates in the list of checks, which is drawn piece by piece."""
    page.goto(f"{server.url}/assets/rlqual/gates?view=checks&checkDetail=adam_state_change")
    for gate, word in words.items():
        entry = re.compile(rf"{gate.replace('-', '_')}\s*{word}")
        playwright.expect(page.locator("body")).to_contain_text(entry, timeout=120_000)


def open_report(page, server, run):
    """Its heading, after one click on the run's page."""
    page.goto(f"{server.url}/runs/{run.run_id}")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=f"/reports/{run.run_id}").last.click()
    with opened.value as report:
        return report.locator("h1").inner_text()


def assert_one_port_and_private_sockets(server):
    sockets = [one for process in server.family() if process.is_running() for one in process.net_connections("all")]
    assert {f"http://{s.laddr.ip}:{s.laddr.port}" for s in sockets if s.status == psutil.CONN_LISTEN} == {server.url}
    paths = {Path(one.laddr) for one in sockets if isinstance(one.laddr, str) and one.laddr}
    assert {path.parent.stat().st_mode & 0o777 for path in paths} == {0o700}


def test_a_phone_shows_every_arm_of_the_report(tmp_path, page):
    folder, _ = run_tiny(tmp_path / "run")
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto((folder.path / "report.html").as_uri())
    page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
    page.screenshot(path=tmp_path / "phone.png", full_page=True)

    assert page.locator("#gates td[data-label=rltt]").count() == len(GATE_NAMES)
    assert page.locator("td").evaluate_all("all => Math.max(...all.map(td => td.getBoundingClientRect().right))") <= 360
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_tiny_passes_its_checks_and_a_faulty_recipe_shows_its_cause(tmp_path, page):
    settings = settings_in(tmp_path)
    with webhook_server() as (url, alerts), serving(tmp_path, RLQUAL_WEBHOOK_URL=url, no_proxy="127.0.0.1") as server:
        assert_one_port_and_private_sockets(server)
        assert page.goto(server.url).status == 401
        assert page.request.post(f"{server.url}/graphql", data={"query": "{ version }"}).status == 401
        page.goto(server.address)
        assert "token" not in page.url
        qualified = materialize(page, server, "tiny")
        assert qualified.is_success
        expect_checks(page, server, {gate: "Succeeded" for gate in GATE_NAMES if gate != "convergence"})
        expect_checks(page, server, {"convergence": "(Skipped|Not evaluated)"})
        page.screenshot(path=tmp_path / "qualified.png")
        assert open_report(page, server, qualified) == "tiny: qualified"

        (settings.recipes / "sgd.yaml").write_text(FAULTY)
        server.wait_for(lambda: "are now: sgd.yaml" in server.said)
        rejected = materialize(page, server, "sgd.yaml")
        expect_checks(page, server, {"adam-state-change": "Failed", "input-audit": "Succeeded"})
        page.get_by_text("the optimizer is SGD").first.wait_for()
        page.goto(f"{server.url}/assets/rlqual/gates?view=partitions&partition=sgd.yaml")
        page.get_by_text("[Show Markdown]").click()
        page.get_by_role("heading", name="sgd: rejected").wait_for()
        page.get_by_role("dialog").get_by_role("cell", name="FAIL").wait_for()
        page.screenshot(path=tmp_path / "summary.png")
        page.goto(f"{server.url}/runs/{rejected.run_id}")
        page.get_by_text("The verdict is rejected. adam-state-change").last.wait_for()
        page.screenshot(path=tmp_path / "rejected.png")
        assert open_report(page, server, rejected) == "sgd: rejected"
        page.goto("about:blank")

        server.wait_for(lambda: alerts)
        assert server.stop() == 0
    assert [(alert["partition"], alert["verdict"]) for alert in alerts] == [("sgd.yaml", "rejected")]
    assert not [path for path in settings.runs.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]

    run = read_run(Path(qualified.tags["rlqual/run_dir"]))
    judgement, worker = judge(run), run.arms[0].continuous.workers[0]
    worker.trajectories[1], worker.pieces = [replace(sample, text=MARKUP) for sample in worker.trajectories[1]], {}
    write_reports(tmp_path, run, judgement)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("h1").inner_text() == "tiny: qualified"
    assert page.get_by_text(MARKUP).first.is_visible()
    assert page.locator("img, script").count() == 0
    assert page.locator("h1").evaluate("h1 => getComputedStyle(h1).fontSize") == "26px"  # the policy admits the style
