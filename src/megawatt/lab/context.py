"""What every experiment uses: the GPU's roofline, inputs, and a way to check and time one variant."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megawatt.extend.cuda import CudaFunction
from megawatt.lab.figures import Point
from megawatt.measure.roofline import PUBLISHED, Roofline, measured, published
from megawatt.measure.timing import Run, time_side_by_side
from megawatt.runtime.backends import Unsupported, use_backend
from megawatt.runtime.cuda import why_no_nvrtc
from megawatt.runtime.device import is_hopper


class CannotRun(Exception):
    """Raised for a variant that cannot run here. The message becomes the point's verdict."""


def force_our_kernel(op: str, tensor: Tensor) -> AbstractContextManager[None]:
    """Forces megawatt's kernel for `op`, so that a vendor library's time is never shown as ours."""
    return use_backend("sm90" if is_hopper(tensor) else "triton", ops=op)


def gpu_time_ms(run: Run) -> float:
    return time_side_by_side({"": run}, rounds=2, round_ms=8.0)[""].ms


def wall_time_ms(run: Callable[[], Any], calls: int = 20) -> float:
    """Returns the wall-clock time per call of back-to-back calls, host time included. It waits for JAX too."""

    def batch() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        getattr(result, "block_until_ready", torch.cuda.synchronize)()
        return 1e3 * (time.perf_counter() - start) / calls

    return sorted(batch() for _ in range(3))[1]


class Lab:
    """The context of an experiment. Without a GPU, it predicts for the full sizes and checks results at small ones."""

    def __init__(self) -> None:
        self.has_gpu = torch.cuda.is_available()
        self.device = "cuda" if self.has_gpu else "cpu"
        self.gpu_name = torch.cuda.get_device_name() if self.has_gpu else None
        self.roofline = self._current_roofline() if self.has_gpu else published()

    def size(self, full: int, small: int) -> int:
        return full if self.has_gpu else small

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def ms(self, *, flops: float = 0, moved: float = 0, unit: str = "bf16") -> float:
        return self.roofline.floor_ms(flops, moved, unit)

    def point(
        self,
        series: str,
        x: float | None,
        predicted_ms: float,
        run: Callable[[], Any],
        expected: Tensor,
        *,
        tolerance: float = 1e-4,
        view: Callable[[Any], Tensor] = lambda result: result,
        timer: Callable[[Run], float] = gpu_time_ms,
        to_unit: Callable[[float], float] = lambda ms: ms,
    ) -> Point:
        """Checks `view(run())` against `expected`, and times `run` if they agree. `to_unit` converts from ms."""
        point = Point(series, x, _rounded(to_unit(predicted_ms)))
        try:
            error = torch.linalg.vector_norm(view(run()).float() - expected.float())
            point.verdict = "right" if error <= tolerance * torch.linalg.vector_norm(expected.float()) else "WRONG"
            if self.has_gpu and not point.is_wrong:
                point.measured = _rounded(to_unit(timer(run)))
        except torch.OutOfMemoryError:
            point.verdict = "out of memory"
        except (CannotRun, Unsupported) as reason:
            point.verdict = str(reason)
        return point

    def launch(self, function: CudaFunction, *arguments: Any, **constants: int) -> None:
        """Launches a CUDA C++ kernel. Without a GPU it only compiles the kernel, and raises CannotRun."""
        if (reason := why_no_nvrtc(torch.empty(0, device="meta"))) is not None:
            raise CannotRun(reason)
        if not self.has_gpu:
            function.build("sm_90", torch.float32, **constants)
            raise CannotRun("builds; running it needs a GPU")
        function(*arguments, **constants)

    def need_gpu(self) -> None:
        if not self.has_gpu:
            raise CannotRun("needs a GPU")

    def _current_roofline(self) -> Roofline:
        """Returns this GPU's roofline from its data sheet, or a measured one if PUBLISHED lacks the GPU."""
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        for name, roofline in PUBLISHED.items():
            same_board = (
                roofline.processors == properties.multi_processor_count
                and abs(properties.total_memory / 2**30 - roofline.gib) < 5
            )
            if name in properties.name and same_board:
                return roofline
        return measured(torch.cuda.current_device())


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
