"""The real UI and the real report, in headless Chromium."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rlqual.evidence import read_run
from rlqual.gates.judging import judge
from rlqual.gates.names import GATE_NAMES
from rlqual.report.files import write_reports
from tests.dagster_ui.serving import PATIENCE, serving
from tests.dagster_ui.support import FAULTY, settings_in, webhook_server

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


def test_tiny_passes_its_checks_and_a_faulty_recipe_shows_its_cause(tmp_path, page):
    settings = settings_in(tmp_path)
    with webhook_server() as (url, alerts), serving(tmp_path, RLQUAL_WEBHOOK_URL=url, no_proxy="127.0.0.1") as server:
        qualified = materialize(page, server, "tiny")
        assert qualified.is_success
        expect_checks(page, server, {gate: "Succeeded" for gate in GATE_NAMES if gate != "convergence"})
        page.screenshot(path=tmp_path / "qualified.png")

        (settings.recipes / "sgd.yaml").write_text(FAULTY)
        server.wait_for(lambda: "are now: sgd.yaml" in server.said)
        rejected = materialize(page, server, "sgd.yaml")
        expect_checks(page, server, {"adam-state-change": "Failed", "input-audit": "Succeeded"})
        page.get_by_text("the optimizer is SGD").first.wait_for()
        page.goto(f"{server.url}/assets/rlqual/gates?view=partitions&partition=sgd.yaml")
        page.get_by_text("[Show Markdown]").click()
        page.get_by_role("heading", name="sgd.yaml: rejected").wait_for()
        page.get_by_role("dialog").get_by_role("cell", name="FAIL").wait_for()
        page.screenshot(path=tmp_path / "summary.png")
        page.goto(f"{server.url}/runs/{rejected.run_id}")
        page.get_by_text("The verdict is rejected. adam-state-change").last.wait_for()
        page.screenshot(path=tmp_path / "rejected.png")

        server.wait_for(lambda: alerts)
        assert server.stop() == 0
    assert [(alert["partition"], alert["verdict"]) for alert in alerts] == [("sgd.yaml", "rejected")]
    assert not [path for path in settings.runs.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]

    run = read_run(Path(qualified.tags["rlqual/run_dir"]))
    judgement, samples = judge(run), run.arms[0].continuous.workers[0].rollouts[1].samples
    samples[:] = [replace(sample, pieces=None, text=MARKUP) for sample in samples]
    write_reports(tmp_path, run, judgement)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("h1").inner_text() == "tiny: qualified"
    assert page.get_by_text(MARKUP).first.is_visible()
    assert page.locator("img, script").count() == 0
    assert page.locator("h1").evaluate("h1 => getComputedStyle(h1).fontSize") == "26px"  # the policy admits the style
