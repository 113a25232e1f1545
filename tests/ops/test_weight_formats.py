"""Dequantisation gives the libraries' own results bit for bit, and a backward keeps no dense weight."""

import gc
import re
import weakref

import pytest
import torch
from support import DEVICE, randn

import megawatt
from megawatt import ops
from megawatt.ops.matmul.formats.op import dequantize, plain_linear
from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat, table_of
from megawatt.runtime.offline import compiling_for

each_backend = pytest.mark.parametrize("backend", ["triton", "reference"])
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@torch.compiler.set_stance("force_eager")  # on the CPU, bitsandbytes would compile for odd shapes
def four_bit(shape, dtype=FP32, quant_type="nf4", **options):
    """Returns our operand, and the weight as bitsandbytes dequantises it."""
    functional = pytest.importorskip("bitsandbytes").functional
    values, state = functional.quantize_4bit(randn(*shape, dtype=dtype), quant_type=quant_type, **options)
    nested = (state.absmax, state.state2.code, state.offset) if state.nested else ()
    form, scales = WeightFormat(*shape, state.blocksize, dtype), (state.state2 or state).absmax
    weight = QuantizedWeight(form, values, scales, None, table_of(quant_type, DEVICE), *nested)
    return weight, functional.dequantize_4bit(values, state)


@each_backend
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((136, 128), FP32, {"compress_statistics": True}),  # more than one nested block
        ((136, 128), BF16, {"compress_statistics": True, "quant_storage": BF16}),
        ((24, 128), FP32, {"quant_type": "fp4"}),
        ((24, 128), FP16, {"quant_type": "fp4", "compress_statistics": True, "blocksize": 128}),
        ((40, 100), BF16, {"compress_statistics": True}),  # blocks cross rows
        ((7, 19), FP32, {}),  # the last byte is half used
        ((3, 3001), BF16, {"blocksize": 4096}),
    ],
    ids=str,
)
def test_four_bits_are_those_of_bitsandbytes(shape, dtype, options, backend):
    weight, expected = four_bit(shape, dtype, **options)
    with megawatt.use_backend(backend):
        for _ in range(4):  # the last is a launch plan's
            assert torch.equal(dequantize(weight), expected)


def test_packed_values_may_start_at_any_byte(triton_forced):
    weight, expected = four_bit((8, 64))
    shifted = torch.cat((weight.values[:1], weight.values))[1:]
    assert torch.equal(dequantize(weight._replace(values=shifted)), expected)


@each_backend
@pytest.mark.parametrize("block", [4, 24, 72, 70 * 72])
def test_int8_has_a_scale_and_a_zero_point_for_each_block(block, backend):
    values, zero_points = torch.randint(-128, 128, (2, 70 * 72), dtype=torch.int8, device=DEVICE)
    scales, zero_points = randn(70 * 72 // block, 1), zero_points[: 70 * 72 // block, None]
    expected = ((values.view(-1, block).float() - zero_points) * scales).view(70, 72).to(BF16)
    with megawatt.use_backend(backend):
        found = dequantize(QuantizedWeight(WeightFormat(70, 72, block, BF16), values, scales, zero_points))
    assert torch.equal(found, expected)


def test_every_e4m3_value_is_decoded(triton_forced):
    values, scales = torch.arange(256, device=DEVICE).to(torch.uint8).view(torch.float8_e4m3fn), randn(16, 1)
    found = dequantize(QuantizedWeight(WeightFormat(16, 16, 16, FP32), values, scales))
    torch.testing.assert_close(found, values.float().view(16, 16) * scales, rtol=0, atol=0, equal_nan=True)


READERS = {
    "PyTorch's linear": lambda x, w: plain_linear(x, w),
    "linear": lambda x, w: ops.linear(x, w, activation="silu"),
    "qkv of views": lambda x, w: torch.cat(ops.qkv(x, *w.split((8, 8, 16))), -1),
    "gated_mlp": lambda x, w: ops.gated_mlp(x, w, w, w),
}


@each_backend
@pytest.mark.parametrize("name", READERS)
def test_a_dense_weight_is_freed_before_the_backward(name, backend):
    (weight, dense), x, read = four_bit((32, 32)), randn(2, 3, 32, grad=True), READERS[name]
    with megawatt.use_backend(backend):
        y = read(x, temporary := dequantize(weight))
        storage, expected = weakref.ref(temporary.untyped_storage()), read(x, dense)
        del temporary
        gc.collect()  # Triton's interpreter leaves cycles
        assert storage() is None
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, expected)))


@pytest.mark.compile
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_kernels_store_whole_vectors_and_round_twice(arch):
    def empty(count, dtype=FP32):
        return torch.empty(count, dtype=dtype, device="meta")

    form, count = WeightFormat(512, 2048, 64, BF16), 512 * 2048
    nested = empty(count // 64, torch.uint8), empty(256), empty(())
    with compiling_for(arch) as builds:
        dequantize(QuantizedWeight(form, empty(count // 2, torch.uint8), empty(64), None, empty(16), *nested))
        dequantize(QuantizedWeight(form, empty(count, torch.int8), empty(count // 64), empty(count // 64, torch.int8)))
        dequantize(QuantizedWeight(form, empty(count, torch.float8_e4m3fn), empty(count // 64)))
    assert len(builds) == 3
    for build in builds:
        assert (build.shared_bytes, build.spilled_bytes) == (0, 0)
        assert set(re.findall(r"STG\S*", build.assembly)) == {"STG.E.128"}
    assert "FFMA" not in builds[0].assembly
