"""The attention of torch.nn, alone and inside its Transformer."""

import copy
import pickle

import pytest
import torch
from support import COMPILER, DEVICE, randn
from tiny import assert_near, assert_same_gradients
from torch import nn

import megawatt
from megawatt.nn import multihead

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def twins(**options):
    """Returns (stock, optimized)."""
    stock = nn.Transformer(16, 2, 1, 1, 16, dropout=0.0, device=DEVICE, **{"batch_first": True} | options)
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return stock, megawatt.optimize(copy.deepcopy(stock), strict=True)


def padding(length, *kept):
    return torch.arange(length, device=DEVICE) >= torch.tensor(kept, device=DEVICE)[:, None]


def masks():
    return {
        "tgt_mask": torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1),
        "tgt_is_causal": True,
        "tgt_key_padding_mask": padding(5, 5, 3),
        "src_key_padding_mask": padding(7, 4, 6),
        "memory_key_padding_mask": padding(7, 4, 6),
    }


@pytest.fixture
def calls(monkeypatch):
    """Records for each dense call whether it was causal, its mask's shape and its bias."""
    seen, attention = [], multihead.attention_with_spans

    def spy(*args, causal, mask, bias, **options):
        seen.append((causal, None if mask is None else mask.shape, bias))
        return attention(*args, causal=causal, mask=mask, bias=bias, **options)

    monkeypatch.setattr(multihead, "attention_with_spans", spy)
    return seen


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_trains_with_no_bias_and_no_square_mask(batch_first, calls):
    stock, ours = twins(batch_first=batch_first, norm_first=not batch_first)
    source, target, upstream = (randn(2, length, 16).transpose(0, 1 - batch_first) for length in (7, 5, 5))
    outputs = [model(source, target, **masks()) for model in (ours, stock)]
    for out in outputs:
        out.backward(upstream)
    assert_near(*outputs)
    assert_same_gradients(ours, stock)
    assert calls == [(False, (2, 1, 1, 7), None), (True, (2, 1, 1, 5), None), (False, (2, 1, 1, 7), None)]
    report = megawatt.explain(ours)
    assert sum(pattern == "attention" for pattern in report.patched.values()) == 3
    assert not report.fallbacks


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize(
    ("options", "op"),
    [
        (dict, "attention"),
        (lambda: {"src_key_padding_mask": padding(7, 4, 6)}, "attention_varlen"),  # nested: padded rows are blanked
        (lambda: {"src_key_padding_mask": ~padding(7, 4, 6)}, "attention"),
        (lambda: {"mask": nn.Transformer.generate_square_subsequent_mask(7, DEVICE)}, "attention"),
    ],
    ids=["plain", "right padding", "left padding", "causal"],
)
def test_inference_gives_the_results_of_the_fast_path(options, op, calls):
    stock, ours = (model.encoder.eval() for model in twins())
    x = randn(2, 7, 16)
    with torch.inference_mode():
        assert_near(ours(x, **options()), stock(x, **options()))
    assert megawatt.explain(ours).backends[op] == ["triton"]
    assert all(bias is None for _, _, bias in calls)


def test_the_fast_path_stays_where_our_kernel_would_not_run():
    stock, ours = (model.encoder.layers[0].double().eval() for model in twins())
    x = randn(2, 7, 16).double()
    ours.linear1.forward = None  # the native op calls no child
    with torch.no_grad():
        assert torch.equal(ours(x), stock(x))
    assert "float64" in megawatt.explain(ours).fallbacks["self_attn"]


@pytest.mark.usefixtures("triton_forced")
def test_copies_hooks_verify_and_restore():
    stock, ours = (model.encoder.eval() for model in twins())
    x, fired = randn(1, 7, 16), []
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert megawatt.verify(ours, x).ok
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    ours.layers[0].self_attn.register_forward_hook(lambda *_: fired.append(True))
    with torch.no_grad():
        ours.layers[0].self_attn.in_proj_weight.zero_()
        ours(x)
        for twin in copies:
            assert_near(twin(x), stock(x))
            assert torch.equal(megawatt.restore(twin)(x), stock(x))
            assert [set(vars(part)) for part in twin.modules()] == [set(vars(part)) for part in stock.modules()]
            assert twin.layers[0].activation_relu_or_gelu == 1
    assert fired


def test_explain_says_what_stays_on_pytorch():
    class Own(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)

    kinds = Own, nn.MultiheadAttention, megawatt.nn.MultiheadAttention
    model, x = megawatt.optimize(nn.ModuleList(kind(16, 2, device=DEVICE) for kind in kinds)), randn(5, 16)
    assert model[1](x, x, x)[1].shape == (5, 5)
    report = megawatt.explain(model)
    assert report.patched == {"1": "attention", "2": "attention"}
    assert "forward of its own" in report.skipped["0"]
    assert "need_weights=False" in report.fallbacks["1"]


@pytest.mark.usefixtures("triton_forced")
def test_an_encoder_compiles_as_one_graph(calls):
    torch.compiler.reset()
    stock, ours = (model.encoder.eval() for model in twins())
    x, options = randn(2, 7, 16), {"src_key_padding_mask": ~padding(7, 4, 2)}
    with torch.no_grad():
        assert_near(torch.compile(ours, fullgraph=True, backend=COMPILER)(x, **options), stock(x, **options))
    assert calls == [(False, (2, 1, 1, 7), None)]
