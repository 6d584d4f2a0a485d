"""`make test-cuda`: all that needs a GPU, in one command that ends in time and goes on after a failure."""

import argparse
import json
import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
import time
import traceback
from functools import partial
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from rlqual.evidence.codec import to_json
from rlqual.files import write_atomically
from tests.cuda import trials
from tests.cuda.shapes import model_folder

DTYPES = ("float32", "bfloat16")


class Size(NamedTuple):
    dense: str
    experts: str
    timed: str
    new_tokens: int
    at_once: int  # trials
    seconds: tuple[float, float]  # from the start: for the trials that run side by side, and for the timed ones
    tests: tuple[str, ...]


SIZES = {
    "cuda": Size("135M", "MoE", "1B", 32, 8, (250, 460), ("-m", "cuda")),
    "cpu": Size("small", "small-MoE", "small", 8, 1, (3000, 3600), ("-m", "long", "-k", "grpo")),
}


def side_by_side(size):
    """The slowest first."""
    found = {"trainer-tests": partial(trials.trainer_tests, selection=size.tests)}
    if size.dense != size.timed:
        found["recorder-loop"] = partial(trials.recorder_loop, shape=size.dense)
    for name, dtype in product(("rltt", "grpo"), DTYPES):
        keys = {"objective.name": name, "model.dtype": dtype, "model.loops": 4 if name == "rltt" else None}
        found[f"qualify/{name}/{dtype}"] = partial(trials.qualify, shape=size.dense, keys=keys)
    for (kind, shape), dtype, dropout in product([("dense", size.dense), ("moe", size.experts)], DTYPES, (False, True)):
        name = f"noise/{kind}/{dtype}/{'dropout' if dropout else 'no-dropout'}"
        found[name] = partial(trials.noise, shape=shape, dtype=dtype, dropout=dropout)
    return found | {f"fault/{gate}": partial(trials.fault, gate=gate) for gate in trials.FAULTS}


def attempt(device, work, deadline, named):
    (name, trial), started = named, time.monotonic()
    own = Path(tempfile.mkdtemp(dir=work))
    try:
        found = trial(trials.Bench(device, own, work, SIZES[device].new_tokens, deadline - 15))
    except Exception as error:
        found = {"passed": False, "error": traceback.format_exc()[-4000:] + str(getattr(error, "stderr", ""))[-4000:]}
    if not found["passed"]:  # the folder does not outlive the host
        found["logs"] = {str(log.relative_to(own)): log.read_text()[-4000:] for log in own.rglob("workers.log")}
    shutil.rmtree(own, ignore_errors=True)
    return name, found | {"seconds": round(time.monotonic() - started, 1)}


def results(device, work, wanted, at_once, deadline):
    """Workers that are still at it at the deadline end with their pool."""
    with multiprocessing.get_context("spawn").Pool(at_once) as pool:
        finished = pool.imap_unordered(partial(attempt, device, work, deadline), wanted.items())
        try:
            for _ in wanted:
                yield finished.next(max(0.0, deadline - time.time()))
        except multiprocessing.TimeoutError:
            return


def host(device):
    gpu = torch.cuda.get_device_name() if device == "cuda" else None
    packages = {name: metadata.version(name) for name in ("torch", "transformers", "numpy")}
    return {"device": device, "gpu": gpu, "cores": os.cpu_count(), "python": platform.python_version(), **packages}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[""], help="run the trials whose names hold one of these")
    arguments, started = parser.parse_args(), time.time()
    device, size = arguments.device, SIZES[arguments.device]
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Rehearse with DEVICE=cpu.")
    timed = {"timed-check": trials.recorder_loop, "timed-launch": trials.plain_launch}
    stages = [side_by_side(size), {name: partial(trial, shape=size.timed) for name, trial in timed.items()}]
    wanted = {name for stage in stages for name in stage for part in arguments.only if part in name}
    stages = [{name: trial for name, trial in stage.items() if name in wanted} for stage in stages]
    found = {name: {"passed": False, "error": "it did not end in time"} for stage in stages for name in stage}
    if not found:
        parser.error(f"no trial's name holds `{'` or `'.join(arguments.only)}`")
    report = {"format": "rlqual.cuda-suite", "version": 1, "host": host(device), "trials": found}

    def save():
        report.update(passed=all(trial["passed"] for trial in found.values()), seconds=round(time.time() - started))
        write_atomically(arguments.out / "cuda.json", json.dumps(to_json(report), indent=1).encode())

    save()
    with tempfile.TemporaryDirectory(prefix="rlqual-cuda-", ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        os.environ.update(XDG_CACHE_HOME=f"{work}/cache", XDG_CONFIG_HOME=f"{work}/config")
        for shape in (size.dense, size.experts):
            model_folder(shape, work / shape)
        for stage, at_once, seconds in zip(stages, (size.at_once, 1), size.seconds, strict=True):
            os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // at_once) if device == "cuda" else 1)
            for name, trial in results(device, work, stage, at_once, started + seconds) if stage else ():
                found[name] = trial
                print(f"{'passed' if trial['passed'] else 'FAILED'}  {name}  {trial['seconds']} s", flush=True)
                save()
    save()
    failed = [name for name, trial in found.items() if not trial["passed"]]
    print(f"{len(found) - len(failed)} of {len(found)} passed. See {arguments.out / 'cuda.json'}.", *failed, sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
