"""Estimates the memory of a program's values."""

from megawatt.runtime.ir import Program, Value

MAX_KEPT_BYTES = 1 << 30  # in CUDA graphs after a denoising loop, when a VAE needs the memory


def bytes_of(value: Value) -> int:
    """Returns the memory that a node allocates, which is none for a view."""
    return value.shape.numel() * value.dtype.itemsize if value.is_tensor and value.base is value else 0


def peak_bytes(program: Program) -> int:
    """Returns the peak size of the live results, doubled to allow for an op's temporaries, such as an MLP's."""
    last_read = {value.base: node for node in program.nodes for value in (*node.reads, node)}
    freed, kept = dict.fromkeys(program.nodes, 0), {value.base for value in program.outputs}
    for value, node in last_read.items():
        freed[node] += 0 if value.is_input or value in kept else bytes_of(value)
    live = peak = 0
    for node in program.nodes:
        peak = max(peak, live + bytes_of(node))
        live += bytes_of(node) - freed[node]
    return 2 * peak
