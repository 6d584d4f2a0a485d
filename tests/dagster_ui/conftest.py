import importlib.util

import pytest

# GPU hosts may have the training core alone.
collect_ignore_glob = [] if importlib.util.find_spec("dagster") else ["test_*.py"]


@pytest.fixture
def instance():
    import dagster as dg

    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        yield instance


@pytest.fixture
def lasting_instance():
    """On disk, as schedules and re-execution need."""
    import dagster as dg

    with dg.instance_for_test({"telemetry": {"enabled": False}}) as instance:
        yield instance
