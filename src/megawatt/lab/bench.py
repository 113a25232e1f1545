"""What every experiment uses: the card's limits, inputs, and a way to check and time one variant."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megawatt.extend.cuda import CudaFunction
from megawatt.lab.figures import Point
from megawatt.measure.roofline import PUBLISHED, measured, published
from megawatt.measure.timing import Run, time_side_by_side
from megawatt.runtime.backends import Unsupported, use_backend
from megawatt.runtime.cuda import why_no_nvrtc
from megawatt.runtime.device import is_hopper


class CannotRun(Exception):
    """The message is the point's verdict."""


def own_kernel(op: str, beside: Tensor) -> AbstractContextManager[None]:
    """So that a vendor's time is never shown as ours."""
    return use_backend("sm90" if is_hopper(beside) else "triton", ops=op)


def on_card(run: Run) -> float:
    return time_side_by_side({"": run}, rounds=2, round_ms=8.0)[""].ms


def back_to_back(run: Callable[[], Any], calls: int = 20) -> float:
    """By the clock, so that the host's time counts. A result of JAX is waited for."""

    def batch() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        getattr(result, "block_until_ready", torch.cuda.synchronize)()
        return 1e3 * (time.perf_counter() - start) / calls

    return sorted(batch() for _ in range(3))[1]


class Lab:
    """Without a GPU, predictions are still for the full sizes, and results are checked at small ones."""

    def __init__(self) -> None:
        self.has_gpu = torch.cuda.is_available()
        self.device = "cuda" if self.has_gpu else "cpu"
        self.card = torch.cuda.get_device_name() if self.has_gpu else None
        self.sheet = self._own_sheet() if self.has_gpu else published()

    def size(self, full: int, small: int) -> int:
        return full if self.has_gpu else small

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def ms(self, *, flops: float = 0, moved: float = 0, unit: str = "bf16") -> float:
        return self.sheet.floor_ms(flops, moved, unit)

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
        timer: Callable[[Run], float] = on_card,
        shown: Callable[[float], float] = lambda ms: ms,
    ) -> Point:
        """Only a variant whose result, through `view`, is near `expected` is timed. `shown` changes the unit."""
        point = Point(series, x, _rounded(shown(predicted_ms)))
        try:
            error = torch.linalg.vector_norm(view(run()).float() - expected.float())
            point.verdict = "right" if error <= tolerance * torch.linalg.vector_norm(expected.float()) else "WRONG"
            if self.has_gpu and not point.is_wrong:
                point.measured = _rounded(shown(timer(run)))
        except torch.OutOfMemoryError:
            point.verdict = "out of memory"
        except (CannotRun, Unsupported) as reason:
            point.verdict = str(reason)
        return point

    def launch(self, function: CudaFunction, *arguments: Any, **constants: int) -> None:
        """Without a GPU it is only built."""
        if (reason := why_no_nvrtc(torch.empty(0, device="meta"))) is not None:
            raise CannotRun(reason)
        if not self.has_gpu:
            function.build("sm_90", torch.float32, **constants)
            raise CannotRun("builds; running it needs a GPU")
        function(*arguments, **constants)

    def need_gpu(self) -> None:
        if not self.has_gpu:
            raise CannotRun("needs a GPU")

    def _own_sheet(self) -> Any:
        """The textbook predicts from the data sheet. For a card without one here, its measured limits stand in."""
        facts = torch.cuda.get_device_properties(torch.cuda.current_device())
        for name, sheet in PUBLISHED.items():
            alike = sheet.processors == facts.multi_processor_count and abs(facts.total_memory / 2**30 - sheet.gib) < 5
            if name in facts.name and alike:
                return sheet
        return measured(torch.cuda.current_device())


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
