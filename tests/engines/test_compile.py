"""The kernels of generation and Hopper's quantiser build without a GPU, fit, and have the intended instructions."""

import re

import pytest
import torch

from megawatt.engines.decode.int8_kernel import quantize_weights
from megawatt.engines.decode.megakernel import sampler
from megawatt.ops.matmul.configs import _STREAMING, FEW_ROWS, portable_tiles
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.formats.kernel.few_rows import quantized_gemm
from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat
from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.ops.matmul.sm90.quantize import quantize
from megawatt.runtime.offline import Build, compiling_for
from megawatt.runtime.targets import TARGETS

pytestmark = pytest.mark.compile
BF16, FP16 = torch.bfloat16, torch.float16
HOPPER = TARGETS["sm_90"]


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def built(kernel):
    return Build(kernel, kernel.shared_bytes, kernel.cubin)


def missing(b, *instructions):
    return [instruction for instruction in instructions if instruction not in b.assembly]


def assert_fits_hopper(b, blocks=1):
    """Asserts that `blocks` blocks fit on one SM, counting the kernel's static shared memory."""
    assert blocks * (b.shared_bytes + b._resource("SHARED", "")) <= HOPPER.shared_bytes + 1024  # the driver's own
    assert blocks * b.kernel.threads * b.registers <= 65_536


def test_four_blocks_of_the_greedy_sampler_share_an_sm():
    b = built(sampler.kernel_for(128_256, torch.float16, True, HOPPER))
    assert_fits_hopper(b, blocks=4)
    assert missing(b, "UCGABAR_WAIT", "REDUX") == []


@pytest.mark.parametrize(("vocab_size", "dtype"), [(1001, torch.float32), (sampler.MAX_VOCAB_SIZE, torch.bfloat16)])
def test_the_sampler_keeps_its_histograms_within_a_cluster(vocab_size, dtype):
    b = built(sampler.kernel_for(vocab_size, dtype, False, HOPPER))
    assert_fits_hopper(b)
    assert missing(b, "UCGABAR_WAIT", "ATOMS.ADD") == []
    # Atomics on floats would be loops of compare-and-swap, and would not repeat.
    assert re.findall(r"\s(?:ATOMG?|REDG?|ATOMS\.CAS\w*)\b", b.assembly) == []


@pytest.mark.parametrize(("arch", "is_greedy"), [("sm_80", True), ("sm_89", False), ("sm_120", False)])
def test_without_clusters_all_of_a_launch_s_sampling_blocks_are_resident(arch, is_greedy):
    b = built(sampler.kernel_for(151_936, torch.bfloat16, is_greedy, TARGETS[arch]))
    assert b.kernel.cooperative
    assert 1024 * b.registers <= 65_536
    assert "UCGABAR" not in b.assembly


@pytest.mark.parametrize(
    ("dtype", "kind", "inputs", "dropout", "wants"),
    [
        (BF16, "plain", 0, 0.0, [Fp8Layouts(1, 1, col_sums=True)]),
        (FP16, "activate", 0, 0.1, [Fp8Layouts(row_major=1)]),
        (BF16, "gate_grad", 2, 0.0, [Fp8Layouts(1, 1), Fp8Layouts(1, 1), Fp8Layouts(transposed=FP8_BLOCK)]),
    ],
    ids=["plain", "dropout", "gate_grad"],
)
def test_the_quantiser_moves_128_bits_at_a_time_with_two_blocks_per_sm(dtype, kind, inputs, dropout, wants):
    x = empty(4096, 1024, dtype=dtype)
    with compiling_for(HOPPER) as builds:
        quantize([x], Epilogue(kind, (), [x] * inputs, "silu", dropout), wants)
    (b,) = builds
    assert_fits_hopper(b, blocks=2)
    assert b.spilled_bytes == 0
    assert missing(b, "LDGSTS.E.BYPASS.128", "F2FP.SATFINITE.E4M3", "STG.E.128") == []


@pytest.mark.parametrize(
    ("arch", "dtype"), [*((arch, BF16) for arch in TARGETS), ("sm_89", FP16), ("sm_89", torch.float32)], ids=str
)
def test_the_int8_kernels_build_for_each_gpu(arch, dtype):
    weight, values = (empty(8192, 2048, dtype=each) for each in (dtype, torch.int8))
    scales = empty(8192, dtype=torch.float32)
    with compiling_for(arch) as builds:
        quantize_weights(weight, values, scales)
        operand = QuantizedWeight(WeightFormat(8192, 2048, 2048, dtype), values, scales)
        quantized_gemm(weight[:8], operand, empty(8192, dtype=dtype))
    quantizer, gemm, *_ = builds
    assert max(b.shared_bytes for b in builds) <= TARGETS[arch].shared_bytes
    if arch == "gfx942":
        assert missing(gemm, "v_mfma") == []
    else:
        assert missing(quantizer, "LDG.E.128") + missing(gemm, "LDGSTS.E.BYPASS.128", "HMMA") == []


@pytest.mark.parametrize("cols", [2048, 8192])
@pytest.mark.parametrize(("kind", "terms"), [("plain", 1), ("plain", 2), ("gate", 2)])
def test_the_tiles_for_few_rows_fit_the_smallest_shared_memory(kind, terms, cols):
    term = GemmTerm(empty(FEW_ROWS, 2048), empty(cols, 2048).t())
    with compiling_for("sm_89") as builds:
        assert portable_tiles(term, kind) in _STREAMING
        run_gemm("triton", [term] * terms, Epilogue(kind, [empty_matrix(term.a, FEW_ROWS, cols)]))
    (b,) = builds
    assert b.shared_bytes <= TARGETS["sm_89"].shared_bytes
    assert missing(b, "LDGSTS.E.BYPASS.128", "HMMA") == []
