"""Where actors come from: a private Ray on this machine, or a cluster that is already running."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlqual.errors import RlqualError
from rlqual.evidence.layout import REPLAY, WorkerFolder
from rlqual.recipe.schema import Arm, Workers
from rlqual.replay import SMALL_MODEL
from rlqual.trainer.job import Job
from rlqual.workers import bundle
from rlqual.workers.ray_actors import Worker
from rlqual.workers.resources import process_count
from rlqual.workers.supervisor import POLL_SECONDS, Assignment, RaySettings

Crew = tuple[Assignment, list[Any]]  # the trainers by rank, then their samplers

_Actor: Any = ray.remote(num_cpus=0, max_restarts=0)(Worker)
_OTHER_NODE_SECONDS = 10.0
_MOST_THREADS = 8  # on a cluster, where CPUs are reserved
# Ray has no option against them. They poll, and each wake stalls all of torch's threads on a small machine.
_UNUSED_SERVICES = {"monitor.py", "log_monitor.py", "dashboard.py"}


class Embedded:
    def __init__(self, settings: RaySettings, scratch: Path) -> None:
        # Ray asks the cloud providers' metadata services who they are, unless HOME holds this file.
        home = scratch / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        real_home = str(Path.home())
        os.environ["HOME"] = str(home)
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=0,  # actors reserve nothing: the Ray is theirs alone
            num_gpus=0,
            object_store_memory=256 * 2**20,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": real_home, "OMP_NUM_THREADS": "1"}},
            _temp_dir=str(scratch / "ray"),
        )
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if _UNUSED_SERVICES & {Path(word).name for word in child.cmdline()}:
                    child.kill()
        self._expected = list(settings.expected)
        self._waiting: list[Any] = []
        self._is_lent = False  # the next phase's first actor, to a replay
        self._start_ahead(phases=1)

    def _start_ahead(self, phases: int) -> None:
        while len(self._waiting) + self._is_lent < sum(self._expected[:phases]):
            self._waiting.append(_Actor.remote())

    def look_ahead(self, job: Job) -> None:
        """Importing torch takes longer than a small phase. A larger one keeps its cores and memory until it ends."""
        evidence = WorkerFolder.of(job.phase_folder, 0)
        computed = evidence.record("update", job.last_update) if job.phase == "split" else evidence.record("heldout")
        if (job.declared.model.trainable_parameters or 0) < SMALL_MODEL:
            self._start_ahead(phases=2 if process_count(job.arm) == 1 else 1)
        elif job.phase == REPLAY or computed.exists():
            self._start_ahead(phases=1)

    @contextmanager
    def crew(self, assignment: Assignment) -> Iterator[Crew]:
        count = process_count(assignment.job.arm)
        actors = [self._waiting.pop(0) if self._waiting else _Actor.remote() for _ in range(count)]
        is_replay = assignment.job.phase == REPLAY
        self._expected = self._expected if is_replay else self._expected[1:]
        self._is_lent = is_replay and bool(self._expected) and assignment.device == "cpu"  # a GPU must be let go of
        try:
            yield assignment, actors
        finally:
            dismiss(actors)

    def take_back(self, actors: list[Any]) -> None:
        """After a job that went well. A replay runs none of the user's code, so its actor is as good as new."""
        if self._is_lent:
            self._waiting.insert(0, actors.pop())


class Cluster:
    def __init__(self, settings: RaySettings, scratch: Path, check_driver: Callable[[], None]) -> None:
        code = bundle.pack(scratch / "code", settings.rewards)
        ray.init(address=settings.address, log_to_driver=False, runtime_env={"working_dir": str(code)})
        self._check_driver = check_driver
        self._last_nodes: set[str] = set()
        self._shares: dict[Workers, tuple[str, int]] = {}

    def try_reserving(self, arm: Arm) -> None:
        remove_placement_group(self._reserve(arm, *self._share(arm), avoid=set()))

    @contextmanager
    def crew(self, assignment: Assignment) -> Iterator[Crew]:
        arm = assignment.job.arm
        device, threads = self._share(arm)
        group = self._reserve(arm, device, threads, self._last_nodes if assignment.job.phase == "resume" else set())
        self._last_nodes = set(placement_group_table(group)["bundles_to_node_id"].values())
        count, processes = arm.workers.count, process_count(arm)
        actors = [
            _Actor.options(
                num_gpus=count / processes if device == "cuda" else 0,  # a sampler shares its trainer's GPU
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index % count),
            ).remote()
            for index in range(processes)
        ]
        try:
            yield replace(assignment, device=device, threads=threads), actors
        finally:
            dismiss(actors)
            remove_placement_group(group)

    def _share(self, arm: Arm) -> tuple[str, int]:
        """An arm's device and threads. They are fixed at its first phase, though nodes may come and go."""
        if arm.workers not in self._shares:
            offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            cuda = arm.workers.device == "cuda" or (arm.workers.device == "auto" and any("GPU" in o for o in offers))
            cores = [
                offer["CPU"] // (offer["GPU"] if cuda else arm.workers.count)
                for offer in offers
                if "CPU" in offer and (not cuda or "GPU" in offer)
            ]
            threads = max(1, min(int(min(cores, default=1)), _MOST_THREADS))
            self._shares[arm.workers] = "cuda" if cuda else "cpu", threads
        return self._shares[arm.workers]

    def _reserve(self, arm: Arm, device: str, threads: int, avoid: set[str]) -> Any:
        workers = arm.workers
        bundle = {"CPU": float(threads)} | ({"GPU": 1.0} if device == "cuda" else {})
        others = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in avoid]
        room = sum(min(offer.get(name, 0) // need for name, need in bundle.items()) for offer in others)
        if avoid and room >= workers.count:  # a real restart often lands elsewhere, so a rehearsal should
            elsewhere = [{"ray.io/node-id": f"!in({','.join(sorted(avoid))})"}] * workers.count
            group = placement_group([bundle] * workers.count, bundle_label_selector=elsewhere)
            if self._granted(group, min(_OTHER_NODE_SECONDS, workers.wait_seconds)):
                return group
        group = placement_group([bundle] * workers.count)
        if self._granted(group, workers.wait_seconds):
            return group
        free, total = ray.available_resources(), ray.cluster_resources()
        needs = " and ".join(f"{need:g} {name}" for name, need in bundle.items())
        has = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in bundle)
        raise RlqualError(
            f"workers.address: the cluster at {workers.address} had no room for {workers.count} worker(s) with "
            f"{needs} each within workers.wait_seconds = {workers.wait_seconds:g} (free: {has}). "
            "Lower workers.count, add nodes, or wait longer."
        )

    def _granted(self, group: Any, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not group.wait(1):
            self._check_driver()
            if time.monotonic() >= deadline:
                remove_placement_group(group)
                return False
        return True


def dismiss(actors: list[Any]) -> None:
    """Kills the actors, and waits until Ray no longer reaches them."""
    for actor in actors:
        ray.kill(actor)
    deadline = time.monotonic() + 10
    for actor in actors:
        while time.monotonic() < deadline:
            try:
                ray.get(actor.__ray_ready__.remote(), timeout=1)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError:
                break
            time.sleep(POLL_SECONDS)
