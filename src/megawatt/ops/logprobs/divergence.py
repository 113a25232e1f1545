"""The divergence between a student's and a teacher's next-token distributions: autograd and the choice of backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.logprobs import reference
from megawatt.ops.logprobs.dispatch import UnplannedOp, head_dispatcher, head_work, reference_logits, trains_only_x
from megawatt.ops.logprobs.options import DivergenceOptions
from megawatt.ops.matmul.engines import GemmWork
from megawatt.runtime.autograd import Tensors

HeadOperands = Sequence[Any]  # x [T, N], weight [V, N], and bias [V] or None


def token_divergence(student: HeadOperands, teacher: HeadOperands, options: DivergenceOptions) -> tuple[Tensor, Tensor]:
    """Returns each token's divergence and the student's entropy, in fp32, holding one chunk of the logits at a time.

    The two heads may differ in width. Only the divergence has a gradient, and only by the student's operands.
    """
    teacher = [None if each is None else each.detach() for each in teacher]
    divergence, entropy = _dispatch(head_work((*student, *teacher), options.matmul_dtype), student, teacher, options)
    return divergence, entropy


def _keep(inputs: Tensors, results: Tensors, options: DivergenceOptions) -> Tensors:
    """Keeps the teacher's operands only if the backward computes the logits again."""
    return *inputs[:3], *([None] * 3 if options.early_dx else inputs[3:]), *results[2:]


_kernel = UnplannedOp(
    "megawatt.ops.logprobs.divergence_launchers:token_divergence", DivergenceOptions,
    inputs=6, outputs=1, extras=3, returned_extras=1, keep=_keep,
)  # fmt: skip


def _run_kernel(
    engine: str, _: GemmWork, student: HeadOperands, teacher: HeadOperands, options: DivergenceOptions
) -> Tensors:
    # Near agreement the gradient is too small for fp16, until the backward knows the loss scale.
    early_dx = trains_only_x(*student) and options.matmul_dtype != torch.float16
    return _kernel(*student, *teacher, options._replace(engine=engine, early_dx=early_dx))


def _run_reference(student: HeadOperands, teacher: HeadOperands, options: DivergenceOptions) -> Tensors:
    return reference.token_divergence(
        reference_logits(student, options.matmul_dtype, options.logit_scale, options.softcap),
        reference_logits(teacher, options.teacher_dtype, options.teacher_scale, options.teacher_softcap),
        options.beta,
    )


_dispatch = head_dispatcher("token_divergence", _run_kernel, _run_reference)
