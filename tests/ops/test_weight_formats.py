"""Dequantisation gives the libraries' own results bit for bit, and no op keeps a dense weight."""

import gc
import re
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn

import megawatt
from megawatt import ops
from megawatt.ops.matmul.formats import reference
from megawatt.ops.matmul.formats.kernel.few_rows import quantized_gemm
from megawatt.ops.matmul.formats.op import dequantize, packed_linear, plain_linear, quantize_input
from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight, WeightFormat, table_of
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
        grouped = empty(count // 64), empty(count // 64, torch.int8), empty(16)
        dequantize(QuantizedWeight(form._replace(low_first=True), empty(count // 8, torch.int32), *grouped))
        tiles = form._replace(block=128, block_rows=128)
        dequantize(QuantizedWeight(tiles, empty(count, torch.float8_e4m3fn), empty(count // 128**2)))
    assert len(builds) == 5
    for build in builds:
        assert (build.shared_bytes, build.spilled_bytes) == (0, 0)
        assert set(re.findall(r"STG\S*", build.assembly)) == {"STG.E.128"}
    assert "FFMA" not in builds[0].assembly


def noise(*shape, dtype=torch.uint8):
    """Returns random bits."""
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8, device=DEVICE).view(
        dtype
    )


def operand(kind, rows, cols, dtype):
    """Returns a weight with random values in one of the formats."""

    def scales(*shape):
        return (randn(*shape).abs() / 8 + 0.1).to(dtype)

    if kind in ("nf4", "nested nf4"):
        return four_bit((rows, cols), dtype, compress_statistics=kind != "nf4")[0]
    if kind == "mxfp4":
        form = WeightFormat(rows, cols, 32, dtype, is_mxfp4=True)
        return QuantizedWeight(form, noise(rows, cols // 2), noise(rows, cols // 32) % 4 + 124)
    if kind == "int8":
        return QuantizedWeight(WeightFormat(rows, cols, cols, dtype), noise(rows, cols, dtype=torch.int8), scales(rows))
    if kind.startswith("int4"):
        block = cols if kind == "int4 by row" else 32
        zero_points = None if kind == "int4" else noise(rows, cols // block, dtype=torch.int8) // 16
        words, table = noise(rows, cols // 8, dtype=torch.int32), table_of("int4", DEVICE)
        form = WeightFormat(rows, cols, block, dtype, low_first=True)
        return QuantizedWeight(form, words, scales(rows, cols // block), zero_points, table)
    values = (randn(rows, cols) * 20).to(torch.float8_e4m3fn)
    if kind == "fp8 by tensor":
        return QuantizedWeight(WeightFormat(rows, cols, rows * cols, dtype), values, scales(1))
    form = WeightFormat(rows, cols, 128, dtype, block_rows=128)
    return QuantizedWeight(form, values, scales(-(-rows // 128), -(-cols // 128)))


KINDS = ["nf4", "nested nf4", "mxfp4", "int8", "int4", "int4 with zero points", "int4 by row", "fp8 by tensor", "fp8"]


@pytest.mark.parametrize("kind", ["int4 with zero points", "fp8"])
@pytest.mark.parametrize("cols", [160, 136])
def test_zero_points_and_partial_tiles_are_dequantised(kind, cols, triton_forced):
    weight = operand(kind, 130, cols if kind == "fp8" else cols // 32 * 32, BF16)
    assert torch.equal(dequantize(weight), reference.dequantize(weight))


def assert_accurate_product(found, x, weight, bias):
    """Asserts an error of at most twice that of PyTorch's GEMM on the dequantised weight."""
    exact = reference.dequantize(weight._replace(format=weight.format._replace(dtype=FP32)))
    expected = F.linear(x.double(), exact.double(), None if bias is None else bias.double())
    errors = [(y - expected).norm() for y in (found, reference.quantized_linear(x, weight, bias))]
    assert (found.shape, found.dtype) == (expected.shape, x.dtype)
    assert errors[0] <= 2 * errors[1] + 4 * torch.finfo(FP32).eps * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_few_rows_read_the_packed_weight(kind, triton_forced):
    # The widths end within a tile, and NF4's blocks cross rows. The first has splits of K.
    for leading, rows, cols, dtype in (((3,), 140, 608, BF16), ((2, 35), 24, 96, FP32), ((20,), 264, 32, FP16)):
        weight, x = operand(kind, rows, cols, dtype), randn(*leading, cols + 8, dtype=dtype)[..., :cols]
        bias = None if dtype == FP16 else randn(rows, dtype=dtype)
        assert_accurate_product(packed_linear(x, weight, bias), x, weight, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_few_rows_repeat_bit_for_bit_and_are_captured(kind, triton_forced):
    weight, bias = operand(kind, 1000, 2880, BF16), randn(1000, dtype=BF16)
    for count in (1, 16, 17, 64, 128):
        x, graph = randn(count, 2880, dtype=BF16), torch.cuda.CUDAGraph()
        results = [packed_linear(x, weight, bias) for _ in range(5)]  # the last are a launch plan's
        with torch.cuda.graph(graph):
            results.append(packed_linear(x, weight, bias))
        graph.replay()
        assert_accurate_product(results[0], x, weight, bias)
        assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.parametrize("counts", [(0, 2, 0, 0, 1), (1, 0, 37, 0, 0)], ids=str)
def test_each_expert_multiplies_its_own_rows(counts, triton_forced):
    weight, bias, x = operand("mxfp4", 5 * 24, 288, FP32), randn(5, 24), randn(7, 288)
    chosen = torch.arange(5).repeat_interleave(torch.tensor(counts)).to(DEVICE)
    sources = torch.randint(7, (len(chosen) + 2,), dtype=torch.int32, device=DEVICE)  # the last two are skipped pairs
    found = quantized_gemm(x, weight, bias, torch.tensor(counts, device=DEVICE).cumsum(0, dtype=torch.int32), sources)
    by_expert = reference.quantized_linear(x, weight, bias.flatten()).view(7, 5, 24)
    torch.testing.assert_close(found[:-2], by_expert[sources[:-2], chosen], rtol=1e-4, atol=1e-4)


@each_backend
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("strategy", ["token", "group", "tensor"])
def test_inputs_are_rounded_as_compressed_tensors_does(strategy, dtype, backend):
    quantization, group = pytest.importorskip("compressed_tensors.quantization"), 32 if strategy == "group" else None
    args = quantization.QuantizationArgs(
        type="float", strategy=strategy, group_size=group, dynamic=strategy != "tensor"
    )
    x, scale = (
        (randn(2, 3, 96) * (3 * randn(2, 3, 96)).exp()).to(dtype),
        torch.full((1,), 0.02, device=DEVICE).to(dtype),
    )
    x[0, 0] = 0
    layer = types.SimpleNamespace(quantization_status=quantization.QuantizationStatus.COMPRESSED, input_scale=scale)
    with megawatt.use_backend(backend):
        found = quantize_input(x, InputQuantization(group, scale if strategy == "tensor" else None))
    # On a GPU, PyTorch divides by a number as it multiplies by the reciprocal, so a scale in fp32 may be an ulp off.
    expected = quantization.forward_quantize(layer, x, "input", args)
    torch.testing.assert_close(found, expected, rtol=2 * torch.finfo(FP32).eps, atol=0)


@pytest.mark.compile
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("kind", "count"), [("nested nf4", 8), ("int4 with zero points", 64), ("mxfp4", 32), ("fp8", 8)]
)
def test_few_rows_are_widened_in_registers(kind, count, arch):
    weight = QuantizedWeight._make(x.to("meta") if torch.is_tensor(x) else x for x in operand(kind, 128, 2048, BF16))
    x, ends = torch.empty(count, 2048, dtype=BF16, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    with compiling_for(arch) as builds:
        quantized_gemm(x, weight, None, *((ends, ends.new_empty(count)) if kind == "mxfp4" else ()))
        quantize_input(x, InputQuantization())
    assert not any(build.spilled_bytes for build in builds)
    if arch.startswith("sm_"):
        # A widened tile in shared memory would be a conversion between layouts of that tile's shape and dtype.
        assert not re.search(r"(convert_layout|local_alloc) %.*<64x128xbf16", builds[0].kernel.asm["ttgir"])
        assert "LDGSTS.E.BYPASS.128" in builds[0].assembly
