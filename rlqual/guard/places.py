"""Whose a file or a stack frame is: the user's, an installed package's, or a cache's."""
# A job's words need be no valid paths, and its links must not be followed.
# ruff: noqa: PTH111

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import rlqual

_NEVER_THE_USERS = re.compile(r"^/(proc|sys|run|dev(?!/shm))/|/(site|dist)-packages/|\.(dist|egg)-info(/|$)|\.lock$")
_SYSTEM = ("/etc/", "/lib/", "/usr/lib", "/usr/share/", "/usr/local/lib/", "/usr/local/cuda", "/var/lib/")
_CACHE_VARIABLES = ("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRITON_CACHE_DIR")
# These two are often a whole scratch disk, with the user's data and checkpoints on it.
_CACHED_IN = {
    "HF_HOME": ("hub/", "datasets/", "modules/", "xet/", "assets/", "accelerate/", "token", "stored_tokens", "."),
    "HF_HUB_CACHE": ("version", "CACHEDIR", "."),
}
_CACHED = re.compile(r"/(\.git|\.cache|__pycache__|torchinductor_\w+|(models|datasets)--[^/]+)/|/cache-\w+\.arrow$")
HUB_FILE = re.compile(r"(?P<cache>.*)/(?P<repo>(?:models|datasets)--[^/]+)/(?P<part>snapshots|refs)/(?P<rest>.+)")
_GO_BETWEENS = {"os", "posixpath", "pathlib", "glob", "codecs", "gzip", "collections", "_collections_abc"}


@functools.lru_cache(maxsize=4096)  # asked at each look-up of a variable
def is_installed(path: str) -> bool:
    """Part of Python, of a package or of rlqual, or no file at all."""
    return bool(_NEVER_THE_USERS.search(path)) or path.startswith(_installation())


def is_cache(path: str) -> bool:
    """What libraries and the system keep for themselves."""
    here = f"{Path.cwd()}/"
    folders = [*_SYSTEM, os.path.expanduser("~/."), *(f"{os.getenv(name) or here}/" for name in _CACHE_VARIABLES)]
    folders += [f"{Path(home)}/{part}" for name in _CACHED_IN if (home := os.getenv(name)) for part in _CACHED_IN[name]]
    inside = path.removeprefix(here[:-1]) if path.startswith(here) else path
    return bool(_CACHED.search(inside)) or any(path.startswith(each) and not here.startswith(each) for each in folders)


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


@functools.cache
def _installation() -> tuple[str, ...]:
    package = Path(rlqual.__file__).parent
    folders = [Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("scripts")), package, *package.iterdir()]
    return tuple({f"{each}/" for folder in folders for each in (folder, folder.resolve())})


def caller(past: str = "") -> FrameType:
    """The nearest frame that is neither the guard's nor that of a thin wrapper in the standard library."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in (past, *_GO_BETWEENS) and not module.startswith("rlqual.guard."):
            break
        frame = frame.f_back
    return frame


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return frame.f_globals.get("__name__") == "__main__" if file.startswith("<") else not is_installed(file)


def user_is_on_stack() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame is not None
