"""generate and Decoder follow the user's own layers and settings."""

import contextlib
import copy

import pytest
import torch
from support import randn
from tiny import CALLS, SMALL, assert_near, assert_ran, build, tokens, twins
from torch import nn
from transformers import GenerationMixin
from transformers.models.llama import modeling_llama

import megawatt

WIDTH = SMALL["hidden_size"]


class Steering(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.vector = layer, None

    def forward(self, *args, **kwargs):
        out = self.layer(*args, **kwargs)
        return out if self.vector is None else out + self.vector


class Steered(modeling_llama.LlamaDecoderLayer):
    vector = None

    def forward(self, *args, **kwargs):
        out = super().forward(*args, **kwargs)
        return out if self.vector is None else out + self.vector


class Recording(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.activations = layer, []

    def forward(self, *args, **kwargs):
        self.activations.append(self.layer(*args, **kwargs))
        return self.activations[-1]


def _as_subclass(layer):
    layer.__class__ = Steered
    return layer


def generators(wrap, engine):
    """Returns the stock model, ours, and the function that generates from ours."""
    stock = build(**SMALL).eval()
    stock.model.layers[0] = wrap(stock.model.layers[0])
    ours = copy.deepcopy(stock)
    return stock, ours, (megawatt.optimize if engine == "generate" else megawatt.Decoder)(ours).generate


def new_tokens(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


@pytest.mark.parametrize("engine", ["generate", "Decoder"])
@pytest.mark.parametrize("wrap", [Steering, _as_subclass], ids=["wrapper", "subclass"])
def test_the_text_follows_a_steering_vector(wrap, engine):
    (stock, ours, generate), prompt, texts = generators(wrap, engine), tokens(1, 3), []
    for vector in (None, 9 * randn(WIDTH), 9 * randn(WIDTH), None):
        stock.model.layers[0].vector = ours.model.layers[0].vector = vector
        texts.append(stock.generate(prompt, **new_tokens(5)))
        assert torch.equal(generate(prompt, **new_tokens(5)), texts[-1])
    assert not any(map(torch.equal, texts, texts[1:]))
    if engine == "generate":
        assert_ran(ours, "attention_varlen")


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [Steering, _as_subclass], ids=["wrapper", "subclass"])
def test_the_text_of_a_model_that_the_megakernel_would_take_follows_a_steering_vector(wrap):
    model = build(dtype=torch.bfloat16, hidden_size=256, intermediate_size=512, head_dim=64, num_attention_heads=4)
    layer = model.model.layers[1] = wrap(model.model.layers[1])
    prompt, wanted = tokens(1, 3), 7
    plain = megawatt.optimize(model.eval()).generate(prompt, **new_tokens(8))
    # So strong that it decides each token, however the rest is rounded.
    layer.vector = 1e5 * (model.lm_head.weight[wanted] / model.model.norm.weight).detach()
    assert plain[0, 3:].tolist() != [wanted] * 8
    assert model.generate(prompt, **new_tokens(8))[0, 3:].tolist() == [wanted] * 8


@pytest.mark.parametrize("engine", ["generate", "Decoder"])
def test_a_wrapper_keeps_the_activations_of_every_step(engine):
    stock, ours, generate = generators(Recording, engine)
    assert torch.equal(generate(tokens(1, 3), **new_tokens(24)), stock.generate(tokens(1, 3), **new_tokens(24)))
    found, expected = (model.model.layers[0].activations for model in (ours, stock))
    assert len(found) == 24
    for each in zip(found, expected, strict=True):
        assert_near(*each)


def test_generate_without_a_cache_rescales_a_dynamic_rope_as_stock_does():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
    stock, ours = (x.eval() for x in twins(max_position_embeddings=8, rope_parameters=rope, initializer_range=0.5))
    options = {"inputs": tokens(2, 6), **new_tokens(8)}
    expected = stock.generate(**options, use_cache=False)
    assert not torch.equal(stock.generate(**options), expected)
    assert torch.equal(ours.generate(**options, use_cache=False), expected)
    assert_ran(ours, "attention")


def test_generate_follows_a_config_that_is_no_longer_causal():
    stock, ours = (model.eval() for model in twins(initializer_range=0.5))
    options = {"inputs": tokens(2, 6), **new_tokens(CALLS)}
    assert torch.equal(ours.generate(**options), causal := stock.generate(**options))
    assert_ran(ours, "decode")
    stock.config.is_causal = ours.config.is_causal = False
    assert not torch.equal(expected := stock.generate(**options), causal)
    assert torch.equal(ours.generate(**options), expected)


@pytest.mark.parametrize(
    ("width", "length"), [(WIDTH, 2), pytest.param(256, 32, marks=pytest.mark.gpu)], ids=["narrow", "wide"]
)
def test_a_seed_repeats_the_first_sampled_text(width, length):
    model, texts = megawatt.optimize(build("gpt2", **SMALL | {"hidden_size": width}).eval()), []
    for seed in (1, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        texts.append(model.generate(tokens(4, 3), do_sample=True, top_k=0, **new_tokens(length)))
    assert torch.equal(texts[0], texts[2])
    assert not torch.equal(texts[0], texts[1])
    assert_ran(model, "decode")


def test_int8_refuses_code_whose_effects_would_land_on_a_copy():
    model = generators(Recording, "Decoder")[1]
    with pytest.raises(ValueError, match="changes the module"):
        megawatt.Decoder(model, precision="int8").generate(tokens(1, 3), **new_tokens(2))
    assert model.model.layers[0].activations == []


@pytest.mark.skipif(not hasattr(GenerationMixin, "_optimize_model_for_decode"), reason="this release has no switch")
def test_our_loop_switches_the_experts_for_decoding_as_the_stock_one_does(monkeypatch):
    (stock, ours), switches = (x.eval() for x in twins("mixtral", **SMALL, num_local_experts=4)), []

    @contextlib.contextmanager
    def switch(model):  # as transformers does on a GPU
        switches.append(before := model.get_experts_implementation())
        model.set_experts_implementation("batched_mm")
        yield
        model.set_experts_implementation(before)

    expected = stock.generate(tokens(1, 3), **new_tokens(3))
    monkeypatch.setattr(type(ours), "_optimize_model_for_decode", switch)
    with megawatt.use_backend("reference", ops="decode"):  # which runs the model's Python, as stock experts need
        assert torch.equal(ours.generate(tokens(1, 3), **new_tokens(3)), expected)
    assert switches
    assert ours.get_experts_implementation() == stock.get_experts_implementation()
    assert megawatt.explain(ours).backends["decode"] == ["reference"]
