"""Mangled logs give a report or a plain refusal, and never a crash."""

import faulthandler
import gzip
import io
import json
import random
from argparse import Namespace

import pytest

from rlqual.compare.as_json import write_json
from rlqual.compare.as_text import markdown, terminal
from rlqual.compare.comparison import Options, compare_logs
from rlqual.errors import InputError
from tests.compare import logs
from tests.compare.test_formats import torch_file

SEEDS = [
    *("".join(f"{line}\n" for line in lines).encode() for lines in logs.EVERY_FORMAT.values()),
    (logs.ARMS / "M.log").read_bytes(),
    b"{\"step\": 1, \"data\": {\"a/b\": 0.5}}\n{'loss': '0.1', 'learning_rate': '1e-06'}\n",
    b"+ python3 train.py --rollout-batch-size 32 --a b c\nError executing job with overrides: ['data.train_files=a']\n",
    b"grpo:\n  num_prompts_per_step: &a [1, {b: 2}]\n  c: *a\n",
    b'A=(\n  data.seed=1 # c\n)\nA+=(--lr 1)\nbash a.sh "data.train_files=a b.c=1" \\\n> "${A[@]}"\n',
    torch_file(Namespace(**logs.TRL)),
]
TOKENS = [
    *(bytes([byte]) for byte in b"{}[]()<>'\"\\:,=-.$`|&*!#? \t\r\n\x1b\x00\xff9"),
    *(b"nan", b"-inf", b"1e999", b"None", b"\\ud800", b"\\U0011ffff", b"(x pid=1) ", b"': {'", b" - ", b"a=", b"%|"),
    *(b"|INFO|", b"\\'", b"a.sh ", b"A=("),
    *(b"step:1 - ", b"python -m ", b"!!python/name:a ", b"\xe2\x80\xa8", b"\xd9\xa1", b"\xc2\xb2", b"---\n", b"A(a="),
]


def mangled(chance):
    data = bytearray(chance.choice(SEEDS))
    for _ in range(chance.choice([1, 2, 5, 20])):
        at = chance.randrange(len(data) + 1)
        end = at + chance.choice([0, 1, 5, 80, 600])
        other = chance.choice(SEEDS)
        start = chance.randrange(len(other))
        token = chance.choice(TOKENS)
        runs = token * chance.choice([2, 50, 5000])
        data[at:end] = chance.choice([b"", token, token, runs, chance.randbytes(3), other[start : start + 300]])
    return gzip.compress(data, mtime=0)[: chance.randrange(900)] if chance.random() < 0.03 else bytes(data)


def is_reported(folder, *files):
    """False if refused."""
    paths = [logs.save(folder, stored, f"{index}.log") for index, stored in enumerate(files)]
    faulthandler.dump_traceback_later(60, exit=True)  # a stuck pattern cannot be interrupted any other way
    try:
        comparison = compare_logs(paths, Options())
        write_json(comparison, out := io.StringIO())
        assert json.loads(out.getvalue(), parse_constant=int)["launches"]
        assert b"\x1b" not in (terminal(comparison) + markdown(comparison)).encode()
        return True
    except InputError as error:
        assert any(str(path) in str(error) for path in paths)  # noqa: PT017
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize(
    "seeds",
    [range(120), *(pytest.param(range(n, n + 2000), marks=pytest.mark.long) for n in range(120, 16_000, 2000))],
    ids=str,
)
def test_mangled_logs(tmp_path, seeds):
    reported = [is_reported(tmp_path, mangled(chance), mangled(chance)) for chance in map(random.Random, seeds)]
    assert sum(reported) > len(seeds) / 2


@pytest.mark.parametrize("at", range(len(SEEDS)))
def test_each_seed_is_reported_before_it_is_mangled(tmp_path, at):
    assert is_reported(tmp_path, SEEDS[at])


@pytest.mark.long
@pytest.mark.parametrize("token", TOKENS)
def test_long_runs_of_one_token_at_any_place(tmp_path, token):
    chance = random.Random(token)
    reported = [
        is_reported(tmp_path, stored[:at] + token * 100_000 + stored[at:])
        for stored in SEEDS
        for at in chance.sample(range(len(stored)), 4)
    ]
    assert sum(reported) > len(reported) / 2
