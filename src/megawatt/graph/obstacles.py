"""The lines of the user's code that keep a fusion from happening, each with what would let it through."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megawatt.graph.rewriter import ACTIVATIONS, CASTS
from megawatt.graph.rules.softmax_attention import CONTRACTIONS
from megawatt.graph.sizes import NEEDS_SIZES
from megawatt.graph.undo import CHANGES_STATE
from megawatt.runtime.ir import VIEWS, Program, Value
from megawatt.runtime.refusal import Refusal

_MAX_STEPS = 8
_ELSEWHERE = "Move that statement to a module that only calls its parts, or out of the model"
# By words of a refusal's reason. The first that is found applies.
_REMEDIES = {
    "depends on the values": "Keep the value on the GPU, as torch.where does, or read it outside the module",
    "writes into": "Return a new tensor instead, or make the write in a module that only calls its parts",
    CHANGES_STATE: f"Return the value instead of storing it. {_ELSEWHERE}",
    "checkpoints": "Switch the mode or begin the checkpoint outside the module, or around a whole part",
    "neither an argument": "Pass the tensor as an argument, or register it as a buffer",
    "returns more": "Return only tensors, in tuples, lists or dicts",
    "": _ELSEWHERE,
}


class Obstacle(NamedTuple):
    line: str
    text: str
    remedy: str


class _Fusion(NamedTuple):
    """A chain of ops from one of `first`, through one of `middle`, to one of `last`."""

    name: str
    first: Sequence[str]
    middle: Sequence[str]
    last: Sequence[str]
    between: Sequence[str]  # the kinds that its rules pass through
    is_private: bool  # nothing else may read its values


_SCORES = (*CASTS, "add", "div", "dropout", "masked_fill", "mul", "where", "")
DEFERRABLE = (*CASTS, *VIEWS - {"data", "detach"}, "div", "mul", "tanh")  # between a head and its loss
_STATISTICS = (*CASTS, "add", "mul", "pow", "square", "sub")
_FUSIONS = (
    _Fusion("attention", CONTRACTIONS, ("softmax",), CONTRACTIONS, _SCORES, True),
    _Fusion("MLP", ("linear",), ACTIVATIONS, ("linear",), (*CASTS, "chunk", "dropout", "mul", "pow", "square"), True),
    _Fusion("loss", ("linear",), ("cross_entropy",), (), DEFERRABLE, False),
    _Fusion("norm", ("mean", "var"), ("rsqrt", "sqrt"), ("div", "mul"), _STATISTICS, False),
)


def of_a_refusal(refusal: Refusal) -> list[Obstacle]:
    """Returns the obstacle behind a refusal, unless no line caused it or it only asks for a trace of fixed sizes."""
    if not refusal.line or NEEDS_SIZES in (reason := str(refusal)):
        return []
    remedy = next(remedy for words, remedy in _REMEDIES.items() if words in reason)
    return [Obstacle(refusal.line, f"the module is not fused as a whole, since {reason}", remedy)]


def near_misses(program: Program) -> Iterator[Obstacle]:
    """Yields what lies within a chain of ops that would otherwise be fused."""
    for fusion in _FUSIONS:
        for node in (node for node in program.nodes if node.kind in fusion.middle):
            before, after = _path_back(node, fusion.first), _path_on(node, fusion.last) if fusion.last else []
            if before is not None and after is not None and not _is_a_sum_of_embeddings(before):
                yield from _within(fusion, [*before, node, *after])


def _is_a_sum_of_embeddings(path: Sequence[Value]) -> bool:
    """Returns whether two layers only happen to have an activation between them, as before a DiT's modulation."""
    return path[0].kind == "linear" and any(node.kind == "add" for node in path)


def _within(fusion: _Fusion, path: Sequence[Value]) -> Iterator[Obstacle]:
    known = (*fusion.first, *fusion.middle, *fusion.last, *fusion.between)
    if strangers := [node for node in path if node.kind not in known and node.kind != "item"]:
        name = strangers[0].kind.strip("_")
        remedy = f"Remove that {name}, or move it out of the {fusion.name}"
        yield Obstacle(strangers[0].line, f"the {fusion.name} is not fused, since it calls {name}", remedy)
        return
    for node in path[:-1] if fusion.is_private else ():
        for reader in (x for x in node.readers if x not in path and x.kind != "item"):
            text = f"the {fusion.name} is not fused, since the result of its {node.kind.strip('_')} is used elsewhere"
            yield Obstacle(reader.line or node.line, text, "Use or return that result only in the calls that need it")
            return


def _path_back(node: Value, kinds: Sequence[str]) -> list[Value] | None:
    """Returns the nodes from one of the kinds up to `node`, through first arguments and no other GEMM."""
    path = [node]
    gemms = "linear", *CONTRACTIONS
    while len(path) <= _MAX_STEPS and path[0].reads and (len(path) == 1 or path[0].kind not in gemms):
        path.insert(0, path[0].reads[0])
        if path[0].kind in kinds:
            return path[:-1]
    return None


def _path_on(node: Value, kinds: Sequence[str], steps: int = _MAX_STEPS // 2) -> list[Value] | None:
    """Returns the nodes after `node` up to one of the kinds, all with its number of axes."""
    for reader in (x for x in node.readers if steps and x.is_tensor and x.ndim == node.ndim):
        if reader.kind in kinds:
            return [reader]
        if reader.kind != "add" and (rest := _path_on(reader, kinds, steps - 1)) is not None:
            return [reader, *rest]
    return None
