"""The estimate of a program's memory, what it keeps off the side streams, and a capture that finds none."""

import pytest
import torch

from megawatt.graph import streams
from megawatt.graph.memory import peak_bytes
from megawatt.graph.runner import Runner
from megawatt.runtime.ir import Graph, Program
from megawatt.runtime.replay import workspaces
from megawatt.runtime.replay.static_graph import StaticGraph

MIB = 1 << 20


def like(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="meta")


def test_a_view_takes_no_memory_and_keeps_its_base_alive():
    graph = Graph()
    x = graph.input(like(64))
    first = graph.call(torch.neg, (x,), like=like(4))
    view = graph.call(torch.flatten, (first,), like=like(4), kind="flatten")
    second = graph.call(torch.neg, (x,), like=like(2))
    third = graph.call(torch.add, (view, second), like=like(1))
    last = graph.call(torch.neg, (third,), like=like(5))
    assert peak_bytes(Program((), [x], [first, view, second, third, last], [last])) == 2 * 7 * MIB


def test_modulation_by_token_is_not_computed_for_all_blocks_at_once():
    graph = Graph()
    sample, time = graph.input(like(64)), graph.input(like(1))
    by_sample, by_token = (graph.call(torch.neg, (time,), like=like(mib)) for mib in (1, 64))
    out = graph.call(torch.addcmul, (sample, by_sample, by_token), like=like(64))
    parts = streams.split(Program((), [sample, time], [by_sample, by_token, out], [out]))
    assert (parts.branches, parts.main) == ([[by_sample]], [by_token, out])


def test_the_largest_copies_of_weights_are_made_when_they_are_needed():
    graph = Graph()
    weights, sample = [graph.input(like(mib)) for mib in (150, 2, 60, 100)], graph.input(like(1))
    nodes, out = [], sample
    for weight in weights:
        copy = graph.call(torch.neg, (weight,), like=like(weight.shape.numel() // MIB))
        nodes += copy, (out := graph.call(torch.add, (out, copy), like=like(1)))
    parts = streams.split(Program(weights, [sample], nodes, [out]))
    assert [node for branch in parts.branches for node in branch] == nodes[2::2]
    assert parts.main == [nodes[0], *nodes[1::2]]


@pytest.mark.gpu
@pytest.mark.parametrize("failures", [1, 2])
def test_a_capture_that_runs_out_of_memory_on_a_side_stream_is_tried_again_and_then_given_up(failures):
    def negated(x):
        if torch.cuda.is_current_stream_capturing() and sizes:
            torch.empty(sizes.pop(), dtype=torch.uint8, device="cuda")
        return -x

    sizes, graph, x = [1 << 45] * failures, Graph(), torch.randn(8, device="cuda")
    sample, time = graph.input(x), graph.input(x)
    out = graph.call(torch.add, (sample, side := graph.call(negated, (time,), like=x)), like=x)
    runner = Runner(Program((), [sample, time], [side, out], [out]), forks=True)
    static = StaticGraph(lambda *inputs: runner((), *inputs), [x.clone(), x.clone()], x.device)
    for scale in (2, 4):
        assert torch.equal(static(scale * x, 2 * scale * x)[0], -scale * x)
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert (static.is_captured, static.why_not) == (
        (True, None) if failures == 1 else (False, "the GPU's memory had no room for one")
    )


@pytest.mark.gpu
def test_a_graph_keeps_its_workspace_when_torch_compile_frees_them_all():
    torch._C._cuda_clearCublasWorkspaces()  # which another test may have made for the same stream
    x, weight = (torch.randn(rows, 1 << 16, dtype=torch.float16, device="cuda") / 16 for rows in (8, 64))  # for split-K
    static = StaticGraph(
        lambda x: torch.nn.functional.linear(x, weight, weight[:, 0].contiguous()), [x.clone()], x.device
    )
    *_, expected = static(x), static(x).clone()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert static.is_captured
    kept = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == tuple(workspaces._pool())]
    assert any(each["total_size"] >= 4 << 20 and not each["allocated_size"] for each in kept)
    assert torch.equal(static(x), expected)
