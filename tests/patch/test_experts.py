"""Modules on transformers' experts interface run on `ops.moe`, and give stock's results."""

import copy

import peft
import pytest
import torch
import transformers
import transformers.integrations.moe as interface
from support import DEVICE, needs_fp8
from tiny import (
    LEFT,
    MOE_FAMILIES,
    RIGHT,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    assert_same_steps,
    batch,
    moe_twins,
    node_names,
    padded,
    tokens,
)
from torch.nn.utils import parametrize

import megawatt
from megawatt.runtime.replay import cache as plans

pytestmark = pytest.mark.usefixtures("triton_forced")
EXPERTS = "model.layers.0.mlp.experts"


def reason_of(model):
    report = megawatt.explain(model)
    return " ".join(
        text for part in (report.skipped, report.fallbacks) for path, text in part.items() if "experts" in path
    )


@pytest.mark.parametrize("family", [pytest.param("qwen3_moe", marks=pytest.mark.smoke), *list(MOE_FAMILIES)[1:]])
def test_a_layer_with_experts_is_replayed_whole(family, monkeypatch):
    monkeypatch.setattr(plans, "_PLAIN_CALLS", 0)
    stock, ours = moe_twins(family)
    assert_same_steps(stock, ours, 2)
    report = megawatt.explain(ours)
    assert (report.backends["moe"], report.patched[EXPERTS], report.share) == (["triton"], "experts", 1)
    assert not any("as a whole" in text for text in report.fallbacks.values())
    assert "MegawattRegionBackward" in node_names(ours(**batch(2, 5)).loss)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_it_stands_in_for_each_of_transformers_own_implementations(implementation):
    stock, ours = moe_twins(experts_implementation=implementation)
    assert_same_steps(stock, ours)
    assert "moe" in megawatt.explain(ours).backends


@pytest.mark.parametrize(
    ("family", "ranges", "kept"),
    [("qwen3_moe", RIGHT, 15), ("gpt_oss", RIGHT, 15), ("mixtral", LEFT, 16), ("deepseek_v3", RIGHT, 15)],
)
def test_a_checkpointed_layer_with_experts_skips_its_padding(family, ranges, kept, rows_run):
    stock, ours = moe_twins(family)
    for model in (stock, ours):
        model.gradient_checkpointing_enable()
    assert_same_step(stock, ours, padded(ranges))
    assert rows_run == [kept] * 2


@pytest.mark.parametrize("lengths", [[5], [3, 4, 5]], ids=["in its shape", "flat"])
def test_latent_attention_is_replayed_where_it_begins_its_cache(lengths, rows_run):
    stock, ours = moe_twins("deepseek_v3", num_hidden_layers=2)
    for length in lengths:
        found, expected = outputs = [model(tokens(2, length)) for model in (ours, stock)]
    caches = [next(x for x in output.values() if isinstance(x, transformers.Cache)) for output in outputs]
    assert_near(found.logits, expected.logits, 1e-4)
    assert "as a whole" not in str(megawatt.explain(ours))
    assert rows_run == [10] * 3 * (len(lengths) > 1)
    name = next(name for name, x in found.items() if x is caches[0])
    later = [model(tokens(2, 5, 1), **{name: cache}).logits for model, cache in zip((ours, stock), caches, strict=True)]
    assert_near(*later, 1e-4)
    for logits in later:
        logits.square().mean().backward()
    assert_same_gradients(ours, stock)
    assert "of a cached tensor" in str(megawatt.explain(ours))


def test_a_router_that_normalises_over_the_tokens_keeps_them_in_place(rows_run):
    def over_the_tokens(self, x):
        logits = torch.nn.functional.linear(x, self.weight)
        return logits, *logits.softmax(0).topk(self.top_k)

    stock, ours = moe_twins()
    for model in (stock, ours):
        router = model.model.layers[0].mlp.gate
        router.__class__ = type("Router", (type(router),), {"forward": over_the_tokens})
    assert_same_step(stock, ours, padded(RIGHT))
    assert "may mix tokens" in megawatt.explain(ours).fallbacks["model"]
    assert not rows_run


def test_an_edit_of_the_gate_is_followed(monkeypatch):
    stock, ours = moe_twins("gpt_oss")
    assert_same_steps(stock, ours)
    for model in (stock, ours):
        model.get_submodule(EXPERTS).alpha = 0.5
    assert_same_steps(stock, ours)
    assert not reason_of(ours)
    kind = type(stock.get_submodule(EXPERTS))
    monkeypatch.setattr(kind, "_apply_gate", lambda self, z: torch.nn.functional.silu(z[..., 1::2]) * z[..., ::2])
    assert_same_steps(stock, ours)
    assert "its gate or its activation is none" in reason_of(ours)


def test_an_implementation_of_the_users_is_called(monkeypatch):
    stock, ours = moe_twins()
    assert_same_steps(stock, ours)
    with monkeypatch.context() as rebinding:
        product = interface._grouped_linear
        rebinding.setattr(interface, "_grouped_linear", lambda *args, **kwargs: 2 * product(*args, **kwargs))
        assert_same_steps(stock, ours)
    monkeypatch.setitem(
        interface.ExpertsInterface._global_mapping, "none", lambda self, x, indices, weights: x * weights[:, :1]
    )
    for model in (stock, ours):
        model.config._experts_implementation_internal = "none"
    assert_same_steps(stock, ours)
    assert "has been rebound" in reason_of(ours)
    assert "another implementation" in reason_of(ours)


def test_a_replaced_implementation_is_seen_without_checking_the_interface_in_each_call(monkeypatch):
    stock, ours = moe_twins(experts_implementation="batched_mm")
    assert_same_steps(stock, ours)
    with monkeypatch.context() as checks:
        checks.setattr("megawatt.patch.integrations.transformers.experts._dispatches_through", None)
        assert_same_steps(stock, ours)
    assert not reason_of(ours)
    for mapping in (interface.ALL_EXPERTS_FUNCTIONS._local_mapping, interface.ExpertsInterface._global_mapping):
        with monkeypatch.context() as replacing:
            replacing.setitem(mapping, "batched_mm", lambda self, x, indices, weights: x * weights[:, :1])
            assert_same_steps(stock, ours)
    assert "has been replaced" in reason_of(ours)


def adapted(model, names=("gate_up_proj", "down_proj"), **options):
    torch.manual_seed(0)
    options |= {"target_modules": ["q_proj"], "target_parameters": [f"experts.{name}" for name in names]}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options))


@pytest.mark.parametrize(
    ("family", "names"),
    [
        pytest.param("qwen3_moe", ("gate_up_proj", "down_proj"), marks=pytest.mark.smoke),
        ("gpt_oss", ("gate_up_proj", "down_proj")),
        ("mixtral", ("down_proj",)),
    ],
    ids=str,
)
def test_adapters_that_come_later_run_on_the_routed_rows(family, names, rows_run, monkeypatch):
    stock, ours = (adapted(model, names) for model in moe_twins(family))
    for model in (stock, ours):
        model.gradient_checkpointing_enable()
    stock(**padded(RIGHT)).loss.backward()
    monkeypatch.setattr(parametrize, "register_parametrization", lambda *_: pytest.fail("W + BA was formed"))
    ours(**padded(RIGHT)).loss.backward()
    assert_same_gradients(ours, stock)
    assert (megawatt.explain(ours).share, reason_of(ours), rows_run) == (1, "", [15, 15])


def test_adapters_may_be_disabled_joined_by_others_and_merged():
    def assert_same_logits():
        with torch.no_grad():
            assert_near(*(model(tokens(2, 5)).logits for model in (ours, stock)), 1e-4)

    stock, ours = map(adapted, moe_twins())
    assert_same_logits()
    with stock.disable_adapter(), ours.disable_adapter():
        assert_same_logits()
    for model in (stock, ours):
        model.merge_adapter()
    assert_same_logits()
    assert not reason_of(ours)
    with stock.disable_adapter(), ours.disable_adapter():
        assert_same_logits()
    for model in (stock, ours):
        torch.manual_seed(1)
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
        model.base_model.set_adapter(["default", "second"])
    assert_same_logits()
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    assert_same_logits()


def test_restore_takes_the_patch_off_an_adapter_too():
    stock, ours = map(adapted, moe_twins())
    assert_same_steps(stock, ours)
    assert not any("forward" in vars(module) for module in megawatt.restore(ours).modules())


def test_under_autocast_the_experts_take_its_dtype_and_return_their_inputs():
    stock, ours = moe_twins(experts_implementation="eager")
    x, indices = torch.randn(6, 16, device=DEVICE), tokens(6, 1) % 4
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = (model.get_submodule(EXPERTS)(x, indices, x[:, :1].sigmoid()) for model in (ours, stock))
    assert_near(found, expected, 2e-2)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_generate_gives_stocks_tokens(family):
    stock, ours = (model.eval() for model in moe_twins(family))
    found, expected = (x.generate(tokens(2, 3), max_new_tokens=4, do_sample=False) for x in (ours, stock))
    assert torch.equal(found, expected)
    assert "moe" in megawatt.explain(ours).backends


@needs_fp8
@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "in a layer"])
@pytest.mark.parametrize(
    "prepare", [lambda model: model, lambda model: adapted(model).base_model.model], ids=["plain", "adapted"]
)
def test_fp8_runs_the_experts_in_fp8(is_alone, prepare):
    def output_of(model):
        torch.manual_seed(0)
        x = torch.randn(6, 16, device=DEVICE, dtype=torch.bfloat16)
        logits = model(tokens(2, 3)).logits
        return model.get_submodule(EXPERTS)(x, tokens(6, 1) % 4, x[:, :1]) if is_alone else logits

    stock, _ = moe_twins(dtype=torch.bfloat16)
    stock.model.layers[0].self_attn.o_proj.weight.data.zero_()  # so that only the experts can differ
    exact, lossy = (
        prepare(megawatt.optimize(copy.deepcopy(stock), only=["experts", "block"], precision=precision))
        for precision in (None, "fp8")
    )
    found, expected = output_of(lossy), output_of(exact)
    assert not torch.equal(found, expected)
    assert_near(found, expected, 0.15)
    assert "faster in 16 bits than in FP8" in reason_of(lossy)
    assert torch.equal(output_of(megawatt.optimize(lossy, only=["experts", "block"])), expected)


@needs_fp8
def test_fp8_leaves_few_rows_in_16_bits_on_a_gpu(monkeypatch):
    monkeypatch.setattr("megawatt.patch.floor.is_on_gpu", lambda _: True)
    stock, _ = moe_twins(dtype=torch.bfloat16)
    x, indices = torch.randn(6, 16, device=DEVICE, dtype=torch.bfloat16), tokens(6, 1) % 4
    exact, lossy = (megawatt.optimize(copy.deepcopy(stock), precision=precision) for precision in (None, "fp8"))
    with megawatt.use_backend("triton"):
        found = [model.get_submodule(EXPERTS)(x, indices, x[:, :1]) for model in (exact, lossy)]
    assert torch.equal(*found)
    assert "moe" in megawatt.explain(lossy).backends


def test_skip_and_restore_leave_the_stock_experts():
    stock, ours = moe_twins()
    assert_same_steps(stock, megawatt.optimize(ours, skip="experts"))
    assert "moe" not in megawatt.explain(ours).backends
    assert "no fused kernel takes them" in reason_of(ours)
    assert "forward" not in vars(megawatt.restore(megawatt.optimize(ours)).get_submodule(EXPERTS))
