"""Moves what does not depend on the sample to side streams. Those are hundreds of kernels that fill no GPU."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from megawatt.graph.memory import bytes_of
from megawatt.runtime.ir import Program, Value, upstream
from megawatt.runtime.replay.static_graph import stream_for
from megawatt.runtime.replay.workspaces import reserve_workspaces

# A small kernel beside a persistent one delays it, so they should all end early. Each stream costs a cuBLAS workspace.
_STREAMS = 4
# What the side streams make lives to the end of the call. Modulation by token would take gigabytes for each block.
_MAX_BYTES = 8 << 20
_MAX_FIXED_BYTES = 192 << 20  # of all that is made from weights alone. SDXL's transposed ones would take 610 MiB


class StreamPartition(NamedTuple):
    views: Sequence[Value]  # of held tensors
    trunk: Sequence[Value]  # what several branches need
    branches: Sequence[Sequence[Value]]  # in the order in which the main part needs them
    main: Sequence[Value]


def split(program: Program) -> StreamPartition:
    """Partitions the nodes by whether they depend on the sample, the program's first input, or on a large value."""
    varying = program.downstream(program.inputs)
    large = [node for node in program.nodes if node in varying and bytes_of(node) > _MAX_BYTES]
    handed = program.live_into(program.downstream([program.inputs[0], *large]))
    fixed = sorted(dict.fromkeys(x.base for x in handed if x not in varying), key=bytes_of)
    totals = itertools.accumulate(map(bytes_of, fixed))
    excess = {base for base, total in zip(fixed, totals, strict=True) if total > _MAX_FIXED_BYTES}
    handed = [x for x in handed if x.base not in excess]
    bases = {base: at for at, base in enumerate(dict.fromkeys(value.base for value in handed))}
    pieces = [upstream(x for x in handed if bases[x.base] * _STREAMS // len(bases) == at) for at in range(_STREAMS)]
    users = Counter(node for piece in pieces for node in piece)
    views = dict.fromkeys(node for node in program.nodes if node.base.is_input and node not in varying)
    nodes = [node for node in program.nodes if node not in views]
    branches = [[node for node in nodes if node in piece and users[node] == 1] for piece in pieces if piece]
    return StreamPartition(
        list(views), [x for x in nodes if users[x] > 1], branches, [x for x in nodes if not users[x]]
    )


def compile_forked(program: Program, owner: object) -> Callable[..., Sequence[Any]]:
    """Compiles the program with its branches on side streams, which are `owner`'s for as long as it lives."""
    program = program.copy()
    (views, trunk, branches, main), graph, device = split(program), program.inputs[0].graph, program.inputs[0].device
    call: Any = graph.call  # type: ignore[attr-defined]
    if not branches:
        return program.compile()
    streams = [stream_for(owner, device) for _ in branches]
    nodes = [
        *views,
        main_stream := call(torch.cuda.current_stream, (device,)),
        call(streams[0].wait_stream, (main_stream,)),
    ]
    nodes += [call(torch.cuda.set_stream, (streams[0],)), *trunk]
    nodes += [call(stream.wait_stream, (streams[0],)) for stream in streams[1:]]
    for stream, branch in zip(streams, branches, strict=True):
        nodes += [call(torch.cuda.set_stream, (stream,)), *branch]
    nodes.append(call(torch.cuda.set_stream, (main_stream,)))
    stream_of = dict.fromkeys(trunk, streams[0])
    stream_of |= {node: stream for stream, branch in zip(streams, branches, strict=True) for node in branch}
    pending = set(streams)
    for node in main:
        for stream in pending.intersection(map(stream_of.get, node.reads)):
            pending.remove(stream)
            nodes.append(call(torch.cuda.Stream.wait_stream, (main_stream, stream)))
        nodes.append(node)
    # What crosses between streams is held to the end, so that no stream reuses memory that another still reads.
    crossing = dict.fromkeys([*trunk, *(value for node in main for value in node.reads if value in stream_of)])
    forked = program._replace(nodes=[*nodes, call(_join, (main_stream, streams, *crossing))]).compile()
    return functools.partial(_joined_after_an_error, forked, streams)


def _joined_after_an_error(forked: Callable[..., Any], streams: Sequence[torch.cuda.Stream], *arguments: Any) -> Any:
    """Runs a forked program. If it raises, the caller's stream is current again, and a capture is able to end."""
    main_stream = torch.cuda.current_stream(streams[0].device)
    for stream in streams:
        reserve_workspaces(stream)
    try:
        return forked(*arguments)
    except BaseException:
        torch.cuda.set_stream(main_stream)
        with contextlib.suppress(RuntimeError):  # the error may have ended the capture, or broken the context
            for stream in streams:
                stream.wait_stream(main_stream)  # a capture can wait only for a stream that has joined it
            _join(main_stream, streams)
        raise


def _join(main_stream: torch.cuda.Stream, streams: Sequence[torch.cuda.Stream], *_: Any) -> None:
    for stream in streams:
        main_stream.wait_stream(stream)
