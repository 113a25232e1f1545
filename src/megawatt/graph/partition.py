"""Cuts a program into the runs of nodes that become regions, and those that stay outside."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Program, Value

# A region frees what it saved, and hands over its weights' gradients, only when its whole backward ends.
_MAX_NODES = 48
_MIN_NODES = 3  # fewer are as cheap to call


def runs_of(program: Program) -> Iterator[tuple[list[Value], bool]]:
    """Yields each run in order, and whether it can be a region. A long one comes in pieces of about the same length."""
    labels = _labels_of(program)
    for label, group in itertools.groupby(program.nodes, labels.get):
        whole, run = list(group), list[Value]()
        length = len(whole) / ceil_div(len(whole), _MAX_NODES)
        for node in whole:
            if len(run) >= length and node.kind != "item":
                yield run, label is not None and len(run) >= _MIN_NODES
                run = []
            run.append(node)
        yield run, label is not None and len(run) >= _MIN_NODES


def _labels_of(program: Program) -> dict[Value, set[Value]]:
    """Returns, for each node that a region can hold, the outputs whose gradients pass through it.

    A region is one autograd node, so all its nodes must serve the same outputs. The caller may leave an output unused,
    give each a backward of its own, or ask for the gradient of one that another was computed from.
    """
    trained = {x for x in program.outputs if _is_trained(x) and not x.base.is_input}
    if len(trained) < 2:
        return {node: trained for node in program.nodes if _fits_a_region(node)}
    # An output only restores a layout, and a region would make it another tensor than the one that later nodes read.
    outside = {x for x in trained if x.kind != "item"}
    served, labels, label = defaultdict[Value, set[Value]](set, {x: {x} for x in trained}), {}, trained
    for node in reversed(program.nodes):
        if _is_trained(node) or (not node.is_tensor and served[node]):
            label = served[node]
            for value in node.reads:
                served[value] |= label
        elif any(map(_is_trained, node.reads)):  # as a detach, whose input a region would lead back to
            outside.add(node)
        labels[node] = None if node in outside else label  # one without a gradient goes with the next that has one
    labels |= {node: labels[node.args[0]] for node in program.nodes if node.kind == "item"}
    return {node: label for node, label in labels.items() if label is not None and _fits_a_region(node)}


def _is_trained(value: Value) -> bool:
    return value.is_tensor and value.requires_grad


def _fits_a_region(node: Value) -> bool:
    """Returns whether a launch plan can hold the node. An embedding's backward would keep one from being a graph."""
    return not (node.is_eager or (node.kind == "embedding" and node.requires_grad))
