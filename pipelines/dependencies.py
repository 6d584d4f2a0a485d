"""What a job would get today from outside its own files: packages, and commits on the hub.

Its Python need not be the one that runs rlqual. A repository is named as in the hub's cache: `models--org--name`.
"""

import ast
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path

from rlqual.guard.places import cache_home
from rlqual.receipts.keys import environment_without_key

_ASK = "import sys; print(ascii((sys.version.split()[0], sys.path[1:])))"


def ask_python(python: str) -> tuple[str, list[str]] | None:
    """Its version and its import path."""
    with suppress(OSError, ValueError, SyntaxError, IndexError, subprocess.SubprocessError):
        command, environment = [python, "-c", _ASK], environment_without_key() | {"PYTHONSAFEPATH": ""}
        answer = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL, text=True, timeout=60)
        version, path = ast.literal_eval(answer.splitlines()[-1])
        return version, path
    return None


def versions(path: Sequence[str], modules: Collection[str] | None = None) -> dict[str, str]:
    """Of all packages, or those that provide `modules`. importlib.metadata takes seconds to tell the latter."""
    found: dict[str, str] = {}
    for info in (info for folder in path for info in sorted(Path(folder).glob("*.*-info"))):
        name = re.sub(r"[-_.]+", "_", info.stem.partition("-")[0]).lower()
        if name not in found and (modules is None or name in modules or any(top in modules for top in _tops(info))):
            head = _head(info / "METADATA") or _head(info / "PKG-INFO")
            found[name] = "".join(re.findall(r"(?m)^Version: *(\S+)", head)[:1])
    return {name: version for name, version in sorted(found.items()) if name != "rlqual"}


def origins(path: Sequence[str], modules: Collection[str]) -> dict[str, Path]:
    """The source file that `import` would find for each."""
    finders = [FileFinder(folder, (SourceFileLoader, [".py"])) for folder in reversed(path)]
    specs = (finder.find_spec(name) for finder in finders for name in sorted(modules))
    return {spec.name: Path(spec.origin) for spec in specs if spec and spec.origin}


def _tops(info: Path) -> list[str]:
    return _head(info / "top_level.txt").split() or re.findall(r"(?m)^\w+(?=/|\.py,)", _head(info / "RECORD"))


def _head(file: Path) -> str:
    with suppress(OSError), file.open(errors="replace") as opened:
        return opened.read(8192)
    return ""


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
