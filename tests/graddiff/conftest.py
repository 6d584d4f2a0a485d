import pytest

from tests.graddiff.arms import train_arm


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return train_arm(tmp_path_factory.mktemp("base"), witness=True)
