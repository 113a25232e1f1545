"""The head of the user's model, whose logits are deferred so that a cross entropy can be fused with their GEMM.

The loss may be in the traced code or in the training loop. Either way it is found as it is called on the logits.
"""

from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor

from megawatt.graph.obstacles import DEFERRABLE
from megawatt.graph.rules import weight_casts
from megawatt.graph.runner import Runner
from megawatt.nn.linear import project
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.logits import Head
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.ir import Program, Value, upstream

_MIN_LOGITS = 1 << 24  # fewer cost the GPU less than deferring them costs the host


def _is_worth_deferring(x: Tensor | Value, weight: Tensor | Value) -> bool:
    is_large = x.shape[:-1].numel() * weight.shape[0] >= _MIN_LOGITS
    return is_large or x.device.type != "cuda" or forced_backend("linear_cross_entropy") is not None


def deferred_logits(x: Tensor, weight: Tensor, bias: Tensor | None, outlives_call: bool = True) -> Tensor:
    """Returns linear(x, weight, bias). Logits that outlive the call have copies, which no optimizer's step changes."""
    if not _is_worth_deferring(x, weight):
        return project(x, weight, bias)
    dtype = matmul_dtype(x)
    head = Head([None if each is None else each.to(dtype, copy=outlives_call) for each in (x, weight, bias)], dtype)
    head.backend_log = BackendLog.current()
    return head.logits()


class RunnerWithHead(Runner):
    """A runner of all that comes before the head. The rest runs as Python, since no launch plan holds lazy tensors."""

    def __init__(self, program: Program, head: Value, with_graphs: bool) -> None:
        later = _downstream_of(head)
        head.target, head.args, head.kwargs = deferred_logits, (*head.args[:3], "output" in _uses_of(head)), {}
        of_weights = {x for x in program.nodes if x.base.is_input or _is_cast_for(x, head)}
        earlier = {x for x in program.downstream(program.held) if not x.is_input and x.is_tensor} - later - of_weights
        rest = upstream(program.outputs, earlier)
        read = {*program.outputs, *(x for node in rest for x in node.reads)}
        handed = [x for x in program.nodes if x in earlier and x in read]
        body = program._replace(nodes=[x for x in program.nodes if x not in later], outputs=handed)
        super().__init__(body.between(body.inputs, body.outputs).copy(), with_graphs)
        nodes = [x for x in program.nodes if x in rest]
        self._rest = Program(program.held, [*program.inputs, *handed], nodes, program.outputs).compile()

    def __call__(self, held: Sequence[Tensor], *inputs: Any, varies: bool = False) -> Sequence[Any]:
        return self._rest(*held, *inputs, *super().__call__(held, *inputs, varies=varies))

    @property
    def can_checkpoint(self) -> bool:
        return False


def head_of(program: Program, vocabulary: Container[int]) -> Value | None:
    """Returns the layer whose logits go only to a cross entropy or, if they are over the vocabulary, to the caller."""
    for node in reversed(program.nodes):
        if node.target is project and node.args[3] is None and node.args[0].ndim > 1:
            uses = _uses_of(node)
            if uses == {"output"}:
                fits = node.requires_grad and node.shape[-1] in vocabulary
            else:  # without a backward, logits that the caller reads would cost a second GEMM and save little
                fits = uses == {"cross_entropy"} or (uses == {"cross_entropy", "output"} and node.requires_grad)
            # With dynamic sizes the shape here is a small stand-in, and each call decides.
            if fits and (_has_dynamic_sizes(program) or _is_worth_deferring(*node.args[:2])):
                return node
    return None


def _is_cast_for(value: Value, head: Value) -> bool:
    """Returns whether the value is a cast weight whose group only the head reads."""
    return weight_casts.is_cast(value.base) and all(x.readers == [head] for x in value.base.args[0].readers)


def _has_dynamic_sizes(program: Program) -> bool:
    return not program.inputs[-1].is_tensor


def _uses_of(logits: Value) -> set[str]:
    """Returns the kinds of node that need the values, after views, casts, scaling and capping."""
    uses = set()
    for reader in logits.readers:
        is_lazy = (
            reader.kind in DEFERRABLE and [x for x in reader.reads if x.is_tensor] == [logits] and reader.is_tensor
        )
        uses |= _uses_of(reader) if is_lazy else {"output" if reader.op == "output" else reader.kind}
    return uses


def _downstream_of(value: Value) -> set[Value]:
    found, pending = {value}, [value]
    while pending:
        new = set(pending.pop().readers) - found
        found |= new
        pending += new
    return found
