import pytest

from rlqual.evidence import read_run
from tests.support.runs import run_tiny


@pytest.fixture(scope="package")
def qualified(tmp_path_factory):
    return run_tiny(tmp_path_factory.mktemp("qualified"))


@pytest.fixture
def run(qualified):
    """Evidence to alter."""
    return read_run(qualified[0].path)


@pytest.fixture
def judgement(qualified):
    return qualified[1]
