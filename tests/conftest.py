import os

import pytest

import tests.support.shared  # noqa: F401 (before xdist starts its workers)

# The models in tests are so small that more threads only cost time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True, scope="session")
def _own_configuration(tmp_path_factory):
    """No test reads or makes the user's signing key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("configuration")))
        patch.delenv("RLQUAL_SIGNING_KEY", raising=False)
        yield
