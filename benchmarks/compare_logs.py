"""Speed and memory of `rlqual compare` on large logs: python benchmarks/compare_logs.py [--megabytes 1000]

Each kind of log is read at two sizes, by the real command in a process of its own. Times are CPU times, less the
command's start. The exit status is 1 if ten times the log takes over 13 times as long, or memory passes 300 MB.
"""

import argparse
import hashlib
import os
import pprint
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

CONFIG = {
    section: {f"part_{part}": {f"key_{key}": key for key in range(10)} for part in range(8)}
    for section in ("actor_rollout_ref", "algorithm", "data", "trainer")
}
METRICS = ["actor/grad_norm", "critic/score/mean", *(f"timing_s/some_phase_{index}" for index in range(48))]
CHATTER = [
    ("TaskRunner", 1, "[response] She has \\(16 - 7 = 9\\) eggs left, so the next step: she sells them at $2 each."),
    ("TaskRunner", 1, "[prompt] [{'role': 'user', 'content': 'How much does she make every day at the market?'}]"),
    ("TaskRunner", 1, "\rTraining Progress:  19%|█▉        | 20/105 [1:37:56<20:48:02, 880.97s/it]"),
    ("WorkerDict", 2, "/usr/lib/python3/site-packages/torch/fsdp/utils.py:773: UserWarning: full state is returned."),
    ("WorkerDict", 3, "  warnings.warn(\x1b[32m [repeated 7x across cluster]\x1b[0m"),
    ("Engine", 4, "2026-01-05 10:00:00.123 | INFO     | engine.metrics:log:88 - Avg throughput: 812.5 tokens/s"),
]
WORDS = (
    "the of and to a is that we have so she each per day eggs more than which gives us, total number remaining. First "
    "Then Therefore, answer: step half price $2 16 - 7 = 9 \\frac{3}{4} (in dollars) she's **hours** 2.5 by many much"
)
LINES_BETWEEN_STEPS = {"mixed": 200, "responses": 200, "steps-only": 0}


def forwarded(name: str, pid: int, text: str) -> bytes:
    return "".join(f"\x1b[36m({name} pid={pid})\x1b[0m {line}\n" for line in text.split("\n")).encode()


def verl_log(kind: str) -> Iterator[bytes]:
    chance, words = random.Random(0), WORDS.split()

    def chatter() -> bytes:
        if kind == "responses":  # which unlike warnings and progress bars do not repeat
            return forwarded("TaskRunner", 1, " ".join(chance.choices(words, k=chance.randrange(30))))
        return forwarded(*chance.choice(CHATTER))

    yield forwarded("TaskRunner", 1, pprint.pformat(CONFIG))
    between = [b"".join(chatter() for _ in range(LINES_BETWEEN_STEPS[kind])) for _ in range(100)]
    numbers = [" - ".join(f"{name}:{chance.random():.3f}" for name in METRICS) for _ in range(100)]
    for step in count(1):
        yield between[step % 100] + forwarded("TaskRunner", 1, f"step:{step} - {numbers[step % 100]}")


def write(path: Path, kind: str, size: int) -> None:
    with path.open("wb") as file:
        for piece in verl_log(kind):
            file.write(piece)
            if file.tell() >= size:
                return


def measure(path: Path, flags: list[str]) -> tuple[float, float]:
    """CPU seconds, and peak memory in MB."""
    command = [sys.executable, "-m", "rlqual", "compare", str(path), *flags]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def seconds_to_hash(path: Path) -> float:
    began = time.process_time()
    with path.open("rb") as file:
        hashlib.file_digest(file, "sha256")
    return time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--kind", choices=LINES_BETWEEN_STEPS, action="append")
    parser.add_argument("--json", action="store_true", help="time JSON output, which holds every step")
    options = parser.parse_args()
    flags, met = ["--json"] * options.json, True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "launch.log"
        write(path, "steps-only", 0)
        start = min(measure(path, flags)[0] for _ in range(3))
        print(f"start: {start:.2f} s")
        for kind in options.kind or LINES_BETWEEN_STEPS:
            times = []
            for megabytes in (options.megabytes / 10, options.megabytes):
                write(path, kind, int(megabytes * 1e6))
                seconds, memory = measure(path, flags)
                times.append(seconds - start)
                print(
                    f"{kind}, {megabytes:g} MB: {megabytes / times[-1]:.0f} MB/s, {memory:.0f} MB of memory, "
                    f"{times[-1] / seconds_to_hash(path):.1f} times as long as hashing it"
                )
                met = met and memory < 300
            print(f"{kind}: ten times the log takes {times[1] / times[0]:.1f} times as long")
            met = met and times[1] / times[0] < 13
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
