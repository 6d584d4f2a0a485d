"""The runs that releases wrote, unpacked once."""

import atexit
import functools
import tarfile
import tempfile
from pathlib import Path

ARCHIVES = Path(__file__).parents[1] / "stored"


@functools.cache
def unpacked(archive):
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as file:
        file.extractall(folder.name, filter="data")
    return Path(folder.name)


def stored_run(kind):
    """Its key, rlqual.pub, and its script lie beside it."""
    return unpacked("version-1-kinds") / kind
