"""Optimized language models give the stock loss, gradients and logits."""

import copy

import pytest
import torch
import transformers
from support import COMPILER, DEVICE
from tiny import LISTED, assert_near, assert_same_gradients, assert_same_step, batch, build, tokens, twins
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

import megawatt

pytestmark = pytest.mark.usefixtures("triton_forced")
UNLISTED = {
    "phi3": {"norm", "rope", "attention", "mlp", "block", "loss"},
    "granite": {"norm", "rope", "attention", "mlp", "block", "loss"},
    "cohere": {"norm", "rope", "attention", "mlp", "block", "loss"},
    "olmo2": {"norm", "rope", "attention", "mlp", "block", "loss"},
    "mixtral": {"norm", "rope", "attention", "experts", "block", "loss"},
    "gpt_neox": {"norm", "rope", "attention", "mlp", "block", "loss"},
    "doge": {"norm", "attention", "mlp", "loss"},  # computes with its mask
    "bloom": {"norm", "loss"},
}
QUIRKS = {
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3},
    "mixtral": {"output_router_logits": True, "num_local_experts": 3, "experts_implementation": "eager"},
}


def padded(side):
    inputs = batch(rows=3)
    mask = torch.ones_like(inputs["labels"])
    mask[0, {"left": slice(4), "right": slice(6, None), "hole": slice(3, 5)}[side]] = 0
    return inputs | {"attention_mask": mask}


def packed():
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 0], [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]], device=DEVICE)
    return batch() | {"position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("family", LISTED)
@pytest.mark.smoke
def test_a_listed_family_gets_every_pattern(family):
    stock, ours = twins(family)
    assert_same_step(stock, ours, batch())
    report = megawatt.explain(ours)
    gated = set() if family == "gpt2" else {"rope"}
    assert set(report.patched.values()) == {"norm", "attention", "mlp", "block", "loss", "generate"} | gated
    assert not report.skipped
    assert not report.fallbacks
    assert len(report.backends) >= 4 + len(gated)


def test_autograd_sums_no_gradients_of_a_layer():
    ours = megawatt.optimize(build(num_hidden_layers=1, tie_word_embeddings=False))
    loss = ours(**batch()).loss
    with Shapes() as shapes:
        loss.backward()
    sums = [shape for op, shape in shapes.calls if op is torch.ops.aten.add.Tensor]
    assert shapes.calls
    assert (11, 32) not in sums


@pytest.mark.parametrize("family", UNLISTED)
def test_an_unlisted_family_gets_what_it_matches(family):
    stock, ours = twins(family, **QUIRKS.get(family, {}))
    assert_same_step(stock, ours, padded("right"))
    assert set(megawatt.explain(ours).patched.values()) == UNLISTED[family] | {"generate"}


@pytest.mark.parametrize("family", LISTED)
def test_bf16_meets_the_accuracy_rule(family):
    report = megawatt.verify(megawatt.optimize(build(family, torch.bfloat16)), **batch())
    assert report.ok, report


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.calls = set(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.seen.add(result.shape[-2:])
            self.calls.append((op, result.shape[-2:]))
        return result


@pytest.mark.smoke
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("layout", ["left", "right", "hole", "packed"])
def test_padding_and_packing_never_become_a_square_mask(family, layout):
    stock, ours = twins(family)
    inputs = packed() if layout == "packed" else padded(layout)
    assert_same_step(stock, ours, inputs)
    with Shapes() as shapes:
        ours(**inputs)
    assert (11, 32) in shapes.seen
    assert (11, 11) not in shapes.seen


def test_packed_documents_do_not_see_each_other():
    model, ids = megawatt.optimize(build()).eval(), tokens(1, 5)
    options = {"position_ids": torch.tensor([[0, 1, 2, 0, 1]], device=DEVICE), "use_cache": False}
    changed = torch.cat((tokens(1, 3, seed=1), ids[:, 3:]), 1)
    assert torch.equal(model(ids, **options).logits[:, 3:], model(changed, **options).logits[:, 3:])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_left_padded_generation_matches_lone_runs(family, cache):
    stock, ours = (model.eval() for model in twins(family))
    megawatt.optimize(ours, skip="generate")  # for the stock loop's own caches
    ids = tokens(2, 6)
    mask = torch.tensor([[0, 0, 0, 0, 1, 1], [1] * 6], device=DEVICE)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "disable_compile": True}
    alone = torch.cat([stock.generate(row[None], **options)[:, -3:] for row in (ids[0, 4:], ids[1])])
    for _ in range(2):
        assert torch.equal(
            ours.generate(ids, attention_mask=mask, cache_implementation=cache, **options)[:, -3:], alone
        )


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_ready_made_mask_is_honoured(family, dtype):
    stock, ours = twins(family)
    allowed = torch.ones(2, 1, 11, 11, dtype=torch.bool, device=DEVICE).tril(3)
    mask = allowed if dtype == torch.bool else torch.where(allowed, 0, torch.finfo(dtype).min)
    assert_near(*(model(tokens(), attention_mask=mask).logits for model in (ours, stock)))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_attention_weights_and_hidden_states_can_still_be_had(family):
    stock, ours = twins(family)
    stock.set_attn_implementation("eager")
    theirs, found = (model(tokens(), output_attentions=True, output_hidden_states=True) for model in (stock, ours))
    for a, b in zip(found.attentions + found.hidden_states, theirs.attentions + theirs.hidden_states, strict=True):
        assert_near(a, b)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_autocast_over_fp32_weights(family):
    stock, ours = twins(family)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert megawatt.verify(ours, **batch()).ok
        found, theirs = ours(**batch()), stock(**batch())
    found.loss.backward()
    assert (found.loss.dtype, found.logits.dtype) == (theirs.loss.dtype, theirs.logits.dtype)
    assert {parameter.grad.dtype for parameter in ours.parameters()} == {torch.float32}


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, ours = twins("gpt2" if reentrant else "llama")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(stock, ours, padded("right"))


def test_checkpointing_attention_alone():
    stock, ours = twins(num_hidden_layers=1)
    layer = ours.model.layers[0]
    layer.self_attn = checkpoint_wrapper(layer.self_attn)
    assert_same_step(stock, ours, batch() | {"use_cache": False})


def test_micro_batches_add_up_to_the_whole():
    stock, ours = twins()
    inputs = batch(length=4)
    inputs["labels"][0, :3] = -100
    whole = stock(**inputs).loss
    whole.backward()
    parts = [ours(**{k: v[row : row + 1] for k, v in inputs.items()}, num_items_in_batch=4).loss for row in range(2)]
    for part in parts:
        part.backward()
    assert_near(sum(parts), whole)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("trained", ["norm", "embed", "layers.1.self_attn.k_proj"])
def test_frozen_weights(trained):
    models = twins()
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_same_step(*models, batch())


@pytest.mark.parametrize("optimize_first", [True, False])
def test_lora_on_the_head_and_saved_norms_train(optimize_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = ["q_proj", "up_proj", "lm_head"]
        config = peft.LoraConfig(
            target_modules=targets, modules_to_save=["post_attention_layernorm"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    ours = adapted(megawatt.optimize(build())) if optimize_first else megawatt.optimize(adapted(build()))
    assert_same_step(adapted(build()), ours, batch())
    assert "swiglu" in megawatt.explain(ours).backends


@pytest.mark.parametrize("optimize_first", [True, False])
@pytest.mark.slow
def test_torch_compile_before_or_after(optimize_first):
    torch.compiler.reset()
    stock = build(num_hidden_layers=1)
    ours = copy.deepcopy(stock)
    compiled = torch.compile(megawatt.optimize(ours) if optimize_first else ours, backend=COMPILER)
    megawatt.optimize(compiled)
    assert_same_step(stock, compiled, padded("right"))
    assert_same_step(stock, compiled, packed())
    assert_near(compiled(**batch()).logits, stock(**batch()).logits)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_compiled_model_builds_no_logits(family, reference_ops):
    torch.compiler.reset()
    stock, ours = twins(family, num_hidden_layers=1)
    found = torch.compile(ours, backend="eager")(**batch())
    assert_near(found.loss, stock(**batch()).loss)
    assert found.logits.is_unread


def test_training_compiles_as_one_graph_if_asked():
    torch.compiler.reset()
    stock, ours = twins("mistral", num_hidden_layers=1)
    assert_same_step(stock, torch.compile(ours, fullgraph=True, backend="aot_eager"), packed())


def test_evaluation_compiles_as_one_graph():
    torch.compiler.reset()
    stock, ours = (model.eval() for model in twins(num_hidden_layers=1))
    with torch.no_grad():
        found = torch.compile(ours, fullgraph=True, backend="aot_eager")(**padded("right"))
        assert_near(found.logits, stock(**padded("right")).logits)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_weights_give_the_stock_loss(name):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    ids = tokenizer("The quick brown fox jumps over the lazy dog.", return_tensors="pt").input_ids.to(DEVICE)
    model.training = True  # the loss is fused, and dropout stays off
    with torch.no_grad():
        stock = model(ids, labels=ids).loss
        assert_near(megawatt.optimize(model, strict=True)(ids, labels=ids).loss, stock)
    assert {"attention", "linear_cross_entropy"} <= set(megawatt.explain(model).backends)
