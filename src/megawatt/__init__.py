"""Fused GPU kernels that make the PyTorch model you already have faster, with one call."""

from megawatt import compat, extend, nn, ops
from megawatt.patch.explain import explain
from megawatt.patch.integrations.diffusers.sampler import Sampler
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder
from megawatt.patch.integrations.transformers.mxfp4 import mxfp4_config
from megawatt.patch.optimize import optimize, restore
from megawatt.patch.verify import verify
from megawatt.profiler.profile import profile
from megawatt.profiler.report import Profile
from megawatt.runtime.backends import Unsupported, use_backend

__version__ = "0.1.0"
__all__ = [
    "Decoder",
    "Profile",
    "Sampler",
    "Unsupported",
    "compat",
    "explain",
    "extend",
    "mxfp4_config",
    "nn",
    "ops",
    "optimize",
    "profile",
    "restore",
    "use_backend",
    "verify",
]
