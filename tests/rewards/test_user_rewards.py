import asyncio
import hashlib
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rlqual.errors import InputError, RlqualError
from rlqual.rewards import Completion, load_reward, resolve_reward

BATCH = [
    Completion("1+1?", "2", [5, 6], {"answer": "2", "level": 3}, False),
    Completion("1+2?", "four", [7], {"answer": "3", "level": 4}, True),
]


@pytest.fixture
def reward_from(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def load(source, encoding="utf-8"):
        (tmp_path / "reward.py").write_text(source, encoding=encoding)
        return load_reward("reward.py:f", tmp_path)

    return load


def off_the_main_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize(
    ("source", "expected", "required"),
    [
        ("def f(completions, answer, **kw): return [c == a for c, a in zip(completions, answer)]", [1, 0], {"answer"}),
        ("def f(completion_ids): return map(len, completion_ids)", [2, 1], set()),
        ("def f(prompts, completions, **kw): return kw['level']", [3, 4], set()),
        ("def f(completions, level, scale=2): return [scale * n for n in level]", [6, 8], {"level"}),
        ("def f(completions, log_metric, **kw): log_metric('a', 1); return [None, 1]", [None, 1], set()),
        ("import numpy\ndef f(completions): return numpy.float32([0.5, 'inf'])", [0.5, math.inf], set()),
        ("async def f(completions, **kw): return [len(c) for c in completions]", [1, 4], set()),
        ("class F:\n def __call__(self, completions): return [1, 2]\nf = F()", [1, 2], set()),
        (
            "def f(data_source, solution_str, ground_truth, extra_info): return solution_str == ground_truth",
            [1, 0],
            {"answer"},
        ),
        ("def f(solution_str, extra_info, **kw): return {'score': extra_info['level'], 'acc': 0}", [3, 4], set()),
        ("async def f(solution_str, ground_truth): return {'score': int(ground_truth)}", [2, 3], {"answer"}),
    ],
)
def test_signatures(reward_from, source, expected, required):
    reward = reward_from(source)
    assert reward.score(BATCH, timeout=60) == expected
    assert reward.required_fields == required


def test_a_chat_prompt_gets_its_completion_as_messages(reward_from):
    reward = reward_from(
        "def f(completions): return [c == [{'role': 'assistant', 'content': 'hi'}] for c in completions]"
    )
    assert reward.score([Completion([{"role": "user", "content": "?"}], "hi", [1], {}, False), BATCH[0]]) == [1, 0]


def test_nan_passes_through(reward_from):
    assert math.isnan(reward_from("def f(solution_str): return float('nan')").score(BATCH)[0])


def test_a_reward_can_neither_edit_the_rows_nor_write_to_standard_output(reward_from, capsys):
    reward = reward_from("print('a')\ndef f(completion_ids, tags): print('b'); tags[0].clear(); return [0]")
    completion = Completion("p", "t", [1], {"tags": ["kept"]}, False)
    reward.score([completion])
    assert completion.fields == {"tags": ["kept"]}
    assert capsys.readouterr() == ("", "a\nb\n")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(completions):\n    return {}['x']", "raised KeyError at line 2: 'x'"),
        ("def f(completions): raise SystemExit(0)", "raised SystemExit"),
        ("async def f(solution_str): raise TimeoutError('judge')", "raised TimeoutError at line 1: judge"),
        ("def f(completions): return (1 / 0 for c in completions)", "raised ZeroDivisionError"),
        ("def f(completions): return [1]", "1 rewards for 2 completions"),
        ("def f(completions): return 1.0", "Return a list"),
        ("def f(completions): return {0: 1, 1: 1}", "Return a list"),
        ("def f(completions): return [1, '1']", "'1' for completion 1, which is not a number"),
        ("def f(solution_str): return {'reward': 1}", "not a number"),
        ("def f(completions, solution): return []", "needs the field `solution`, and the rows have answer, level"),
    ],
)
def test_a_broken_reward_is_named_with_its_cause(reward_from, source, cause):
    with pytest.raises(RlqualError, match=r"reward\.py:f") as raised:
        reward_from(source).score(BATCH, timeout=60)
    assert cause in str(raised.value)


HANGS = {
    "sleep": "import time\ndef f(completions): time.sleep(600)",
    "loop": "def f(completions):\n while True: pass",
    "regex": "import re\ndef f(completions): re.match('(a+)+$', 'a' * 99 + 'b')",
    "await": "import asyncio\nasync def f(solution_str): await asyncio.sleep(600)",
    "falls back": "import time\ndef f(solution_str):\n try: time.sleep(600)\n except: return 0",
    "retries": "import time\ndef f(completions):\n while True:\n  try: time.sleep(600)\n  except: pass",
}


@pytest.mark.parametrize("source", HANGS.values(), ids=HANGS)
def test_a_hang_times_out_and_leaves_no_timer_running(reward_from, source):
    with pytest.raises(RlqualError, match=r"reward\.py:f timed out.* 0\.1 seconds"):
        reward_from(source).score(BATCH, timeout=0.1)
    time.sleep(0.15)


def test_off_the_main_thread_a_hang_is_killed_and_the_next_batch_is_scored(reward_from):
    reward = reward_from(
        "import os, time\ndef f(solution_str): time.sleep(600 * (solution_str != '2')); return os.getpid()"
    )
    (process,) = off_the_main_thread(reward.score, BATCH[:1])
    with pytest.raises(RlqualError, match="timed out"):
        off_the_main_thread(reward.score, BATCH, 0.2)
    assert not psutil.pid_exists(int(process))
    assert off_the_main_thread(reward.score, BATCH[:1]) != [process]


def test_off_the_main_thread_errors_and_crashes_are_named(reward_from):
    reward = reward_from("import os\ndef f(completions): return [] if len(completions) == 1 else os._exit(9)")
    with pytest.raises(RlqualError, match="0 rewards for 1"):
        off_the_main_thread(reward.score, BATCH[:1])
    with pytest.raises(RlqualError, match="crashed: its process ended with status 9"):
        off_the_main_thread(reward.score, BATCH)


def test_an_async_reward_can_be_scored_from_inside_an_event_loop(reward_from):
    reward = reward_from("async def f(solution_str): return len(solution_str)")

    async def score():
        return reward.score(BATCH)

    assert asyncio.run(score()) == [1, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_digest_is_the_files(reward_from, tmp_path, encoding):
    reward = reward_from("def f(solution_str):\r\n    return len('é')\r\n", encoding)
    assert reward.score(BATCH) == [1, 1]
    assert reward.sha256 == hashlib.sha256((tmp_path / "reward.py").read_bytes()).hexdigest()


def test_the_digest_follows_imported_neighbours_only(reward_from, tmp_path):
    (tmp_path / "graders").mkdir()
    (tmp_path / "graders/exact.py").write_text("from .limits import TOP")
    (tmp_path / "graders/limits.py").write_text("TOP = 1")
    source = "def f(solution_str):\n from graders import exact\n return exact.TOP"
    before = reward_from(source)
    assert before.score(BATCH) == [1, 1]
    (tmp_path / "unrelated.py").write_text("")
    assert reward_from(source).sha256 == before.sha256
    (tmp_path / "graders/limits.py").write_text("TOP = 2")
    assert reward_from(source).sha256 != before.sha256


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "SyntaxError.*line 1"),
        ("\nimport not_installed_here", "ModuleNotFoundError at line 2"),
        ("def ff(completions): pass", "defines no `f`.*Did you mean `ff`"),
        ("f = 3", "is not a function"),
        ("def f(text, answer): pass", "neither `completions` nor `solution_str`"),
    ],
)
def test_a_file_that_cannot_be_a_reward(reward_from, source, message):
    with pytest.raises(InputError, match=message):
        reward_from(source)


def test_resolving_runs_nothing(tmp_path):
    (tmp_path / "r.py").write_text("raise SystemExit")
    assert resolve_reward("r.py:f", tmp_path) == f"{tmp_path.resolve() / 'r.py'}:f"
    assert resolve_reward("math", tmp_path) == "math"


@pytest.mark.parametrize(
    ("spec", "message"),
    [("last_number", "Did you mean `last-number`"), ("r.py", "Add the function"), ("gone.py:f", "no file")],
)
def test_an_unknown_reward(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        resolve_reward(spec, tmp_path)


def test_packets_rewards_and_receipts_import_with_the_standard_library_alone():
    code = (
        "import sys; before = set(sys.modules)\n"
        "import rlqual.packets, rlqual.receipts, rlqual.rewards.shaping\n"
        "packages = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(packages - {'__mp_main__'} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'rlqual'}"
