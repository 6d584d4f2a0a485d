import importlib.util
from contextvars import ContextVar

import pytest

# GPU hosts may have the training core alone.
collect_ignore_glob = [] if importlib.util.find_spec("dagster") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _own_dagster_state(monkeypatch):
    """Dagster keeps the last instance and load context in globals, where they would outlive the test's storage."""
    monkeypatch.setattr("dagster._core.storage.defs_state.base._active_storages", ContextVar("storages", default=()))
    monkeypatch.setattr("dagster._core.definitions.definitions_load_context.DefinitionsLoadContext._instance", None)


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
