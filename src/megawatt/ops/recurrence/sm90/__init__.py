"""The Hopper kernels of the recurrence, in Gluon. They compute what the portable kernels of the same names do."""

from megawatt.ops.recurrence.sm90.gradients import chunk_gradients
from megawatt.ops.recurrence.sm90.scan import run_scan

__all__ = ["chunk_gradients", "run_scan"]
