"""The dispatchers that stand in for TRL's two heads. Each runs our op for an optimized model, and else TRL's code."""

import dis
import functools
import inspect
import itertools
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
from megawatt.patch.integrations.sharding import is_partitioned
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
    result_counts: ClassVar[tuple[int, ...]]  # in the versions that we know
    run: Callable[..., Sequence[Tensor | None]]  # takes TRL's arguments by name, or refuses before it computes anything

    def __init__(self, stock: Any, owners: Callable[[], list[HeadOwner]]) -> None:
        self.stock, self._owners, self._forward = stock, owners, getattr(stock, "forward", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stock"), name)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_transformed() or runs_stock():
            return self.stock.apply(*args, **kwargs)
        if len(args) > 1 and (owner := self._owner_of(args[1])) is not None:
            try:
                arguments, count = self._arguments_of(args, kwargs)
                with owner.backend_log:
                    results = self.run(owner, **arguments)
            except Refusal as refusal:
                owner.note_fallback(f"TRL's own head ran: {refusal}")
            else:
                owner.note_head_ran()
                return tuple(results[:count])
        return self.stock.apply(*args, **kwargs)

    def _arguments_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """Returns the arguments of `run` and the number of results. Releases add options, which may be left as None."""
        forward = self._forward
        if forward is None or self.stock.forward is not forward or not is_library(forward):
            raise Refusal(f"{self.name} has been rebound")
        (theirs, count), (ours, _) = _interface_of(forward), _interface_of(type(self).run)
        (bound := theirs.bind(None, *args, **kwargs)).apply_defaults()
        _, *pairs = bound.arguments.items()
        arguments = {name: x for name, x in pairs if x is not None or name in ours.parameters}
        if unknown := arguments.keys() - ours.parameters.keys():
            raise Refusal(f"it was given {min(unknown)}")
        required = [name for name, each in ours.parameters.items() if each.default is each.empty][2:]
        if count not in self.result_counts or not arguments.keys() >= set(required):
            raise Refusal(f"megawatt does not know this version of {self.name}")
        return arguments, count

    def operands(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, vocab_size: int | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the operands without a padded head's last rows. Raises Refusal if no kernel takes them."""
        tensors = [x, weight, *([] if bias is None else [bias])]
        if any(map(is_partitioned, tensors)):
            raise Refusal("DeepSpeed has partitioned the head")
        if not all(is_plain(each) and each.device == x.device for each in tensors):
            raise Refusal("the head is quantised, or on another device than its input")
        if x.ndim != 2 or weight.shape[1:] != x.shape[1:] or (softcap is not None and softcap <= 0):
            raise Refusal("the head does not fit its input, or its softcap is not positive")
        if forced_backend(self.op) is None and (reason := why_no_kernel(*tensors)) is not None:
            raise Refusal(reason)
        if vocab_size in (None, len(weight)):
            return x, weight, bias
        return x, weight[:vocab_size], None if bias is None else bias[:vocab_size]

    def _owner_of(self, given: Any) -> HeadOwner | None:
        """Returns the patch of the model whose head, as it is now, has the `given` weight."""
        sharded = []
        for owner in self._owners():
            if (head := owner.current_head()) is not None:
                # Reading a parametrized weight would compute it.
                weight = None if is_parametrized(head) else getattr(head, "weight", None)
                if weight is not None and weight is given:
                    return owner
                if weight is None or type(weight).__name__ == "DTensor":
                    sharded.append(owner)
        for owner in sharded:
            owner.note_fallback("TRL's own head runs for a head that is parametrized, or sharded on its own")
        return None


class LogprobDispatcher(HeadDispatcher):
    """The head of SFT, DPO, KTO, GRPO and RLOO."""

    name, op = "_ChunkedLogProbFunction", "token_logprobs"
    result_counts = 5, 6

    def run(
        self, owner: HeadOwner, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        temperature: float, chunk_size: int, final_logit_softcapping: float | None, logit_scale: float,
        outputs: Sequence[str], vocab_size: int | None = None,
    ) -> Sequence[Tensor | None]:  # fmt: skip
        if unknown := set(outputs).difference(_OPTIONAL_OUTPUTS, ["log_probs"]):
            raise Refusal(f"it was asked for {min(unknown)}")
        operands = self.operands(hidden, weight, bias, final_logit_softcapping, vocab_size)
        entropy, squares, mean, top1 = (name in outputs for name in _OPTIONAL_OUTPUTS)
        scale, cap = tempered(logit_scale, final_logit_softcapping, temperature)
        dtype = matmul_dtype(hidden)
        # A gradient of the entropy needs the logits again, which would waste the forward's second GEMM.
        options = LogprobOptions(dtype, scale, cap, entropy, squares, mean, top1, not owner.trains_entropy)
        results = token_statistics(*operands, targets, options)
        if results.entropy is not None and results.entropy.requires_grad:
            results.entropy.register_hook(lambda grad: setattr(owner, "trains_entropy", grad is not None))
        return *results, None


class DivergenceDispatcher(HeadDispatcher):
    """The head of distillation, which is ours if the student is optimized."""

    name, op = "ChunkedDivergenceFunction", "token_divergence"
    result_counts = (2,)

    def run(
        self, owner: HeadOwner, student_hidden: Tensor, student_weight: Tensor, student_bias: Tensor | None,
        teacher_hidden: Tensor, teacher_weight: Tensor, teacher_bias: Tensor | None, beta: float, temperature: float,
        student_logit_scale: float, student_final_logit_softcapping: float | None,
        teacher_logit_scale: float, teacher_final_logit_softcapping: float | None, vocab_size: int | None = None,
    ) -> Sequence[Tensor | None]:  # fmt: skip
        softcap, teacher_softcap = student_final_logit_softcapping, teacher_final_logit_softcapping
        student = self.operands(student_hidden, student_weight, student_bias, softcap, vocab_size)
        teacher = self.operands(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap, vocab_size)
        if any(len(a) != len(b) or a.device != b.device for a, b in zip(student[:2], teacher[:2], strict=True)):
            raise Refusal("the teacher has other tokens, another vocabulary or another device than the student")
        if not 0 <= beta <= 1:
            raise Refusal("beta is not between 0 and 1")
        options = DivergenceOptions(
            float(beta),
            matmul_dtype(student[0]), *tempered(student_logit_scale, softcap, temperature),
            matmul_dtype(teacher[0]), *tempered(teacher_logit_scale, teacher_softcap, temperature),
        )  # fmt: skip
        return token_divergence(student, teacher, options)


@functools.cache
def _interface_of(function: Callable[..., Any]) -> tuple[inspect.Signature, int]:
    """Returns a function's signature, and the length of the tuple that it returns, or else 0."""
    pairs = itertools.pairwise(dis.get_instructions(function))
    counts = (last.argval for last, end in pairs if (last.opname, end.opname) == ("BUILD_TUPLE", "RETURN_VALUE"))
    return inspect.signature(function), max(counts, default=0)


def has_trl_forward(model: nn.Module) -> bool:
    """Returns whether a trainer has wrapped the forward. That wrapper calls it unless given `fused_lm_head=True`."""
    function = getattr(dict.get(*hooks.forward_slot(model)), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__") == "trl.trainer.utils"


# By the module of TRL that looks the name up.
DISPATCHERS: dict[str, type[HeadDispatcher]] = {
    "trl.trainer.utils": LogprobDispatcher,
    "trl.trainer.distillation_trainer": DivergenceDispatcher,
}
