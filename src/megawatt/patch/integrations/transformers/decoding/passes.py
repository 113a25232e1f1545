"""What is rewritten or checked in the trace of a whole prompt, chunk or step, after the fusion rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.append_inputs import NewRope
from megawatt.engines.decode.chunks import ChunkView
from megawatt.engines.decode.views import PromptView, StepView
from megawatt.graph.rewriter import Options, Rewriter
from megawatt.graph.rules import rope
from megawatt.ops.rope.options import RopeOptions
from megawatt.patch.integrations.transformers.decoding.adapter import APPEND, STATE, append_and_read, cached_pair
from megawatt.patch.integrations.transformers.recurrent.functions import STEP
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.ir import Program, Value, upstream
from megawatt.runtime.refusal import Refusal

# They keep a tensor's shape, and move values along one of its axes.
_MIXING = frozenset({"conv1d", "cummax", "cummin", "cumprod", "cumsum", "flip", "logcumsumexp", "roll"})


def for_a_step(program: Program, view_index: int, is_chunk: bool) -> Program:
    """Fuses RoPE with the append, gathers the keys that more than attention reads, and unroutes finished columns."""
    rewriter = Rewriter(program, Options(frozenset()))
    inputs = [node for node in rewriter.graph.nodes if node.is_input][len(program.held) :]
    tokens, view = inputs[0], inputs[view_index]
    for node in list(rewriter.graph.nodes):
        if node.kind == STEP:
            _require_own_state(node)
        elif node.kind == "experts" and node.args[1].shape[0] == tokens.shape[0] > 1:
            with rewriter.graph.inserting_before(node):
                indices = rewriter.graph.call(_unrouted, (view, node.args[1]), like=node.args[1])
            node.args = node.args[0], indices, *node.args[2:]
        elif node.kind == APPEND:
            if not is_chunk and any(reader.kind != "attention" for item in node.readers for reader in item.readers):
                node.target = _append_and_gather
            else:
                _fuse_rope(rewriter, node)
    return rewriter.finished()


def ignores_padding(program: Program, mask: Value) -> bool:
    """Returns whether more padding on the left leaves a prompt's results and recurrent states as they are.

    That takes attention that reads its mask, no count of columns, and mixers whose inputs are zero at the padding.
    """
    if any(node.kind == "arange" or (node.kind == "attention" and node.args[4] is None) for node in program.nodes):
        return False
    masks = program.downstream([mask])
    masks = {x for x in masks if x.is_tensor and x.shape[:2] == mask.shape and x.shape[2:].numel() == 1}
    for store in (node for node in program.nodes if node.target is PromptView.store_tail):
        mixer = store.scope[-1]
        inside = [node for node in program.nodes if mixer in node.scope]
        masked = [node for node in inside if node.kind == "mul" and not masks.isdisjoint(node.reads)]
        biased = {type(x) for x in mixer.module.modules() if isinstance(getattr(x, "bias", None), Tensor)}
        has_scan = any(node.target is PromptView.store_state for node in inside)
        # A convolution's bias reaches the scan unless its output is masked too.
        if biased - {torch.nn.Conv1d} or len(masked) < 1 + (bool(biased) and has_scan):
            return False
    return True


def require_separate_tokens(program: Program, mask: Value, last: Value, tokens: int) -> None:
    """Raises Refusal unless tokens meet only in attention, under its mask. `tokens` is their number in the trace."""
    if mask.users or any(node.kind == "attention" and node.args[4] is None for node in program.nodes):
        raise Refusal("it does not leave its mask to attention")
    for node in program.nodes:
        has_tokens = any(x.is_tensor and x.shape.numel() % tokens == 0 for x in (node, *node.reads))
        reduces = node.is_tensor and node.shape.numel() % tokens and last not in node.reads
        if (has_tokens and (reduces or node.kind in _MIXING)) or (node.kind == "arange" and node.reads):
            raise Refusal(f"it may mix tokens outside attention, in {node.kind}")


def _require_own_state(step: Value) -> None:
    """Raises Refusal if anything could read a state after a node has overwritten it, other than to store it."""
    others = [reader for reader in step.args[0].readers if reader is not step]
    if step.args[0].kind != STATE or any(reader.target is not StepView.store_state for reader in others):
        raise Refusal("it reads a recurrent state in a way that cannot be replayed")


def _fuse_rope(rewriter: Rewriter, append: Value) -> None:
    view, layer, k, v = append.args
    is_transposed = rope.swaps_heads_and_tokens(k) and len(k.users) == 1
    rotated = k.args[0] if is_transposed else k
    call = rotated.args[0] if rotated.kind == "item" and len(rotated.users) == 1 else None
    if call is None or call.target is not rope.run_rotation or forced_backend("rope") not in (None, "triton"):
        return
    inputs, *_, (_, head_axis), dtypes = call.args
    items = {item.args[1]: item for item in call.readers}
    is_plain = len({*dtypes, *(x.dtype for x in inputs)}) == 1 and inputs[0].shape[3] == inputs[1].shape[3]
    q, pair = items.get(0), sorted(append.readers, key=lambda item: item.args[1])
    if items.get(1) is not rotated or q is None or len(pair) != 2 or head_axis != 1 + is_transposed or not is_plain:
        return
    if call not in upstream([v]):
        append.is_effect = False  # so that it is dropped
        rewriter.fuse([q, *pair], _rotate_and_append, view, layer, v, *call.args[:-1]).note(is_effect=True)


def _rotate_and_append(
    view: StepView | ChunkView,
    layer: int,
    v: Tensor,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    tables: Sequence[Tensor],
    table_head_axis: int | None,
    options: RopeOptions,
    head_axes: tuple[int, int],
) -> tuple[Any, ...]:
    q, k = inputs if head_axes[0] == 1 else [x.transpose(1, 2) for x in inputs]
    cos, sin = rope.tables_for_the_op(tables, table_head_axis, options)
    rotated: Any = view.append(layer, k, v, NewRope(q, cos, sin, weights[0], weights[1], options))
    return rotated if head_axes[1] == 1 else rotated.transpose(1, 2), *cached_pair(view, layer, k, v)


def _append_and_gather(step: StepView, layer: int, k: Tensor, v: Tensor) -> list[Tensor]:
    return [x.value() for x in append_and_read(step, layer, k, v)]  # type: ignore[attr-defined]


def _unrouted(step: StepView, indices: Tensor) -> Tensor:
    return torch.where(step.is_finished, -1, indices)
