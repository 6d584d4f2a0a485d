import base64
import hashlib
import io
import math
import re
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from rlqual.errors import OWN_BUG
from rlqual.evidence import read_run
from rlqual.evidence.records import Outcome, RunHeader
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, RunEvidence
from rlqual.gates.judgement import judge
from rlqual.gates.result import Breakage, GateResult, Judgement, Status, Suspicion
from rlqual.gates.table import GATE_NAMES
from rlqual.pipelines.attempts import broken_by
from rlqual.receipts import verify
from rlqual.report.markdown import escape
from rlqual.report.outline import figure
from rlqual.report.phrases import line, number
from rlqual.report.terminal import print_judgement
from tests.gates.editing import as_tokens, edit_samples, edit_update
from tests.report.support import HOSTILE, Page, rendered, reports, terminal
from tests.support.runs import shared_key


def change_samples(run, **changes):
    """In the first arm's continuous phase."""
    edit_samples(run.arms[0].continuous, lambda sample: changes)


def change_pieces(run, piece):
    worker = run.arms[0].continuous.workers[0]
    worker.pieces = {index: {str(token): piece(token) for token in range(1000)} for index in worker.rollouts}


def change_update(phase, index, **changes):
    updates = phase.workers[0].updates
    updates[index] = replace(updates[index], **changes)


def failing(judgement, *causes):
    """The judgement with (gate, cause) failed in its first arm, the root first."""
    failed = {
        gate: replace(result, status=Status.FAIL, cause=cause, advice=f"Mend {gate}.")
        for gate, cause in causes
        for result in judgement.results
        if (result.arm, result.gate) == ("grpo", gate)
    }
    results = [failed.get(r.gate, r) if r.arm == "grpo" else r for r in judgement.results]
    return replace(judgement, results=results, failures=list(failed.values()))


def test_a_signed_run_has_its_reports_under_the_receipt(qualified):
    folder = qualified[0].path
    assert verify(folder, [shared_key().public_path]).accepted
    assert {"report.html", "junit.xml", "summary.md"} <= set((folder / "SHA256SUMS").read_text().split())


def test_the_page_loads_nothing_and_its_policy_admits_its_one_style(qualified):
    page = Page((qualified[0].path / "report.html").read_text())
    (style,) = page.find("style")
    policy = next(meta["content"] for meta in page.find("meta") if "http-equiv" in meta)

    assert "default-src 'none'" in policy
    assert base64.b64encode(hashlib.sha256(style["text"].encode()).digest()).decode() in policy
    assert not [element for element in page.elements if {"src", "href", "style"} & set(element)]
    assert "url(" not in style["text"]


def test_the_terminal_fits_80_columns_with_a_row_for_each_gate(qualified, judgement):
    *lines, _, report_line = terminal(judgement, qualified[0].path).splitlines()

    assert max(map(len, lines)) <= 80
    assert [text.split()[0] for text in lines[3 : 3 + len(GATE_NAMES)]] == list(GATE_NAMES)
    assert re.search(r"^gradient-replay +pass +\S+ <= \S+ +pass +\S+ <= \S+$", "\n".join(lines), re.MULTILINE)
    assert any(text.startswith("QUALIFIED.") for text in lines)
    assert "convergence: " in " ".join(lines)
    assert report_line.endswith(str(qualified[0].path / "report.html"))


def test_every_passing_gate_has_a_telling_number(judgement):
    assert [result.gate for result in judgement.results if result.status is Status.PASS and not figure(result)] == []


def test_arms_that_do_not_fit_continue_below(tmp_path, judgement):
    results = [replace(r, arm=f"arm-{n}") for n in range(7) for r in judgement.results if r.arm == "grpo"]
    text = terminal(replace(judgement, results=results), tmp_path)

    assert re.findall(r"arm-\d", text) == [f"arm-{n}" for n in range(7)]
    assert max(len(one) for one in text.splitlines() if str(tmp_path) not in one) <= 80


def test_the_root_cause_comes_first_with_its_advice_everywhere(tmp_path, run, judgement):
    judgement = failing(judgement, ("update-replay", "The root."), ("input-audit", "The consequence."))
    page, junit, summary = reports(tmp_path, run, judgement)

    for text in (terminal(judgement, tmp_path), page.text, summary.text):
        places = [text.lower().index(part) for part in ("rejected", "the root.", "mend update-replay", "the conseq")]
        assert places == sorted(places)
    assert "The root." in page.find("header")[0]["text"]
    assert junit.attrib | {"tests": str(2 * len(GATE_NAMES) + 1), "failures": "2", "errors": "0"} == junit.attrib
    assert junit.find(".//testcase[@name='update-replay']/failure").text == "The root.\nMend update-replay."


@pytest.mark.parametrize(
    ("status", "residual", "shown"),
    [
        (Status.PASS, 3.1e-7, "3.1e-7 <= 2e-4"),
        (Status.FAIL, 0.25, "0.25 > 2e-4"),
        (Status.FAIL, 2.0004e-4, "2.0004e-4 > 2e-4"),
        (Status.FAIL, math.nan, "nan, limit 2e-4"),
        (Status.FAIL, 3.1e-7, ""),  # it failed on something else
        (Status.UNMEASURED, 3.1e-7, ""),
        (Status.PASS, "text", ""),
    ],
)
def test_a_figure_never_contradicts_its_status(status, residual, shown):
    measured = {"residual": residual, "tolerance": 2e-4}
    assert figure(GateResult("a", "gradient-replay", status, True, measured=measured)) == shown


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300, allow_subnormal=False))
def test_a_short_number_reads_back_near_its_value(value):
    assert float(number(value)) == pytest.approx(value, rel=0.006, abs=0)


def test_junit_is_green_only_for_a_qualified_run(tmp_path, run, judgement):
    def counts(judgement):
        junit = reports(tmp_path, run, judgement)[1]
        return int(junit.get("failures")), int(junit.get("errors")), int(junit.get("skipped"))

    required = [replace(result, required=True) for result in judgement.results]
    assert counts(judgement) == (0, 0, 2)
    assert counts(replace(judgement, results=required)) == (0, 2, 0)
    assert counts(replace(judgement, breakages=[Breakage("the driver died")])) == (0, 1, 2)
    assert counts(Judgement([], [], [], [])) == (0, 1, 0)


def changed(judgement, gate, **changes):
    return replace(judgement, results=[replace(r, **changes) if r.gate == gate else r for r in judgement.results])


def every_view(folder, run, judgement):
    page, _, summary = reports(folder, run, judgement)
    return [" ".join(text.replace("`", "").split()) for text in (terminal(judgement, folder), page.text, summary.text)]


def test_what_a_pass_went_without_is_in_every_report(tmp_path, run, judgement):
    judgement = changed(judgement, "reward-replay", status=Status.UNMEASURED, cause="No judge.", waiver="my word")
    judgement = changed(judgement, "update-replay", status=Status.FAIL, cause="It is off.", accepted="8-bit Adam")
    coverage = {"coverage": {"tokens": {"compared": 40, "recorded": 1000}, "rows": {"compared": 2, "recorded": 2}}}
    judgement = changed(judgement, "token-ledger", measured=coverage, warnings=[Suspicion("reward", "It is flat.")])

    for text in every_view(tmp_path, run, judgement):
        assert "Waived: reward-replay (my word). Failed, and accepted: update-replay (8-bit Adam)." in text
        assert re.search(r"Warnings reward:? ?It is flat\.", text)
        assert re.search(r"Accepted failures update-replay:? It is off\.", text)
        assert re.search(r"Compared in part .*token-ledger:? ?40 of 1,000 tokens", text)
        assert "2 of 2 rows" not in text
        assert "Next step" not in text
    junit = reports(tmp_path, run, judgement)[1]
    skipped = {case.get("name"): case[0].get("message") for case in junit.iterfind(".//testcase[skipped]")}
    assert (junit.get("failures"), junit.get("errors")) == ("0", "0")
    assert skipped["reward-replay"] == "waived (my word): No judge."
    assert skipped["update-replay"] == "failed, and accepted (8-bit Adam): It is off."


def test_an_inconclusive_report_says_what_to_do_next(tmp_path, run, judgement):
    def broken(outcome):
        arm = replace(run.arms[0], resume=replace(run.arms[0].resume, outcome=outcome))
        return judge(replace(run, arms=[arm]))

    waived = [replace(result, status=Status.UNMEASURED, waiver="my word") for result in judgement.results]
    for inconclusive, step in [
        (changed(judgement, "reward-replay", status=Status.UNMEASURED), "--allow-unmeasured reward-replay"),
        (broken(broken_by(KeyboardInterrupt())), "Run it again. In Dagster, Re-execute"),
        (broken(Outcome("broken", "the judge was interrupted by a timeout")), "Mend what broke off"),
        (broken(Outcome("broken", OWN_BUG, kind="own bug")), "Keep the run folder"),
        (judge(replace(run, arms=[replace(run.arms[0], damage=["plan.json: cut"])])), "Restore the damaged files"),
        (replace(judgement, results=waived), "Record at least one update"),
    ]:
        for text in every_view(tmp_path, run, inconclusive):
            assert step in text.partition("Next step")[2]
        assert reports(tmp_path, run, inconclusive)[1].get("errors") != "0"


def test_hostile_text_stays_text_everywhere(tmp_path, run, judgement):
    clean_page, _, _ = reports(tmp_path, run, failing(judgement, ("input-audit", "cause"), ("token-ledger", "too")))
    change_samples(run, prompt_text=HOSTILE, text=HOSTILE, finish=HOSTILE, prompt_id=HOSTILE)
    change_pieces(run, lambda token: "<script>\x1b[2J")
    del run.arms[0].continuous.workers[0].pieces[1]  # so that its text is shown
    run.header = replace(run.header, name=HOSTILE, started=HOSTILE, recipe={"arms": {"grpo": {HOSTILE: HOSTILE}}})
    root = GateResult(HOSTILE, HOSTILE, Status.FAIL, True, HOSTILE, HOSTILE, {HOSTILE: [HOSTILE]}, [HOSTILE])
    unmeasured = replace(root, arm="grpo", status=Status.UNMEASURED)
    judgement = Judgement([root, unmeasured, *judgement.results], [root], [Breakage(HOSTILE)], [HOSTILE])
    page, junit, summary = reports(tmp_path, run, judgement)
    shown = terminal(judgement, tmp_path / "\x1b[2J", width=4000)

    assert page.tags - clean_page.tags <= {"ul", "li"}
    assert not [element for element in page.elements if {"src", "href", "onerror"} & set(element)]
    assert summary.tags <= {"h2", "h3", "p", "ul", "li", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert len(summary.find("td")) == 4 * (len(GATE_NAMES) + 1)
    assert "<script>\\x1b[2J" in [token["text"] for token in page.find("i", "kept")]
    for text in (page.text, "".join(junit.itertext()), summary.text, shown):
        assert "<script>alert(1)</script>" in text
        assert "\\x1b]0;title\\x07" in text
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text)
    assert "[bold red]x[/nothing]" in shown
    assert not re.search("^QUALIFIED", terminal(judgement, tmp_path), re.MULTILINE)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from([*"`\\*_[]()<>|&#!~-+=1. a:@", "://", "www.", "&amp;", "<b>", "```"])).map("".join))
def test_escaped_markdown_renders_as_its_text(text):
    def letters(text):
        return re.sub(r"[`\s]", "", text)

    for document, tag in ((f"- {escape(text)}", "li"), (f"| a |\n| - |\n| {escape(text)} |", "td")):
        page = rendered(document)
        assert page.tags - {"code"} in ({"ul", "li"}, {"table", "thead", "tbody", "tr", "th", "td"})
        (holder,) = page.find(tag)
        assert letters(holder["text"]) == letters(line(text))


def test_a_terminal_that_knows_only_ascii_gets_escapes(tmp_path, judgement):
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_judgement(failing(judgement, ("input-audit", "答")), tmp_path, Console(file=output))
    assert b"\\u7b54" in output.buffer.getvalue()


def test_the_mask_is_drawn_on_the_tokens_that_it_keeps(tmp_path, run, judgement):
    phase = run.arms[0].continuous
    sample = phase.batches[0].samples[0]
    start, tokens = sample.prompt_length, as_tokens(sample.prompt, [900, 901, 902])
    edit_samples(phase, lambda one: {} if one.id else tokens, only=1)
    changes = {"tokens": tokens["tokens"], "trained": [start - 1, start + 1]}
    edit_update(phase, 1, rows=lambda row: {} if row.sample else changes)
    change_pieces(run, lambda token: f"<{token}>")
    page = reports(tmp_path, run, judgement)[0]

    assert [token["class"] for token in page.find("i") if token["text"][:3] == "<90" and len(token["text"]) == 5] == [
        "masked",
        "kept",
        "masked",
    ]
    assert "1 prompt or padding token trained" in page.text


def test_the_restart_table_shows_where_the_resumed_run_parts(tmp_path, run, judgement):
    assert not reports(tmp_path, run, judgement)[0].find("td", "bad")
    resume = run.arms[0].resume
    state = resume.workers[0].updates[3].state
    change_update(resume, 3, state=replace(state, optimizer=dict.fromkeys(state.optimizer, "other")))
    page = reports(tmp_path, run, judgement)[0]

    cells = [cell["text"] for cell in page.find("td")]
    row = cells[cells.index("differs") - 6 :][:8]
    assert row[:2] + row[4:] == ["3", "resume", "same", "same", "differs", "same"]
    assert cells.count("differs") == 1


def test_plots_show_the_recorded_values_and_mark_those_that_are_not_finite(tmp_path, run, judgement):
    phase = run.arms[0].continuous
    norm = phase.steps[0].gradient_norm
    change_update(phase, 2, tensors=[replace(t, gradient_norm=math.nan) for t in phase.steps[1].shares[0].tensors])
    edit_samples(phase, lambda s: {"reward": (math.inf, -math.inf, None, 1e308)[s.id % 4], "advantage": math.nan})
    page = reports(tmp_path, run, judge(run))[0]

    assert f"continuous, update 1: {norm:.6g}" in [title["text"] for title in page.find("title")]
    assert [text["text"] for text in page.find("text", "bad")] == ["nan"] * 4
    assert all(math.isfinite(float(circle["cy"])) for circle in page.find("circle"))
    assert "cannot be drawn" not in page.text


def test_every_missing_or_cut_file_still_gives_three_reports(tmp_path, qualified, caplog):
    folder = shutil.copytree(qualified[0].path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.rmtree(folder / "evidence" / "rltt")
    for index, path in enumerate(sorted((folder / "evidence").rglob("*.json"), reverse=True)):
        path.write_bytes(path.read_bytes()[:20]) if index % 2 else path.unlink()
        if index % 6 == 0:
            run = read_run(folder)
            page, junit, summary = reports(tmp_path, run, judge(run))
            assert page.find("h1")[0]["text"] == summary.find("h2")[0]["text"] == "tiny: inconclusive"
            assert int(junit.get("errors")) > 0
            assert "cannot be drawn" not in page.text
    assert not caplog.records


def test_a_script_that_never_started_is_reported(tmp_path):
    broken = PhaseEvidence("continuous", outcome=Outcome("broken", "train.py exited with status 1."))
    header = RunHeader("train.py", ["script"], "today", command=["python", "train.py"])
    run = RunEvidence(header, [ArmEvidence("script", continuous=broken)])
    page, junit, _ = reports(tmp_path, run, judge(run))

    assert [case.get("name") for case in junit.iter("testcase")] == ["run-completed"]
    assert "python train.py" in page.find("header")[0]["text"]
    assert "train.py exited with status 1." in page.find("header")[0]["text"]
    assert "train.py exited with status 1." in " ".join(terminal(judge(run), tmp_path).split())


def test_the_page_stays_small_for_a_large_run(tmp_path, run, judgement):
    change_samples(run, **as_tokens([0], [5] * 5000), prompt_text="long " * 100_000)
    change_pieces(run, lambda token: "word " * 50)
    worker = run.arms[0].continuous.workers[0]
    many = [replace(worker.trajectories[1][0], id=index, group=index // 64) for index in range(1024)]
    worker.trajectories = dict.fromkeys(worker.rollouts, many)
    worker.updates = {index: replace(worker.updates[1], index=index) for index in range(1, 501)}
    worker.segments = {index: [] for index in worker.updates}
    run.arms = [replace(run.arms[0], name=f"arm-{index}") for index in range(64)]
    page = reports(tmp_path, run, failing(judgement, ("input-audit", "cause " * 10**6)))[0]

    assert (tmp_path / "report.html").stat().st_size < 6 * 2**20
    assert (tmp_path / "summary.md").stat().st_size < 64 * 2**10
    assert "56 more arms" in page.text


def test_a_report_that_cannot_be_written_costs_only_itself(tmp_path, run, judgement, caplog):
    (tmp_path / "summary.md").mkdir()
    with pytest.raises(IsADirectoryError):  # from reading it back
        reports(tmp_path, run, judgement)

    assert "summary.md was not written" in caplog.text
    assert "qualified" in (tmp_path / "report.html").read_text()
