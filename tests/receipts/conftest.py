import pytest

from rlqual.receipts import generate_keys


@pytest.fixture(autouse=True)
def _own_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    monkeypatch.delenv("RLQUAL_SIGNING_KEY", raising=False)
    monkeypatch.delenv("RLQUAL_KEY_PASSPHRASE", raising=False)


@pytest.fixture
def key(tmp_path):
    return generate_keys(tmp_path / "keys")
