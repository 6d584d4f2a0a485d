import gzip
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from rlqual.errors import InputError
from rlqual.packets import freeze, load_packet
from tests.packets.test_freeze import ROWS, frozen, jsonl, parquet, splits, table
from tests.support.hub import REPOSITORY, serving

OTHERS = [{**row, "question": f"Other {row['question']}"} for row in ROWS]
CARD = b"""---
configs:
- {config_name: main, data_files: [{split: train, path: main.parquet}]}
- {config_name: other, data_files: [{split: train, path: other.parquet}]}
---
"""
SUBSETS = {"README.md": CARD, "main.parquet": parquet(ROWS), "other.parquet": parquet(OTHERS)}
SPLIT = {"train.parquet": parquet(ROWS), "test.parquet": parquet(OTHERS)}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def expected(tmp_path):
    return lambda rows: splits(frozen(tmp_path, "rows.jsonl", jsonl(rows)))


def folder_of(tmp_path, files):
    for name, content in files.items():
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("files", "options", "rows"),
    [
        (SPLIT, {}, ROWS),
        (SPLIT, {"split": "test"}, OTHERS),
        (SUBSETS, {"subset": "other"}, OTHERS),
        ({f"data/train-0000{n}-of-00002.parquet": parquet(ROWS[n::2]) for n in range(2)}, {}, ROWS),
        ({"a.jsonl.gz": gzip.compress(jsonl(ROWS).encode()), "README.md": b"Sums\n"}, {}, ROWS),
        ({"test.csv": table(ROWS, ";").encode("cp1252")}, {}, ROWS),
    ],
)
def test_a_folder_of_files(tmp_path, expected, files, options, rows):
    assert splits(freeze(folder_of(tmp_path, files), tmp_path / "packet", **options)) == expected(rows)


def test_a_folder_that_datasets_saved(tmp_path, expected):
    parts = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(OTHERS)}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    assert splits(freeze(tmp_path / "set", tmp_path / "a")) == expected(ROWS)
    assert splits(freeze(tmp_path / "set/test", tmp_path / "b")) == expected(OTHERS)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (SPLIT, {"split": "dev"}, "no split `dev`. Choose one of train, test"),
        (SUBSETS, {}, "'main', 'other'.*--subset"),
        ({"README.md": b"Sums\n"}, {}, "not a readable data set"),
        ({"a.csv": b"question,answer\na,1\n", "b.csv": b"question,answer\nb,\n"}, {}, "b.csv, line 2"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, files, options, message):
    with pytest.raises(InputError, match=message):
        freeze(folder_of(tmp_path, files), tmp_path / "packet", **options)


@pytest.mark.parametrize("name", ["set/trian", "gone/train.jsonl", "gone"])
def test_a_mistyped_path_is_no_hub_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder_of(tmp_path, SPLIT).parent)
    with pytest.raises(InputError, match=r"no such file\. Name"):
        freeze(Path(name), tmp_path / "packet")


def from_hub(hub, tmp_path, out, **variables):
    """In a process of its own, since the hub's clients read their settings on import."""
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_ETAG_TIMEOUT": "2"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))}
    command = [sys.executable, "-m", "rlqual", "freeze", REPOSITORY, "--subset", "main", "--out", tmp_path / out]
    return subprocess.run(command, env=inherited | own | variables, capture_output=True, text=True, timeout=60)


def test_a_hub_name(tmp_path, expected):
    with serving(SUBSETS) as hub:
        done = from_hub(hub, tmp_path, "packet")
    assert done.returncode == 0, done.stderr
    assert splits(load_packet(tmp_path / "packet")) == expected(ROWS)


@pytest.mark.long
def test_a_silent_hub_is_named_and_the_cache_serves_offline(tmp_path, expected):
    with serving(SUBSETS) as hub:
        from_hub(hub, tmp_path, "first")
        hub.silent = True
        silent, offline = from_hub(hub, tmp_path, "packet"), from_hub(hub, tmp_path, "packet", HF_HUB_OFFLINE="1")
    assert (silent.returncode, "HF_HUB_OFFLINE=1" in silent.stderr, offline.returncode) == (2, True, 0), offline.stderr
    assert splits(load_packet(tmp_path / "packet")) == expected(ROWS)
