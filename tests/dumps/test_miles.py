import sys
from types import ModuleType

import numpy as np
import pytest

from rlqual.adapters.dumps.options import DumpOptions
from rlqual.adapters.dumps.run import read_dumps
from tests.dumps.imitations import audit, draw, write_rollout, write_run

MEASURED = {"groups": 3, "mixed": 2, "mixed_required": 1, "coverage": {"groups": {"compared": 3, "recorded": 3}}}


@pytest.mark.parametrize("tokens", [0, 9])
def test_routed_experts_do_not_keep_a_rollout_from_being_read(tmp_path, tokens):
    experts = np.ones((tokens, 2, 4), dtype=np.int32)
    write_rollout(tmp_path, 0, [sample | {"rollout_routed_experts": experts} for sample in draw(0)])
    assert audit(tmp_path)["mixed-reward-groups"].measured == MEASURED


def test_images_are_not_built(tmp_path, monkeypatch):
    class Image:
        """Pickles as Pillow's does."""

        __module__, __qualname__ = "PIL.Image", "Image"

        def __getstate__(self):
            return [{}, "RGB", (1, 1), None, b"\x01\x02\x03"]

        def __setstate__(self, state):
            pytest.fail("the image's own code ran")

    for name in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["PIL.Image"].Image = Image
    write_rollout(tmp_path, 0, [sample | {"multimodal_inputs": {"images": [Image()]}} for sample in draw(0)])
    assert audit(tmp_path)["mixed-reward-groups"].measured == MEASURED


def test_an_array_that_a_gate_needs_is_named(tmp_path):
    write_rollout(tmp_path, 0, [sample | {"tokens": np.array(sample["tokens"])} for sample in draw(0)])
    assert "`tokens` is a NumPy array" in audit(tmp_path)["all"].broke_off[0]


def test_the_advice_on_gradient_norms_works_in_miles(tmp_path):
    write_rollout(tmp_path, 0, draw(0))
    assert "--ci-test" in audit(tmp_path)["finite-gradients"].cause


def test_cispo_is_a_group_estimator(tmp_path):
    write_run(tmp_path, [0])
    assert audit(tmp_path, estimator="cispo")["advantage-replay"].status == "pass"


def test_a_folder_too_deep_to_read_is_named(tmp_path):
    write_rollout(tmp_path, 0, draw(0))
    write_rollout(tmp_path / "a/b/c/d/e/f", 1, draw(1))
    assert "f/rollout_data/ (too deep)" in read_dumps(tmp_path, DumpOptions()).arms[0].plan.declared.notes[-1]
