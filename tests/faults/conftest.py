import functools

import pytest

from rlqual.faults.bench import Bench
from rlqual.faults.catalogue import catalogue
from tests.support.runs import shared_launcher


@pytest.fixture(scope="session")
def trial(tmp_path_factory):
    """By id. Each entry and each healthy twin runs once, however many tests look at it."""
    bench = Bench(tmp_path_factory.mktemp("catalogue"), shared_launcher())
    return functools.cache(lambda name: bench.trial(catalogue()[name]))
