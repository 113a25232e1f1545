"""explain says how much of a model is ours, and names each part that stays stock with its reason."""

import peft
import pytest
import tiny_models
import torch
from denoisers import ready
from support import DEVICE, randn
from tiny import batch, build, tokens
from torch import nn

import megawatt

LAYER = "model.layers.0"


def family(name):
    model = next(each for each in tiny_models.candidates("causal", name) if isinstance(each, nn.Module))
    return megawatt.optimize(model.to(DEVICE))


def llama(**options):
    return megawatt.optimize(build(num_hidden_layers=1), **options)


def share_without(model, *words):
    sizes = {name: x.numel() for name, x in model.named_parameters() if x.ndim >= 2 and "embed" not in name}
    return sum(size for name, size in sizes.items() if not any(word in name for word in words)) / sum(sizes.values())


def reports(model):
    """Yields the model's report before any call, and after one."""
    yield megawatt.explain(model)
    model(**batch(1, 4), use_cache=False).loss.backward()
    yield megawatt.explain(model)


def assert_named(report, path, *words):
    """Asserts that the words are in the report's fields, and on the part's own line of its text."""
    assert all(word in report.stock[path] for word in words)
    names = path, ".".join("*" if name.isdigit() else name for name in path.split("."))
    lines = [line for line in str(report).splitlines() if line.split()[0] in names]
    assert any(all(word in line for word in words) for line in lines)


def test_all_of_a_llama_is_ours():
    for report in reports(llama()):
        assert (report.share, report.stock) == (1, {})
        assert str(report).startswith("100% of the matmul weights")


def test_the_share_leaves_out_what_no_chosen_pattern_takes():
    model = llama(only=["mlp", "loss"])
    for report in reports(model):
        assert report.share == pytest.approx(share_without(model, "self_attn"))
        assert str(report).startswith(f"{report.share:.0%} of the matmul weights")
        assert set(report.stock) == {f"{LAYER}.self_attn.{name}_proj" for name in "qkvo"}


def test_nothing_of_a_restored_model_is_ours():
    report = megawatt.explain(megawatt.restore(llama()))
    assert report.share == 0
    assert str(report).startswith("Nothing is fused")


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_experts_that_stay_stock_are_named(name):
    model = megawatt.optimize(family(name), skip="experts")
    for report in reports(model):
        assert_named(report, f"{LAYER}.mlp.experts", "experts:")
        assert share_without(model, ".mlp.") <= report.share <= share_without(model, "experts")


@pytest.mark.parametrize(
    ("name", "path"), [("mamba2", "backbone.layers.0.mixer"), ("qwen3_next", f"{LAYER}.linear_attn")]
)
def test_recurrent_layers_that_stay_stock_are_named(name, path):
    model = megawatt.optimize(family(name), skip="recurrent")
    for report in reports(model):
        assert_named(report, path, "recurrent:")
        assert report.share <= share_without(model, path.rpartition(".")[2])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.lstm(x)[0])


def test_an_lstm_is_named():
    model = megawatt.optimize(ready(Tagger))
    model(randn(3, 2, 16))
    assert_named(report := megawatt.explain(model), "lstm", "recurrent:")
    assert str(report).startswith("0% of the matmul weights")


@pytest.mark.parametrize(
    ("config", "word"),
    [
        (peft.LoraConfig(r=2, target_modules=["v_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "ALora"),
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "ia3"),
    ],
    ids=["aLoRA", "IA3"],
)
def test_an_adapter_that_is_neither_lora_nor_dora_is_named(config, word):
    model = megawatt.optimize(peft.get_peft_model(build(num_hidden_layers=1), config))
    for report in reports(model):
        assert_named(report, f"base_model.model.{LAYER}.self_attn.v_proj", "adapter:", word)
        assert report.share < 1


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_and_dora_are_ours(use_dora):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=use_dora)
    for report in reports(megawatt.optimize(peft.get_peft_model(build(num_hidden_layers=1), config))):
        assert (report.share, report.stock) == (1, {})


class Int8Linear(nn.Linear):
    """A Linear with a forward of its own, from a library that megawatt does not know."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, bias=False)
        self.weight = nn.Parameter((layer.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.to(x.dtype).T / 100


def test_a_quantised_layer_is_named():
    model = build(num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.q_proj = Int8Linear(attention.q_proj)
    for report in reports(megawatt.optimize(model)):
        assert_named(report, f"{LAYER}.self_attn.q_proj", "quantised:", "Int8Linear")
        assert report.share == pytest.approx(share_without(model, "q_proj"))


def test_a_hooked_part_is_named_by_its_path_for_as_long_as_it_is_hooked():
    model, path = megawatt.optimize(build()), "model.layers.1.mlp.up_proj"
    with model.get_submodule(path).register_forward_hook(lambda *_: None):
        for report in reports(model):
            assert_named(report, path, "hooked")
            assert not any(name.startswith(LAYER) for name in report.stock)
        assert report.share <= share_without(model, path)
    *_, report = reports(model)
    assert (report.share, report.stock) == (1, {})


def test_it_says_why_the_megakernel_was_not_chosen():
    model = llama().eval()
    assert megawatt.explain(model).engines == {}
    model.generate(tokens(1, 3), max_new_tokens=2)
    report = megawatt.explain(model)
    assert "bfloat16 and float16 on an NVIDIA GPU" in report.engines[""]
    assert report.engines[""] in str(report).partition("Not the megakernel")[2]


def test_it_says_that_another_engine_was_forced():
    model = llama().eval()
    with megawatt.use_backend("triton"):
        model.generate(tokens(1, 3), max_new_tokens=2)
    assert megawatt.explain(model).engines == {"": "the triton backend was forced"}


def _lists_rope(report):
    return any("rope" in patterns for patterns in report.patched.values())


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_rope_is_listed_as_fused_only_if_it_runs(name):
    before, after = reports(family(name))
    assert _lists_rope(before) == _lists_rope(after) == ("rope" in after.backends)
    assert _lists_rope(after) or any("rope" in reason for reason in after.skipped.values())
    assert _lists_rope(after) or name != "llama"
