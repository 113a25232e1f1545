"""Runs ops on meta tensors, so that their kernels are compiled for a GPU that need not be here."""

import torch

import megawatt
from megawatt.harness.check import outputs_of
from megawatt.ops.matmul.lora.dora import dora_linears
from megawatt.ops.matmul.lora.op import adapted_linears
from megawatt.ops.matmul.lora.reference import AdaptedLayer, Adapters
from megawatt.runtime.launch_modes import will_be_replayed
from megawatt.runtime.offline import compiling_for
from megawatt.runtime.targets import TARGETS


def forward_backward(spec, case, dtype, backend):
    with megawatt.use_backend(backend):
        outputs = outputs_of(spec.op(**case.inputs(dtype, "meta")))
        if outputs[0].requires_grad:
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def build(spec, case, arch, dtype=torch.bfloat16, backend="triton"):
    with compiling_for(arch) as builds:
        forward_backward(spec, case, dtype, backend)
    assert builds
    assert [(b.name, b.shared_bytes, b.tensor_columns) for b in builds if not b.fits(TARGETS[arch])] == []
    return builds


def run_adapters(rank=16, dtype=torch.bfloat16, magnitudes=False):
    def layer(out):
        down, up = torch.empty(rank, 1024, requires_grad=True), torch.empty(out, rank, requires_grad=True)
        return AdaptedLayer(torch.empty(out, 1024, dtype=dtype), None, down, up)

    x, layers = torch.empty(1, 3072, 1024, dtype=dtype, requires_grad=True), [layer(2048), layer(1024)]
    with megawatt.use_backend("triton"):
        if magnitudes:
            given = [torch.empty(len(each.up), requires_grad=True) for each in layers]
            outputs = dora_linears(adapted_linears, x, layers, given, Adapters(2.0), None)
        else:
            outputs = adapted_linears(x, layers, Adapters(2.0, 0.05, torch.empty(1).long()))
        with torch.no_grad(), will_be_replayed.set_to(True):
            adapted_linears(x[:, :128], layers, Adapters(2.0))
            adapted_linears(x[:, :32], layers, Adapters(2.0, 0.05, torch.empty(1).long()))
    torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
