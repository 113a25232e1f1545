"""The portable kernels of the recurrence."""

from megawatt.ops.recurrence.kernel.gradients import chunk_gradients
from megawatt.ops.recurrence.kernel.scan import run_scan

__all__ = ["chunk_gradients", "run_scan"]
