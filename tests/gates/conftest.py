import pytest

from rlqual.evidence import read_run
from tests.support.runs import ONE_ARM, run_tiny


@pytest.fixture(scope="session")
def healthy_folder(tmp_path_factory):
    folder, _ = run_tiny(tmp_path_factory.mktemp("healthy"), ONE_ARM, "training.prompts_per_update=2")
    return folder.path


@pytest.fixture
def arm(healthy_folder):
    """A real healthy run's evidence, read anew so that a test may change it."""
    return read_run(healthy_folder).arms[0]
