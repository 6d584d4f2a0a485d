import pickle

import pytest

from rlqual.faults.bench import Bench
from rlqual.faults.catalogue import catalogue
from tests.support.runs import shared_launcher
from tests.support.shared import made_once


class SharedBench(Bench):
    """Each entry and each healthy twin runs once, however many tests and processes look at it."""

    def _run(self, entry, out, parts):
        def fill(folder):
            (folder / "run.pickle").write_bytes(pickle.dumps(Bench._run(self, entry, folder / "run", parts)))

        name = f"entry-{entry.id}" if parts else f"twin-{entry.recipe}"
        return pickle.loads((made_once(name, fill) / "run.pickle").read_bytes())


@pytest.fixture(scope="session")
def trial(tmp_path_factory):
    """By id."""
    bench = SharedBench(tmp_path_factory.mktemp("catalogue"), shared_launcher())
    return lambda name: bench.trial(catalogue()[name])
