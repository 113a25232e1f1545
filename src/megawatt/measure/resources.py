"""Memory and energy on a CUDA card."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from megawatt.measure.timing import Run

GIB = 1 << 30
SETTLED_SECONDS = 1.2  # a rested card draws more than its limit at first


def peak_gib(run: Run) -> float:
    """The most memory that a call holds beyond what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return (torch.cuda.max_memory_allocated() - before) / GIB


class PowerWatch:
    """The whole card's mean power while it is entered.

    NVML's counter moves about ten times a second, so power is taken between the first and last moves seen.
    """

    def __init__(self) -> None:
        self.read = _energy_counter(torch.cuda.current_device()) if torch.cuda.is_available() else None
        self._moves: list[tuple[float, float]] = []
        # On a thread, since one reading takes longer than many calls.
        self._watcher, self._finished = threading.Thread(target=self._watch, daemon=True), threading.Event()

    def __enter__(self) -> "PowerWatch":
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._watcher.join()

    @property
    def watts(self) -> float | None:
        """None if NVML does not tell, or has not had the time to."""
        if len(moves := self._moves) < 2:
            return None
        return (moves[-1][1] - moves[0][1]) / (moves[-1][0] - moves[0][0])

    def _watch(self) -> None:
        if self.read is not None:
            last = self.read()
            while not self._finished.wait(0.002):
                if (now := self.read()) != last:
                    self._moves.append((time.perf_counter(), now))
                    last = now


def joules_per_call(run: Run, seconds: float = 0.3) -> float | None:
    """The whole card's energy while it repeats the call, or None if NVML does not tell."""
    if (power := PowerWatch()).read is None:
        return None
    with power:
        calls, start, previous = 0, time.perf_counter(), torch.cuda.Event()
        while (elapsed := time.perf_counter() - start) < (seconds if power.watts is not None else 10 * seconds):
            for _ in range(max(int(0.005 * calls / elapsed), 1)):
                run()
                calls += 1
            previous.synchronize()  # one batch ahead: the card never idles, and the queue stays short
            previous = torch.cuda.current_stream().record_event()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
    return None if power.watts is None else power.watts * elapsed / calls


@functools.cache
def _energy_counter(index: int) -> Callable[[], float] | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        handle: Any = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return None
    return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3
