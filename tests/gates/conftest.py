import pytest

from rlqual.evidence import read_run
from tests.support.evidence import write_run


@pytest.fixture(scope="session")
def healthy_folder(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("healthy"))


@pytest.fixture
def arm(healthy_folder):
    """Read anew, so that a test may change it."""
    return read_run(healthy_folder).arms[0]
