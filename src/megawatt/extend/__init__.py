"""The API for a custom op: a reference in PyTorch, and kernels in Triton or CUDA C++."""

from megawatt.extend.cuda import CudaFunction
from megawatt.extend.op import define, tuned
from megawatt.ops.spec import Case, Cost, normal, uniform

__all__ = ["Case", "Cost", "CudaFunction", "define", "normal", "tuned", "uniform"]
