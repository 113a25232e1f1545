"""The variants that need the most shared memory or tensor memory fit the GPUs that have the least."""

import random

import pytest
import torch
from builds import build, run_adapters
from calls import BUILDERS, Picker
from support import SPECS

import megawatt
from megawatt.ops.spec import Case, fixed, normal
from megawatt.runtime.offline import compiling_for, dry_running_on
from megawatt.runtime.targets import TARGETS

pytestmark = pytest.mark.compile
BF16, FP32 = torch.bfloat16, torch.float32


def attention(width, queries=256, keys=256, group=1, trains=True, **options):
    q, kv = normal(1, 2 * group, queries, width, learned=trains), normal(1, 2, keys, width, learned=trains)
    return Case("", q=q, k=kv, v=kv, **options)


@pytest.mark.parametrize(
    ("name", "case", "dtype", "arch"),
    [
        ("attention", attention(256, bias=normal(1, 2, 256, 256)), BF16, "sm_89"),
        ("attention", attention(512, trains=False), FP32, "sm_120"),
        ("attention", attention(128, 12, 4096, 4, trains=False), FP32, "sm_100"),
        *(("mlp", SPECS["mlp"].benchmarks[0], FP32, arch) for arch in ("sm_89", "sm_100")),
        *((name, SPECS[name].benchmarks[0], FP32, "sm_100") for name in ("gated_mlp", "moe", "gated_delta_rule")),
    ],
    ids=lambda x: "" if isinstance(x, Case) else str(x),
)
def test_a_large_variant_fits(name, case, dtype, arch):
    build(SPECS[name], case, arch, dtype)


def test_an_fp32_adapter_of_rank_64_fits_tensor_memory():
    with torch.device("meta"), compiling_for("sm_100") as builds:
        run_adapters(64, FP32)
    assert 0 < max(each.tensor_columns for each in builds) <= TARGETS["sm_100"].tensor_columns


def test_a_backward_that_no_tile_fits_is_left_to_another_backend():
    with dry_running_on(TARGETS["sm_89"]):
        inputs = attention(512).inputs(FP32, "meta")
        assert megawatt.ops.attention(**inputs).requires_grad
        with megawatt.use_backend("triton"), pytest.raises(megawatt.Unsupported, match="more shared memory"):
            megawatt.ops.attention(**inputs)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("arch", TARGETS)
def test_attention_with_drawn_options_fits(arch, seed):
    draw = random.Random(f"{arch} {seed}")
    queries, keys = draw.choice([(256, 256), (256, 256), (12, 4096)])
    every = {
        "bias": normal(1, 1, queries, keys, learned=draw.random() < 0.5),
        "mask": fixed([True] * keys, torch.bool),
        "softcap": 3.0,
        "dropout": 0.1,
        "causal": True,
    }
    options = dict(draw.sample(sorted(every.items()), draw.randrange(4)))
    case = attention(draw.choice([40, 64, 96, 128, 160, 256]), queries, keys, draw.choice([1, 4]), **options)
    build(SPECS["attention"], case, arch, draw.choice([BF16, FP32]))


class LargePicker(Picker):
    """Picks sizes at which launchers take their largest tiles."""

    def __call__(self, *choices):
        return self.draw.choice(choices)

    def size(self):
        return self(64, 128, 520, 2048)

    def rows(self):
        return (self(8, 100, 8192),)


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(
    "names", [("linear", "qkv", "matmul"), ("mlp", "gated_mlp", "linear_cross_entropy"), ("moe", "grouped_matmul")]
)
def test_a_gemm_with_drawn_options_fits(names, arch):
    pick = LargePicker(random.Random(f"{arch} {names}"))
    name = pick(*names)
    build(SPECS[name], Case(name, **BUILDERS[name](pick, name)), arch, pick(BF16, FP32))
