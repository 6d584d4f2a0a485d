import csv
import hashlib
import io
import json
import tempfile
import zipfile
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.errors import InputError
from rlqual.packets import freeze, json_source, load_packet, prompt_id
from rlqual.packets.rows import MAX_ROW_CHARACTERS

ROWS = [
    {"question": f'Café "{n}", then; add\n{n} | 1?', "answer": n + 1, "level": n % 3, "code": f"0{n}"}
    for n in range(30)
]
CHATS = [{"prompt": [{"role": "user", "content": f"It's {n}?"}], "answer": str(n)} for n in range(30)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, separator=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=separator, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content, row_group_size=7)
    return content.getvalue()


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


def renamed(rename):
    return [{rename(name): value for name, value in row.items()} for row in ROWS]


def respelled(spell):
    return [row | {"answer": spell(row["answer"]), "level": spell(row["level"])} for row in ROWS]


def frozen(folder, name, content, **options):
    source = Path(tempfile.mkdtemp(dir=folder)) / name
    source.write_bytes(content if isinstance(content, bytes) else content.encode())
    return freeze(source, source.parent / "packet", **options)


def splits(packet):
    return [(packet.folder / name).read_bytes() for name in ("train.jsonl", "heldout.jsonl")]


SAME_DATA = {
    "reversed.jsonl": jsonl(ROWS[::-1]),
    "repeated.jsonl": jsonl(ROWS + ROWS[::2]),
    "windows.jsonl": ("\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n")),
    "title.jsonl": "Exported sums\n\n" + jsonl(ROWS) + "{}\n",
    "utf16.jsonl": jsonl(ROWS).encode("utf-16"),
    "upper.jsonl": jsonl(renamed(str.upper)),
    "other-names.jsonl": jsonl(renamed(lambda name: {"question": "problem", "answer": "Ground Truth"}.get(name, name))),
    "no-suffix": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "keyed.json": json.dumps(dict(enumerate(ROWS))),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "plain.csv": table(ROWS),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "excel.csv": "\ufeffsep=;\r\n" + table(ROWS, ";").replace("\n", "\r\n") + ";;;\r\n",
    "title.csv": "Question\nSums, easy ones,,\n\n" + table(renamed(str.title)),
    "pandas.csv": table([{"": index} | row for index, row in enumerate(ROWS)]),
    "joined.csv": table(ROWS[:9]) + table(ROWS[9:]),
    "plain.tsv": table(ROWS, "\t"),
    "unicode.txt": table(ROWS, "\t").encode("utf-16"),
    "unmarked.csv": table(ROWS).encode("utf-16-be"),
    "plain.parquet": parquet(ROWS),
    "numbers-as-text.jsonl": jsonl(respelled(str)),
    "floats.parquet": parquet(respelled(float)),
    "floats.csv": table(respelled(float)),
    "scientific.csv": table(respelled("{:.3E}".format)),
    "mac.csv": table(ROWS).replace("\n", "\r"),
    "mac.jsonl": jsonl(ROWS).replace("\\n", "\\r"),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_the_same_data_gives_the_same_splits(tmp_path, name):
    assert splits(frozen(tmp_path, name, SAME_DATA[name])) == splits(frozen(tmp_path, "clean.jsonl", jsonl(ROWS)))


CELLS = [
    st.integers(-99, 99) | st.sampled_from([0.5, 2.0, 1e-7]),
    st.booleans(),
    st.sampled_from(["12", "2.0", "TRUE", "[1,2]", "", "007", "a b"]),
    st.lists(st.sampled_from([1, 1.5, 2.0]), max_size=2),
    st.fixed_dictionaries({"a": st.sampled_from([1, 0.5])}, optional={"b": st.sampled_from(["it's", "3", None])}),
]


def column(gaps):
    return st.one_of([st.lists(cell | gaps, min_size=3, max_size=3) for cell in CELLS])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(column(st.nothing()).filter(lambda answers: "" not in answers), column(st.none()))
def test_any_values_give_one_pair_of_files_and_reach_the_reward_unchanged(answers, extras):
    rows = [{"prompt": f"p{at}", "answer": answers[at], "extra": extras[at]} for at in range(3)]
    files = {"a.jsonl": jsonl(rows), "a.csv": table(rows), "a.parquet": parquet(rows)}
    with tempfile.TemporaryDirectory() as folder:
        packets = [frozen(folder, name, content, train=2, heldout=1) for name, content in files.items()]
        assert splits(packets[0]) == splits(packets[1]) == splits(packets[2])
    from_parquet = pyarrow.Table.from_pylist(rows).to_pylist()
    for packet, expected in [(packets[0], rows), (packets[2], from_parquet)]:
        found = sorted(packet.train + packet.heldout, key=lambda row: row.prompt)
        found = [{"prompt": row.prompt} | row.fields for row in found]
        assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    ("answers", "warned"), [(["12,5", "3"], True), (["1,000", "3"], False), (["1,5", "x = 2"], False)]
)
def test_a_decimal_comma_is_kept_with_a_warning(tmp_path, answers, warned):
    (tmp_path / "a.csv").write_text(table([{"prompt": f"p{each}", "answer": each} for each in answers], ";"))
    words = ["freeze", tmp_path / "a.csv", "--out", tmp_path, "--train", 1, "--heldout", 1]
    done = CliRunner().invoke(app, list(map(str, words)))
    assert ("decimal comma" in done.stderr) == warned
    packet = load_packet(tmp_path)
    assert {row.fields["answer"] for row in packet.train + packet.heldout} == set(answers)


def test_rows_arrive_whole(tmp_path):
    packet = frozen(tmp_path, "rows.jsonl", jsonl(ROWS))
    assert (len(packet.train), len(packet.heldout)) == (12, 8)
    assert all({"question": row.prompt} | row.fields in ROWS for row in packet.train + packet.heldout)
    assert packet.manifest["source"]["sha256"] == hashlib.sha256(jsonl(ROWS).encode()).hexdigest()


def test_a_reward_still_finds_the_sources_names(tmp_path):
    rows = [{"problem": f"q{n}", "solution": "s", "Level": 2} for n in range(20)]
    fields = frozen(tmp_path, "rows.csv", table(rows)).train[0].fields
    assert fields == {"answer": "s", "solution": "s", "level": 2, "Level": 2}


def test_a_field_that_some_rows_lack_is_none_there(tmp_path):
    rows = [{"prompt": "a", "answer": "1", "hint": "h"}, {"prompt": "b", "answer": "1"}]
    packet = frozen(tmp_path, "rows.jsonl", jsonl(rows), train=1, heldout=1)
    assert {row.prompt: row.fields["hint"] for row in packet.train + packet.heldout} == {"a": "h", "b": None}


def test_chat_messages_read_alike_from_every_format(tmp_path):
    as_json = [row | {"prompt": json.dumps(row["prompt"])} for row in CHATS]
    expected = frozen(tmp_path, "chats.jsonl", jsonl(CHATS))
    assert expected.train[0].prompt in [row["prompt"] for row in CHATS]
    for name, content in [("json.csv", table(as_json)), ("pandas.csv", table(CHATS)), ("a.parquet", parquet(CHATS))]:
        assert splits(frozen(tmp_path, name, content)) == splits(expected)


def test_verls_layout(tmp_path):
    rows = [
        {
            "data_source": "s",
            "prompt": row["prompt"],
            "reward_model": {"ground_truth": row["answer"]},
            "extra_info": {"i": 1},
        }
        for row in CHATS
    ]
    packet = frozen(tmp_path, "verl.parquet", parquet(rows))
    row = packet.train[0]
    assert row.prompt[0]["content"] == f"It's {row.fields['answer']}?"
    assert (row.fields["data_source"], row.fields["extra_info"]) == ("s", {"i": 1})
    assert splits(packet) == splits(frozen(tmp_path, "verl.jsonl", jsonl(rows)))
    assert frozen(tmp_path, "pandas.csv", table(rows)).train == packet.train


def test_messages_as_pandas_prints_those_of_a_parquet_file(tmp_path):
    rows = [row | {"prompt": [{"role": "system", "content": "Sum.\n"}, *row["prompt"]]} for row in CHATS]
    printed = [row | {"prompt": numpy.array(row["prompt"])} for row in rows]
    assert splits(frozen(tmp_path, "a.csv", table(printed))) == splits(frozen(tmp_path, "a.jsonl", jsonl(rows)))


def test_options(tmp_path):
    rows = jsonl({"q": f"q{n}", "meta": {"gold": n}, "prompt": "other"} for n in range(30))
    options = {"prompt_field": "Q", "answer_field": "meta.gold", "system": "Be brief.", "train": 3, "heldout": 2}
    packet = frozen(tmp_path, "rows.jsonl", rows, **options)
    row = packet.train[0]
    assert row.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"q{row.fields['answer']}"},
    ]
    assert row.fields["source_prompt"] == "other"
    assert frozen(tmp_path, "rows.jsonl", rows, **options, salt="b").sha256 != packet.sha256
    assert "answer" not in frozen(tmp_path, "rows.jsonl", rows, prompt_field="q", no_answer=True).train[0].fields


def test_prompts_that_differ_in_spacing_or_unicode_form_are_one(tmp_path):
    prompts = ["café au lait", " cafe\u0301  au\nlait", [{"role": "user", "content": "café\u00a0au lait"}]]
    assert len(set(map(prompt_id, prompts))) == 1
    with pytest.raises(InputError, match="too few distinct prompts: 1 in 3 rows"):
        frozen(tmp_path, "rows.jsonl", jsonl({"prompt": prompt} for prompt in prompts), train=1, heldout=1)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 3)), max_size=80), st.randoms(use_true_random=False))
def test_a_small_packet_is_the_start_of_a_large_one_in_any_row_order(pairs, random):
    rows = [{"prompt": f"p{at}", "answer": 1, "level": level} for at, level in pairs + [(n, 0) for n in range(26)]]
    with tempfile.TemporaryDirectory() as folder:
        everything = frozen(folder, "rows.jsonl", jsonl(rows), train=25, heldout=1)
        random.shuffle(rows)
        small = frozen(folder, "rows.jsonl", jsonl(rows), train=2, heldout=1)
    assert small.train + small.heldout == everything.train[:3]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), min_size=2, max_size=5))
def test_any_text_survives_every_format(texts):
    rows = [{"prompt": f"{index}: {text}", "answer": f"a{text}z"} for index, text in enumerate(texts)]
    files = {"a.jsonl": jsonl(rows), "a.csv": table(rows), "a.tsv": table(rows, "\t"), "a.parquet": parquet(rows)}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            packet = frozen(folder, name, content, train=len(rows) - 1, heldout=1)
            found = [{"prompt": row.prompt} | row.fields for row in packet.train + packet.heldout]
            assert sorted(found, key=lambda row: row["prompt"]) == rows


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_json_reads_alike_wherever_the_buffer_ends(tmp_path, monkeypatch, chunk):
    content = json.dumps([row | {"more": [True, None, -1.5e-7, "\U0001f600"]} for row in ROWS], indent=1)
    expected = splits(frozen(tmp_path, "rows.json", content))
    monkeypatch.setattr(json_source, "_CHUNK", chunk)
    assert splits(frozen(tmp_path, "rows.json", content)) == expected


GOOD = '{"prompt": "a", "answer": "1"}\n'
BAD_FILES = {
    "empty.jsonl": ("", "has no rows"),
    "header.csv": ("question,answer\n", "has no rows"),
    "broken.jsonl": (GOOD + '\n{"prompt": oops}\n' + GOOD, "line 3: not valid JSON"),
    "first-broken.jsonl": (GOOD[1:] + GOOD, "line 1: "),
    "cut.jsonl": (GOOD + GOOD[:15], "line 2: not valid JSON"),
    "cut.json": ("[" + GOOD + ",", "ends inside a JSON list"),
    "scalar.jsonl": (GOOD + "3\n", "line 2: a row must be an object"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "`prompt` appears twice"),
    "no-prompt.jsonl": (GOOD + '{"answer": "1"}', "line 2: the prompt field `prompt` is missing"),
    "no-answer.csv": ("question,answer\na,1\nb,\n", "line 3: the answer field `answer` is missing"),
    "number.jsonl": ('{"prompt": 5}', "must be text or a list"),
    "message.jsonl": ('{"prompt": [{"content": "a"}]}', "needs a `role` and a `content`"),
    "reply.jsonl": ('{"messages": [{"role": "assistant", "content": "a"}]}', "ends with the assistant's reply"),
    "names.csv": ("q,a\nx,1\n", "`q`, `a` is a usual name for the prompt. Name it with --prompt-field"),
    "answer-name.csv": ("question,a\nx,1\n", "--answer-field, or pass --no-answer"),
    "two.jsonl": ('{"instruction": "a", "input": "b"}', "both `instruction` and `input`"),
    "columns.csv": ("question,answer,answer\n", "two columns are named `answer`"),
    "comma.csv": ('question,answer\n"a\nb",1\nx,1,000\n', "line 4: 3 cells under 2"),
    "quote.csv": ('question,answer\n"a,1\nb,2\n', "line 2: its quotes do not pair up"),
    "damaged.csv": (b"question,answer\na,1\ncaf\x81,2\n", "line 3: not valid UTF-8"),
    "surrogate.jsonl": ('{"prompt": "\\ud800"}', "surrogate"),
    "deep.jsonl": ('{"prompt": "a", "answer": ' + "[" * 40 + "]" * 40 + "}", "limit of 32 levels"),
    "deeper.json": ("[" * 200_000, "limit of 32 levels"),
    "digits.jsonl": ('{"prompt": "a", "answer": ' + "9" * 5000 + "}", "more digits"),
    "book.xlsx": (workbook(), "spreadsheetml.sheet. Save the rows as"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.parquet": (parquet(ROWS)[:-9], "not a readable Parquet file"),
    "image.parquet": (parquet([{"prompt": "a", "answer": "1", "image": b"\0"}]), "row 1: holds a value of type bytes"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=name) as raised:
        frozen(tmp_path, name, content)
    assert message in str(raised.value)
    assert not list(tmp_path.glob("*/packet"))


@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_an_oversized_row_is_refused(tmp_path, write):
    with pytest.raises(InputError, match="limit of 8,000,000 characters"):
        frozen(tmp_path, "rows", write([{"prompt": "a" * (MAX_ROW_CHARACTERS + 9), "answer": "1"}]))


def test_a_packet_is_not_replaced_by_another(tmp_path):
    packet = frozen(tmp_path, "rows.jsonl", jsonl(ROWS))
    source, before = packet.folder.parent / "rows.jsonl", splits(packet)
    assert freeze(source, packet.folder) == packet
    with pytest.raises(InputError, match="is not replaced"):
        freeze(source, packet.folder, salt="other")
    assert splits(packet) == before
