import inspect

import pytest
import torch
from support import DEVICE, randn
from tiny import assert_near, assert_same_gradients

import megawatt
from megawatt.runtime.backend_log import BackendLog


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("options", [{"normalized_shape": 8}, {"normalized_shape": (3, 8), "eps": 0.1}], ids=str)
def test_a_module_stands_in_for_its_counterpart(name, options):
    ours, theirs = (getattr(package, name)(**options, device=DEVICE) for package in (megawatt.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = randn(2, 3, 8) * 1e-3
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match=r"must have shape .*got \[2, 3, 7\]"):
        ours(x[..., :7])


def attention_twins(**options):
    ours, theirs = (package.MultiheadAttention(16, 2, device=DEVICE, **options) for package in (megawatt.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def blocked(*shape):
    """Returns a random mask, whose first row blocks every key if it has several."""
    mask = torch.rand(shape, device=DEVICE) < 0.3
    mask.view(-1, shape[-1])[0] = len(shape) > 1
    return mask


def future(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool, device=DEVICE).triu(1)


def ends(keys):
    return torch.arange(keys, device=DEVICE) >= torch.tensor([[keys], [3]], device=DEVICE)


EXTRA_KEYS = {"add_bias_kv": True, "add_zero_attn": True}
# The module's options, the shapes of its distinct inputs, and its masks.
CALLS = {
    "self": ({"batch_first": True}, [(2, 5, 16)], dict),
    "cross, no bias": ({"bias": False}, [(5, 2, 16), (7, 2, 16)], lambda: {"key_padding_mask": blocked(2, 7)}),
    "kdim": ({"kdim": 6, "vdim": 9}, [(5, 2, 16), (7, 2, 6), (7, 2, 9)], lambda: {"attn_mask": blocked(4, 5, 7)}),
    "unbatched": (
        {"batch_first": True},
        [(5, 16), (7, 16), (7, 16)],
        lambda: {"attn_mask": blocked(2, 5, 7), "key_padding_mask": blocked(7)},
    ),
    "extra keys": (EXTRA_KEYS, [(5, 2, 16)], lambda: {"attn_mask": blocked(5, 5), "key_padding_mask": blocked(2, 5)}),
    "learned masks": (
        {},
        [(5, 2, 16)],
        lambda: {"attn_mask": randn(5, 5, grad=True), "key_padding_mask": randn(2, 5, grad=True)},
    ),
    "causal, more keys": ({}, [(3, 2, 16), (7, 2, 16)], lambda: {"attn_mask": future(3, 7), "is_causal": True}),
    "causal, extra keys": (
        EXTRA_KEYS,
        [(7, 2, 16), (3, 2, 16)],
        lambda: {"attn_mask": future(7, 3), "is_causal": True},
    ),
    "causal, padded, extra keys": (
        EXTRA_KEYS,
        [(5, 2, 16)],
        lambda: {"attn_mask": future(5, 5), "key_padding_mask": ends(5), "is_causal": True},
    ),
}


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("case", CALLS)
def test_multihead_attention_gives_pytorchs_outputs_and_gradients(case):
    options, shapes, make_masks = CALLS[case]
    modules, given, masks = attention_twins(**options), [randn(*shape, grad=True) for shape in shapes], make_masks()
    leaves = given + [mask for mask in masks.values() if getattr(mask, "requires_grad", False)]
    upstream, results = randn(*shapes[0]), []
    with BackendLog() as backend_log:
        for module in modules:
            out, weights = module(*(given + given[-1:] * 2)[:3], need_weights=False, **masks)
            assert weights is None
            out.backward(upstream)
            results.append([out] + [leaf.grad for leaf in leaves])
            for leaf in leaves:
                leaf.grad = None
    assert backend_log.entries
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs)
    assert_same_gradients(*modules)


@pytest.mark.usefixtures("triton_forced")
def test_multihead_attention_weights_autocast_and_dropout():
    (ours, theirs), x = attention_twins(dropout=0.5), randn(5, 2, 16)
    assert list(inspect.signature(ours.forward).parameters) == list(inspect.signature(theirs.forward).parameters)
    assert not torch.equal(*(ours(x, x, x, need_weights=False)[0] for _ in range(2)))
    torch.testing.assert_close(ours.eval()(x, x, x), theirs.eval()(x, x, x))
    options = {"need_weights": False, "attn_mask": randn(5, 5)}
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near(ours(x, x, x, **options)[0], theirs(x, x, x, **options)[0], 2e-2)


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize(
    "change",
    [
        lambda: {"is_causal": True},
        lambda: {"attn_mask": blocked(1, 5)},
        lambda: {"attn_mask": blocked(2, 5, 5)},
        lambda: {"attn_mask": blocked(5, 5).long()},
        lambda: {"attn_mask": randn(5, 5).double()},
        lambda: {"key_padding_mask": blocked(5, 2)},
        lambda: {"query": randn(5, 2, 8)},
        lambda: {"query": randn(5, 16)},
        lambda: {"value": randn(4, 2, 16)},
    ],
)
def test_multihead_attention_raises_pytorchs_errors(change):
    arguments = dict.fromkeys(("query", "key", "value"), randn(5, 2, 16)) | change()
    errors = []
    for module in attention_twins():
        with pytest.raises((AssertionError, RuntimeError)) as caught:
            module(**arguments, need_weights=False)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]
