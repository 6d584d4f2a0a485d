"""The commit at which a branch stands on the hub. A repository is named as in the cache: `models--org--name`."""

import os
from contextlib import suppress
from pathlib import Path

from rlqual.guard.places import cache_home


def hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or cache_home() / "huggingface"
    return Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser().absolute()


def hub_name(repo: str) -> str:
    return repo.partition("--")[2].replace("--", "/")


def cached_commit(cache: Path, repo: str, branch: str) -> str | None:
    with suppress(OSError):
        return (cache / repo / "refs" / branch).read_text().strip()
    return None


def is_offline() -> bool:
    settings = (os.environ.get(name, "").upper() for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    return any(setting in ("1", "ON", "YES", "TRUE") for setting in settings)


def published_commit(repo: str, branch: str) -> str | None:
    if is_offline():
        return None
    with suppress(Exception):  # the hub's client raises its HTTP library's errors too
        from huggingface_hub import HfApi

        return HfApi().repo_info(hub_name(repo), revision=branch, repo_type=repo.partition("s--")[0], timeout=10).sha
    return None
