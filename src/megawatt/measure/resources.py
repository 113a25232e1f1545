"""Memory and energy on a CUDA card."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from megawatt.measure.timing import Run

GIB = 1 << 30


def peak_gib(run: Run) -> float:
    """The most memory that a call holds beyond what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return (torch.cuda.max_memory_allocated() - before) / GIB


def joules_per_call(run: Run, seconds: float = 0.3) -> float | None:
    """The whole card's energy while it repeats the call, or None if NVML does not tell.

    The counter moves about ten times a second, so power is taken between the first and last moves seen.
    """
    read = _energy_counter(torch.cuda.current_device())
    if read is None:
        return None
    moves: list[tuple[float, float]] = []
    finished = threading.Event()

    def watch() -> None:
        # On a thread, since one reading takes longer than many calls.
        last = read()
        while not finished.wait(0.002):
            if (now := read()) != last:
                moves.append((time.perf_counter(), now))
                last = now

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    calls, start, previous = 0, time.perf_counter(), torch.cuda.Event()
    try:
        while (elapsed := time.perf_counter() - start) < seconds or (len(moves) < 2 and elapsed < 10 * seconds):
            for _ in range(max(int(0.005 * calls / elapsed), 1)):
                run()
                calls += 1
            previous.synchronize()  # one batch ahead: the card never idles, and the queue stays short
            previous = torch.cuda.current_stream().record_event()
    finally:
        finished.set()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    watcher.join()
    if len(moves) < 2:
        return None
    watts = (moves[-1][1] - moves[0][1]) / (moves[-1][0] - moves[0][0])
    return watts * elapsed / calls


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
