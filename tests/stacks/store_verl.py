"""Packs what `RLQUAL_KEEP=FOLDER make test-verl` kept: python -m tests.stacks.store_verl FOLDER

Paths are made neutral and the probes are thinned, so the records' digests are taken again.
The receipts are left out.
"""

import json
import re
import sys
import tarfile
from pathlib import Path

from safetensors.numpy import load_file

from rlqual.evidence.codec import write_arrays
from rlqual.files import sha256_file
from tests.stacks.verl_jobs import HEALTHY
from tests.support.stored import ARCHIVES

LEFT_OUT = {*HEALTHY, "pins.json", "workers.log", "progress.log"} - {"plain"}  # for their size
ONE_PROBE_IN = 16
FOLDERS = re.compile(r"/(?:tmp|root|home|work)/[\w./-]*/")


def is_stored(path):
    job, first, *_ = *path.parts, ""
    return not LEFT_OUT & set(path.parts) and (job == "files" or first in ("run.json", "evidence"))


def thin(path):
    arrays = load_file(path)
    if "columns" not in arrays:
        return {name: array[::ONE_PROBE_IN] for name, array in arrays.items()}
    kept = arrays["columns"] % ONE_PROBE_IN == 0
    thinned = {name: array[:, kept] for name, array in arrays.items() if array.ndim == 2}
    return arrays | thinned | {"columns": arrays["columns"][kept] // ONE_PROBE_IN}


def store(kept):
    files = [path for path in kept.rglob("*") if path.is_file() and is_stored(path.relative_to(kept))]
    for path in (path for path in files if path.suffix in (".json", ".log")):
        path.write_text(FOLDERS.sub("/job/", path.read_text()))
    for path in (path for path in files if path.name.startswith(("probes-", "passes-", "row-gradients-"))):
        write_arrays(path, thin(path))
    for path in (path for path in files if path.name == "done.json"):
        done = json.loads(path.read_text())
        path.write_text(json.dumps(done | {"files": {name: sha256_file(path.parent / name) for name in done["files"]}}))
    with tarfile.open(ARCHIVES / "verl.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(files, key=lambda path: path.parts[::-1]):  # like files together pack best
            archive.add(path, path.relative_to(kept))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
