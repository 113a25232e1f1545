"""The head and the loss of a causal language model, fused so that the model need not build its logits.

Three small pieces leave the model's own forward in charge. A wrapper around it notes the labels. The head, while
its weight is in place, computes the loss, and returns logits with no tokens in them. `loss_function` then hands
that loss back, and the wrapper swaps the empty logits for deferred ones.
"""

import importlib
import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt import ops
from megawatt.ops.loss.op import without_ignored
from megawatt.ops.precision import product_dtype
from megawatt.patch.base import (
    Findings,
    ForwardPatch,
    Mismatch,
    Patch,
    each_module,
    has_own_forward,
    is_plain,
    patch_of,
)
from megawatt.patch.logits import Recipe, deferred_logits, fingerprint_of
from megawatt.patch.patterns.loss_form import LossForm, loss_form
from megawatt.patch.trace import settings


class LiveCount:
    """The number of labels that count, sent to the host while the layers before the head are being queued.

    Reading it waits only until the GPU has begun this forward, so the GPU never idles for it.
    """

    def __init__(self, count: Tensor) -> None:
        self.count = count.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream(count.device).record_event()

    def __call__(self) -> int:
        self.arrived.synchronize()
        return int(self.count)


@dataclass
class Call:
    head: nn.Module
    form: LossForm
    targets: Tensor
    ignore_index: int
    live: LiveCount | None
    total: Tensor | None = None
    recipe: Recipe | None = None


class _Running(threading.local):
    call: Call | None = None


_running = _Running()


class HeadPatch(ForwardPatch):
    pattern = "head"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = _running.call
        if call is None or call.head is not self.module or call.total is not None or len(args) != 1:
            return self.stock(*args, **kwargs)
        hidden, weight, bias = args[0], self.module.weight, self.module.bias
        if not (is_plain(hidden) and is_plain(weight)) or hidden.shape[:-1] != call.targets.shape:
            return self.stock(hidden)
        assert isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))  # noqa: PT018
        x, targets = hidden, call.targets.to(hidden.device)
        if call.live is not None:
            x, targets = without_ignored(x, targets, call.ignore_index, call.live())
        scale, softcap = call.form.before_loss
        call.total = ops.linear_cross_entropy(
            x, weight, targets, bias=bias, logit_scale=scale, softcap=softcap, ignore_index=call.ignore_index,
            reduction="sum",
        )  # fmt: skip
        dtype = product_dtype(hidden)
        call.recipe = Recipe(hidden, weight, bias, call.form.before_output, dtype, fingerprint_of(weight, bias))
        # Tied to the loss, so that hooks on the head's output, FSDP's among them, fire before the loss's backward.
        return call.total.expand(*hidden.shape[:-2], 0, weight.shape[0]).to(dtype, copy=True)

    compiled = forward


class LossPatch(ForwardPatch):
    pattern = "loss"

    def __init__(self, model: Any) -> None:
        self.head_name = _head_name(model)
        super().__init__(model, site=getattr(model, self.head_name))
        self.stock_loss = model.loss_function
        if getattr(self.stock_loss, "__name__", None) != "ForCausalLMLoss" or "_loss_function" in vars(model):
            raise Mismatch("it has a loss function of its own")
        # Mixed precision in accelerate wraps the forward, and only casts what it returns.
        if has_own_forward(model) and "_original_forward" not in vars(model):
            raise Mismatch("its forward has been replaced")
        if (reason := _why_not_plain(self.site)) is not None:
            raise Mismatch(reason)
        self.settings = settings(model)
        self.form: LossForm | None = loss_form(model, self.head_name)
        self.labels_position = list(self.__signature__.parameters).index("labels")
        self.heads: list[HeadPatch] = []

    def install(self) -> None:
        super().install()
        vars(self.module)["_loss_function"] = _OurLoss(self)
        self._adopt(self.site)

    def remove(self) -> None:
        super().remove()
        if self._has_our_loss():
            del vars(self.module)["_loss_function"]
        for head in self.heads:
            head.remove()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_position] if len(args) > self.labels_position else kwargs.get("labels")
        call = self._prepare(labels, kwargs) if self.module.training and isinstance(labels, Tensor) else None
        if call is None:
            return self.stock(*args, **kwargs)
        outer, _running.call = _running.call, call
        try:
            output = self.stock(*args, **kwargs)
        finally:
            _running.call = outer
        if call.recipe is None:
            self.note_fallback("the head's weight was sharded or quantised, or its input did not match the labels")
            return output
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_with_deferred_logits)(output, call.recipe)
        return _with_deferred_logits(output, call.recipe)

    compiled = forward

    def loss_function(self, logits: Tensor, labels: Any, vocab_size: int, *args: Any, **kwargs: Any) -> Any:
        call = _running.call
        if call is None or call.total is None or logits.numel():
            return self.stock_loss(logits, labels, vocab_size, *args, **kwargs)
        count = args[0] if args else kwargs.get("num_items_in_batch")
        if count is None:
            count = (call.targets != call.ignore_index).sum()
        total = call.total + logits.sum()
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def _prepare(self, labels: Tensor, kwargs: dict[str, Any]) -> Call | None:
        compiling = torch.compiler.is_compiling()
        head = getattr(self.module, self.head_name)
        reason = _why_not_plain(head) if self._has_our_loss() else "the loss function has been replaced"
        if reason is not None:
            self.note_fallback(reason)
            return None
        if not compiling:
            self._adopt(head)
            self._retrace_if_stale()
        if self.form is None or (compiling and _wants_one_graph()):
            return None
        targets, ignore_index = kwargs.get("shift_labels"), kwargs.get("ignore_index", -100)
        if (targets is not None or ignore_index != -100) and not self.form.passes_options:
            return None
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        can_count = targets.is_cuda and not compiling and not torch.cuda.is_current_stream_capturing()
        live = LiveCount((targets != ignore_index).sum()) if can_count else None
        return Call(head, self.form, targets, ignore_index, live)

    def _has_our_loss(self) -> bool:
        found = getattr(self.module, "_loss_function", None)
        return isinstance(found, _OurLoss) and found.patch is self

    def _adopt(self, head: nn.Module) -> None:
        """The head may have been replaced, as by resize_token_embeddings."""
        if not any(patch.module is head for patch in self.heads):
            for patch in (*self.heads, patch_of(head, HeadPatch.pattern)):  # a copied head brings its own
                if patch is not None:
                    patch.remove()
            self.site, self.heads = head, [HeadPatch(head)]
            self.heads[0].ledger = self.ledger
            self.heads[0].install()

    def _retrace_if_stale(self) -> None:
        if (now := settings(self.module)) != self.settings:
            self.settings = now
            try:
                self.form = loss_form(self.module, self.head_name)
            except Mismatch as mismatch:
                self.form = None
                self.note_fallback(str(mismatch))


def _wants_one_graph() -> bool:
    """Under fullgraph=True. The deferred logits would end the graph, so the loss is left to the compiler."""
    tracer = importlib.import_module("torch._dynamo.symbolic_convert")
    return bool(getattr(getattr(tracer.tls, "current_tx", None), "one_graph", True))


_wants_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _OurLoss:
    """No bound method, whose owner torch.compile cannot tell."""

    def __init__(self, patch: LossPatch) -> None:
        self.patch = patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.patch.loss_function(*args, **kwargs)


def find(root: nn.Module) -> Findings:
    return each_module(root, "loss", _match)


def _match(module: nn.Module) -> Patch | None:
    from_transformers = hasattr(type(module), "loss_function") and hasattr(type(module), "generate")
    if not from_transformers or module.config.is_encoder_decoder:  # type: ignore[union-attr]
        return None
    return LossPatch(module)


def _head_name(model: Any) -> str:
    head = model.get_output_embeddings()
    for name, child in model.named_children():
        if child is head:
            return str(name)
    raise Mismatch("its head is not a direct child")


def _why_not_plain(head: nn.Module) -> str | None:
    if type(head).forward is not nn.Linear.forward or has_own_forward(head):
        return f"the head is not a plain Linear ({type(head).__module__}.{type(head).__name__})"
    hooks = (*head._forward_hooks.values(), *head._backward_hooks.values(), *head._backward_pre_hooks.values())
    if any(not getattr(hook, "__module__", "").startswith("torch.distributed") for hook in hooks):
        return "a hook on the head wants its logits"
    return None


def _with_deferred_logits(output: Any, recipe: Recipe) -> Any:
    if isinstance(output, tuple):
        # The loss comes first, and at most a router's loss lies between it and the logits.
        at = next(at for at, item in enumerate(output) if isinstance(item, Tensor) and item.ndim > 1)
        return *output[:at], deferred_logits(recipe, output[at].dtype), *output[at + 1 :]
    output["logits"] = deferred_logits(recipe, output["logits"].dtype)
    return output
