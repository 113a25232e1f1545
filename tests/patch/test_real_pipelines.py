"""Whole pipelines of today's denoisers beside stock: as they come, and with hooks, adapters and other backends."""

import copy
import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import accelerate
import diffusers
import peft
import pytest
import torch
from denoisers import assert_agree
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend
from diffusers.pipelines.wan import pipeline_wan_i2v
from pipelines import RELATIVES, TEXT_TO_IMAGE, built, flux, qwen, sample, wan
from support import DEVICE
from tiny import assert_near

import megawatt
from megawatt.graph import memory, traces
from megawatt.graph.origin import closure_of
from megawatt.patch import floor
from megawatt.patch.base import patch_of
from megawatt.patch.fused import FusedTrace
from megawatt.patch.integrations.diffusers import denoiser
from megawatt.patch.optimize import patches_of
from megawatt.runtime.replay import shortcuts

NO_GPU = "it ran without a graph, since its tensors are not on a GPU"
SLOW_ON_A_GPU = [pytest.mark.slow] * (DEVICE != "cpu")


def slow_on_a_gpu(test):
    return pytest.mark.slow(test) if SLOW_ON_A_GPU else test


@pytest.fixture(autouse=True)
def quick_ops(request, monkeypatch):
    monkeypatch.setattr(pipeline_wan_i2v, "ftfy", types.SimpleNamespace(fix_text=str), raising=False)
    if "kernels" not in request.node.name:
        request.getfixturevalue("reference_ops")


def both(recipe, change=lambda pipe: None, optimize_first=True, **options):
    stock, ours = built(recipe), built(recipe)
    change(stock)
    steps = [functools.partial(megawatt.optimize, **options), change]
    for step in steps if optimize_first else steps[::-1]:
        step(ours)
    return stock, ours


def assert_same_images(recipe, stock, ours, seeds=(0, 1), **changes):
    for seed in seeds:
        assert_agree(sample(recipe, ours, seed, **changes), sample(recipe, stock, seed, **changes), 5)


def assert_whole(pipe):
    """Asserts that each denoiser ran as one fused program, and on a GPU as a CUDA graph."""
    report = megawatt.explain(pipe)
    names = [name for name in pipe.components if "graph" in report.patched.get(name, "")]
    assert "transformer" in names
    for name in names:
        found = {path: text for path, text in report.fallbacks.items() if path.partition(".")[0] == name}
        assert found == ({name: NO_GPU} if DEVICE == "cpu" else {})
        graphs = patch_of(pipe.components[name], "graph").graphs
        assert graphs
        assert DEVICE == "cpu" or all(each.graph.is_captured for each in graphs)


def assert_blocks_fused(model):
    blocks = [patch for part in model.modules() if (patch := patch_of(part, "block")) is not None]
    assert len(blocks) > 1
    for patch in blocks:
        assert not [reason for reason in patch.fallbacks if "as a whole" in reason]
        assert {type(entry.result) for each in patch.traces.entries.values() for entry in each} == {FusedTrace}


@pytest.mark.parametrize(
    "name",
    [*TEXT_TO_IMAGE, *(pytest.param(name, marks=SLOW_ON_A_GPU) for name in RELATIVES)],
)
def test_a_pipeline_runs_its_denoisers_whole(name, traced):
    recipe = (TEXT_TO_IMAGE | RELATIVES)[name]
    stock, ours = both(recipe)
    assert_same_images(recipe, stock, ours, [0])
    traced.clear()
    assert_same_images(recipe, stock, ours, [1])
    assert ours.transformer not in traced
    assert_whole(ours)


@slow_on_a_gpu
def test_a_cached_rope_table_is_read_for_as_long_as_stock_would_read_it():
    stock, ours = built(qwen), built(qwen)
    sample(qwen, ours)  # so that the trace finds the cache filled
    assert_same_images(qwen, stock, megawatt.optimize(ours), [0])
    for pipe in (stock, ours):
        pipe.transformer.pos_embed.pos_freqs = pipe.transformer.pos_embed.pos_freqs.flip(0)
    assert_same_images(qwen, stock, ours, [0])
    before, rope = sample(qwen, ours), type(ours.transformer.pos_embed)
    for method in (rope._get_device_freqs, rope._compute_video_freqs):
        closure_of(method)["cached"].cache_clear()
    assert not torch.equal(sample(qwen, ours), before)
    assert_same_images(qwen, stock, ours, [0])
    assert_whole(ours)


@slow_on_a_gpu
def test_prompts_of_ever_new_lengths_stop_paying_for_traces(traced, monkeypatch):
    monkeypatch.setattr(traces, "_MAX_CREDIT", 2)
    stock, ours = both(qwen)
    for length in range(1, 5):
        assert_same_images(qwen, stock, ours, [0], prompt="a" * length, true_cfg_scale=1.0)
    assert [module for module in traced if module in set(ours.transformer.modules())] == [ours.transformer] * 2
    assert "too often" in megawatt.explain(ours).fallbacks["transformer"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["first block", "block offload"])
def test_a_graph_that_hooks_have_made_useless_is_not_replayed_in_each_step(name, monkeypatch):
    (stock, ours), replays, replay = both(flux), [], denoiser.DenoiserPatch._replay
    sample(flux, ours)
    HOOKS[name](stock), HOOKS[name](ours)
    monkeypatch.setattr(denoiser.DenoiserPatch, "_replay", lambda *args: replays.append(None) or replay(*args))
    assert_same_images(flux, stock, ours)
    assert len(replays) == len(patch_of(ours.transformer, "graph").graphs) == (name == "first block")


def with_cache(make):
    return lambda pipe: pipe.transformer.enable_cache(make(lambda: pipe.current_timestep))


def with_group_offload(level, **options):
    blocks = {"num_blocks_per_group": 1} if level == "block_level" else {}
    return lambda pipe: pipe.transformer.enable_group_offload(
        torch.device(DEVICE), offload_type=level, **blocks, **options
    )


def sequential_offload(pipe):
    accelerate.cpu_offload(pipe.transformer, torch.device(DEVICE))


def layerwise_casting(pipe):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


EVERY_STEP = (-1, 1001)
ALL_AT_ONCE = "broadcast, casting and leaf offload"
broadcast = with_cache(
    lambda now: diffusers.PyramidAttentionBroadcastConfig(
        2, spatial_attention_timestep_skip_range=EVERY_STEP, current_timestep_callback=now
    )
)
CACHES = {
    "first block": with_cache(lambda _: diffusers.FirstBlockCacheConfig(10.0)),
    "pyramid attention broadcast": broadcast,
    "faster": with_cache(
        lambda now: diffusers.FasterCacheConfig(
            spatial_attention_timestep_skip_range=EVERY_STEP,
            attention_weight_callback=lambda _: 0.5,
            is_guidance_distilled=True,
            current_timestep_callback=now,
        )
    ),
    "taylorseer": with_cache(
        lambda _: diffusers.TaylorSeerCacheConfig(disable_cache_before_step=2, taylor_factors_dtype=torch.float32)
    ),
    "mag": with_cache(lambda _: diffusers.MagCacheConfig(10.0, num_inference_steps=4, mag_ratios=[1.0] * 4)),
}
HOOKS = CACHES | {
    "layerwise casting": layerwise_casting,
    "block offload": with_group_offload("block_level"),
    "leaf offload": with_group_offload("leaf_level"),
    "sequential offload": sequential_offload,
    ALL_AT_ONCE: lambda pipe: [
        change(pipe) for change in (broadcast, layerwise_casting, with_group_offload("leaf_level"))
    ],
}
ON_STREAMS = {
    "block offload on a stream": with_group_offload("block_level", use_stream=True),
    "leaf offload on a stream": with_group_offload("leaf_level", use_stream=True, record_stream=True),
}
ALL_HOOKS = HOOKS | ON_STREAMS


@pytest.mark.parametrize(
    ("name", "optimize_first"),
    [
        *(pytest.param(name, True, marks=SLOW_ON_A_GPU) for name in HOOKS),
        ("first block", False),
        *(pytest.param(name, False, marks=SLOW_ON_A_GPU) for name in ("sequential offload", ALL_AT_ONCE)),
        *(pytest.param(name, True, marks=pytest.mark.gpu) for name in ON_STREAMS),
    ],
)
def test_hooks_leave_each_block_fused(name, optimize_first, traced):
    stock, ours = both(flux, ALL_HOOKS[name], optimize_first)
    assert_same_images(flux, stock, ours, [0], num_inference_steps=4)
    traced.clear()
    assert_same_images(flux, stock, ours, [1], num_inference_steps=4)
    assert not set(traced) & set(ours.transformer.modules())
    assert_blocks_fused(ours.transformer)
    megawatt.restore(ours)
    assert torch.equal(*(sample(flux, pipe, num_inference_steps=4) for pipe in (stock, ours)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, ALL_AT_ONCE, "block offload on a stream"])
def test_on_our_kernels(name):
    stock, ours = both(flux, ALL_HOOKS.get(name, id))
    assert_same_images(flux, stock, ours, num_inference_steps=4)
    assert_blocks_fused(ours.transformer) if name else assert_whole(ours)


@pytest.mark.parametrize("name", CACHES)
@slow_on_a_gpu
def test_a_cache_changes_the_image_and_can_be_taken_off(name):
    stock, ours = built(flux), built(flux)
    CACHES[name](ours)
    cached = sample(flux, megawatt.optimize(ours), num_inference_steps=4)
    ours.transformer.disable_cache()
    assert not torch.allclose(cached, sample(flux, ours, num_inference_steps=4), atol=1e-4)
    assert_same_images(flux, stock, ours, [0])
    assert patch_of(ours.transformer, "graph").graphs


@pytest.mark.parametrize(
    ("model", "name"), [("wan", "first block"), ("wan", "leaf offload"), ("qwen-image", "layerwise casting")]
)
@slow_on_a_gpu
def test_hooks_under_guidance(model, name):
    recipe = TEXT_TO_IMAGE[model]
    stock, ours = both(recipe, HOOKS[name])
    assert_same_images(recipe, stock, ours, [0])
    assert_blocks_fused(ours.transformer)


@slow_on_a_gpu
def test_a_hook_of_the_users_within_a_hooked_part_runs_once_in_each_step():
    (stock, ours), calls = both(flux, layerwise_casting), []
    ours.transformer.transformer_blocks[0].attn.to_q.register_forward_hook(lambda *_: calls.append(None))
    assert_same_images(flux, stock, ours, [0])
    assert len(calls) == 2


@pytest.mark.parametrize("optimize_first", [True, False])
def test_model_offload_traces_once(optimize_first, traced):
    stock, ours = both(flux, lambda pipe: pipe.enable_model_cpu_offload(device=DEVICE), optimize_first)
    assert_same_images(flux, stock, ours, [0, 1, 2])
    assert traced.count(ours.transformer) == 1
    assert megawatt.explain(ours).fallbacks["transformer"] == "it ran without a graph, since it is offloaded"


def lora_for(recipe, seed):
    model = built(recipe).transformer
    torch.manual_seed(seed)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "net.2"], init_lora_weights=False))
    return {f"transformer.{name}": x for name, x in peft.get_peft_model_state_dict(model).items()}


@pytest.mark.parametrize(
    ("recipe", "argument"), [(flux, "joint_attention_kwargs"), (wan, "attention_kwargs")], ids=["flux", "wan"]
)
@slow_on_a_gpu
def test_loras_come_and_go(recipe, argument):
    (stock, ours), first, second = both(recipe), lora_for(recipe, 1), lora_for(recipe, 2)
    changes = [
        lambda pipe: pipe.load_lora_weights(copy.deepcopy(first), adapter_name="first"),
        lambda pipe: pipe.load_lora_weights(copy.deepcopy(second), adapter_name="second"),
        lambda pipe: pipe.set_adapters(["first", "second"], [0.5, 2.0]),
        lambda pipe: pipe.fuse_lora(),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    assert_same_images(recipe, stock, ours, [0])
    for at, change in enumerate(changes):
        change(stock), change(ours)
        assert_same_images(recipe, stock, ours, [0])
        if at == 2:
            assert_same_images(recipe, stock, ours, **{argument: {"scale": 0.3}})
        assert_whole(ours)


def in_nf4(layer):
    """Returns the layer as diffusers would load it, which it does only on a GPU."""
    bnb = pytest.importorskip("bitsandbytes", "0.50")
    new = bnb.nn.Linear4bit(layer.in_features, layer.out_features, compute_dtype=torch.float32, quant_type="nf4")
    new.load_state_dict(layer.state_dict())
    new.support_avx512bf16_for_cpu = False  # or some CPUs would repack the weight in its first forward
    return new.to(DEVICE).requires_grad_(False)


# Without a stream, diffusers leaves the scales of an offloaded 4-bit layer on the CPU, and stock fails on a GPU.
NF4_OFFLOADS = ON_STREAMS if DEVICE == "cuda" else ("block offload", "leaf offload")


@pytest.mark.parametrize("hooks", [None, *NF4_OFFLOADS, "pyramid attention broadcast"])
@slow_on_a_gpu
def test_nf4_weights(hooks, traced):
    def quantise(pipe):
        for path, layer in list(pipe.transformer.named_modules()):
            if type(layer) is torch.nn.Linear:
                pipe.transformer.set_submodule(path, in_nf4(layer))
        ALL_HOOKS.get(hooks, id)(pipe)

    stock, ours = both(flux, quantise, optimize_first=False)
    assert type(ours.transformer.transformer_blocks[0].attn.to_q).__name__ == "Linear4bit"
    assert_same_images(flux, stock, ours, [0])
    traced.clear()
    assert_same_images(flux, stock, ours, [1])
    assert not set(traced) & set(ours.transformer.modules())
    assert_blocks_fused(ours.transformer) if hooks else assert_whole(ours)


def test_another_attention_backend_is_called_within_the_whole_network(monkeypatch):
    (stock, ours), backends, calls = both(flux), _AttentionBackendRegistry._backends, []
    assert_same_images(flux, stock, ours, [0])
    with attention_backend("_native_math"):
        assert_same_images(flux, stock, ours)
    text = megawatt.explain(ours).fallbacks["transformer"]
    assert "its attention is diffusers' backend _native_math" in text
    assert "as a whole" not in text

    monkeypatch.setitem(backends, "flex", lambda query, key, value, **_: calls.append(None) or value.flip(1))
    monkeypatch.setattr(_AttentionBackendRegistry, "_active_backend", _AttentionBackendRegistry._active_backend)
    for pipe in (stock, ours):
        pipe.transformer.set_attention_backend("flex")
    assert_same_images(flux, stock, ours)
    assert len(calls) == 2 * 2 * 2 * 3  # pipelines, images, steps, blocks
    assert "as a whole" not in megawatt.explain(ours).fallbacks["transformer"]


@pytest.mark.parametrize("precision", ["fp8", "fp8+attention"])
@slow_on_a_gpu
def test_fp8_is_for_the_denoiser_alone(precision):
    stock, ours = both(flux, precision=precision)
    assert_agree(
        ours.encode_prompt("a cat", max_sequence_length=8), stock.encode_prompt("a cat", max_sequence_length=8)
    )
    found = {
        (name, patch.precision, patch.attention_precision)
        for name, network in ours.components.items()
        if isinstance(network, torch.nn.Module)
        for patch in patches_of(network, helpers=True)
        if patch.precision or patch.attention_precision
    }
    assert found == {("transformer", "fp8", "fp8" if precision == "fp8+attention" else None)}
    assert_near(sample(flux, ours), sample(flux, stock), 0.05)


@slow_on_a_gpu
def test_a_text_encoder_is_worth_compiling_for_only_outside_a_pipeline(monkeypatch):
    monkeypatch.setattr(floor, "is_on", lambda x: True)
    monkeypatch.setattr(floor, "_MIN_WORK", 0)
    stock, ours = both(flux)
    assert_same_images(flux, stock, ours, [0])
    assert not megawatt.explain(ours.text_encoder_2).backends
    assert_whole(ours)
    megawatt.optimize(ours.text_encoder_2)
    sample(flux, ours)
    assert megawatt.explain(ours.text_encoder_2).backends


def test_large_graphs_are_freed_before_the_vae_decodes(monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEPT_BYTES", 0)
    stock, ours = both(wan)
    graphs, counts = patch_of(ours.transformer, "graph").graphs, []
    ours.vae.post_quant_conv.register_forward_hook(lambda *_: counts.append(len(graphs)))
    assert_same_images(wan, stock, ours, callback_on_step_end=lambda *_: counts.append(len(graphs)) or {})
    assert counts == [1, 1, 0, 0, 0] * 2  # ours, its VAE, and stock


@slow_on_a_gpu
def test_a_graph_is_not_made_if_it_would_hold_much_of_the_memory(monkeypatch):
    monkeypatch.setattr(denoiser, "_memory_of", lambda device: 1 << 10)
    stock, ours = both(wan)
    assert_same_images(wan, stock, ours)
    assert "more than 3% of the GPU's memory" in megawatt.explain(ours).fallbacks["transformer"]
    assert not patch_of(ours.transformer, "graph").graphs


def test_a_trace_cuts_large_gemms_and_attention_short(monkeypatch):
    monkeypatch.setattr(shortcuts, "_MIN_WORK", 0)
    monkeypatch.setattr(shortcuts, "_KEYS", 16)
    recipe = RELATIVES["qwen-image, a padded batch"]
    stock, ours = both(recipe)
    assert_same_images(recipe, stock, ours)
    assert_whole(ours)


@pytest.mark.slow
def test_context_parallelism_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", str(Path(__file__).with_name("context_parallel_rank.py"))]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr[-8000:]
    assert run.stdout.count("the same on rank") == 8
