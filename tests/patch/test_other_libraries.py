"""Other libraries wrap, copy, transform and rebind an optimized model, and get what they would get from stock."""

import contextlib
import copy
import inspect
import threading

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from denoisers import FAMILIES, assert_agree, ready, timestep, unet
from support import DEVICE, randn
from tiny import CALLS, SMALL, assert_near, assert_same_gradients, assert_same_step, batch, build, tokens, twins
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel

import megawatt
from megawatt.compat import flash_attn_func
from megawatt.measure.resources import PowerMonitor
from megawatt.runtime.threads import why_thread_unsafe


def warmed(**changes):
    stock, ours = twins(**SMALL | changes)
    for seed in range(CALLS):
        assert_same_step(stock, ours, batch(2, 5, seed))
        stock.zero_grad()
        ours.zero_grad()
    assert "attention" in megawatt.explain(ours).backends
    return stock, ours


@pytest.fixture
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_compiled_regions_are_compiled_and_eval_stops_their_dropout():
    stock, ours = twins("gpt2", **SMALL | {"num_hidden_layers": 2, "resid_pdrop": 0.5})
    for _ in range(CALLS):
        ours(tokens(1, 4))
    assert "attention" in megawatt.explain(ours).backends
    graphs = []
    torch.compiler.reset()
    compiled = compile_regions(ours, backend=lambda graph, _: (graphs.append(graph), graph.forward)[1])
    assert not torch.equal(*(compiled(tokens(1, 4), use_cache=False).logits for _ in range(2)))
    assert any("addmm" in graph.code for graph in graphs)
    assert_near(*(model.eval()(tokens(1, 4), use_cache=False).logits for model in (compiled, stock)))


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("first", ["prepare", "optimize"])
def test_a_model_runs_once_its_mixed_precision_is_unwrapped(first):
    accelerator, stock = accelerate.Accelerator(mixed_precision="bf16"), build(**SMALL)
    steps = [accelerator.prepare, megawatt.optimize][:: 1 if first == "prepare" else -1]
    ours = steps[1](steps[0](copy.deepcopy(stock)))
    for _ in range(CALLS):
        ours(**batch(2, 5)).loss.backward()
    assert "attention" in megawatt.explain(ours).backends
    ours.zero_grad()
    # The tolerance is that of fp32, so autocast must be gone.
    assert_same_step(stock, accelerator.unwrap_model(ours, keep_fp32_wrapper=False), batch(2, 5))


@pytest.fixture
def mesh():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


def test_within_context_parallelism_its_attention_runs(mesh, monkeypatch):
    (stock, ours), from_local, shards, logits = warmed(), DTensor.from_local, [], []

    def noted(x, *args, **kwargs):
        shards[-1].append(x.shape)
        return from_local(x, *args, **kwargs)

    # On one rank its attention has the same values, so only the shards that it makes show that it ran.
    monkeypatch.setattr(DTensor, "from_local", noted)
    # It leaves SDPA replaced if a call raises.
    monkeypatch.setattr(F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
    for model in (ours, stock):
        shards.append([])
        sharding = context_parallel(mesh, buffers=[ids := tokens(2, 8)], buffer_seq_dims=[1])
        # The CPU's own kernel cannot be sharded, and the written-out one makes a mask that is not.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), implicit_replication(), sharding:
            logits.append(model(ids, use_cache=False).logits)
    assert shards[0] == shards[1] != []
    assert_near(*logits)
    assert_same_step(stock, ours, batch(2, 5))


def test_a_rebound_sdpa_is_what_runs(monkeypatch):
    (stock, ours), original, calls = warmed(), F.scaled_dot_product_attention, []

    def sharded(q, k, v, **options):
        calls.append(options["is_causal"])
        return original(q, k, v.roll(1, 2), **options)

    with monkeypatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", sharded)
        for _ in range(CALLS):
            assert_same_step(stock, ours, batch(2, 5))
    assert_same_step(stock, ours, batch(2, 5))
    assert calls == [True] * 2 * CALLS


@pytest.mark.usefixtures("fresh_accelerate")
def test_trainer_accepts_the_model_for_context_parallelism(tmp_path, monkeypatch):
    _, ours = warmed()
    trainer = transformers.Trainer(ours, transformers.TrainingArguments(tmp_path, report_to=[]))
    # A second rank is all that is missing.
    monkeypatch.setattr(accelerate.Accelerator, "parallelism_config", accelerate.ParallelismConfig(cp_size=2))
    context, inputs = trainer._prepare_context_parallel_inputs(ours, batch(2, 4))
    assert context is not contextlib.nullcontext
    assert "shift_labels" in inputs


def test_generate_batch_gives_stock_s_tokens():
    models, texts = [model.eval() for model in warmed()], []
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    for model in models:
        batching = transformers.ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=16)
        results = model.generate_batch([[5, 6, 7], [8, 9]], copy.deepcopy(config), batching, progress_bar=False)
        texts.append([result.generated_tokens for result in results.values()])
    assert texts[1] == texts[0]
    assert list(map(len, texts[1])) == [3, 3]
    assert_same_step(*models, batch(2, 5))


def test_a_model_whose_config_asks_for_attentions_is_saved(tmp_path):
    stock = build(**SMALL)
    stock.set_attn_implementation("eager")
    stock.config.output_attentions = True
    ours = megawatt.optimize(copy.deepcopy(stock))
    for _ in range(CALLS):
        assert_agree(*(model(tokens(2, 5)).attentions for model in (ours, stock)))
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "stock" / file).read_bytes()


def test_a_change_to_the_config_that_a_model_was_built_from_reaches_it():
    configs = [copy.deepcopy(build("mistral", **SMALL).config) for _ in range(2)]
    stock, ours = (ready(lambda config=config: transformers.MistralForCausalLM(config)) for config in configs)
    megawatt.optimize(ours)
    for _ in range(CALLS):
        assert_near(ours(tokens(2, 6)).logits, before := stock(tokens(2, 6)).logits)
    assert any(op.startswith("attention") for op in megawatt.explain(ours).backends)
    for config in configs:
        config.sliding_window, config.use_cache = 2, False
    found, expected = ours(tokens(2, 6)), stock(tokens(2, 6))
    assert not torch.allclose(expected.logits, before, atol=1e-3)
    assert_near(found.logits, expected.logits)
    assert found.past_key_values is None


@torch.no_grad()
@pytest.mark.parametrize("way", ["context", "method"])
def test_a_change_of_the_attention_backend_of_diffusers_is_followed(way, monkeypatch):
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    def halved(query, key, value, **_):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value / 2))).transpose(1, 2)

    # The real backends all agree, so one is made to differ.
    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName._NATIVE_MATH, halved)
    monkeypatch.setattr(_AttentionBackendRegistry, "_active_backend", _AttentionBackendRegistry._active_backend)
    make, call = FAMILIES["flux"]
    stock, (args, kwargs) = ready(make), call()
    ours = megawatt.optimize(copy.deepcopy(stock))
    for _ in range(CALLS):
        assert_agree(ours(*args, **kwargs), before := stock(*args, **kwargs))
    assert megawatt.explain(ours).backends
    with diffusers.attention_backend("_native_math") if way == "context" else contextlib.nullcontext():
        for model in (stock, ours) if way == "method" else ():
            model.set_attention_backend("_native_math")
        expected = stock(*args, **kwargs)
        assert not torch.allclose(expected.sample, before.sample, atol=1e-3)
        assert_agree(ours(*args, **kwargs), expected)
    assert_agree(ours(*args, **kwargs), stock(*args, **kwargs))


def _loss_of(model):
    def loss(parameters, ids):
        logits = torch.func.functional_call(model, parameters, (ids[None],), {"use_cache": False}).logits
        return F.cross_entropy(logits[0, :-1], ids[1:])

    return loss


@pytest.mark.parametrize("by_sample", [False, True], ids=["grad", "vmap of grad"])
def test_functional_gradients_of_a_llama_are_stock_s(by_sample):
    stock, ours = warmed()
    found = []
    for model in (ours, stock):
        grad, parameters = torch.func.grad(_loss_of(model)), {k: x.detach() for k, x in model.named_parameters()}
        ids = tokens(2, 5)
        found.append(torch.vmap(grad, (None, 0))(parameters, ids) if by_sample else grad(parameters, ids[0]))
    for name, expected in found[1].items():
        assert_near(found[0][name], expected, 1e-4)
    assert_same_step(stock, ours, batch(2, 5))


def test_the_functional_gradient_of_a_llama_s_own_loss_is_stock_s():
    stock, ours = warmed()
    stock(**batch(2, 5)).loss.backward()
    grads = torch.func.grad(lambda parameters: torch.func.functional_call(ours, parameters, (), batch(2, 5)).loss)
    for name, grad in grads(dict(ours.named_parameters())).items():
        assert_near(grad, stock.get_parameter(name).grad, 1e-4)


def test_vmap_over_a_llama_gives_stock_s_logits():
    stock, ours = warmed()
    found = torch.vmap(lambda ids: ours(ids[None], use_cache=False).logits[0])(tokens(2, 5))
    assert_near(found, stock(tokens(2, 5)).logits)


TRANSFORMS = {
    "grad": lambda function: torch.func.grad(lambda x: function(x[0]).sin().sum()),
    "vmap": torch.vmap,
    "vmap of grad": lambda function: torch.vmap(torch.func.grad(lambda x: function(x).sin().sum())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_layer_norm_is_transformed_as_stock_is(transform):
    stock, x = ready(lambda: nn.LayerNorm(16)), randn(3, 2, 16)
    ours = megawatt.optimize(copy.deepcopy(stock))
    with megawatt.use_backend("triton"):
        for _ in range(CALLS):
            assert_near(ours(x[0]), stock(x[0]))
    assert megawatt.explain(ours).backends == {"layer_norm": ["triton"]}
    assert_near(*(TRANSFORMS[transform](model)(x) for model in (ours, stock)))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_flash_attn_func_is_transformed_as_its_formula_is(transform):
    def ours(x):
        return flash_attn_func(*x, causal=True)

    def formula(x):
        q, k, v = x.transpose(2, 3)
        hidden = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1)
        return ((q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2)

    x = randn(2, 3, 1, 5, 2, 16)
    assert_near(*(TRANSFORMS[transform](function)(x) for function in (ours, formula)))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, ids: torch.export.export(model, (ids,)).module(),
        lambda model, ids: torch.export.export(model, (ids,), strict=True).module(),
        torch.jit.trace,
    ],
    ids=["export", "strict export", "jit.trace"],
)
def test_a_captured_llama_gives_stock_s_logits_for_other_tokens(capture):
    stock, ours = (Logits(model).eval() for model in warmed())
    captured, ids = capture(ours, tokens(2, 5)), tokens(2, 5, seed=1)
    assert_near(captured(ids), stock(ids))
    assert_near(ours(ids), stock(ids))


def unets():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    stock = ready(lambda: unet(block_out_channels=(8,), **blocks))
    return stock, megawatt.optimize(copy.deepcopy(stock))


@torch.no_grad()
@pytest.mark.parametrize("loop", ["the user's", "Sampler's"])
def test_a_unet_that_has_sampled_has_its_parameters_laid_out_as_before(loop):
    (stock, ours), x, condition = unets(), randn(1, 4, 2, 2), randn(1, 3, 12)
    if loop == "Sampler's":
        megawatt.Sampler(ours, diffusers.DDIMScheduler(), steps=CALLS)(x, condition)
    for step in range(1 if loop == "Sampler's" else CALLS):
        ours(x, timestep(step), condition)
    assert "group_norm" in megawatt.explain(ours).backends
    for parameter in (*stock.parameters(), *ours.parameters()):
        parameter.data.flatten()[::3] = 0.1
    assert torch.equal(*(nn.utils.parameters_to_vector(model.parameters()) for model in (ours, stock)))
    assert_agree(*(model(x, timestep(), condition) for model in (ours, stock)))


every_concurrent_op = pytest.mark.parametrize(
    "work", [lambda: torch.randn(8, device="cuda"), torch.cuda.synchronize], ids=["randn", "synchronize"]
)


@contextlib.contextmanager
def in_another_thread(work):
    """Runs `work` over and over in another thread, and asserts that it never fails."""
    has_started, is_over, errors = threading.Event(), threading.Event(), []

    def loop():
        try:
            while not is_over.is_set():
                work()
                has_started.set()
        except Exception as error:
            errors.append(error)
            has_started.set()

    (thread := threading.Thread(target=loop)).start()
    has_started.wait()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    assert errors == []


def test_the_power_monitor_s_thread_allows_cuda_graphs():
    monitor, polling = PowerMonitor(), threading.Event()
    monitor.read = polling.set
    with monitor:
        polling.wait()
        assert why_thread_unsafe() is None


def test_the_threads_that_torch_compile_leaves_behind_allow_cuda_graphs():
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    before, pool = threading.active_count(), SubprocPool(1)
    try:
        assert threading.active_count() > before
        assert why_thread_unsafe() is None
    finally:
        pool.shutdown()


@pytest.mark.gpu
@every_concurrent_op
def test_a_llama_trains_beside_another_thread(work):
    stock, ours = twins()
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (stock, ours)]
    with in_another_thread(work):
        for seed in range(10):
            assert_same_step(stock, ours, batch(seed=seed))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert "another thread" in str(megawatt.explain(ours))


@pytest.mark.gpu
@every_concurrent_op
def test_a_llama_generates_beside_another_thread(work):
    stock, ours = (model.eval() for model in twins())
    options = {"inputs": tokens(), "max_new_tokens": 10, "min_new_tokens": 10}
    with in_another_thread(work):
        assert torch.equal(ours.generate(**options), stock.generate(**options))
        assert "another thread" in str(megawatt.explain(ours))


@pytest.mark.gpu
@every_concurrent_op
@torch.no_grad()
def test_a_unet_samples_beside_another_thread(work):
    (stock, ours), x, condition = unets(), randn(1, 4, 4, 4), randn(1, 3, 12)
    with in_another_thread(work):
        scheduler, expected = diffusers.DDIMScheduler(), x
        scheduler.set_timesteps(10, device=DEVICE)
        for t in scheduler.timesteps:
            assert_agree(ours(expected, t, condition).sample, noise := stock(expected, t, condition).sample)
            expected = scheduler.step(noise, t, expected).prev_sample
        assert "another thread" in str(megawatt.explain(ours))
        sampler = megawatt.Sampler(ours, scheduler, steps=10)
        assert_agree(sampler(x, condition), expected)
        assert "another thread" in repr(sampler)


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_a_wrapper_that_borrows_the_forward_runs_the_model_alone(kind):
    stock, base = (model.eval() for model in twins(**SMALL))
    ours = peft.get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    with ours.disable_adapter():  # which makes the base model's forward the wrapper's
        assert_near(ours(input_ids=tokens()).logits, stock(tokens()).logits)


def test_a_model_whose_own_forward_is_patched_is_exported():
    stock, ours = (model.eval() for model in twins(**SMALL, use_cache=False))
    assert (ours.forward.__name__, ours.generate.__name__, ours.forward.__self__) == ("forward", "generate", ours)
    assert inspect.getsource(ours.forward) == inspect.getsource(stock.forward)
    assert ours.generate.__wrapped__ is stock.generate.__wrapped__
    exported = torch.export.export(ours, (tokens(),)).module()
    assert_near(exported(tokens(seed=1)).logits, stock(tokens(seed=1)).logits)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_until_the_model_is_restored():
    model, x = megawatt.optimize(nn.Sequential(nn.LayerNorm(8)).to(DEVICE)), randn(2, 8)
    with pytest.raises(RuntimeError, match=r"call megawatt\.restore"):
        torch.jit.script(model)
    assert_near(torch.jit.script(megawatt.restore(model))(x), F.layer_norm(x, (8,)))


def test_a_batched_backward_names_the_backend_that_has_one():
    (stock, ours), x = twins(**SMALL), randn(1, 3, 16)

    def jacobian(model):
        return torch.autograd.functional.jacobian(lambda x: model(inputs_embeds=x).logits[0, -1, :3], x, vectorize=True)

    with pytest.raises(RuntimeError, match=r'no batched backward.*use_backend\("reference"'):
        jacobian(ours)
    with megawatt.use_backend("reference"):
        assert_near(jacobian(ours), jacobian(stock), 1e-4)


def test_verify_works_on_a_mixture_of_experts_in_fp32():
    stock, ours = twins("mixtral", **SMALL, num_local_experts=4)
    for _ in range(CALLS):
        assert_same_step(stock, ours, batch(2, 5))
    report = megawatt.verify(ours, **batch(2, 5))
    assert report.ok
    assert any("experts" in name for name in report.gradients)
    assert_same_gradients(ours, stock)
    assert "attention" in megawatt.explain(ours).backends
