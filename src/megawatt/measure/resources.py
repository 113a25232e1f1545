"""Peak memory and energy on a CUDA GPU."""

import functools
import threading
import time
from collections.abc import Callable

import torch

from megawatt.measure.timing import Run
from megawatt.runtime import threads

GIB = 1 << 30
STEADY_STATE_SECONDS = 1.2  # a GPU that was idle draws more than its power limit at first

threads.bystanders.add(__name__)  # or the monitor's thread would stop the captures of the call that it measures


def peak_gib(run: Run) -> float:
    """Returns the peak memory of a call, beyond what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return (torch.cuda.max_memory_allocated() - before) / GIB


class PowerMonitor:
    """A context manager that measures the whole GPU's mean power.

    NVML's counter updates about ten times a second, so power is taken between the first and last updates seen.
    """

    def __init__(self, gpu: int | None = None) -> None:
        has_gpu = torch.cuda.is_available()
        self.read = _energy_counter(torch.cuda.current_device() if gpu is None else gpu) if has_gpu else None
        self._updates: list[tuple[float, float]] = []
        # On a thread, since one reading takes longer than many calls.
        self._poller, self._finished = threading.Thread(target=self._poll, daemon=True), threading.Event()

    def __enter__(self) -> "PowerMonitor":
        self._poller.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._poller.join()

    @property
    def watts(self) -> float | None:
        """Returns the mean power, or None if NVML has no energy counter or has not yet updated it twice."""
        if len(updates := self._updates) < 2:
            return None
        (first_time, first_joules), (last_time, last_joules) = updates[0], updates[-1]
        return (last_joules - first_joules) / (last_time - first_time)

    def _poll(self) -> None:
        if self.read is not None:
            last = self.read()
            while not self._finished.wait(0.002):
                if (now := self.read()) != last:
                    self._updates.append((time.perf_counter(), now))
                    last = now


def joules_per_call(run: Run, seconds: float = 0.3) -> float | None:
    """Returns the whole GPU's energy per call while the call repeats, or None if NVML has no energy counter."""
    if (power := PowerMonitor()).read is None:
        return None
    with power:
        calls, start, previous = 0, time.perf_counter(), torch.cuda.Event()
        while (elapsed := time.perf_counter() - start) < (seconds if power.watts is not None else 10 * seconds):
            for _ in range(max(int(0.005 * calls / elapsed), 1)):
                run()
                calls += 1
            previous.synchronize()  # one batch ahead: the GPU never idles, and the queue stays short
            previous = torch.cuda.current_stream().record_event()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
    return None if power.watts is None else power.watts * elapsed / calls


@functools.cache
def _energy_counter(index: int) -> Callable[[], float] | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return None
    return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3
