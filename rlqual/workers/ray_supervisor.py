"""A supervisor that is Ray's driver. Ray's signal handlers, environment and fatal errors stay in this process."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray

from rlqual.errors import RlqualError
from rlqual.watchdog import on_death
from rlqual.workers.ray_actors import describe_loss
from rlqual.workers.ray_hosts import Cluster, Embedded
from rlqual.workers.supervisor import (
    PEER_GRACE_SECONDS,
    WAIT_SECONDS,
    Assignment,
    Failure,
    RaySettings,
    Reservation,
    abandon,
    root_cause,
    supervising,
)
from rlqual.workers.worker import explain, kind_of

_SHORTEST_JOIN_SECONDS = 20.0


def main() -> None:
    parent = os.getppid()
    with supervising() as (driver, scratch):
        settings: RaySettings = driver.recv()
        host: Embedded | Cluster | None = None

        def leave() -> None:
            if isinstance(host, Cluster):
                time.sleep(10)  # for the main thread to dismiss the actors
            abandon(scratch)

        on_death(parent, leave)  # Ray's own calls can block for many minutes
        try:
            host = _join(settings, scratch, driver) if settings.address else Embedded(settings, scratch)
        except Exception as error:
            reason = _unreachable(settings) if settings.address else "Ray did not start."
            said = " ".join(str(error).split())[:600]
            driver.send(Failure(f"{reason} Ray says: {said}", traceback.format_exc(), fatal=True))
            while True:
                driver.recv()
        try:
            while True:
                driver.send(_answer(host, driver.recv(), driver))
        finally:
            if settings.address:
                ray.shutdown()


def _join(settings: RaySettings, scratch: Path, driver: Connection) -> Cluster:
    def give_up() -> None:
        with suppress(OSError):
            driver.send(Failure(_unreachable(settings), fatal=True))
        abandon(None)

    limit = threading.Timer(min(max(settings.wait_seconds, _SHORTEST_JOIN_SECONDS), threading.TIMEOUT_MAX), give_up)
    limit.start()
    try:
        return Cluster(settings, scratch, lambda: _check(driver))
    finally:
        limit.cancel()


def _answer(host: Embedded | Cluster, request: Assignment | Reservation, driver: Connection) -> Failure | None:
    try:
        if isinstance(request, Assignment):
            return _run(host, request, driver)
        if isinstance(host, Cluster):
            host.try_reserving(request.arm)
    except RlqualError as error:
        return Failure(str(error))
    except ray.exceptions.RayError as error:
        return Failure(f"Ray failed: {explain(error)}", traceback.format_exc(), fatal=True, kind=kind_of(error))
    return None


def _run(host: Embedded | Cluster, assignment: Assignment, driver: Connection) -> Failure | None:
    count = assignment.job.arm.workers.count

    def while_waiting() -> None:
        _check(driver)
        if isinstance(host, Embedded):
            host.look_ahead(assignment.job)

    with host.crew(assignment) as (assignment, actors):
        roles = [("worker" if index < count else "sampler", index % count) for index in range(len(actors))]
        settling = {
            actor.settle.remote(assignment, role, rank): f"{role} {rank}"
            for actor, (role, rank) in zip(actors, roles, strict=True)
        }
        if failure := _await(settling, while_waiting):
            return failure
        meeting = ray.get(actors[0].open_store.remote()) if isinstance(host, Cluster) and count > 1 else None
        samplers = actors[count:] or [None] * count
        training = {
            actors[rank].train.remote(assignment, rank, meeting, samplers[rank]): f"worker {rank}"
            for rank in range(count)
        }
        if not (failure := _await(training, while_waiting)) and isinstance(host, Embedded):
            host.take_back(actors)
        return failure


def _await(calls: dict[Any, str], while_waiting: Callable[[], None]) -> Failure | None:
    failures: list[Failure] = []
    pending, give_up = list(calls), float("inf")
    while pending and all(failure.secondary for failure in failures) and time.monotonic() < give_up:
        while_waiting()
        ready, pending = ray.wait(pending, timeout=WAIT_SECONDS)
        for call in ready:
            try:
                failure = ray.get(call)
            except ray.exceptions.RayError as error:
                failure = Failure(f"{calls[call]} died: {describe_loss(error)}", str(error))
            if failure:
                failures.append(failure)
                give_up = min(give_up, time.monotonic() + PEER_GRACE_SECONDS)
    return root_cause(failures)


def _check(driver: Connection) -> None:
    """The driver sends nothing while it waits, so anything to read is its hanging up."""
    if driver.poll():
        raise EOFError


def _unreachable(settings: RaySettings) -> str:
    return (
        f"workers.address: could not join a Ray cluster at {settings.address}. "
        "Run rlqual on one of its nodes, with its versions of Ray and Python, and its RAY_AUTH_TOKEN if it has one."
    )


if __name__ == "__main__":
    main()
