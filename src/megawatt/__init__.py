"""Fused GPU kernels that make the PyTorch model you already have faster, with one call."""

from megawatt import ops
from megawatt.runtime.backends import Unsupported, use_backend

__version__ = "0.1.0"
__all__ = ["Unsupported", "ops", "use_backend"]
