"""Kernels in which tiles of two swizzle modes reuse one shared-memory address, which ptxas 12.8 miscompiles."""

import re

import pytest
import torch
import triton
from support import SPECS, assert_accurate

import megawatt
from megawatt.ops.spec import Case, normal
from megawatt.runtime import ptxas
from megawatt.runtime.offline import compiling_for

BF16, FP32 = torch.bfloat16, torch.float32
# The high word of a descriptor in the 128, 64 and 32-byte swizzle modes.
ADDS_A_MODE = re.compile(r"(U?R\d+)(?:\.reuse)?, (?:0x40000040|-0x7fffffe0|-0x3ffffff0),")


def attention(width, value_width):
    q, k, v = normal(2, 2, 200, width), normal(2, 1, 200, width), normal(2, 1, 200, value_width)
    return "attention", Case(f"attention {width} {value_width}", q=q, k=k, v=v)


def mlp(width, hidden, out):
    first = {"w1": normal(hidden, width, std=width**-0.5), "b1": normal(hidden)}
    last = {"w2": normal(out, hidden, std=hidden**-0.5), "b2": normal(out)}
    return "mlp", Case(f"mlp {width} {hidden} {out}", x=normal(300, width), **first, **last)


def each_of(*calls):
    return pytest.mark.parametrize(("name", "case"), calls, ids=[case.name for _, case in calls])


def miscompiled_adds(assembly):
    """Returns the adds that make a descriptor's high word from anything but the zero above a 32-bit address."""
    zeroed, found = set(), []
    for operation, target, sources in re.findall(r"\*/\s+(?:@!?U?P\d )?(\S+) (U?R\d+), (.*?) ;", assembly):
        if operation.endswith("IADD3.X") and (add := ADDS_A_MODE.match(sources)) and add[1] not in zeroed:
            found.append(f"{operation} {target}, {sources}")
        written = {target, f"R{int(target[1:]) + 1}"} if operation == "CS2R" else {target}
        zeroed = zeroed | written if re.fullmatch(r"([US]?RZ(, )?)+", sources) else zeroed - written
    return found


def build(name, case):
    with compiling_for("sm_90") as builds, megawatt.use_backend("triton"):
        out = SPECS[name].op(**case.inputs(FP32, "meta"))
        out.backward(torch.empty_like(out))
    return builds


@pytest.mark.compile
@each_of(attention(16, 64), attention(64, 16), mlp(128, 520, 128))
def test_no_descriptor_comes_from_an_uninitialised_register(name, case):
    assert [(b.name, add) for b in build(name, case) for add in miscompiled_adds(b.assembly)] == []


@pytest.mark.compile
@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="needs ptxas 12.8")
def test_the_miscompilation_shows_without_the_workaround(monkeypatch):
    from megawatt.ops.mlp.kernel import narrow_mlp_backward_kernel

    monkeypatch.setattr(ptxas, "split_descriptor_adds", lambda ptx: ptx)
    narrow_mlp_backward_kernel.device_caches.clear()
    try:
        assert any(miscompiled_adds(b.assembly) for b in build(*mlp(128, 520, 128)))
    finally:
        narrow_mlp_backward_kernel.device_caches.clear()


def test_only_a_second_mode_at_one_address_is_rewritten():
    wide, narrow = 0x4000004000000002, 0xC000001000000020 - 2**64
    kept = f".version 8.7\nwgmma\nadd.s64 \t%rd3, %rd1, {wide};\nadd.s64 \t%rd4, %rd2, {narrow};\n"
    mixed = f"{kept}add.s64 \t%rd5, %rd1, {narrow};"
    assert ptxas.split_descriptor_adds(kept) == kept
    assert ptxas.split_descriptor_adds(mixed) == (
        f"{kept}{{ .reg .b32 low, high; mov.b64 {{low, high}}, %rd1; add.cc.u32 low, low, 32; "
        f"addc.u32 high, high, {0xC0000010}; mov.b64 %rd5, {{low, high}}; }}"
    )
    newer = mixed.replace("8.7", "8.8")
    assert ptxas.split_descriptor_adds(newer) == newer


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@each_of(
    attention(16, 64), attention(64, 16), attention(32, 64), attention(20, 36),
    mlp(128, 520, 128), mlp(64, 256, 64), mlp(128, 77, 30), mlp(32, 128, 128),
)  # fmt: skip
def test_mixed_widths_meet_the_accuracy_rule(name, case, dtype):
    assert_accurate(name, case.inputs(dtype, "cuda"))
