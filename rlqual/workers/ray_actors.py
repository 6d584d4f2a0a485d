"""A worker as a Ray actor. It is made before its job is known, and trains in one phase at most."""

import os
from dataclasses import dataclass
from typing import Any

import ray

from rlqual.errors import RlqualError
from rlqual.trainer.job import Job
from rlqual.workers import bundle, worker
from rlqual.workers.resources import given_gpu
from rlqual.workers.supervisor import Assignment, Failure


@dataclass(frozen=True)
class RemoteSampler:
    actor: Any

    def submit(self, request: Any) -> Any:
        return self.actor.generate.remote(request)

    def result(self, handle: Any) -> Any:
        try:
            return ray.get(handle)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayActorError as error:
            raise RlqualError(f"its sampler died: {describe_loss(error)}") from error


class Worker:
    """Trains one rank, or samples for one."""

    job: Job
    device: str

    def __init__(self) -> None:
        for name, value in worker.SETTINGS.items():
            os.environ.setdefault(name, value)
        worker.preload()
        self.store: Any = None
        self.sampler: Any = None

    def settle(self, assignment: Assignment, role: str, rank: int) -> Failure | None:
        def on_this_machine() -> None:
            worker.move_in(assignment, f"{role}-{rank}")
            self.job = assignment.job
            self.device = "cpu" if assignment.device == "cpu" else f"cuda:{rank}"
            worker.use_threads(assignment.threads, self.device)

        def on_a_cluster() -> None:
            self.job = bundle.arrive(assignment.job, ray.util.get_node_ip_address())
            self.device = "cpu" if assignment.device == "cpu" else given_gpu(ray.get_gpu_ids())
            if interface := worker.interface_of(ray.util.get_node_ip_address()):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            worker.use_threads(assignment.threads, self.device)

        return worker.attempt(f"{role} {rank}", on_a_cluster if assignment.job.arm.workers.address else on_this_machine)

    def open_store(self) -> tuple[str, int]:
        """Where the workers on a cluster meet. Rank 0 holds it."""
        host = ray.util.get_node_ip_address()
        self.store = _tcp_store(host, 0, self.job.arm.workers.count, is_master=True)
        return host, self.store.port

    def train(self, assignment: Assignment, rank: int, meeting: tuple[str, int] | None, sampler: Any) -> Failure | None:
        def store() -> Any:
            if meeting is None:
                return worker.local_store(assignment)
            return self.store or _tcp_store(*meeting, self.job.arm.workers.count)

        remote = RemoteSampler(sampler) if sampler else None
        return worker.attempt(f"worker {rank}", lambda: worker.train(self.job, rank, self.device, store, remote))

    def generate(self, request: Any) -> Any:
        from rlqual.trainer.sampler_service import SamplerService

        self.sampler = self.sampler or SamplerService(self.job, self.device)
        return self.sampler.submit(request)


def _tcp_store(host: str, port: int, size: int, is_master: bool = False) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(host, port, size, is_master=is_master, wait_for_workers=False)


def describe_loss(error: BaseException) -> str:
    """Ray's account of a lost actor, in one sentence."""
    text = str(error)
    if "running low on memory" in text:
        return "Ray killed it as its node ran out of memory. Lower training.micro_batch, or use a larger machine."
    if any(f"node {end}" in text for end in ("has died", "died", "was terminated")):
        return "its node left the cluster."
    if "creation task" in text or "runtime env" in text.lower().replace("_", " "):
        return f"it could not start ({text.strip().splitlines()[-1][:300]}). Every node needs rlqual's dependencies."
    return "its process was killed or crashed, as happens when memory runs out."
