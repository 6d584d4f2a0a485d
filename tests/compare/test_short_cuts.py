"""What makes a large log quick to read changes nothing that is read."""

import random

import pytest

from rlqual.errors import InputError
from rlqual.launchlogs import read_log, scanner, verl
from tests.compare import logs
from tests.compare.test_fuzz import mangled

NUMBERS = ["0.000", "-0.250", "17", "1e-06", "-3.5e+20", "0.30000000000000004", "1e+999"]
ODD = ["nan", "-inf", "1.2.3", "1e", "-", "", "0.5x", "1_0", "0.5 - a/b:1", "0.5(Other pid=9) step:3 - a/b:1", "\xe9"]
PAIRS = ["actor/grad_norm:{}", "critic/score/mean:np.float64({})", "val-a/b@1:np.int32({})", "actor/lr(1e-4):{}"]


def everything(path):
    try:
        log = read_log(path)
    except InputError as error:
        return str(error)
    steps = [
        [(step.number, step.line, step.metrics) for step in (*each.steps, *each.rollouts)] for each in log.launches
    ]
    return repr((log.notes, steps, [vars(each) | {"steps": None, "rollouts": None} for each in log.launches]))


def test_the_sieve_loses_no_record(tmp_path, monkeypatch):
    def every_line(raw):
        return raw.count(b"\n"), [
            (row, scanner._RECORDS) for row in range(raw.count(b"\n") + (not raw.endswith(b"\n")))
        ]

    paths = [logs.save(tmp_path, mangled(random.Random(seed)), f"{seed}.log") for seed in range(200)]
    sifted = list(map(everything, paths))
    monkeypatch.setattr(scanner._SIEVE, "sift", every_line)
    assert sifted == list(map(everything, paths))


@pytest.mark.parametrize("prefix", ["", "(TaskRunner pid=100) ", "\x1b[36m(Task pid=100, ip=192.0.2.1)\x1b[0m "])
@pytest.mark.parametrize("end", ["", "\r", " - actor/kl:nan"])
def test_templates_read_what_a_full_reading_does(tmp_path, monkeypatch, prefix, end):
    chance = random.Random(prefix + end)
    lines = logs.verl(curve=[])
    for step in range(210):
        pairs = [pair.format(chance.choice(ODD if chance.random() < 0.02 else NUMBERS)) for pair in PAIRS]
        lines.append(f"{prefix}step:{step} - {' - '.join(pairs[: 3 if step % 5 else 4])}{end}")
        lines += [f"{prefix}step:{step} - val/late:0.5"] * (step % 50 == 0) + logs.verl(curve=[]) * (step == 180)
    path = logs.save(tmp_path, lines)
    monkeypatch.setattr(verl, "_LEARN_EVERY", 7)
    quick = everything(path), logs.report([path])
    assert sum(isinstance(step.numbers, bytes) for each in read_log(path).launches for step in each.steps) > 120
    monkeypatch.setattr(verl, "_LEARN_EVERY", 10**9)
    assert quick == (everything(path), logs.report([path]))
