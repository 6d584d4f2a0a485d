"""The releases of TRL that people still pin, each with a transformers that it runs on."""

import pytest

from tests.check.support import assert_trains_as_unobserved
from tests.check.test_losses import in_the_loss
from tests.stacks.support import check_in_stack, python_of

pytestmark = [pytest.mark.stack, pytest.mark.parametrize("release", ["0.19", "0.24", "0.29", "1.0"])]
SETTINGS = "config.update(report_to=[], beta=0.1, temperature=0.8, num_iterations=2)\n"


@pytest.mark.parametrize(
    "config", [{}, {"steps_per_generation": 1, "mask_truncated_completions": True, "max_completion_length": 16}]
)
def test_it_qualifies_and_ends_on_the_same_bytes(tmp_path, release, config):
    checked = check_in_stack(f"trl-{release}", tmp_path, SETTINGS, **config)
    checked.assert_healthy()
    assert checked.arm.declared.trainer.startswith(f"TRL {release}.")
    assert "untested" not in checked.notes
    assert_trains_as_unobserved(checked, tmp_path, python=python_of(f"trl-{release}"))


def test_a_loss_without_its_temperature_is_rejected(tmp_path, release):
    checked = check_in_stack(f"trl-{release}", tmp_path, SETTINGS + in_the_loss(temperature=1.0), quick=True)
    checked.assert_rejected("logprob-agreement", "temperature 1")
