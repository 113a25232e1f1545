"""The backend that an op takes on a Hopper GPU when none is forced."""

import pytest
import torch
from support import assert_accurate, randn

from megawatt import ops
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.device import is_hopper

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _hopper():
    if not is_hopper(randn(1)):
        pytest.skip("needs a Hopper GPU")


def backend_of(op, *args, **kwargs):
    with BackendLog() as backend_log:
        op(*args, **kwargs)
    return dict(backend_log.entries)[op.__name__]


@pytest.mark.parametrize(("batch", "causal", "expected"), [(16, 0, "vendor"), (16, 1, "triton"), (1, 0, "triton")])
def test_cudnn_takes_an_odd_length_only_where_it_will_repeat(batch, causal, expected):
    q = randn(batch, 2, 197, 64, dtype=torch.bfloat16)
    assert backend_of(ops.attention, q, q, q, causal=bool(causal)) == expected


@pytest.mark.parametrize("change", [{}, {"length": 2048}, {"kv_heads": 8}, {"width": 64}, {"trains": False}], ids=str)
def test_cudnn_takes_causal_attention_only_to_train_wide_heads_on_short_rows_without_gqa(change):
    length, kv_heads, width, trains = ({"length": 1024, "kv_heads": 32, "width": 128, "trains": True} | change).values()
    q, k = (randn(16, heads, length, width, dtype=torch.bfloat16, grad=trains) for heads in (32, kv_heads))
    assert backend_of(ops.attention, q, k, k, causal=True) == ("sm90" if change else "vendor")


@pytest.mark.parametrize(("queries", "keys"), [(4608, 4608), (65536, 512)])
def test_cudnn_trains_neither_long_sequences_nor_few_keys(queries, keys):
    q, k = (randn(1, 16, length, 128, dtype=torch.bfloat16, grad=True) for length in (queries, keys))
    assert backend_of(ops.attention, q, k, k) == "sm90"


@pytest.mark.parametrize(("tokens", "learns", "expected"), [(2048, 1, "vendor"), (2049, 1, "sm90"), (2048, 0, "sm90")])
def test_the_loss_keeps_its_logits_only_in_place_of_a_larger_gradient(tokens, learns, expected):
    x, weight = randn(tokens, 1024, dtype=torch.float16, grad=True), randn(8192, 1024, dtype=torch.float16) / 16
    target = torch.randint(8192, (tokens,), device="cuda")
    inputs = {"x": x, "weight": weight.requires_grad_(bool(learns)), "target": target, "reduction": "sum"}
    assert backend_of(ops.linear_cross_entropy, **inputs) == expected
    assert_accurate("linear_cross_entropy", inputs | {"z_loss": 1e-4}, expected)
