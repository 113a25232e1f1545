"""The timer does not count a slow host as GPU time."""

import time

import pytest
import torch

from megawatt.measure.timing import time_side_by_side

pytestmark = pytest.mark.gpu
PAUSE_MS = 6


@pytest.mark.parametrize("synchronizes", [False, True])
def test_a_pause_between_launches_counts_only_after_a_sync(synchronizes):
    x = torch.zeros(8, device="cuda")

    def run():
        x.add_(1)
        if synchronizes:
            x.tolist()
        time.sleep(PAUSE_MS / 1e3)
        x.add_(1)

    timing = time_side_by_side({"": run})[""]
    assert timing.host_ms >= PAUSE_MS
    assert (timing.ms > PAUSE_MS / 4) == synchronizes
