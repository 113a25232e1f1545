"""The contenders of the decoding benchmarks: which model each one runs, and with which options."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from megawatt.harness import models
from megawatt.harness.quantized_models import build_in_int4
from megawatt.runtime.backends import use_backend

Build = Callable[[models.Architecture, str], Any]


class DecodeContender(NamedTuple):
    name: str
    options: Mapping[str, Any] = {}  # passed to generate
    precision: str | None = None
    backend: str | None = None
    build: Build | None = None  # a model of its own, in place of the bf16 weights that the others share
    package: str = "transformers"
    inductor_options: Mapping[str, Any] | None = None  # it is compiled if there are any
    compared_with: str | None = None  # another contender

    def backend_context(self) -> contextlib.AbstractContextManager[None]:
        return use_backend(self.backend, ops="decode") if self.backend else contextlib.nullcontext()


def _with_adapters(architecture: models.Architecture, device: str) -> Any:
    """Returns a model with PEFT's rank-16 adapters on every linear layer but the head. B is random, as if trained."""
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    with torch.device(device):
        return peft.get_peft_model(architecture.build(device), config).eval()


def _with_merged_adapters(architecture: models.Architecture, device: str) -> Any:
    return _with_adapters(architecture, device).merge_and_unload()


STOCK, OURS = DecodeContender("stock"), DecodeContender("megawatt")
TOP_P = DecodeContender("megawatt, top-p", {"do_sample": True, "top_p": 0.9, "top_k": 0})
INT8 = DecodeContender("megawatt, int8", precision="int8")
GRAPH_ENGINE = DecodeContender("megawatt, graph engine", backend="triton")
MERGED = DecodeContender("megawatt, merged adapters", build=_with_merged_adapters, package="peft")
ADAPTERS = DecodeContender("megawatt, adapters", build=_with_adapters, package="peft", compared_with=MERGED.name)
NF4 = DecodeContender(
    "megawatt, NF4", build=models.Architecture.build_in_nf4, package="bitsandbytes", compared_with=OURS.name
)
INT4 = DecodeContender("megawatt, int4", build=build_in_int4, package="compressed_tensors", compared_with=OURS.name)
COMPILED = DecodeContender("torch.compile", inductor_options={"triton.cudagraphs": True})
# With this option Inductor turns a one-row bmm into a reduction, which reads the chosen experts without copying them.
COMPILED_WITH_EXPERTS = COMPILED._replace(
    inductor_options={"triton.cudagraphs": True, "coordinate_descent_tuning": True}
)


def compiling_options(model: Any, length: int, inductor_options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with which generate runs each step as one compiled graph, over one static cache.

    The caller resets the cache between calls. A new one would have new addresses, for which CUDA graphs are recorded
    again. So they are for each length of a sliding window's layer, and such layers get a full cache instead.
    """
    library = models.transformers()
    cache = library.StaticCache(config=model.config, max_cache_len=length)
    cache.layers = [library.StaticLayer(length) if getattr(x, "is_sliding", False) else x for x in cache.layers]
    config = library.CompileConfig(fullgraph=True, mode=None, options=dict(inductor_options))
    return {"past_key_values": cache, "compile_config": config}
