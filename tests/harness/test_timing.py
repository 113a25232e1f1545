"""The timer's promise: a slow host is not counted as time on the card."""

import time

import pytest
import torch

from megawatt.measure.timing import time_side_by_side

pytestmark = pytest.mark.gpu
PAUSE_MS = 6


@pytest.mark.parametrize("waits_for_the_card", [False, True])
def test_a_pause_between_launches_counts_only_after_a_wait_for_the_card(waits_for_the_card):
    x = torch.zeros(8, device="cuda")

    def run():
        x.add_(1)
        if waits_for_the_card:
            x.tolist()
        time.sleep(PAUSE_MS / 1e3)
        x.add_(1)

    timing = time_side_by_side({"": run})[""]
    assert timing.host_ms >= PAUSE_MS
    assert (timing.ms > PAUSE_MS / 4) == waits_for_the_card
