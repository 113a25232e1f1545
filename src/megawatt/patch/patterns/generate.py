"""The generate method of a causal language model of transformers."""

import inspect
from typing import Any

from torch import nn

from megawatt.patch.base import Findings, Mismatch, Patch, each_module
from megawatt.patch.decoding.reading import Reader
from megawatt.patch.decoding.request import request_of
from megawatt.patch.decoding.run import Run
from megawatt.runtime.backends import Unsupported, forced_backend
from megawatt.runtime.device import why_no_triton

# A model that has its own version of one of these wants more of a loop than ours does.
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")


class GeneratePatch(Patch):
    """What it cannot honour shows only in a call, which then goes to the stock loop."""

    pattern = "generate"
    reader: Reader | None = None

    def install(self) -> None:
        super().install()
        vars(self.module)["generate"] = self

    def remove(self) -> None:
        super().remove()
        self.reader = None
        if vars(self.module).get("generate") is self:
            del vars(self.module)["generate"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.enabled:
            try:
                options = self._by_name(args, kwargs)
                streamer = options.pop("streamer", None)
                with self.ledger:
                    run = self._start(options)
            except Mismatch as mismatch:
                if (forced := forced_backend("decode")) == "cuda":
                    raise Unsupported(f"decode cannot run on the {forced} backend: {mismatch}") from None
                self.note_fallback(f"the stock loop generated, since {mismatch}")
            else:
                with self.ledger:
                    return run.finish(streamer)
        return self._stock(*args, **kwargs)

    def _start(self, options: dict[str, Any]) -> Run:
        model: Any = self.module
        request = request_of(model, options)
        if forced_backend("decode") is None and (reason := why_no_triton(next(model.parameters()))) is not None:
            raise Mismatch(reason)
        for name in _LOOP_METHODS:
            if not _is_stock(getattr(model, name, None), name):
                raise Mismatch(f"the model has a {name} of its own")
        if self.reader is None or self.reader.int8 != (self.precision == "int8"):
            self.reader = Reader(model, self.precision == "int8")
        if (reading := self.reader.current()).is_hooked:
            raise Mismatch("a part is hooked or wrapped")
        return Run(reading, request)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.__signature__.parameters, args, strict=False)) if args else {}
        if named.keys() & kwargs.keys() or "kwargs" in named:
            raise Mismatch("its arguments did not fit")
        return named | kwargs

    @property
    def _stock(self) -> Any:
        return type(self.module).generate.__get__(self.module)  # type: ignore[attr-defined]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._stock)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reader": None}


def find(root: nn.Module) -> Findings:
    return each_module(root, "generate", _match)


def _match(module: Any) -> Patch | None:
    generates = _is_stock(getattr(type(module), "generate", None), "generate") and "generate" not in vars(module)
    return GeneratePatch(module) if generates and not module.config.is_encoder_decoder else None


def _is_stock(method: Any, name: str) -> bool:
    return getattr(method, "__qualname__", None) == f"GenerationMixin.{name}"
