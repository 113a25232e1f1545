"""LoRA steps on Flux and Wan, as the training scripts of diffusers take them, against stock."""

import contextlib
import copy
import importlib
from unittest import mock

import accelerate
import diffusers
import peft
import pytest
import torch
from denoisers import ready
from dits import DITS, TOKENS
from support import DEVICE, randn, slow_on_a_gpu
from tiny import assert_near, node_names
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import megawatt
from megawatt.graph import runner
from megawatt.graph.rules import adapters, attention
from megawatt.measure.accuracy import GRADIENT_FACTOR, check_accuracy
from megawatt.ops.attention import backends
from megawatt.patch.fused import FusedPatch
from megawatt.runtime import retention
from megawatt.runtime.backends import registry
from megawatt.runtime.private import pytree
from megawatt.runtime.replay import region
from megawatt.runtime.replay.aten import storage_of, tensors_in
from megawatt.runtime.replay.checkpoint import MegawattCheckpoint
from megawatt.runtime.replay.region import MegawattRegion

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
FEED_FORWARD = ["net.0.proj", "net.2"]
STEPS = ("loading", "add_adapter", "prepare")


def prepared(model, optimize_after=None, precision="no", dtype=None, targets=ATTENTION):
    """Returns a function that takes one step, and returns the loss and the clipped gradients."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=DEVICE == "cpu")

    def after(step):
        if step == optimize_after:
            megawatt.optimize(model)

    after("loading")
    model.requires_grad_(False).train().enable_gradient_checkpointing()
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False))
    trained = [x for x in model.parameters() if x.requires_grad]
    for x in trained:
        x.data = torch.randn(x.shape).div(8).bfloat16().to(DEVICE, dtype or x.dtype)
    after("add_adapter")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, 1e-3, eps=1e-3))
    after("prepare")

    def step(inputs):
        loss = model(**inputs, return_dict=False)[0].float().sub(1).square().mean()
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(trained, 1.0)
        grads = torch.cat([x.grad.flatten() for x in trained])
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), grads

    return step


def blocks_of(model):
    names = ("transformer_blocks", "single_transformer_blocks", "blocks")
    return {f"{name}.{at}": block for name in names for at, block in enumerate(getattr(model, name, ()))}


def assert_blocks_are_fused(model):
    """Asserts that every block ran as one program, in which no adapter is left as linear layers of its own."""
    explanation = megawatt.explain(model)
    for path, block in blocks_of(model).items():
        assert "block" in explanation.patched[path]
        assert not [each for each in (*explanation.fallbacks, *explanation.skipped) if each.startswith(path)]
        assert isinstance(block.forward, FusedPatch)
        for entries in block.forward.traces.entries.values():
            for value in entries[0].result.trace.program.held:
                assert not value.requires_grad or all(adapters._run in (x.target, x.args[0]) for x in value.readers)


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize(("name", "after"), [*zip(("flux", "wan", "flux"), STEPS, strict=True), ("wan", "prepare")])
def test_steps_equal_stocks_wherever_optimize_is_called(name, after):
    make, call = DITS[name]
    model, inputs = ready(make), call(torch.float32)
    stock, ours = prepared(copy.deepcopy(model)), prepared(model, after)
    for _ in range(3):
        for pair in zip(ours(inputs), stock(inputs), strict=True):
            assert_near(*pair, 1e-4 if DEVICE == "cpu" else 4e-3)
    assert_blocks_are_fused(model)


@slow_on_a_gpu
@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize(
    ("name", "dtype", "targets"),
    [
        pytest.param("flux", torch.bfloat16, ATTENTION + FEED_FORWARD, marks=pytest.mark.slow),
        ("wan", torch.float32, ATTENTION),
    ],
)
def test_mixed_precision_is_as_accurate_as_stock(name, dtype, targets):
    make, call = DITS[name]
    model, inputs = torch.nn.Module.to(ready(make), torch.bfloat16), call(torch.bfloat16)
    wide = {key: x.float() if x.dtype == torch.bfloat16 else x for key, x in inputs.items()}
    _, exact = prepared(copy.deepcopy(model).float(), targets=targets)(wide)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # cuDNN's backward faults on Flux in torch 2.11
        _, baseline = prepared(copy.deepcopy(model), None, "bf16", dtype, targets)(inputs)
    _, grads = prepared(model, "add_adapter", "bf16", dtype, targets)(inputs)
    assert check_accuracy("gradients", grads, baseline, exact, GRADIENT_FACTOR).ok
    assert_blocks_are_fused(model)
    assert megawatt.explain(model).backends["linear"] == ["triton"]


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_nf4_weights_train_as_stock(name, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes", "0.50")
    if DEVICE == "cpu":  # bitsandbytes runs there, though diffusers asks for a GPU
        quantizer = "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer"
        monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    make, call = DITS[name]
    (dense := ready(make)).save_pretrained(tmp_path)
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock, model = (
        type(dense).from_pretrained(tmp_path, quantization_config=config, dtype=torch.float32, device_map={"": DEVICE})
        for _ in range(2)
    )
    inputs = call(torch.float32)
    for pair in zip(prepared(model, "add_adapter")(inputs), prepared(stock)(inputs), strict=True):
        assert_near(*pair, 1e-4 if DEVICE == "cpu" else 4e-3)
    assert_blocks_are_fused(model)


def dense_copy(x):
    return x.detach().clone(memory_format=torch.contiguous_format)


@slow_on_a_gpu
@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("node", [MegawattCheckpoint, MegawattRegion])
def test_checkpointed_blocks_are_replayed_with_offloaded_inputs_too(node, monkeypatch):
    make, call = DITS["flux"]
    model, replays = ready(make), []
    inputs = {name: x if name.endswith("ids") else x[:1] for name, x in call(torch.float32).items()}
    stock, ours = prepared(copy.deepcopy(model)), prepared(model, "add_adapter")
    backward, hooked = node.backward, []
    monkeypatch.setattr(node, "backward", lambda *given: replays.append(1) or backward(*given))
    for block in blocks_of(model).values() if node is MegawattRegion else ():  # which then has PyTorch's checkpoint
        block.register_forward_pre_hook(lambda *_: hooked.append(1))
    for _ in range(2):  # so few blocks wait for their shape to repeat
        ours(inputs), stock(inputs)
    for saving in (contextlib.nullcontext(), saved_tensors_hooks(dense_copy, lambda x: x)):
        replays.clear()
        with saving:
            found = ours(inputs)
        assert len(replays) >= len(blocks_of(model))
        for pair in zip(found, stock(inputs), strict=True):
            assert_near(*pair, 1e-4 if DEVICE == "cpu" else 4e-3)
    assert len(hooked) == 4 * 2 * len(blocks_of(model)) * (node is MegawattRegion)


@pytest.fixture
def recording_at_once(monkeypatch):
    """Records each block's checkpoint in its first call. All ops run in PyTorch, which is quick."""
    monkeypatch.setattr(runner, "_MIN_SHARERS", 1)
    monkeypatch.setattr(region, "forces_reference", lambda: False)
    with megawatt.use_backend("reference"), sdpa_kernel([SDPBackend.MATH]):
        yield


@pytest.mark.usefixtures("recording_at_once")
@pytest.mark.parametrize("name", [name for name in DITS if name not in ("cogview", "lumina", "z-image")])
def test_every_weight_has_stocks_gradient_or_none_under_the_blocks_own_checkpoints(name):
    """Qwen-Image and others never read their last block's text.

    CogView4's blocks copy tables from the host, Lumina's reference cannot be recorded, and Z-Image takes no `timestep`.
    So those have PyTorch's checkpoint.
    """
    make, call = DITS[name]
    stock, inputs = ready(make).train().requires_grad_(), call(torch.float32)
    stock.enable_gradient_checkpointing()
    model, losses = megawatt.optimize(copy.deepcopy(stock)), []
    for each in (model, stock):
        losses.append(pytree.tree_leaves(each(**inputs, return_dict=False))[0].sub(1).square().mean())
    assert "MegawattCheckpointBackward" in node_names(losses[0])
    torch.autograd.backward(losses)
    pairs = [(x.grad, y.grad) for x, y in zip(model.parameters(), stock.parameters(), strict=True)]
    assert [x is None for x, _ in pairs] == [y is None for _, y in pairs]
    found, expected = (torch.cat([pair[at].flatten() for pair in pairs if pair[0] is not None]) for at in (0, 1))
    assert_near(found, expected, 1e-4 if DEVICE == "cpu" else 4e-3)
    assert vars(model)["_gradient_checkpointing_func"] is vars(stock)["_gradient_checkpointing_func"]


@pytest.mark.usefixtures("recording_at_once")
def test_a_checkpoint_function_of_the_users_is_called_for_every_block():
    make, call = DITS["flux"]
    model, called = megawatt.optimize(ready(make).train().requires_grad_()), []
    model.enable_gradient_checkpointing(lambda block, *args: called.append(block) or block(*args))
    model(**call(torch.float32))
    assert called == list(blocks_of(model).values())


@pytest.mark.usefixtures("recording_at_once")
def test_an_input_that_changes_before_the_backward_is_an_error_as_in_stock():
    make, call = DITS["flux"]
    model, embeddings = megawatt.optimize(ready(make).train().requires_grad_()), []
    model.enable_gradient_checkpointing()
    model.context_embedder.register_forward_hook(lambda _, __, output: embeddings.append(output))
    loss = model(**call(torch.float32)).sample.sum()
    embeddings[0].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@slow_on_a_gpu
@pytest.mark.usefixtures("triton_forced")
def test_a_single_block_recomputes_neither_half_of_its_last_layer(monkeypatch):
    monkeypatch.setattr(runner, "_MIN_SHARERS", 1)
    for module in ("op", "launchers"):
        monkeypatch.setattr(importlib.import_module(f"megawatt.ops.mlp.{module}"), "is_narrow", lambda *_: False)
    make, call = DITS["flux"]
    model, regions, record = megawatt.optimize(ready(make).train()), [], region._record
    model.requires_grad_(False).x_embedder.requires_grad_()
    model.enable_gradient_checkpointing()
    monkeypatch.setattr(region, "_record", lambda *given: regions.append(record(*given)) or regions[-1])
    model(**call(torch.float32))
    forward, backward = (plan.program.nodes for plan in regions[-1][:2])
    skipped = [node for node in forward if node not in backward and (node.kind == "launch" or "aten" in vars(node))]
    assert [node.kind or str(node.aten) for node in skipped] == ["aten.mm.default", "launch", "launch"]  # and the sum


@pytest.fixture
def keeping(monkeypatch):
    """Returns a tiny Wan in which any attention is worth keeping, its inputs, and the mock that counts launches."""
    monkeypatch.setattr(attention, "_MIN_KEPT_KEYS", TOKENS)
    model = ready(lambda: diffusers.WanTransformer3DModel((1, 2, 2), 1, 16, 4, 4, 8, 8, 8, 2, rope_max_seq_len=8))
    inputs = {name: x[:1] for name, x in DITS["wan"][1](torch.float32).items()}
    megawatt.optimize(model.train())
    model.enable_gradient_checkpointing()
    others = set(registry) - {"attention"}
    with (
        megawatt.use_backend("reference", ops=others),
        megawatt.use_backend("triton", ops="attention"),
        mock.patch.object(backends._portable, "forward", wraps=backends._portable.forward) as launches,
    ):
        yield model, inputs, launches


@slow_on_a_gpu
@pytest.mark.parametrize(("limit", "kept"), [(1, 1), (3, 2)])
def test_a_checkpoint_keeps_a_few_attention_outputs(keeping, limit, kept, monkeypatch):
    (model, inputs, launches), counts, grads = keeping, [], []
    for each in (0, limit):
        monkeypatch.setattr(retention, "MAX_KEPT", each)
        model(**inputs)  # a forward without a backward must give back what it kept
        launches.reset_mock()  # its arguments hold the graph
        grads.append(torch.autograd.grad(model(**inputs).sample.square().sum(), model.patch_embedding.weight)[0])
        counts.append(launches.call_count)
    assert counts == [8, 8 - kept]
    assert_near(*grads)


def test_a_second_backward_recomputes_what_the_first_one_took(keeping):
    model, inputs, _ = keeping
    loss = model(**inputs).sample.square().sum()
    assert_near(*(torch.autograd.grad(loss, model.patch_embedding.weight, retain_graph=True)[0] for _ in range(2)))


class LiveBytes(TorchDispatchMode):
    """Tracks the peak size of the storages that were made within it."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given, result = set(map(storage_of, tensors_in((args, kwargs)))), op(*args, **kwargs or {})
        made = {storage_of(x): x.untyped_storage().nbytes() for x in tensors_in(result) if storage_of(x) not in given}
        self.sizes = {storage: size for storage, size in (self.sizes | made).items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


class FusedNorm(torch.autograd.Function):
    """Allocates and saves as PyTorch's RMSNorm does on a GPU. On the CPU it also saves fp32 copies."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@slow_on_a_gpu
@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("name", ["flux", pytest.param("wan", marks=pytest.mark.slow)])
def test_a_step_that_keeps_attention_peaks_below_stock(name, monkeypatch):
    count, side = 4, 96  # a step that is too small to keep anything would hold split-K's partial sums
    if DEVICE == "cpu":
        count, side = 1, 16
        monkeypatch.setattr(attention, "_MIN_KEPT_KEYS", side**2)
        monkeypatch.setattr("megawatt.runtime.interpreter.interpret", lambda *_, **__: None)  # only sizes matter
        monkeypatch.setattr(torch, "rms_norm", lambda x, *_: FusedNorm.apply(x))
    heads, inputs = {"num_attention_heads": count, "attention_head_dim": 256}, {"timestep": randn(1).abs()}
    if name == "wan":
        model = diffusers.WanTransformer3DModel(ffn_dim=1024 * count, num_layers=5, text_dim=8, **heads)
        inputs |= {"hidden_states": randn(1, 16, 1, 2 * side, 2 * side), "encoder_hidden_states": randn(1, 8, 8)}
    else:
        sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (32, 112, 112)}
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=4, **sizes, **heads)
        inputs |= {"hidden_states": randn(1, side**2, 64), "encoder_hidden_states": randn(1, 8, 8)}
        inputs |= {"pooled_projections": randn(1, 8), "img_ids": randn(side**2, 3), "txt_ids": randn(8, 3)}
    model, peaks = torch.nn.Module.to(model, DEVICE, torch.bfloat16), []
    inputs = {key: x.bfloat16() for key, x in inputs.items()}
    for step in (prepared(copy.deepcopy(model)), prepared(model, "add_adapter")):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
            step(inputs)
            with LiveBytes() as live:
                step(inputs)
        peaks.append(live.peak)
    assert peaks[1] < peaks[0]
    output = model(**inputs)
    assert (output.sample.requires_grad, retention._kept_counts[model.device]) == (True, retention.MAX_KEPT)
