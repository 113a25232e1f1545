"""The dispatchers that stand in for TRL's two heads. Each runs our op for an optimized model, and else TRL's code."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from megawatt.graph.origin import is_library
from megawatt.ops.logprobs.divergence import token_divergence
from megawatt.ops.logprobs.op import token_statistics
from megawatt.ops.logprobs.options import DivergenceOptions, LogprobOptions, tempered
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.base import is_plain
from megawatt.patch.integrations import hooks
from megawatt.patch.stock_scope import runs_stock
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import is_transformed
from megawatt.runtime.refusal import Refusal

_OPTIONAL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class HeadOwner(Protocol):
    """The patch of a model's loss, in which `explain` finds what a dispatcher did."""

    backend_log: BackendLog
    trains_entropy: bool

    def current_head(self) -> nn.Module | None: ...

    def note_fallback(self, reason: str) -> None: ...

    def note_head_ran(self) -> None: ...


class HeadDispatcher:
    """Looks like the autograd function of TRL that it replaces, whose callers use `apply`."""

    name: ClassVar[str]  # in TRL's module
    op: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]]  # of the version that we know

    def __init__(self, stock: Any, owners: Callable[[], list[HeadOwner]]) -> None:
        self.stock, self._owners = stock, owners
        forward = getattr(stock, "forward", None)
        self._why_unknown = None
        if forward is None or not is_library(forward):
            self._why_unknown = f"{self.name} has been rebound"
        elif tuple(inspect.signature(forward).parameters)[1:] != self.parameters:
            self._why_unknown = f"this version's {self.name} takes arguments that megawatt does not know"
        self._forward = forward

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stock"), name)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_transformed() or runs_stock():
            return self.stock.apply(*args, **kwargs)
        if (owner := self._owner_of(args if self._why_unknown else args[1:2])) is not None:
            try:
                if self._why_unknown is not None or self.stock.forward is not self._forward:
                    raise Refusal(self._why_unknown or f"the forward of {self.name} has been rebound")
                if kwargs or len(args) != len(self.parameters):
                    raise Refusal(f"{self.name} was not given all its arguments by position")
                with owner.backend_log:
                    results = self.run(owner, *args)
            except Refusal as refusal:
                owner.note_fallback(f"TRL's own head ran: {refusal}")
            else:
                owner.note_head_ran()
                return results
        return self.stock.apply(*args, **kwargs)

    def run(self, owner: HeadOwner, *args: Any) -> Sequence[Tensor | None]:
        """Returns what TRL's function would, or raises `Refusal` before it has computed anything."""
        raise NotImplementedError

    def require_plain(self, x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> None:
        tensors = [x, weight, *([] if bias is None else [bias])]
        if any(hasattr(each, "ds_id") for each in tensors):
            raise Refusal("DeepSpeed has partitioned the head")
        if not all(is_plain(each) and each.device == x.device for each in tensors):
            raise Refusal("the head is quantised, or on another device than its input")
        if x.ndim != 2 or weight.shape[1:] != x.shape[1:] or (softcap is not None and softcap <= 0):
            raise Refusal("the head does not fit its input, or its softcap is not positive")
        if forced_backend(self.op) is None and (reason := why_no_kernel(*tensors)) is not None:
            raise Refusal(reason)

    def _owner_of(self, candidates: Sequence[Any]) -> HeadOwner | None:
        """Returns the patch of the model whose head, as it is now, has one of `candidates` as its weight."""
        sharded = []
        for owner in self._owners():
            if (head := owner.current_head()) is not None:
                # Reading a parametrized weight would compute it.
                weight = None if is_parametrized(head) else getattr(head, "weight", None)
                if weight is not None and any(weight is each for each in candidates):
                    return owner
                if weight is None or type(weight).__name__ == "DTensor":
                    sharded.append(owner)
        for owner in sharded:
            owner.note_fallback("TRL's own head runs for a head that is parametrized, or sharded on its own")
        return None


class LogprobDispatcher(HeadDispatcher):
    """The head of SFT, DPO, KTO, GRPO and RLOO."""

    name, op = "_ChunkedLogProbFunction", "token_logprobs"
    parameters = (
        "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale",
        "outputs", "support_ids", "score_ids",
    )  # fmt: skip

    def run(self, owner: HeadOwner, *args: Any) -> Sequence[Tensor | None]:
        x, weight, bias, target, temperature, _, softcap, logit_scale, outputs, support_ids, score_ids = args
        if support_ids is not None or score_ids is not None:
            raise Refusal(f"it was given {'score_ids' if support_ids is None else 'support_ids'}")
        if unknown := set(outputs).difference(_OPTIONAL_OUTPUTS, ["log_probs"]):
            raise Refusal(f"it was asked for {min(unknown)}")
        self.require_plain(x, weight, bias, softcap)
        entropy, squares, mean, top1 = (name in outputs for name in _OPTIONAL_OUTPUTS)
        scale, cap = tempered(logit_scale, softcap, temperature)
        # A gradient of the entropy needs the logits again, which would waste the forward's second GEMM.
        options = LogprobOptions(matmul_dtype(x), scale, cap, entropy, squares, mean, top1, not owner.trains_entropy)
        results = token_statistics(x, weight, bias, target, options)
        if results.entropy is not None and results.entropy.requires_grad:
            results.entropy.register_hook(lambda grad: setattr(owner, "trains_entropy", grad is not None))
        return *results, None


class DivergenceDispatcher(HeadDispatcher):
    """The head of distillation, which is ours if the student is optimized."""

    name, op = "ChunkedDivergenceFunction", "token_divergence"
    parameters = (
        "student_hidden", "student_weight", "student_bias", "teacher_hidden", "teacher_weight", "teacher_bias",
        "beta", "temperature", "student_logit_scale", "student_final_logit_softcapping",
        "teacher_logit_scale", "teacher_final_logit_softcapping",
    )  # fmt: skip

    def run(self, owner: HeadOwner, *args: Any) -> Sequence[Tensor | None]:
        student, teacher, (beta, temperature, scale, softcap, teacher_scale, teacher_softcap) = (
            args[:3],
            args[3:6],
            args[6:],
        )
        self.require_plain(student[0], student[1], student[2], softcap)
        self.require_plain(teacher[0], teacher[1], teacher[2], teacher_softcap)
        if any(len(a) != len(b) or a.device != b.device for a, b in zip(student[:2], teacher[:2], strict=True)):
            raise Refusal("the teacher has other tokens, another vocabulary or another device than the student")
        if not 0 <= beta <= 1:
            raise Refusal("beta is not between 0 and 1")
        options = DivergenceOptions(
            float(beta),
            matmul_dtype(student[0]), *tempered(scale, softcap, temperature),
            matmul_dtype(teacher[0]), *tempered(teacher_scale, teacher_softcap, temperature),
        )  # fmt: skip
        return token_divergence(student, teacher, options)


def has_trl_forward(model: nn.Module) -> bool:
    """Returns whether a trainer has wrapped the forward. That wrapper calls it unless given `fused_lm_head=True`."""
    function = getattr(vars(model).get(hooks.forward_slot(model)), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__") == "trl.trainer.utils"


# By the module of TRL that looks the name up.
DISPATCHERS: dict[str, type[HeadDispatcher]] = {
    "trl.trainer.utils": LogprobDispatcher,
    "trl.trainer.distillation_trainer": DivergenceDispatcher,
}
