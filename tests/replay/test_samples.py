"""What replay reads off a sample's logits."""

import numpy as np
import pytest
import torch

from rlqual.evidence import Trajectory
from rlqual.evidence.declaration import DeclaredSampling
from rlqual.replay.samples import _replay


@pytest.mark.parametrize("seed", range(5))
def test_no_filter_reads_as_one_that_keeps_every_token(seed):
    torch.manual_seed(seed)
    logits, sample = 3 * torch.randn(40, 50), Trajectory.of([1], [7, *torch.randint(8, 50, (39,)).tolist()])
    quick, by_sorting = (
        _replay(logits, sample, DeclaredSampling(temperature=0.7, top_k=top_k, suppressed_tokens=[7]), 0.0)
        for top_k in (0, 50)
    )
    assert quick.in_support.tolist() == by_sorting.in_support.tolist() == [0] + [1] * 39
    for name in ("filtered_low", "filtered_high", "ranks"):
        np.testing.assert_allclose(getattr(quick, name), getattr(by_sorting, name), atol=1e-5)
