"""One worker's way through a phase."""

from collections.abc import Callable

from rlqual.trainer.checkpoints import checkpoint_path
from rlqual.trainer.devices import computing_on
from rlqual.trainer.heldout import check_export, decode_heldout, evaluate
from rlqual.trainer.job import Job
from rlqual.trainer.lagged import RemoteSampler
from rlqual.trainer.team import Team
from rlqual.trainer.updates import run_update
from rlqual.trainer.worker import Worker


def run_phase(
    job: Job,
    *,
    rank: int = 0,
    device: str = "cpu",
    progress: Callable[[str], None] = lambda line: None,
    remote_sampler: RemoteSampler | None = None,
) -> None:
    """With several workers, the caller has initialised the process group."""
    with computing_on(device, deterministic=job.arm.training.deterministic) as place:
        progress("loading the model")
        worker = Worker(job, Team(rank, job.arm.workers.count), place, remote_sampler)
        _run(worker, progress)


def _run(worker: Worker, progress: Callable[[str], None]) -> None:
    phase, recorder = worker.job.phase, worker.recorder
    evaluating = phase == "continuous" and "convergence" in worker.arm.require
    if phase == "resume":
        progress("restoring the checkpoint")
        worker.parts.restore(worker, checkpoint_path(worker))
    recorder.ready(worker.updates_done, reference=worker.reference, settings=worker.settings(), state=worker.state)
    if evaluating:
        progress("sampling held-out rewards before training")
        recorder.evaluation("before", evaluate(worker))

    progress("training")
    while worker.updates_done < worker.last_update:
        progress(run_update(worker))

    if phase == "split":
        progress("saving the checkpoint")
        worker.parts.save(worker, checkpoint_path(worker))
        recorder.checkpoint_saved()
    else:
        progress("decoding held-out prompts")
        recorder.heldout(decode_heldout(worker))
    if phase == "resume":
        progress("exporting and reloading the model")
        check_export(worker)
    if evaluating:
        progress("sampling held-out rewards after training")
        recorder.evaluation("after", evaluate(worker))
    # A faulty resume may find no update left to run, which is for the gates to say.
    recorder.finish({"tokens_per_second": worker.tokens_trained / recorder.seconds} if recorder.seconds else None)
