import json
import time

import pytest
from huggingface_hub import constants, hf_api, snapshot_download

from rlqual.errors import InputError
from rlqual.models.folders import locate, weight_files
from tests.support.hub import REPOSITORY, serving

SHARDS = {f"pytorch_model-0000{n}-of-00002.safetensors": bytes([n]) for n in (1, 2)}
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
NEEDED = {"config.json": b"{}", "model.safetensors.index.json": INDEX, **SHARDS}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(NEEDED | {"LICENSE.txt": b"free", "original/params.json": b"[]", "other.safetensors": b"x"}) as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_ETAG_TIMEOUT": 1,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub


def weights(folder):
    return {file.name: file.read_bytes() for file in weight_files(folder)}


def test_the_shards_that_the_index_names_are_fetched(hub):
    folder = locate(REPOSITORY)
    assert weights(folder) == SHARDS
    assert not (folder / "other.safetensors").exists()


def test_offline_what_transformers_cached_is_enough(hub, monkeypatch):
    snapshot_download(REPOSITORY, allow_patterns=list(NEEDED))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights(locate(REPOSITORY)) == SHARDS


def test_a_silent_hub_gives_way_to_the_cache_or_is_named(hub):
    folder = locate(REPOSITORY)
    hub.silent, start = True, time.monotonic()
    assert locate(REPOSITORY) == folder
    with pytest.raises(InputError, match=r"did not give it at revision `other`.*timed out"):
        locate(REPOSITORY, "other")
    assert time.monotonic() - start < 20
