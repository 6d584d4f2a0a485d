"""What a worker process does, however it was started."""

import errno
import faulthandler
import gc
import importlib
import os
import re
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from rlqual.errors import RlqualError
from rlqual.evidence.layout import REPLAY
from rlqual.evidence.records import BreakKind
from rlqual.guard import stalls, tracer
from rlqual.guard.journal import Journal
from rlqual.trainer.job import Job
from rlqual.workers.logs import OUTPUT, note_progress
from rlqual.workers.supervisor import Assignment, Failure

SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # deterministic matrix products
}
PRELOADED = (
    "rlqual.trainer.phases",
    "rlqual.models.stock",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "numpy.ma",  # `unique` imports it
    "torch._dynamo",  # optimizers import it
)
_PEER_GONE = re.compile(r"by peer|Connection (reset|closed|refused)|Broken pipe|remote process exited|ncclRemoteError")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory", re.IGNORECASE)
_NO_SPACE = re.compile(r"No space left|[Qq]uota exceeded")
DISK_FULL = "the disk is full"


def preload(*extra: str) -> None:
    """Imports what every phase needs, before there is a phase to run."""
    gc.disable()  # imports make millions of objects and no garbage
    for module in (*PRELOADED, *extra):
        with suppress(Exception):  # the phase that needs it reports the error
            importlib.import_module(module)
    gc.freeze()  # later collections pass over them, and so copy no pages of a fork
    gc.enable()


def move_in(assignment: Assignment, name: str) -> None:
    """On the driver's machine: takes the driver's working folder and import path, and a log of its own."""
    os.chdir(assignment.working_folder)
    sys.path[:] = assignment.import_path
    with (assignment.scratch / f"{name}.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.enable(2)


def use_threads(threads: int, device: str) -> None:
    import torch

    torch.set_num_threads(threads)
    if device != "cpu":
        torch.cuda.set_device(device)


def local_store(assignment: Assignment) -> Any:
    """Workers on one machine meet in a file and talk over loopback, so no port is open to the network."""
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface_of("127.0.0.1") or "lo"
    return FileStore(str(assignment.scratch / "rendezvous"), assignment.job.arm.workers.count)


def interface_of(address: str) -> str | None:
    for name, bound in psutil.net_if_addrs().items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == address for entry in bound):
            return str(name)
    return None


def train(job: Job, rank: int, device: str, store: Callable[[], Any], remote_sampler: Any = None) -> None:
    import torch.distributed

    from rlqual.replay.phase import replay_phase
    from rlqual.tensors.memory import forget_peak_memory
    from rlqual.trainer.phases import run_phase

    workers = job.arm.workers
    stalls.offer_stack(stacks_folder(job), remote=workers.address is not None)
    if job.phase == REPLAY and job.snapshots:
        told = partial(note_progress, job.phase_folder)
        replay_phase(job.phase_folder.parent, job.snapshots, device=device, progress=told)
        gc.collect()
        forget_peak_memory()  # the process may go on to train
        return
    if ":" in job.arm.reward:  # the user's own
        tracer.watch(Journal.beside(job.checkpoint_folder))
    ours = set(sys.modules)
    if workers.count > 1 or workers.sharding != "none":
        torch.distributed.init_process_group(
            "gloo" if device == "cpu" else "nccl",
            store=store(),
            rank=rank,
            world_size=workers.count,
            timeout=timedelta(seconds=min(3600 + job.arm.scoring.timeout_seconds, 1e6)),  # outlasts a slow reward
        )
    progress = partial(note_progress, job.phase_folder) if rank == 0 else lambda text: None
    run_phase(job, rank=rank, device=device, progress=progress, remote_sampler=remote_sampler)
    tracer.note_imports(but=ours)


def stacks_folder(job: Job) -> Path:
    return Journal.beside(job.checkpoint_folder).folder / "stacks"


def attempt(who: str, work: Callable[[], None]) -> Failure | None:
    try:
        work()
    except (Exception, SystemExit) as error:
        gone = not isinstance(error, RlqualError) and bool(_PEER_GONE.search(str(error)))
        return Failure(f"{who}: {explain(error)}", traceback.format_exc(), secondary=gone, kind=kind_of(error))
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
    return None


def kind_of(error: BaseException) -> BreakKind:
    """Native code tells of a full disk in the system's words alone, with no errno."""
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _NO_SPACE.search(str(error))
    return "full disk" if is_full else "error"


def explain(error: BaseException) -> str:
    text = str(error).strip()
    if kind_of(error) == "full disk":
        return f"{DISK_FULL} ({text}). Free some space, or choose another `--out`; `--plan` shows how much is needed."
    if isinstance(error, RlqualError):
        return text
    first_line = text.partition("\n")[0]
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return (
            f"out of memory ({first_line.partition('. Of the allocated')[0] or type(error).__name__}). "
            "Lower training.micro_batch or sampling.max_new_tokens, or use model.lora, or workers.sharding: fsdp2."
        )
    frame = traceback.extract_tb(error.__traceback__)[-1:]
    where = "".join(f" in {Path(entry.filename).name}, line {entry.lineno}" for entry in frame)
    return f"{type(error).__name__}{where}: {first_line.rstrip('.')}. The traceback is in {OUTPUT}."
