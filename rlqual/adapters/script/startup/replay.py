"""Starts a replay in any environment's Python, with none of our hooks and none of the job's code.

Its argument is JSON: the keywords of `rlqual.replay.process.main`, and the import path, if it is not Python's own.
"""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

request = json.loads(sys.argv[1])
sys.path[:] = request.pop("import_path") or sys.path[1:]
if "rlqual" not in sys.modules:
    spec: Any = importlib.util.spec_from_file_location("rlqual", Path(__file__).parents[3] / "__init__.py")
    sys.modules["rlqual"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rlqual"])
importlib.import_module("rlqual.replay.process").main(**request)
