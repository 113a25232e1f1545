"""A layer of transformers that has been recorded as a region trains as it did before."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from support import DEVICE
from tiny import LISTED, SIZES, assert_near, assert_same_gradients, assert_same_step, batch, build, node_names, twins

import megawatt

pytestmark = pytest.mark.usefixtures("triton_forced")


def regions_in(loss):
    return sum("Region" in name for name in node_names(loss))


def warm(model, inputs):
    return [regions_in(model(**inputs).loss) for _ in range(4)][-1]


def inputs_of(kind="plain", seed=0):
    inputs, columns = batch(seed=seed) | {"use_cache": False}, torch.arange(11, device=DEVICE)
    if kind == "padded":
        inputs["attention_mask"] = torch.stack((columns < 7 + seed, columns >= 0)).long()
    if kind == "packed":
        inputs["position_ids"] = torch.stack((columns % (4 + seed), columns))
    return inputs


@pytest.mark.parametrize(
    ("family", "kind"), [*((family, "plain") for family in LISTED), ("llama", "padded"), ("llama", "packed")]
)
def test_follows_new_data_and_new_weights(family, kind):
    stock, ours = twins(family, num_hidden_layers=1 + (family == "llama"))
    assert warm(ours, inputs_of(kind)) == stock.config.num_hidden_layers
    for parameter in (*stock.parameters(), *ours.parameters()):
        parameter.data = parameter.data * 0.8
    assert regions_in(ours(**inputs_of(kind, 1)).loss) == stock.config.num_hidden_layers
    assert_same_step(stock, ours, inputs_of(kind, 1))


def test_an_encoder_with_dropout_draws_what_it_drew_unrecorded():
    config = transformers.BertConfig(**SIZES | {"num_hidden_layers": 1})
    recorded = megawatt.optimize(transformers.BertForMaskedLM(config).to(DEVICE).train())
    plain = copy.deepcopy(recorded)
    assert warm(recorded, batch()) == 1
    losses = []
    for model in (recorded, plain):
        torch.manual_seed(3)
        losses.append(model(**batch()).loss)
        losses[-1].backward()
    assert list(map(regions_in, losses)) == [1, 0]
    assert_near(*losses)
    assert_same_gradients(recorded, plain)


def test_follows_settings_adapters_and_hooks():
    stock = peft.get_peft_model(build(num_hidden_layers=1), peft.LoraConfig(r=4, init_lora_weights=False))
    ours, seen = megawatt.optimize(copy.deepcopy(stock)), []
    changes = [
        lambda layer: setattr(layer.self_attn, "scaling", 1.0),
        lambda layer: layer.self_attn.q_proj.scaling.update(default=0.1),
        lambda layer: layer.mlp.up_proj.weight.requires_grad_(),
        lambda layer: layer.mlp.register_forward_hook(lambda *_: seen.append(layer)),
    ]
    for change in changes:
        assert warm(ours, inputs_of()) == 1
        for model in (stock, ours):
            change(model.base_model.model.model.layers[0])
        assert_same_step(stock, ours, inputs_of())
    warm(ours, inputs_of())
    assert len(seen) == 6
    assert "its part mlp is hooked" in str(megawatt.explain(ours))


def test_a_cache_is_still_filled_and_lengths_that_vary_are_not_recorded_outside_buckets():
    ours = twins(num_hidden_layers=1, output_hidden_states=True)[1]
    for _ in range(5):
        assert ours(**batch()).past_key_values.get_seq_length() == 11
    assert not any(regions_in(ours(**batch(1, length), use_cache=False).loss) for length in [3, 4, 5, 6] * 4)


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x[None]], ids=["itself", "a view"])
def test_a_layer_that_writes_into_a_tensor_does_so_once(through, monkeypatch):
    ours = twins(num_hidden_layers=1)[1]
    attention = ours.model.layers[0].self_attn
    attention.register_buffer("calls", torch.zeros((), device=DEVICE))
    forward = type(attention).forward

    def counting(self, *args, **kwargs):
        through(self.calls).add_(1)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(type(attention), "forward", counting)
    megawatt.optimize(megawatt.restore(ours))
    assert warm(ours, inputs_of()) == 0
    assert attention.calls == 4


def test_pickles_restores_and_can_be_skipped():
    stock, ours = twins(num_hidden_layers=1)
    assert warm(ours, inputs_of()) == 1
    assert_same_step(stock, pickle.loads(pickle.dumps(ours)), inputs_of())
    assert warm(megawatt.optimize(ours, skip=("block", "attention", "rope")), inputs_of()) == 0
    assert not any("forward" in vars(module) for module in megawatt.restore(megawatt.optimize(ours)).modules())


def test_a_layer_that_checkpoints_within_its_forward_may_pass_the_mask_to_it(monkeypatch):
    stock, ours = twins(num_hidden_layers=1)
    kind = type(stock.model.layers[0])
    inner = kind.forward

    def forward(self, x, attention_mask, **rest):
        def run(x, mask):
            return inner(self, x, attention_mask=mask, **rest)

        return torch.utils.checkpoint.checkpoint(run, x, attention_mask, use_reentrant=True)

    monkeypatch.setattr(kind, "forward", forward)
    assert_same_step(stock, ours, inputs_of("padded"))
