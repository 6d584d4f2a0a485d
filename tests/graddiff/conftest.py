import pytest

from tests.graddiff.arms import train_arm
from tests.support.shared import made_once


@pytest.fixture(scope="session")
def base():
    return made_once("graddiff", lambda folder: train_arm(folder, replay=True, updates=2))
