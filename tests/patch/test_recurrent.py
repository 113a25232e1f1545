"""The mixers of recurrent layers run on our ops, give stock's results, and keep packed documents apart."""

import copy
import itertools
import pickle
import sys

import pytest
import torch
import transformers
from support import DEVICE
from tiny import (
    LEFT,
    PYTORCHS_CHECKPOINT,
    RECURRENT_FAMILIES,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    batch,
    build,
    node_names,
    padded,
    recurrent_twins,
    tokens,
    twins,
    with_adapters,
)

import megawatt
from megawatt.graph import tiling
from megawatt.patch import floor
from megawatt.patch.integrations.transformers.recurrent import functions
from megawatt.runtime.replay import cache as plans

LENGTHS = (2, 5, 3)  # of the packed documents
MAIN = ["qwen3_5_text", "nemotron_h", "lfm2"]
FAMILIES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in MAIN)) for name in RECURRENT_FAMILIES]
MIXER = "model.layers.0.linear_attn"
ONE_LAYER = {"layer_types": ["linear_attention"], "num_hidden_layers": 1, "use_cache": False}


def packed(use_cache=False):
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in LENGTHS])[None]
    return {"input_ids": tokens(1, sum(LENGTHS)), "position_ids": positions, "use_cache": use_cache}


def boundaries():
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS), sum(LENGTHS)], device=DEVICE, dtype=torch.int32)
    indices = torch.cat([torch.full((n,), at, device=DEVICE, dtype=torch.int32) for at, n in enumerate(LENGTHS)])
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "seq_idx": indices[None]}


def assert_equals_lone_runs(stock, ours, inputs):
    lone = torch.cat([stock(ids, use_cache=False).logits for ids in inputs["input_ids"].split(LENGTHS, 1)], 1)
    logits = ours(**inputs).logits
    for each in (logits, lone):
        each.square().mean().backward()
    assert_near(logits, lone)
    assert_same_gradients(ours, stock)


def reasons_of(model):
    report = megawatt.explain(model)
    return " ".join(text for part in (report.skipped, report.fallbacks) for text in part.values())


def program_of(layer):
    """Returns the name of each node of a layer's latest program."""
    program = list(layer.forward.traces.entries.values())[-1][0].result.trace.program
    return [node.target.__name__ if node.kind in ("", "recurrent") else node.kind for node in program.nodes]


def file_of(model):
    return sys.modules[type(model).__module__]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("triton_forced")
def test_a_recurrent_layer_is_replayed_whole(family, monkeypatch):
    monkeypatch.setattr(plans, "_PLAIN_CALLS", 0)
    stock, ours = recurrent_twins(family)
    for inputs in (padded(LEFT), batch(2, 5), batch(2, 5, 1)):
        assert_same_step(stock, ours, inputs)
    report, program = megawatt.explain(ours), program_of(ours.model.layers[0])
    scans = [] if family == "lfm2" else ["ssd" if "mamba" in str(RECURRENT_FAMILIES[family]) else "gated_delta_rule"]
    assert all(report.backends[op] == ["triton"] for op in ("causal_conv1d", *scans))
    assert "recurrent" in report.patched.values()
    assert "as a whole" not in reasons_of(ours)
    assert program.count("gated_rms_norm") == len(scans)
    assert ("_run_in_parts" in program) == bool(scans)
    assert not {"repeat_interleave", "rsqrt"} & set(program)
    assert "transpose" not in program or family == "falcon_h1"  # whose attention is in the same layer
    assert "MegawattRegionBackward" in node_names(ours(**batch(2, 5)).loss)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_document_equals_its_lone_run(family):
    stock, ours = recurrent_twins(family)
    if family == "granitemoehybrid" and not ours.model.forward._masks_by_position:
        assert_near(ours(**packed()).logits, stock(**packed()).logits)  # its attention does not tell them apart
    else:
        assert_equals_lone_runs(stock, ours, packed() | boundaries())
        assert "leak" not in reasons_of(ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_right_padding_is_dropped(family, rows_run):
    stock, ours = recurrent_twins(family)
    if family.startswith("qwen"):
        ours.gradient_checkpointing_enable()
    assert_same_step(stock, ours, padded())
    assert rows_run == [15] * (1 + len(ours.model.layers))


def test_padding_is_computed_on_the_left_and_where_it_has_a_label(rows_run):
    stock, ours = recurrent_twins()
    assert_same_step(stock, ours, padded(LEFT))
    assert not rows_run
    assert "have left padding" in reasons_of(ours)
    assert_same_step(stock, ours, padded() | {"labels": padded()["input_ids"]})
    assert rows_run[:4] == [15, 15, 15, "padded"]


def test_packed_rows_whose_lengths_vary_run_in_buckets(rows_run):
    stock, ours = recurrent_twins()
    for length in (3, 4, 5):
        ours(tokens(1, length), use_cache=False)
    rows_run.clear()
    ids = tokens(2, sum(LENGTHS))
    assert_equals_lone_runs(stock, ours, packed() | {"input_ids": ids})
    assert rows_run[:2] == [ids.numel()] * 2


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("falcon_h1", marks=pytest.mark.slow)])
def test_a_long_checkpointed_layer_is_tiled_after_its_recurrence(family, monkeypatch):
    calls, run = [], tiling.TiledProgram.__call__
    monkeypatch.setattr(tiling, "MAX_UNTILED", 1024)
    monkeypatch.setattr(tiling.TiledProgram, "__call__", lambda *given: calls.append(1) or run(*given))
    stock, ours = recurrent_twins(family)
    ours.gradient_checkpointing_enable()
    assert_same_step(stock, ours, batch(2, 9))
    assert len(calls) >= len(ours.model.layers)


@pytest.mark.parametrize("path", ["hooked", "small", "no kernel", "own checkpoint", "pytorchs checkpoint", "reentrant"])
def test_documents_stay_apart_on_every_path(path, monkeypatch):
    stock, ours = recurrent_twins(**ONE_LAYER)
    seen, inputs = [], packed()
    if path == "hooked":
        ours.get_submodule(MIXER).in_proj_z.register_forward_hook(lambda *given: seen.append(given[2].shape[1]))
    elif path == "small":
        monkeypatch.setattr(floor.Floor, "applies", lambda *_: True)
    elif path == "no kernel":
        for file in ("fused", "integrations.transformers.recurrent.mixer"):
            name = "why_no_triton" if file == "fused" else "why_no_kernel"
            monkeypatch.setattr(f"megawatt.patch.{file}.{name}", lambda _: "there is no GPU")
    else:
        options = PYTORCHS_CHECKPOINT if path == "pytorchs checkpoint" else {}
        ours.gradient_checkpointing_enable({"use_reentrant": path == "reentrant"} | options)
        inputs = packed(use_cache=True)  # which checkpointing turns off
    assert_equals_lone_runs(stock, ours, inputs)
    assert seen == [sum(LENGTHS)] * (path == "hooked")
    assert ("gated_delta_rule" in megawatt.explain(ours).backends) == (path != "no kernel")


@pytest.mark.parametrize("change", [{"use_cache": True}, {"attention_mask": torch.ones(1, 10, device=DEVICE)}])
def test_documents_see_each_other_where_attention_lets_them(change):
    stock, ours = recurrent_twins()
    with torch.no_grad():
        assert_near(ours(**packed() | change).logits, stock(**packed() | change).logits)


def test_a_model_without_attention_goes_by_the_boundaries_that_it_is_given():
    sizes = {"num_heads": 4, "state_size": 16, "n_groups": 2, "chunk_size": 4, "num_hidden_layers": 1}
    (stock, ours), ids = (model.backbone for model in twins("mamba2", **sizes)), packed()["input_ids"]
    with torch.no_grad():
        lone = torch.cat([stock(each)[0] for each in ids.split(LENGTHS, 1)], 1)
        for name in ("seq_idx", "cu_seq_lens_q"):
            assert_near(ours(ids, **{name: boundaries()[name]})[0], lone)


@pytest.mark.parametrize("keywords", [["position_ids"], ["cu_seq_lens_q"]], ids=str)
def test_beside_flash_attention_it_goes_by_the_same_boundaries(keywords):
    stock, ours = recurrent_twins(**ONE_LAYER)
    vars(ours.config)["_attn_implementation_internal"] = "flash_attention_2"  # its one layer has no attention
    given = packed() | boundaries()
    assert_equals_lone_runs(stock, ours, {name: given[name] for name in ("input_ids", *keywords)})


def test_profile_names_the_pattern_and_counts_the_recurrence():
    stock, ours = (megawatt.profile(model, tokens(1, 5)) for model in recurrent_twins(**ONE_LAYER))
    assert any("recurrent" in finding.text for finding in stock.findings)
    assert [op.flops for op in ours.ops if "recurrence" in op.name] == [6 * 5 * 4 * 16 * 16]


def test_verify_compares_with_the_documents_one_by_one(monkeypatch):
    _, ours = recurrent_twins(**ONE_LAYER)
    assert megawatt.verify(ours, **packed()).ok
    monkeypatch.setattr(functions, "starts_for", lambda *_: None)
    assert not megawatt.verify(megawatt.optimize(ours), **packed()).ok


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_fills_the_cache_and_later_calls_continue_from_it(family):
    stock, ours = (model.eval() for model in recurrent_twins(family))
    ids, caches = tokens(2, 8), [transformers.DynamicCache(config=stock.config) for _ in range(2)]
    mask = (torch.arange(8, device=DEVICE) >= torch.tensor([[0], [1]], device=DEVICE)).long()
    for start, stop in ((0, 3), (3, 6), (6, 7), (7, 8)):
        with torch.no_grad():
            logits = [
                model(ids[:, start:stop], mask[:, :stop], past_key_values=cache).logits
                for model, cache in zip((ours, stock), caches, strict=True)
            ]
        assert_near(*(x[:, -1] for x in logits))
        for name in ("conv_states", "recurrent_states")[: 1 if family == "lfm2" else 2]:
            assert_near(*(getattr(cache.layers[0], name)[0] for cache in caches))
    steps = [op for op in megawatt.explain(ours).backends if op.endswith("_step")]
    assert len(steps) == (1 if family == "lfm2" else 2)


def test_generate_gives_stocks_tokens():
    stock, ours = (model.eval() for model in recurrent_twins())
    results = [model.generate(tokens(2, 3), max_new_tokens=3, num_beams=2) for model in (ours, stock)]
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "l2norm", "apply_mask_to_padding_states"])
def test_a_rebound_function_is_called(name, monkeypatch):
    stock, ours = recurrent_twins(**ONE_LAYER)
    with torch.no_grad():
        before, original = ours(**batch(2, 5)).logits, getattr(file_of(stock), name)
        monkeypatch.setattr(file_of(stock), name, lambda x, *args, **kwargs: original(x + 1, *args, **kwargs))
        assert_near(ours(**batch(2, 5)).logits, after := stock(**batch(2, 5)).logits)
        assert not torch.allclose(before, after, atol=1e-3)
        ours(**packed())
        assert ("has been rebound, so packed documents leak" in reasons_of(ours)) == ("mask" not in name)
        monkeypatch.undo()
        assert_near(ours(**batch(2, 5)).logits, before)


def test_a_subclass_with_a_forward_of_its_own_stays_stock():
    stock = build("qwen3_5_text", **RECURRENT_FAMILIES["qwen3_5_text"])

    class Doubled(type(stock.get_submodule(MIXER))):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    stock.get_submodule(MIXER).__class__ = Doubled
    ours = megawatt.optimize(copy.deepcopy(stock))
    with torch.no_grad():
        assert_near(ours(**packed()).logits, stock(**packed()).logits)
    assert "packed documents leak" in megawatt.explain(ours).skipped[MIXER]


def test_another_recurrence_stays_stock():
    report = megawatt.explain(megawatt.optimize(build("mamba", num_hidden_layers=1)))
    assert "no fused kernel computes its mamba_" in report.skipped["backbone.layers.0.mixer"]


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("triton_forced")
def test_adapters_train_in_a_layer_that_is_traced_whole(family):
    options = {"exclude_modules": ["out_proj"]} if family == "nemotron_h" else {}  # which PEFT rejects
    stock = with_adapters(build(family, **RECURRENT_FAMILIES[family]), **options)
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_step(stock, ours, batch(2, 5) | {"use_cache": False})
    assert "linear" not in program_of(ours.base_model.model.model.layers[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", [*MAIN, "falcon_h1"])
def test_under_autocast_it_is_as_accurate_as_stock(family):
    _, ours = recurrent_twins(family)
    with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
        assert (report := megawatt.verify(ours, **batch(2, 9))).ok, report
    assert "as a whole" not in reasons_of(ours)


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN)
def test_in_one_compiled_graph_documents_stay_apart(family):
    stock, ours = recurrent_twins(family)
    assert_equals_lone_runs(stock, torch.compile(ours, backend="eager", fullgraph=True), packed())


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_mixer_follows_a_rebound_function_and_can_be_copied(monkeypatch):
    torch.compiler.reset()
    stock, ours = recurrent_twins(**ONE_LAYER)
    whole, ids = torch.compile(ours, backend="eager", fullgraph=True), tokens(1, 3)
    for _ in range(3):
        assert_near(whole(ids).logits, stock(ids).logits)
    monkeypatch.setattr(file_of(ours), "apply_mask_to_padding_states", lambda x, _: -x)
    assert_near(whole(ids).logits, stock(ids).logits)
    monkeypatch.undo()
    assert_near(pickle.loads(pickle.dumps(ours))(ids).logits, stock(ids).logits)


@pytest.mark.usefixtures("triton_forced")
def test_the_gates_stay_out_of_fp8(monkeypatch):
    monkeypatch.setattr("megawatt.patch.optimize.check_precision", lambda *_: None)
    precisions = {}

    def project(x, weight, bias, precision=None):
        precisions[len(weight)] = precision
        return x @ weight.T

    def projections(x, weights, biases, precision):
        return [project(x, weight, None, precision) for weight in weights]

    for name in ("recurrent.project", "layers.project"):
        monkeypatch.setattr(f"megawatt.graph.rules.{name}", project)
    monkeypatch.setattr("megawatt.graph.rules.attention.projections", projections)
    model = megawatt.optimize(recurrent_twins(**ONE_LAYER)[0], only="recurrent", precision="fp8")
    with torch.no_grad():
        model(tokens(1, 3))
    assert precisions == {128: "fp8", 64: "fp8", 4: None, 32: "fp8"}


def test_it_can_be_pickled_skipped_and_restored():
    stock, ours = recurrent_twins(**ONE_LAYER)
    with torch.no_grad():
        leaky, apart = (model(**packed()).logits for model in (stock, ours))
        assert not torch.allclose(leaky, apart, atol=1e-3)
        assert_near(pickle.loads(pickle.dumps(ours))(**packed()).logits, apart)
        assert_near(megawatt.optimize(ours, skip="recurrent")(**packed()).logits, leaky)
        assert_near(megawatt.optimize(megawatt.restore(ours), only="recurrent")(**packed()).logits, apart)
        assert torch.equal(megawatt.restore(ours)(**packed()).logits, leaky)
