"""Time and peak memory of `rlqual freeze` on a file of many rows, against one a tenth as long.

Usage: python benchmarks/freeze_rows.py [--rows 1000000] [--format jsonl json csv parquet]
Exits 1 if the time for a row grows by more than half, or memory reaches 500 MB.
"""

import argparse
import csv
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

FORMATS = ("jsonl", "json", "csv", "parquet")
MAX_GROWTH = 1.5
MAX_MEGABYTES = 500
STORY = "A warehouse counts its crates at the end of each shift, and writes the figures in a ledger. " * 2


def write_rows(path: Path, count: int) -> None:
    rows = ({"question": f"{STORY}What is {n} + {n % 97}?", "answer": n + n % 97, "level": n % 5} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        # One uncompressed row group is the worst case for a reader's memory.
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(list(rows)), path, row_group_size=count, compression="none"
        )
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer", "level"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(suffix: str, count: int) -> tuple[float, float]:
    """CPU seconds and peak megabytes of one whole command."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / f"rows.{suffix}"
        # Written elsewhere, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_rows, args=(source, count))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "rlqual", "freeze", str(source), "--out", f"{folder}/packet"]
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    if status:
        sys.exit(f"freeze failed on {count} rows of {suffix}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    print(f"| format | {options.rows // 10:,} rows, CPU s | {options.rows:,} rows, CPU s | ratio | peak MB |")
    print("|---|---|---|---|---|")
    missed = False
    for suffix in options.format:
        short, _ = measure(suffix, options.rows // 10)
        long, megabytes = measure(suffix, options.rows)
        print(f"| {suffix} | {short:.1f} | {long:.1f} | {long / short:.1f} | {megabytes:.0f} |", flush=True)
        missed |= long / short > 10 * MAX_GROWTH or megabytes >= MAX_MEGABYTES
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
