"""`megawatt demo`: trains one model twice on the same text, stock and optimized."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megawatt.harness import models
from megawatt.harness.training import StepCost, Trainer, release_memory, step_cost
from megawatt.measure.resources import GIB
from megawatt.patch.explain import Explanation, explain
from megawatt.patch.optimize import optimize
from megawatt.patch.verify import without_dropout
from megawatt.runtime.backends import use_backend

# (batch size, sequence length), tried in turn until the stock model fits.
_GPU_BATCHES = ((4, 4096), (2, 4096), (1, 4096), (1, 2048), (1, 1024), (1, 512))


@dataclass
class DemoRun:
    losses: list[float]
    cost: StepCost | None  # on a GPU
    explanation: Explanation


@dataclass
class Demo:
    description: str
    stock: DemoRun
    optimized: DemoRun

    @property
    def losses_agree(self) -> bool:
        tolerance = 1e-3 if self.stock.cost is None else 2e-2  # fp32 on the CPU, bf16 on a GPU
        return all(
            abs(a - b) <= tolerance * abs(a) for a, b in zip(self.stock.losses, self.optimized.losses, strict=True)
        )


def run_demo(checkpoint: str | None, announce: Callable[[str], None]) -> Demo:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    name, load = _choose_model(checkpoint, device, dtype)
    steps = 6 if on_gpu else 3 if checkpoint is None else 1
    for batch_size, seq_len in _GPU_BATCHES if on_gpu else ((2, 48) if checkpoint is None else (1, 32),):
        announce(f"Training {name}, stock")
        try:
            model = load()
            seq_len = min(seq_len, getattr(model.config, "max_position_embeddings", None) or seq_len)
            batches = _batches(checkpoint, steps, batch_size, seq_len, device)
            stock = _train(model, batches)
            break
        except torch.OutOfMemoryError:
            pass
        finally:
            model = None
            release_memory()
    else:
        raise MemoryError(f"{name} does not fit this GPU for stock training, even with {seq_len} tokens")
    announce(f"Training {name}, optimized (the first step compiles the kernels)")
    with contextlib.nullcontext() if on_gpu else use_backend("triton"):
        optimized = _train(optimize(load()), batches)
    return Demo(
        f"{name}, {batch_size} x {seq_len} tokens per step, {str(dtype).removeprefix('torch.')}", stock, optimized
    )


def _choose_model(checkpoint: str | None, device: str, dtype: torch.dtype) -> tuple[str, Callable[[], Any]]:
    if checkpoint is not None:
        loader = models.transformers().AutoModelForCausalLM
        return checkpoint, lambda: loader.from_pretrained(checkpoint, dtype=dtype).to(device).train()
    if device == "cpu":
        name, shape = "a tiny Llama", models.TINY
    elif torch.cuda.mem_get_info()[0] > 20 * GIB:
        name, shape = "the Llama-3.2-1B shape", models.LLAMA_1B
    else:
        name, shape = "the SmolLM2-135M shape", models.SMOLLM2_135M
    return name, lambda: models.llama(shape, device, dtype)


def _batches(checkpoint: str | None, steps: int, batch_size: int, seq_len: int, device: str) -> Tensor:
    count = steps * batch_size * seq_len
    if checkpoint is not None:
        with contextlib.suppress(OSError, ValueError):  # a folder of weights may have no tokenizer
            tokenizer = models.transformers().AutoTokenizer.from_pretrained(checkpoint)
            tokens = tokenizer(models.library_source(8 * count).decode(errors="ignore"), verbose=False)["input_ids"]
            if len(tokens) >= count:
                return torch.tensor(tokens[:count], device=device).view(steps, batch_size, seq_len)
    return models.byte_batches(steps, batch_size, seq_len, device)


def _train(model: Any, batches: Tensor) -> DemoRun:
    batches = batches % model.get_input_embeddings().num_embeddings
    trainer = Trainer(model, 3e-5 if batches.is_cuda else 1e-3)
    # The two runs would draw different dropout masks.
    with without_dropout(model):
        losses = [float(trainer.step({"input_ids": tokens, "labels": tokens})) for tokens in batches]
        cost = step_cost(trainer, {"input_ids": batches[0], "labels": batches[0]}) if batches.is_cuda else None
    return DemoRun(losses, cost, explain(model))
