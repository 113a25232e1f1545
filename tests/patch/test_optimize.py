"""optimize, restore, explain and verify leave everything else as it was."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers
from support import DEVICE
from tiny import assert_near, assert_same_step, batch, build, tokens, twins
from torch import nn

import megawatt
from megawatt.ops.mlp import op as mlp_op


def attributes(model):
    return {path: set(vars(module)) for path, module in model.named_modules()}


def test_only_the_instance_changes_and_restore_undoes_it():
    model = build()
    sibling = type(model)(model.config).to(DEVICE)
    parameters, before, logits = dict(model.named_parameters()), attributes(model), model(tokens()).logits
    file = dict(vars(inspect.getmodule(model)))
    assert megawatt.optimize(model) is model
    report = megawatt.explain(model)
    assert megawatt.explain(megawatt.optimize(model)) == report
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert list(model.state_dict()) == list(sibling.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(sibling.forward)
    assert vars(inspect.getmodule(model)) == file
    assert sibling.config._attn_implementation == "sdpa"
    assert not megawatt.explain(sibling).patched

    assert megawatt.restore(model) is model
    assert attributes(model) == before
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(model(tokens()).logits, logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(duplicate):
    stock, ours = twins(num_hidden_layers=1)
    ours(**batch())
    twin = duplicate(ours)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    assert_same_step(stock, twin, batch())
    assert megawatt.explain(twin).patched == megawatt.explain(ours).patched


def test_restore_reaches_layers_that_were_copied():
    model = build(num_hidden_layers=1)
    before, attention = attributes(model), megawatt.optimize(model).model.layers[0].self_attn
    model.lm_head, attention.q_proj = copy.deepcopy(model.lm_head), copy.deepcopy(attention.q_proj)
    model(**batch())
    assert attributes(megawatt.restore(model)) == before


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_trainer_gives_the_stock_losses(tmp_path, mixed_precision):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": row, "labels": row} for row in tokens(4).cpu()]
    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "logging_steps": 1}
    losses = []
    for model in twins(num_hidden_layers=1):
        arguments = transformers.TrainingArguments(tmp_path, bf16=mixed_precision, use_cpu=DEVICE == "cpu", **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        losses.append([(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history[:2]])
    torch.testing.assert_close(*losses, atol=0, rtol=0.02 if mixed_precision else 1e-4)
    assert "linear_cross_entropy" in megawatt.explain(model).backends


def test_a_saved_checkpoint_is_stock(tmp_path):
    stock, ours = twins()
    ours.save_pretrained(tmp_path)
    assert "megawatt" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert torch.equal(loaded(tokens()).logits, stock(tokens()).logits)


def test_a_model_on_meta_is_optimized_before_it_has_weights():
    stock = build(num_hidden_layers=1)
    with torch.device("meta"):
        ours = megawatt.optimize(type(stock)(stock.config), strict=True)
    ours.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    ours.model.rotary_emb.inv_freq.copy_(stock.model.rotary_emb.inv_freq)
    assert_same_step(stock, ours, batch())


def test_only_and_skip():
    def patterns(**options):
        return set(megawatt.explain(megawatt.optimize(build(), **options)).patched.values())

    assert patterns(only="block") == {"block"}
    assert patterns(only=["norm", "loss"], skip="loss") == {"norm"}
    assert patterns(skip=("loss", "generate")) == {"norm", "rope", "attention", "mlp", "block"}
    with pytest.raises(ValueError, match=r"skip must name some of norm, .*got 'nrom'"):
        patterns(skip="nrom")
    with pytest.raises(ValueError, match=r"precision must be .*got 'int3'"):
        patterns(precision="int3")
    with pytest.raises(TypeError, match="got str"):
        megawatt.optimize("gpt2")


def test_warns_if_nothing_changed():
    with pytest.warns(UserWarning, match="changed nothing"):
        model = megawatt.optimize(nn.Linear(2, 2))
    assert "Nothing is fused" in str(megawatt.explain(model))


def test_a_replaced_forward_is_honoured_and_strict_refuses_without_changing_anything():
    stock, model = build(), build()
    for each in (stock, model):
        each.model.layers[0].post_attention_layernorm.forward = torch.tanh
    before = attributes(model)
    with pytest.raises(
        RuntimeError, match=r"layers.0.post_attention_layernorm \(norm\): its forward has been replaced"
    ):
        megawatt.optimize(model, strict=True)
    assert attributes(model) == before
    assert_same_step(stock, megawatt.optimize(model), batch())
    assert "replaced" in megawatt.explain(model).skipped["model.layers.0.post_attention_layernorm"]


def test_hooks_on_fused_parts_still_fire():
    stock, ours = twins(num_hidden_layers=1)
    for model in (stock, ours):
        layer = model.model.layers[0]
        for part in (layer.post_attention_layernorm, layer.mlp.up_proj, layer.mlp.act_fn):
            part.register_forward_hook(lambda _, __, output: output * 1.5)
    assert_same_step(stock, ours, batch())
    assert "hooked" in str(megawatt.explain(ours))


def test_restore_switches_off_a_patch_that_someone_has_wrapped():
    model = megawatt.optimize(build(num_hidden_layers=1))
    wrapper = model.forward = functools.partial(model.forward)
    megawatt.restore(model)
    assert model.forward is wrapper
    assert type(model(**batch()).logits) is torch.Tensor


@pytest.mark.parametrize("optimize_first", [True, False])
def test_offloaded_weights(optimize_first):
    accelerate = pytest.importorskip("accelerate")
    stock, ours = build(num_hidden_layers=1), build(num_hidden_layers=1)
    steps = [megawatt.optimize, lambda model: accelerate.cpu_offload(model, DEVICE)]
    for step in steps if optimize_first else reversed(steps):
        step(ours)
    with torch.no_grad():
        assert_near(ours(**batch()).loss, stock(**batch()).loss)
        assert_near(megawatt.restore(ours)(**batch()).loss, stock(**batch()).loss)


def test_data_parallel_fails_clearly():
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        megawatt.optimize(nn.LayerNorm(4))._replicate_for_data_parallel()


def test_verify_passes_and_leaves_no_trace():
    model = megawatt.optimize(build("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, num_hidden_layers=1))
    model(**batch()).loss.backward()
    before = [(parameter.clone(), parameter.grad.clone()) for parameter in model.parameters()]
    random_state, report = torch.get_rng_state(), megawatt.explain(model)
    verdict = megawatt.verify(model, **batch())
    assert verdict.ok
    assert {"loss", "logits"} <= set(verdict.outputs)
    assert len(verdict.gradients) == len(before)
    torch.testing.assert_close([(p, p.grad) for p in model.parameters()], before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert megawatt.explain(model) == report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("triton_forced")  # on a GPU, an MLP this small is left to PyTorch
def test_verify_catches_a_wrong_gradient(monkeypatch, dtype):
    backward = mlp_op._kernel.backward
    monkeypatch.setattr(
        mlp_op._kernel, "backward", lambda *args: tuple(g if g is None else 1.2 * g for g in backward(*args))
    )
    model = build(dtype=dtype, num_hidden_layers=1)
    verdict = megawatt.verify(model, **batch())
    assert not verdict.ok
    assert "too large" in str(verdict)
    assert not megawatt.explain(model).patched
