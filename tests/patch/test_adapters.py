"""Adapters of PEFT within a traced layer."""

import pytest
import torch
from tiny import SMALL, assert_near, assert_same_gradients, batch, node_names, twins, with_adapters

pytestmark = pytest.mark.usefixtures("triton_forced")


@pytest.mark.parametrize(
    ("family", "options", "calls"),
    [
        ("qwen2", {"use_rslora": True, "rank_pattern": {"v_proj": 2}}, 5),
        ("qwen2", {"use_dora": True}, 4),
        ("qwen2", {"use_dora": True, "lora_dropout": 0.3}, 7),
    ],
    ids=str,
)
def test_layers_that_share_an_input_are_one_call(family, options, calls):
    stock, ours = (with_adapters(model, lora_alpha=6, **options) for model in twins(family, **SMALL))
    losses = []
    for model in (ours, stock):
        torch.manual_seed(0)  # DoRA's dropout stays PyTorch's
        losses.append(model(**batch(1, 5), use_cache=False).loss)
    names = node_names(losses[0])
    assert names.count("MegawattAdaptedLinearsBackward") == calls
    assert ("MegawattDoraBackward" in names) == ("use_dora" in options)
    assert not {"MmBackward0", "AddmmBackward0"} & set(names)
    torch.autograd.backward(losses)
    assert_near(*losses)
    assert_same_gradients(ours, stock)
