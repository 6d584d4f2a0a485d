import contextlib
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.errors import InputError
from tests.dumps.imitations import (
    audit,
    convert,
    draw,
    edit,
    save,
    train_states,
    with_status,
    write_dcp,
    write_megatron,
    write_rollout,
    write_run,
    write_v1,
    write_v2,
    write_verl,
)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def assert_refused(folder, *words):
    results = audit(folder)
    assert not with_status(results, "held")
    assert results["all"].verdict == "inconclusive"
    assert all(word in " ".join(results["all"].broke_off) for word in words), results["all"].broke_off


@pytest.mark.parametrize("name", ["rollout_data/1.pt", "train_data/1.pt", "grad-actor-1-0.pt"])
@pytest.mark.parametrize(("kept", "word"), [(0, "empty"), (0.01, "truncated"), (0.9, "truncated")])
def test_a_cut_file(tmp_path, name, kept, word):
    path = write_run(tmp_path, range(2)) / name
    os.truncate(path, int(kept * path.stat().st_size))
    assert_refused(tmp_path, name, word)


@pytest.mark.parametrize(
    "document", [{"samples": []}, {"rollout_data": {"tokens": []}}, {"format_version": 2, "samples": []}]
)
def test_a_dump_without_samples(tmp_path, document):
    save({"rollout_id": 0} | document, tmp_path / "0.pt")
    assert_refused(tmp_path, "0.pt", "empty")


def test_a_later_format(tmp_path):
    edit(write_run(tmp_path, [0]) / "train_data/0.pt", lambda document: document.update(format_version=3))
    assert_refused(tmp_path, "format_version is 3")


def test_a_refused_type_is_named(tmp_path):
    write_rollout(tmp_path, 0, [sample | {"reward": np.float64(1)} for sample in draw(0)])
    assert_refused(tmp_path, "refused type", "numpy")


@pytest.mark.parametrize("place", ["archive", "legacy", "pickle", "metadata", "piece"])
def test_nothing_in_a_file_is_ever_run(tmp_path, place):
    payload, folder = MakesAFolder(tmp_path / "made"), tmp_path / "dumps"
    folder.mkdir()
    if place in ("archive", "legacy"):
        torch.save(
            {"rollout_id": 0, "samples": [payload]}, folder / "0.pt", _use_new_zipfile_serialization=place == "archive"
        )
    elif place == "piece":
        write_dcp({"param_groups": {"lr": payload}}, folder)
    else:
        (folder / ("0.pt" if place == "pickle" else ".metadata")).write_bytes(pickle.dumps(payload, protocol=2))
    assert_refused(folder, "refused type", "mkdir")
    assert not (tmp_path / "made").exists()


def test_megatron_s_own_classes_and_a_range_are_harmless(tmp_path):
    for rollout, state in enumerate(train_states(2)):
        path = write_megatron(tmp_path, rollout, state) / ".metadata"
        path.write_bytes(b"cmegatron.core.strategies\nPlan\n)R0" + path.read_bytes())
    save({"rollout_id": 0, "samples": draw(0), "metadata": {"partition": range(0, 8, 2)}}, tmp_path / "0.pt")
    assert with_status(audit(tmp_path), "held") == {"adam-state-change", "mixed-reward-groups"}


@pytest.mark.parametrize("part", ["", "train_data"])
def test_every_rank_holding_the_same_share(tmp_path, part):
    folder = write_run(tmp_path, [0], train=write_v1) / "train_data"
    shutil.copy(folder / "0_0.pt", folder / "0_1.pt")
    edit(folder / "0_1.pt", lambda document: document.update(rank=1))
    assert_refused(tmp_path / part, "6 of the batch's 12 samples", "repeat 6 across ranks")


def test_a_missing_rank(tmp_path):
    (write_run(tmp_path, [0], train=write_v1) / "train_data/0_1.pt").unlink()
    assert_refused(tmp_path, "6 of the batch's 12 samples")


@pytest.mark.parametrize("key", ["tokens", "loss_masks", "advantages"])
def test_ranks_that_disagree_on_a_sample(tmp_path, key):
    write_v1(tmp_path, 0, convert(draw(0)), tp=2)
    edit(tmp_path / "train_data/0_1.pt", lambda document: document["rollout_data"][key][0].sub_(1))
    assert_refused(tmp_path, "repeat")


@pytest.mark.parametrize("name", ["rollout_data/0.pt", "train_data/0.pt"])
def test_a_sample_twice_in_one_file(tmp_path, name):
    edit(write_run(tmp_path, [0]) / name, lambda document: document["samples"].append(document["samples"][0]))
    assert_refused(tmp_path, "repeat")


@pytest.mark.parametrize(
    ("name", "kept", "words"),
    [
        (".metadata", 0.5, "truncated"),
        ("__0_0.distcp", 0.5, "truncated"),
        (".metadata", None, "no .metadata"),
        ("__0_0.distcp", None, "missing"),
    ],
)
def test_an_unfinished_checkpoint(tmp_path, name, kept, words):
    path = [write_megatron(tmp_path, *step) for step in enumerate(train_states(2))][-1] / name
    path.unlink() if kept is None else os.truncate(path, int(kept * path.stat().st_size))
    assert_refused(tmp_path, "iter_0000001", words)


def test_a_checkpoint_that_points_outside_itself(tmp_path):
    path = write_megatron(tmp_path, 0, train_states(1)[0]) / ".metadata"
    path.write_bytes(path.read_bytes().replace(b"__0_0.distcp", b"../00.distcp"))
    assert_refused(tmp_path, "outside")


@pytest.mark.parametrize(("kept", "word"), [(0, "empty"), (20, "line 1 is truncated"), (-20, "line 12 is truncated")])
def test_a_cut_verl_file(tmp_path, kept, word):
    write_verl(tmp_path, 1)
    path = write_verl(tmp_path, 2)
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(tmp_path, "2.jsonl", word)


def test_a_reward_that_is_a_dict_needs_its_key(tmp_path):
    write_rollout(tmp_path, 0, [sample | {"reward": {"acc": sample["reward"], "format": 1}} for sample in draw(0)])
    with pytest.raises(InputError, match=r"0\.pt.*--reward-key.*acc, format"):
        audit(tmp_path)
    assert [audit(tmp_path, reward_key=key)["mixed-reward-groups"].status for key in ("acc", "format")] == [
        "pass",
        "fail",
    ]


ODD = [
    None,
    "x",
    -1,
    10**30,
    float("nan"),
    [],
    [None],
    [[1]],
    {},
    torch.zeros(2, 2),
    torch.zeros(1).expand(2**40),
    True,
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["rollout", "v1", "v2"]), st.integers(0, 20), st.integers(0, len(ODD) - 1), st.booleans())
def test_no_odd_field_gives_a_traceback(tmp_path_factory, kind, field, odd, alone):
    folder = write_run(tmp_path_factory.mktemp("odd"), [0], train=write_v1 if kind == "v1" else write_v2)
    path = folder / {"rollout": "rollout_data/0.pt", "v1": "train_data/0_0.pt", "v2": "train_data/0.pt"}[kind]

    def change(document):
        record = document["rollout_data"] if kind == "v1" else document["samples"][0]
        key = list(record)[field % len(record)]
        record[key] = [ODD[odd], *record[key][1:]] if kind == "v1" else ODD[odd]

    edit(path, change)
    with contextlib.suppress(InputError):
        assert audit(path.parent if alone else folder)["all"].verdict != "qualified"
