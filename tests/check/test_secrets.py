"""A TRL checkpoint holds the script's arguments, and the run folder must not keep their secrets."""

import functools
from argparse import Namespace
from collections import OrderedDict
from http import HTTPMethod
from pathlib import Path

import numpy as np
import pytest
import torch

from rlqual.adapters.trl.containment import save_without_secrets
from tests.check.support import check_script


def test_arguments_are_saved_without_secrets_at_any_depth_and_stay_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "save", torch.save)
    save_without_secrets.__wrapped__()

    def arguments(secret):
        judge = Namespace(url=f"https://me:{secret}@a.example".replace("me:[", "["), headers=OrderedDict(Cookie=secret))
        score = functools.partial(dict, api_key=secret)
        plain = {
            "how": HTTPMethod.GET,
            "dtype": torch.float16,
            "path": Path("a"),
            "end_token": "X",
            "seed": np.int64(3),
        }
        return Namespace(judge_key=secret, copied={secret}, judges=[judge], score=score, **plain)

    def content(saved):
        return vars(saved) | {"score": saved.score()}

    real = arguments("swordfish")
    for name in ("training_args.bin", "other.bin"):
        torch.save(real, tmp_path / name)
    assert content(torch.load(tmp_path / "training_args.bin", weights_only=False)) == content(arguments("[redacted]"))
    assert content(torch.load(tmp_path / "other.bin", weights_only=False)) == content(arguments("swordfish"))
    assert b"swordfish" not in (tmp_path / "training_args.bin").read_bytes()


@pytest.mark.long
def test_the_script_sees_its_secrets_and_no_file_of_the_run_ever_holds_one(tmp_path):
    code = """
    import dataclasses, pathlib
    WORD = "sword" + "fish"

    @dataclasses.dataclass
    class GRPOConfig(GRPOConfig):
        judge_key: str = WORD + "1"
        judge_url: str = f"https://me:{WORD}2@judge.example"
        judge: dict = dataclasses.field(default_factory=lambda: {"headers": {"Authorization": WORD + "3"}})

    config["vllm_server_base_url"] = f"http://me:{WORD}4@localhost:1"

    class Trainer(GRPOTrainer):
        def save_model(self, output_dir=None, **keywords):
            super().save_model(output_dir, **keywords)
            print(self.args)
            assert self.args.judge_key == WORD + "1" and WORD in self.args.vllm_server_base_url
            saved = {file.name: file.read_bytes() for file in pathlib.Path(output_dir).iterdir()}
            assert "training_args.bin" in saved and WORD.encode() not in b"".join(saved.values())
            print("saved", "a checkpoint" if "checkpoint" in pathlib.Path(output_dir).name else "an export")
    """
    checked = check_script(tmp_path, code)
    checked.assert_healthy()
    printed = "".join(log.read_text() for log in checked.folder.rglob("workers.log"))
    assert "saved a checkpoint" in printed
    assert "saved an export" in printed
    files = [file for file in checked.folder.rglob("*") if file.is_file()]
    assert "training_args.bin" in {file.name for file in files}
    assert [file for file in files if b"swordfish" in file.read_bytes()] == []
