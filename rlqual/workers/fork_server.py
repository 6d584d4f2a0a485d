"""A supervisor that imports torch and transformers once, and forks each worker. It starts no thread itself."""

import multiprocessing
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from rlqual.watchdog import on_death
from rlqual.workers import worker
from rlqual.workers.supervisor import PEER_GRACE_SECONDS, Assignment, Failure, describe_exit, root_cause, supervising


def main() -> None:
    with supervising() as (driver, _scratch):
        driver.recv()
        worker.preload("peft")
        while True:
            driver.send(_run(driver.recv(), driver))


def _run(assignment: Assignment, driver: Connection) -> Failure | None:
    forks = [_Fork(assignment, rank, driver) for rank in range(assignment.job.arm.workers.count)]
    pending = list(forks)
    failures: list[Failure] = []
    try:
        while pending and all(failure.secondary for failure in failures):
            ready = wait([driver, *(fork.answer for fork in pending)], PEER_GRACE_SECONDS if failures else 0.5)
            if driver in ready:
                raise EOFError
            ended = [fork for fork in pending if fork.answer in ready or fork.has_exited()]
            if failures and not ended:
                break
            pending = [fork for fork in pending if fork not in ended]
            failures += filter(None, (fork.result() for fork in ended))
    finally:
        for fork in forks:
            fork.kill()
    return root_cause(failures)


class _Fork:
    def __init__(self, assignment: Assignment, rank: int, driver: Connection) -> None:
        self.rank = rank
        self.status: int | None = None
        self.answer, theirs = multiprocessing.Pipe(duplex=False)
        server = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            driver.close()
            _work(assignment, rank, theirs, server)
        theirs.close()

    def has_exited(self, options: int = os.WNOHANG) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, options)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def result(self) -> Failure | None:
        with suppress(EOFError):
            if self.answer.poll():
                answer: Failure | None = self.answer.recv()
                return answer
        self.kill()
        return Failure(f"worker {self.rank} died: its process {describe_exit(self.status or 0)}.")

    def kill(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.has_exited(0)
        self.answer.close()


def _work(assignment: Assignment, rank: int, answer: Connection, server: int) -> NoReturn:
    def train() -> None:
        import numpy
        import torch

        os.environ.clear()
        os.environ.update(assignment.environment)
        worker.move_in(assignment, f"worker-{rank}")
        # Forks would share the server's random state, and so hide a missing seed.
        numpy.random.seed()
        torch.seed()
        device = "cpu" if assignment.device == "cpu" else f"cuda:{rank}"
        worker.use_threads(assignment.threads, device)
        worker.train(assignment.job, rank, device, lambda: worker.local_store(assignment))

    try:
        os.setpgid(0, 0)
        watcher = on_death(server, lambda: os.killpg(0, signal.SIGKILL))
        answer.send(worker.attempt(f"worker {rank}", train))
        watcher.join()  # to leave now would break the connections of workers that have not finished
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
