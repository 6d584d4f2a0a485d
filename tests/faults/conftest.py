import os
import pickle
from unittest import mock

import pytest

from rlqual.faults.bench import Bench
from rlqual.faults.catalogue import catalogue
from tests.check.support import OFFLINE, replaying_as, warm
from tests.support.runs import shared_launcher
from tests.support.shallow import shallow_model
from tests.support.shared import made_once

# What these show depends on the shipped model's draws, its depth or the number of prompts.
ONLY_AS_SHIPPED = {"one-flat-step", "bf16-logprob-gap", "groups-interleaved"}


class SharedBench(Bench):
    """Each entry and each healthy twin runs once, however many tests and processes look at it."""

    def __init__(self, out, size):
        super().__init__(out, shared_launcher())
        self._size = size

    def _load(self, overrides):
        if self._size == "small":
            overrides = {"model.name": shallow_model(), "training.prompts_per_update": 3} | overrides
        return super()._load(overrides)

    def _run(self, entry, out, parts):
        def fill(folder):
            (folder / "run.pickle").write_bytes(pickle.dumps(Bench._run(self, entry, folder / "run", parts)))

        name = f"entry-{entry.id}" if parts else f"twin-{entry.recipe}"
        return pickle.loads((made_once(f"{self._size}-{name}", fill) / "run.pickle").read_bytes())

    def _python(self, script):
        return warm(str(script))

    def _check(self, entry, out, *flags):
        def fill(folder):
            with mock.patch.dict(os.environ, OFFLINE), replaying_as(warm()):
                (folder / "run.pickle").write_bytes(pickle.dumps(Bench._check(self, entry, folder / "run", *flags)))

        return pickle.loads((made_once("".join(["job-", entry.id, *flags]), fill) / "run.pickle").read_bytes())


@pytest.fixture(scope="session")
def trial(tmp_path_factory):
    """By id, and on a shallower model with fewer prompts unless the size is "shipped"."""
    out = tmp_path_factory.mktemp("catalogue")

    def tried(name, size="small"):
        size = "shipped" if name in ONLY_AS_SHIPPED else size
        return SharedBench(out / size, size).trial(catalogue()[name])

    return tried
