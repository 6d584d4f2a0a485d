import pytest

from rlqual.evidence import read_run
from tests.support.runs import shared_run


@pytest.fixture(scope="package")
def qualified():
    return shared_run()


@pytest.fixture
def run(qualified):
    """Evidence to alter."""
    return read_run(qualified[0].path)


@pytest.fixture
def judgement(qualified):
    return qualified[1]
