"""The megakernel builds without a GPU at published shapes, fits each GPU, and has the intended instructions."""

import dataclasses
import itertools
import re

import pytest
import torch
import transformers

from megawatt.engines.decode.megakernel import build
from megawatt.engines.decode.megakernel.lowering import StepShape
from megawatt.engines.decode.megakernel.stages import ExpertsStage, GemvStage, LoraFactors
from megawatt.graph.guard import Guard
from megawatt.harness.models import LLAMA_1B, LLAMA_8B, QWEN3_5_2B_8_LAYERS, QWEN3_30B_A3B_6_LAYERS
from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat
from megawatt.patch.integrations.transformers.decoding.reader import network_of
from megawatt.runtime.offline import Build
from megawatt.runtime.targets import TARGETS

pytestmark = pytest.mark.compile
BF16, FP16 = torch.bfloat16, torch.float16
HOPPER = TARGETS["sm_90"]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(name):
    def convert(matrix):
        rows, cols = matrix.weight.shape[:-1].numel(), matrix.weight.shape[-1]
        block = {"nf4": 64, "int4": 128, "mxfp4": 32, "int8": cols}[name]
        form, count = WeightFormat(rows, cols, block, BF16, name == "mxfp4"), rows * cols // block
        values = empty(rows, cols, dtype=torch.int8) if name == "int8" else empty(rows, cols // 2, dtype=torch.uint8)
        rest = {
            "nf4": (empty(count // 256), None, empty(16), empty(count, dtype=torch.uint8), empty(256), empty()),
            "int4": (empty(count, dtype=BF16), None, empty(16)),
            "mxfp4": (empty(count, dtype=torch.uint8),),
            "int8": (empty(count),),
        }
        return matrix._replace(weight=QuantizedWeight(form, values, *rest[name]))

    return convert


def adapted(matrix):
    rows, cols = matrix.weight.shape
    return matrix._replace(adapter=LoraFactors(empty(16, cols), empty(rows, 16), 2.0, 0.05))


# The model's type and sizes, its dtype, the columns, what its matrices become, and the bytes that may spill.
CASES = {
    "1B": (("llama", LLAMA_1B), BF16, 1, None, 0),
    "1B, 16 columns": (("llama", LLAMA_1B), FP16, 16, None, 64),
    "1B, int8": (("llama", LLAMA_1B), FP16, 1, packed("int8"), 0),
    "1B, adapters": (("llama", LLAMA_1B), BF16, 1, adapted, 0),
    "8B, 8 columns": (("llama", LLAMA_8B), BF16, 8, None, 64),
    "8B, nf4": (("llama", LLAMA_8B), BF16, 1, packed("nf4"), 0),
    "8B, int4": (("llama", LLAMA_8B), BF16, 1, packed("int4"), 0),
    "gemma 4": (("gemma4_text", {"num_hidden_layers": 6}), BF16, 1, None, 0),
    "experts": (QWEN3_30B_A3B_6_LAYERS, BF16, 1, None, 0),
    "experts, 16 columns": (QWEN3_30B_A3B_6_LAYERS, BF16, 16, None, 64),  # in which ptxas 13.0 misses a stall
    "gpt-oss, mxfp4": (("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 32}), BF16, 2, packed("mxfp4"), 0),
    "hybrid": (QWEN3_5_2B_8_LAYERS, BF16, 1, None, 0),
    "1B, a draft": (("llama", LLAMA_1B), BF16, StepShape(8, is_draft=True), None, 0),
    "hybrid, a draft": (QWEN3_5_2B_8_LAYERS, BF16, StepShape(8, is_draft=True), None, 64),
    "gpt2": (("gpt2", {}), FP16, 4, None, 0),
}


def early_reads(assembly):
    """Returns the instructions that read a register within 8 cycles of the CS2R that zeroed it."""
    zeroed_at, found, now = {}, [], 0
    for text, high in re.findall(r"\*/\s+([^/]*?) ;\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/", assembly):
        target, _, sources = text.partition(", ")
        found += [text for each in re.findall(r"\bR(\d+)", sources) if now - zeroed_at.get(int(each), -8) < 8]
        if written := re.fullmatch(r"(\w\S*) R(\d+)", target):
            zeroed_at.pop(number := int(written[2]), None)
            zeroed_at |= {number: now, number + 1: now} if (written[1], sources) == ("CS2R", "SRZ") else {}
        now += 99 if text.startswith(("BRA", "EXIT")) else int(high, 16) >> 41 & 15
    return found


def unsynchronised_shuffles(assembly):
    """Returns how often a shuffle or a barrier follows a polling loop, and nothing has brought the warp together."""
    return len(re.findall(r"YIELD(?:(?!WARPSYNC|BRA\.DIV|VOTE|SHFL|BAR\.).)*(?:SHFL|BAR\.)", assembly, re.DOTALL))


def built(architecture, dtype, shape, convert, gpu=HOPPER):
    config = transformers.AutoConfig.for_model(architecture[0], **architecture[1])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for module in model.modules():  # the reader needs the values of these
        for name, x in module._buffers.items():
            module._buffers[name] = torch.ones_like(x, device="cpu") if "scalar" not in name else x
    network = network_of(model, Guard(model))
    *body, head = network.stages
    kind = ExpertsStage if any(isinstance(stage, ExpertsStage) for stage in body) else GemvStage
    for index, stage in enumerate(body):
        if convert and isinstance(stage, kind):
            matrices = {name: getattr(stage, name, None) for name in ("matrix", "gate", "up", "down")}
            body[index] = dataclasses.replace(stage, **{name: convert(x) for name, x in matrices.items() if x})
    shape = StepShape(shape) if isinstance(shape, int) else shape
    kernel = build.build_for(dataclasses.replace(network, stages=(*body, head)), shape, gpu, None).kernel
    return Build(kernel, kernel.shared_bytes, kernel.cubin)  # which asserts that shared memory suffices


@pytest.mark.parametrize("case", CASES)
def test_it_uses_bulk_copies_and_tensor_cores_and_has_no_fence(case):
    architecture, dtype, columns, convert, max_spilled = CASES[case]
    b = built(architecture, dtype, columns, convert)
    assert b.kernel.threads * b.registers <= 65_536
    assert b.spilled_bytes <= max_spilled
    assert early_reads(b.assembly) == []
    assert unsynchronised_shuffles(b.assembly) == 0
    assert all(each in b.assembly for each in ("UBLKCP", "LDSM", "LDG.E.128.STRONG.GPU", "STG.E.STRONG.GPU"))
    assert set(re.findall(r"HMMA\S*", b.assembly)) == {"HMMA.16816.F32" + ".BF16" * (dtype == BF16)}
    # It has no fence and no atomic, and converts int8 by bit operations.
    assert re.findall(r"\s(?:MEMBAR|ATOMG?|REDG?|I2F\S*\.S(?:8|16))\b", b.assembly) == []
    # A fault's flag is not read back. Later loads would share that load's scoreboard, and be waited for too early.
    accesses = re.findall(r"(?:LDG|STG)\.E\.STRONG\.SYS|BRA", b.assembly)
    assert ("STG.E.STRONG.SYS", "LDG.E.STRONG.SYS") not in itertools.pairwise(accesses)


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        ("sm_80", "1B, 16 columns"),
        ("sm_80", "experts"),
        ("sm_89", "1B, a draft"),
        ("sm_89", "8B, nf4"),
        ("sm_89", "hybrid"),
        ("sm_100", "1B"),
        ("sm_120", "8B, int4"),
    ],
)
def test_other_gpus_load_with_cp_async(arch, case):
    architecture, dtype, columns, convert, _ = CASES[case]
    b = built(architecture, dtype, columns, convert, TARGETS[arch])
    assert b.fits(TARGETS[arch])
    assert b.kernel.threads * b.registers <= 65_536
    assert b.spilled_bytes <= 64
    assert early_reads(b.assembly) == []
    assert "LDGSTS" in b.assembly
    assert "UBLKCP" not in b.assembly
