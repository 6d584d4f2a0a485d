"""A test's time goes into the model's layers, and most behaviour shows with two."""

import json
import shutil

from rlqual.models.folders import locate
from tests.support.shared import made_once


def shallow_model(layers=2):
    """The folder of `tiny` with its first layers only."""

    def fill(folder):
        shutil.copytree(locate("tiny"), folder, dirs_exist_ok=True)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": layers}))

    return str(made_once(f"tiny-{layers}", fill))
