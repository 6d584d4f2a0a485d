"""The files of the user's own code that this process has loaded."""

import hashlib
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import rlqual
from rlqual.files import sha256_file

SOURCES = "sources-*.json"  # in the scratch folder


@dataclass(frozen=True)
class Sources:
    script: str | None  # None: it has no file, as under `python -c`
    sha256: dict[str, str]  # by absolute path

    @property
    def script_sha256(self) -> str:
        if self.script is None:
            return hashlib.sha256(repr(sys.orig_argv).encode()).hexdigest()
        return self.sha256[self.script]


def loaded_sources() -> Sources:
    """The script, and each module beside or below it or the working folder that is no installed package."""
    script = _file_of(sys.modules.get("__main__"))
    roots = [Path.cwd(), *([script.parent] if script else [])]
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), *rlqual.__path__]
    foreign = [Path(folder).resolve() for folder in installed]
    files = {_file_of(module) for name, module in list(sys.modules.items()) if name.partition(".")[0] != "rlqual"}
    own = [
        file
        for file in files
        if file
        and (file == script or (any(map(file.is_relative_to, roots)) and not any(map(file.is_relative_to, foreign))))
    ]
    return Sources(str(script) if script else None, {str(file): sha256_file(file) for file in sorted(own)})


def _file_of(module: object) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")  # not getattr, which wakes lazy modules
    return Path(name).resolve() if isinstance(name, str) and Path(name).is_file() else None
