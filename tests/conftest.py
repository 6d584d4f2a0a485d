import compileall
import os
from pathlib import Path

import pytest

import tests.support.shared  # noqa: F401 (before xdist starts its workers)

# The models in tests are so small that more threads only cost time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_sessionstart(session):
    """Tests start hundreds of Pythons. Where Python is set to write no bytecode, each would compile rlqual again."""
    if not hasattr(session.config, "workerinput"):
        for package in ("rlqual", "gates", "packets", "pipelines", "receipts"):
            compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)


@pytest.fixture(autouse=True, scope="session")
def _own_configuration(tmp_path_factory):
    """No test reads or makes the user's signing key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("configuration")))
        patch.delenv("RLQUAL_SIGNING_KEY", raising=False)
        yield
