"""Each row of a table is read rightly, or named with its line and not frozen."""

import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.errors import InputError
from rlqual.streams import decode
from tests.packets.test_freeze import ROWS, frozen, jsonl, splits, table

PLAIN = {"What is 1 + 1?": "2", "What is 2 + 2?": "4", "What is 3 + 3?": "6"}


def read(folder, name, content, rows, **options):
    """The answers by prompt, and the warnings, of a source that must yield just so many rows."""
    warnings = []
    packet = frozen(folder, name, content, train=rows - 1, heldout=1, warn=warnings.append, **options)
    assert packet.manifest["source"]["rows"] == rows
    return {row.prompt: row.fields["answer"] for row in packet.train + packet.heldout}, warnings


def lines(form):
    return "".join(form.format(*row) + "\n" for row in PLAIN.items())


HINTED = "question,answer,hint\n"
LEFT_OUT = {
    "short-rows.csv": HINTED + "If x=1, what is x?,1\n" + lines("{},{}"),
    "empty-cells.csv": HINTED + "If x=1, what is x?,1,\n" + lines("{},{},"),
    "full-rows.csv": HINTED + "Take 1, and add 2.,3\n" + lines("{},{},add"),
    "solution.csv": "question,answer,solution\nIf x=1, what is x?,1\n" + lines("{},{}"),
    "padded.csv": "question, answer, hint\nIf x=1, what is x?, 1\n" + lines("{}, {}"),
    "semicolon.csv": "question;answer;hint\nLet x=1; find x;1\n" + lines("{};{};"),
    "brackets.csv": HINTED + "Find max(1,2).,2\n" + lines("{},{},add"),
    "thousands.csv": HINTED + "What is 999 + 1?,1,000\n" + lines("{},{}"),
    "tight.csv": HINTED + "If x=1,what is x?,1\n" + lines("{},{},add"),
    "tight-order.csv": HINTED + "Let x=1,y=2. Find x+y.,3\n" + lines("{},{}"),
    "tight-unended.csv": HINTED + "Solve x=1,y=x for y,1\n" + lines("{},{},add"),
    "tight-words.csv": HINTED + "Given red,name its opposite.,green\n" + lines("{},{},"),
    "after-a-stop.csv": HINTED + "Add apples etc., then count.,4\n" + lines("{},{},add"),
    "list.csv": HINTED + "Name the larger of 3,8,8\n" + lines("{},{}"),
    "one-cell-over.csv": HINTED + "Pick red,blue,red,\n" + lines("{},{},"),
    "two-answers.csv": HINTED + "Which x has x*x=1?,-1,1\n" + lines("{},{}"),
    "two-cuts.csv": "question,answer,hint,note\nIf x=1,y=2,what is y?,2\n" + lines("{},{}"),
    "name.csv": "question,answer\n#NAME?,1\n" + lines("{},{}"),
    "division.csv": "question;answer\nWas ist 1 / 0?;#DIV/0!\n" + lines("{};{}"),
    "total.csv": "question,answer\nTotal,12\n" + lines("{},{}"),
    "total-by-id.csv": "id,question,answer\nGrand total:,,12\n" + lines("7,{},{}"),
    "quotes.tsv": 'question\tanswer\n"Once upon\t1\nA nail of 5"\t2\n' + lines("{}\t{}"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_doubtful_row_is_named_and_not_frozen(tmp_path, name):
    found, (warning,) = read(tmp_path, name, LEFT_OUT[name], 3)
    assert found == PLAIN
    assert f"{name}, line 2 is left out" in warning


def test_a_table_whose_every_prompt_is_cut_gives_no_packet(tmp_path):
    with pytest.raises(InputError, match="0 in 0 rows, besides 30 left out"):
        frozen(tmp_path, "a.csv", HINTED + "".join(f"If x={n}, what is x?,{n}\n" for n in range(30)))


@pytest.mark.parametrize(
    ("content", "prompt", "answer"),
    [
        (HINTED + '"If x=1, what is x?",1,easy\n' + lines("{},{}"), "If x=1, what is x?", "1"),
        (HINTED + "Say four,4,a hint\n" + lines("{},{}"), "Say four", "4"),
        (HINTED + "Say four, 4,a\n" + lines("{}, {},a"), "Say four", "4"),
        (HINTED + "Add 100 to 23,123,a\n" + lines("{},{},a"), "Add 100 to 23", "123"),
        ("id,question,answer,hint\n7,Four?,4,a\n" + lines("7,{},{}"), "Four?", "4"),
        ("question,answer\nTotal of 2 and 3,5\n" + lines("{},{}"), "Total of 2 and 3", "5"),
        ("kind,question,answer\nsum,Add 2 and 3,5\n" + lines("sum,{},{}"), "Add 2 and 3", "5"),
        ('question\tanswer\n"Two" is which digit?\t2\n' + lines("{}\t{}"), '"Two" is which digit?', "2"),
        ('question\tanswer\n"Two is which digit?\t2\n' + lines("{}\t{}"), '"Two is which digit?', "2"),
        ('question\tanswer\n"Say\n""two"""\t2\n' + lines("{}\t{}"), 'Say\n"two"', "2"),
        ('question\tanswer\nCode\t"def f():\n\treturn 1"\n' + lines("{}\t{}"), "Code", "def f():\n\treturn 1"),
        ("question,answer,level\nSay half,one half,3\n" + lines("{},{},1"), "Say half", "one half"),
        ("question,answer,points\nSay four,4,3\n" + lines("{},{},"), "Say four", "4"),
        ("question,answer,hint,\nSay four,4,Count.,\n" + lines("{},{},,"), "Say four", "4"),
    ],
    ids=range(14),
)
def test_a_look_alike_is_read_rightly(tmp_path, content, prompt, answer):
    assert read(tmp_path, "rows.txt", content, 4) == (PLAIN | {prompt: answer}, [])


def test_lines_are_counted_on_after_a_quote_that_was_text(tmp_path):
    with pytest.raises(InputError, match="line 5: the answer"):
        frozen(tmp_path, "a.tsv", 'question\tanswer\n"a\t1\nb\t2\n"c" d\t3\ne\t\n')


def test_a_prompt_with_two_answers_is_named_at_both_lines_and_not_frozen(tmp_path):
    content = "question,answer\nWhy?,1\n" + lines("{},{}") + " Why?,2\n"
    found, warnings = read(tmp_path, "a.csv", content, 3)
    assert found == PLAIN
    assert [warning.partition("a.csv, ")[2][:6] for warning in warnings] == ["line 2", "line 6"]


def test_a_repeat_with_the_same_answer_is_no_dispute(tmp_path):
    content = "question,answer\nWhy?,1\nWhy?,1.0\nHow?,2\n"
    assert frozen(tmp_path, "a.csv", content, train=1, heldout=1, warn=pytest.fail).manifest["source"]["rows"] == 3


def test_the_command_shows_its_warnings(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n" + "#N/A,1\n" * 25 + lines("{},{}"))
    words = ["freeze", tmp_path / "a.csv", "--out", tmp_path, "--train", 1, "--heldout", 1, "--json"]
    done = CliRunner().invoke(app, list(map(str, words)))
    assert "a.csv, line 2 is left out: `#N/A`" in done.stderr
    assert json.loads(done.stdout)["warnings"][20:] == [{"about": "data", "text": "5 more rows are left out."}]


def chat(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


@pytest.mark.parametrize("write", [jsonl, table])
@pytest.mark.parametrize(
    ("name", "options", "prompts"),
    [
        ("system", {}, ["a", chat("Be brief.", "b")]),
        ("System Prompt", {}, ["a", chat("Be brief.", "b")]),
        ("rules", {"system_field": "rules"}, ["a", chat("Be brief.", "b")]),
        ("system", {"system_field": ""}, ["a", "b"]),
        ("system", {"system": "Other."}, [chat("Other.", "a"), chat("Other.", "b")]),
    ],
)
def test_a_system_column_becomes_the_system_message(tmp_path, write, name, options, prompts):
    rows = [{name: None, "prompt": "a", "answer": "1"}, {name: "Be brief.", "prompt": "b", "answer": "2"}]
    warnings = []
    packet = frozen(tmp_path, "rows", write(rows), train=1, heldout=1, warn=warnings.append, **options)
    found = sorted(packet.train + packet.heldout, key=lambda row: row.fields["answer"])
    assert [row.prompt for row in found] == prompts
    assert (found[1].fields[name], len(warnings)) == ("Be brief.", "system" in options)


def test_a_system_column_must_agree_with_a_chats_own_message(tmp_path):
    rows = [{"system": "A", "prompt": chat(own, "b"), "answer": "1"} for own in "AB"]
    with pytest.raises(InputError, match="line 2: the prompt has a system message already"):
        frozen(tmp_path, "a.jsonl", jsonl(rows))


@pytest.mark.parametrize("word", ["café", "é", "€5", "“a”", "Größe", "5°C µm", "à ½", "señor"])
def test_excels_code_page_is_read_and_shown(tmp_path, word):
    found, (warning,) = read(tmp_path, "a.csv", f"question,answer\n{word},1\nb,2\n".encode("cp1252"), 2)
    assert found == {word: "1", "b": "2"}
    assert f"Windows-1252. If `{word.split()[0]}`" in warning


def test_another_code_page_is_named_by_the_user(tmp_path):
    content = "question,answer\nСколько?,1\nb,2\n".encode("cp1251")  # noqa: RUF001
    assert read(tmp_path, "a.csv", content, 2, encoding="cp1251") == ({"Сколько?": "1", "b": "2"}, [])
    with pytest.raises(InputError, match="--encoding latin-99: unknown"):
        frozen(tmp_path, "a.csv", content, encoding="latin-99")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [2**20 - 1, 2**20, 3_000_000])
def test_the_first_accent_may_come_late(encoding, before):
    text = '<meta charset="windows-1252">'.ljust(before) + "é, naïve\n"
    assert decode(text.encode(encoding)) == text


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")) | st.text("Ã©â€™ a,\n"))
def test_valid_utf8_and_marked_text_are_never_misread(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())),
        ("a.csv.bz2", bz2.compress(table(ROWS).encode("cp1252"))),
        ("no-suffix", lzma.compress(table(ROWS).encode("utf-16"))),
    ],
    ids=range(3),
)
def test_a_compressed_file_reads_alike_and_a_cut_one_is_refused(tmp_path, name, content):
    assert splits(frozen(tmp_path, name, content)) == splits(frozen(tmp_path, "a.jsonl", jsonl(ROWS)))
    with pytest.raises(InputError, match=f"{name}: cannot be read: the compressed stream is cut off"):
        frozen(tmp_path, name, content[:-20])
