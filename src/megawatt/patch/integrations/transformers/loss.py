"""The loss of a causal language model, fused with its head so that the model need not build its logits.

The model's own forward stays in charge. While it is given labels, its head returns deferred logits, and its
`loss_function` takes the fused path if nothing has read them on the way.
"""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.graph.origin import Stock, forwards_of
from megawatt.patch import floor
from megawatt.patch.base import Findings, ForwardPatch, Patch, each_module, has_own_forward, patch_of
from megawatt.patch.integrations import hooks
from megawatt.patch.integrations.transformers.head import HeadPatch, LossStep, this_thread, why_not_plain
from megawatt.patch.integrations.transformers.label_count import IGNORED, LabelCount
from megawatt.patch.integrations.trl.binding import Lease
from megawatt.patch.integrations.trl.heads import has_trl_forward
from megawatt.patch.logit_loss import fused_loss
from megawatt.patch.logits import DeferredLogits
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import is_capturing
from megawatt.runtime.private import compiles_one_graph
from megawatt.runtime.refusal import Refusal

_LINEAR = Stock.of(nn.Linear, "forward")


class LossPatch(ForwardPatch):
    pattern = "loss"
    trains_entropy = False  # whether the entropy from TRL's head had a gradient in the last backward
    logits_were_read = False  # in evaluation
    _lease: Lease | None = None

    def __init__(self, model: Any) -> None:
        self.head_name = _head_name(model)
        super().__init__(model, site=getattr(model, self.head_name))
        if "_loss_function" in vars(model) or _stock_loss(model).__name__ != "ForCausalLMLoss":
            raise Refusal("it has a loss function of its own")
        if has_own_forward(model) and not (hooks.has_mixed_precision_wrapper(model) or has_trl_forward(model)):
            raise Refusal("its forward has been replaced")
        if not any("loss_function" in forward.__code__.co_names for forward in forwards_of(type(model))):
            raise Refusal("its forward does not call loss_function")
        if (reason := why_not_plain(self.site)) is not None:
            raise Refusal(reason)
        names = list(self.__signature__.parameters)
        self.labels_position = names.index("labels") if "labels" in names else None
        self.heads: list[HeadPatch] = []
        self.floor = floor.Floor(self.site, replays=False)

    def install(self) -> None:
        super().install()
        vars(self.module)["_loss_function"] = _OurLoss(self)
        self._adopt(self.site)
        self._lease = Lease(self)

    def remove(self) -> None:
        super().remove()
        if self._has_our_loss():
            del vars(self.module)["_loss_function"]
        for head in self.heads:
            head.remove()
        if self._lease is not None:
            self._lease.release()
            self._lease = None

    def current_head(self) -> nn.Module | None:
        """Returns the head, or None while this patch is switched off or belongs to a copy that is not complete."""
        children = vars(self.module).get("_modules", {}) if vars(self).get("enabled") else {}
        head: nn.Module | None = children.get(self.head_name) if children else None
        return head

    def note_head_ran(self) -> None:
        """Notes that our op ran in the place of TRL's head, on the model's current head."""
        self.note_outcome(None)
        if (head := self.current_head()) is not None and head is not self.site and why_not_plain(head) is None:
            self._adopt(head)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        at = self.labels_position
        labels = args[at] if at is not None and len(args) > at else kwargs.get("labels")
        if not isinstance(labels, Tensor) or kwargs.get("fused_lm_head"):
            return self.stock(*args, **kwargs)
        if self._evaluates() and (reason := self._why_evaluation_builds_logits(labels)) is not None:
            self.note_fallback(f"in evaluation, {reason}")
            return self.stock(*args, **kwargs)
        begin, end = self._begin, self._end
        if torch.compiler.is_compiling():
            begin, end = torch.compiler.disable(begin), torch.compiler.disable(end)
        outer = begin(labels, kwargs.get("shift_labels"))
        try:
            return self.stock(*args, **kwargs)
        finally:
            end(outer)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Runs under torch.compile. Deferred logits would break the graph, so fullgraph=True gets the stock loss."""
        return (self.stock if compiles_one_graph() else self.forward)(*args, **kwargs)

    def fused_loss(
        self,
        logits: DeferredLogits,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORED,
        shift_labels: Any = None,
        **_: Any,
    ) -> Tensor | None:
        """Returns the fused loss for the arguments of ForCausalLMLoss, or None if the stock one must run."""
        step, is_shifted = this_thread.step, shift_labels is not None
        given = shift_labels if is_shifted else labels
        if step is None or logits.head is not step.head or (*given.shape, vocab_size) != logits.shape:
            return None
        targets = given if is_shifted else F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = targets.to(logits.device)
        live = None if step.live is None else step.live.of(given, is_shifted, ignore_index)
        with self.backend_log:
            total = fused_loss(logits, targets, live, step.on_read is None, ignore_index=ignore_index, reduction="sum")
        if total is None:
            return None
        step.is_fused = True
        count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total.float() / (count.to(total.device) if isinstance(count, Tensor) else count)

    def _evaluates(self) -> bool:
        return not (self.module.training and torch.is_grad_enabled())

    def _why_evaluation_builds_logits(self, labels: Tensor) -> str | None:
        """Returns why deferred logits would cost more than stock's. With no backward, they have less to save."""
        if torch.compiler.is_compiling() or is_capturing(labels):
            return "a compiled or captured forward builds its logits"
        if self.logits_were_read:
            return "the logits have been read, and deferring them again would repeat their GEMM"
        layer = getattr(self.module, self.head_name)
        copies = 1 + bool(layer._forward_hooks)  # a sharded head is cloned too
        # A model in training mode holds that copy in each of its steps anyway.
        if not self.module.training and labels.numel() < copies * getattr(layer, "in_features", 0):
            return "the logits of so few tokens are smaller than the copy of the head that deferring them keeps"
        return None

    def _note_read(self) -> None:
        self.logits_were_read = True

    def _begin(self, labels: Tensor, shift_labels: Any) -> LossStep | None:
        """Starts a step in this thread, and returns the step that was running."""
        layer, outer, step = getattr(self.module, self.head_name), this_thread.step, None
        reason = why_not_plain(layer) if self._has_our_loss() else "the loss function has been replaced"
        reason = reason or _stock_of(getattr(self.module, "loss_type", None)).why_rebound() or _LINEAR.why_rebound()
        if reason is None and forced_backend("linear_cross_entropy") is None:
            reason = why_no_triton(layer.weight) if not layer.weight.is_meta else None
        if reason is not None:
            self.note_fallback(reason)
        elif self.why_never is None:
            self._adopt(layer)
            given = shift_labels if isinstance(shift_labels, Tensor) else labels
            is_small = self.floor.is_small(given[..., None])
            can_count = given.is_cuda and not (is_small or is_capturing(given) or given.is_inference())
            self.heads[0].steps += 1
            live = LabelCount(given, given is not labels) if can_count else None
            on_read = self._note_read if self._evaluates() else None
            step = LossStep(self.heads[0], live, BackendLog.count() if is_small else None, on_read)
        this_thread.step = step
        return outer

    def _end(self, outer: LossStep | None) -> None:
        step, this_thread.step = this_thread.step, outer
        if step is None:
            return
        step.patch.steps -= 1
        if step.head is not None:
            step.head.keep_copies()
        if step.is_fused:
            self.note_outcome(None)
        elif step.ops_before == BackendLog.count():
            self.note_fallback(floor.REASON)
        elif step.head is None or self.has_run or sys.exception() is not None:
            self.note_fallback("the logits were read before the loss, or the head's weight was sharded or quantised")
        else:
            for patch in (self, step.patch):
                patch.note_outcome("its forward does more with the logits than scale and cap them")

    def _has_our_loss(self) -> bool:
        found = getattr(self.module, "_loss_function", None)
        return isinstance(found, _OurLoss) and found.patch is self

    def _adopt(self, head: nn.Module) -> None:
        """Patches the model's current head, which may have been replaced, as by resize_token_embeddings."""
        if not any(patch.module is head for patch in self.heads):
            for patch in (*self.heads, patch_of(head, HeadPatch.pattern)):  # a copied head brings its own
                if patch is not None:
                    patch.remove()
            self.site, self.heads = head, [HeadPatch(head)]
            self.heads[0].install()


class _OurLoss:
    """The model's `loss_function`. It is not a bound method, since torch.compile cannot tell the owner of one."""

    def __init__(self, patch: LossPatch) -> None:
        self.patch = patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.patch.heads[0].steps:
            return _stock_loss(self.patch.module)(*args, **kwargs)
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        is_deferred = type(args[0] if args else kwargs.get("logits")) is DeferredLogits
        loss = self.patch.fused_loss(*args, **kwargs) if is_deferred else None
        return _stock_loss(self.patch.module)(*args, **kwargs) if loss is None else loss


def find(root: nn.Module) -> Findings:
    return each_module(root, "loss", _match)


def _match(module: nn.Module) -> Patch | None:
    from_transformers = hasattr(type(module), "loss_function") and hasattr(type(module), "generate")
    if not from_transformers or module.config.is_encoder_decoder:  # type: ignore[union-attr]
        return None
    return LossPatch(module)


def _stock_loss(model: Any) -> Any:
    return _loss_of_type(getattr(model, "loss_type", None))


def _loss_of_type(loss_type: str | None) -> Any:
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING[loss_type if loss_type in LOSS_MAPPING else "ForCausalLM"]


@functools.cache
def _stock_of(loss_type: str | None) -> Stock:
    return Stock("ForCausalLMLoss", functools.partial(_loss_of_type, loss_type))


def _head_name(model: Any) -> str:
    head = model.get_output_embeddings()
    for name, child in model.named_children():
        if child is head:
            return str(name)
    raise Refusal("its head is not a direct child")
