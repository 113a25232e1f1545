"""Each output of a replayed layer keeps the place in autograd that it has in stock."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from denoisers import twins
from support import DEVICE, randn
from tiny import SIZES, assert_near, assert_ran, assert_same_gradients, node_names, tokens
from torch import nn

import megawatt

pytestmark = pytest.mark.usefixtures("triton_forced")
CALLS = 5  # regions are recorded on later calls
WIDTH = 16


class Layer(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.norm, self.other_norm, self.finish = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), finish
        self.up, self.down, self.head = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.finish(self, x, x + self.down(F.gelu(self.up(self.norm(x)))).tanh())


def with_head(layer, x, hidden):
    return hidden, layer.head(layer.other_norm(hidden)).sin()


def with_entropy(layer, x, hidden):
    weights = (1000 * layer.head(hidden)).softmax(-1)  # some are 0, where the entropy's gradient is NaN
    return hidden, -(weights * weights.log()).sum(-1)


def with_probe(layer, x, hidden):
    return hidden, layer.head(layer.other_norm(hidden.detach())).square().mean()


def with_other_stream(layer, x, hidden):
    return hidden, x + layer.head(layer.other_norm(x)).sin()


def assert_same_steps(stock, ours, step):
    """Runs `step(model, x)`, which makes its own backward passes and returns an output that came from a region."""
    for _ in range(CALLS):
        x = randn(2, 5, WIDTH)
        for model in (stock, ours):
            model.zero_grad()
            out = step(model, x)
        assert_same_gradients(ours, stock)
    assert_ran(ours, "layer_norm")
    assert "MegawattRegionBackward" in node_names(out)


@pytest.mark.parametrize("finish", [with_head, with_entropy, with_probe, with_other_stream])
def test_an_unused_output_adds_nothing_to_the_gradients(finish):
    def step(model, x):
        (hidden := model(x)[0]).square().sum().backward()
        return hidden

    stock, ours = twins(lambda: Layer(finish))
    assert_same_steps(stock, ours, step)
    assert ours.head.weight.grad is None


def test_a_layer_that_only_an_unused_output_needs_gets_no_gradient():
    class Pair(Layer):
        def forward(self, x, y):
            return x + self.head(self.norm(x)).sin(), y + self.up(self.other_norm(y)).sum(-1, keepdim=True)

    def step(model, x):
        (out := model[1](x, model[0](x)[0])[0]).square().sum().backward()
        return out

    stock, ours = twins(lambda: nn.ModuleList([Layer(with_head), Pair(None)]))
    assert_same_steps(stock, ours, step)
    assert ours[0].up.weight.grad is None


@pytest.mark.parametrize("finish", [with_probe, with_other_stream])
def test_outputs_that_share_no_layer_may_each_have_a_backward(finish):
    def step(model, x):
        for out in reversed(model(x.clone().requires_grad_())):
            out.square().sum().backward()
        return out

    assert_same_steps(*twins(lambda: Layer(finish)), step)


def test_an_output_gets_the_gradient_of_another_that_was_computed_from_it():
    found = []

    def step(model, x):
        hidden, out = model(x)
        hidden.retain_grad()
        out.square().sum().backward()
        found.append(hidden.grad)
        return out

    assert_same_steps(*twins(lambda: Layer(with_head)), step)
    for stock, ours in zip(found[::2], found[1::2], strict=True):
        assert_near(ours, stock, 1e-4)


def test_attention_weights_that_a_layer_returns_get_their_gradient():
    config = transformers.MPNetConfig(**SIZES | {"num_hidden_layers": 1})
    stock, ours = twins(lambda: transformers.MPNetModel(config))
    for _ in range(CALLS):
        outputs = [model(tokens(1, 3), output_attentions=True) for model in (ours, stock)]
        assert_near(*(torch.autograd.grad(x.last_hidden_state[..., 0].sum(), x.attentions)[0] for x in outputs), 1e-3)
    assert "MegawattRegionBackward" in node_names(outputs[0].last_hidden_state)


def test_the_sum_alone_gives_a_fused_norm_s_weight_no_gradient():
    x, weight = randn(3, WIDTH).requires_grad_(), torch.ones(WIDTH, device=DEVICE, requires_grad=True)
    megawatt.ops.add_rms_norm(x, randn(3, WIDTH), weight)[1].sum().backward()
    assert weight.grad is None
    assert torch.equal(x.grad, torch.ones_like(x))


def test_outputs_that_share_memory_go_on_sharing_it():
    _, ours = twins(lambda: Layer(lambda _, x, hidden: (hidden, hidden[..., 0])))
    with torch.no_grad():
        for _ in range(CALLS):
            hidden, column = ours(randn(2, 5, WIDTH))
            hidden.zero_()
            assert not column.any()
    assert not megawatt.explain(ours).fallbacks
