"""`rlqual check` puts this folder on PYTHONPATH, so every Python that the command starts runs this file first.

That Python may be another environment's, and an old one: rlqual is loaded from where this file lies.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _load(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [folder for folder in sys.path if folder != str(here)]
    if "RLQUAL_SESSION" in os.environ:
        try:
            if "rlqual" not in sys.modules:
                _load("rlqual", [str(here.parents[3])])
            importlib.import_module("rlqual.adapters.script.hooks").install()
        except Exception as error:  # Python would go on, and run the whole job unobserved
            print(f"rlqual cannot load in {sys.executable}, which must be 3.10 or later: {error!r}", file=sys.stderr)
            os._exit(1)
    _load("sitecustomize", sys.path)  # the one that this file hides


_start()
