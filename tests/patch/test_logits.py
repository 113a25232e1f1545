"""The fused loss, and the logits that it does not build."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from support import DEVICE, randn
from tiny import (
    CALLS,
    SIZES,
    SMALL,
    assert_near,
    assert_ran,
    assert_same_gradients,
    assert_same_step,
    assert_same_steps,
    batch,
    twins,
)
from torch.distributed.fsdp import fully_shard

import megawatt
from megawatt.ops.matmul import dispatch
from megawatt.patch.logits import DeferredLogits, Formula


def pair(family="llama", **changes):
    stock, ours = twins(family, num_hidden_layers=1, **changes)
    return stock, megawatt.optimize(ours, skip=["norm", "rope", "attention", "mlp", "block"])


def built(logits):
    return not logits.is_unread


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere"])
def test_logits_are_computed_when_used(family):
    stock, ours = pair(family)
    found, theirs = ours(**batch()), stock(**batch())
    found.loss.backward()
    assert found.logits.shape == theirs.logits.shape
    assert not built(found.logits)
    assert_near(found.logits + 0, theirs.logits)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.cat([x[:1], x[1:]]),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: x.detach().mul_(2) / 2,
        lambda x: x.unsqueeze_(0).reshape(x.shape[1:]),
        lambda x: safetensors.torch.load(safetensors.torch.save({"x": x.data}))["x"],
        lambda x: torch.save(x, file := io.BytesIO()) or torch.load(io.BytesIO(file.getvalue())),
    ],
    ids=["numpy", "tolist", "slices", "deepcopy", "in place", "reshaped in place", "data", "save"],
)
def test_every_way_of_reading_gets_the_values(use):
    stock, ours = pair()
    assert_near(use(ours(**batch()).logits).to(DEVICE), stock(**batch()).logits)


def test_a_second_loss_on_the_logits_trains():
    models = pair("gemma2", tie_word_embeddings=True)
    for model in models:
        output = model(**batch())
        (output.loss + output.logits.float().logsumexp(-1).square().mean()).backward()
    assert_same_gradients(*reversed(models))


@pytest.mark.parametrize("how", ["fused optimizer", "data"])
def test_logits_after_an_update_are_those_of_the_forward(how):
    stock, ours = pair()
    output = ours(**batch())
    output.loss.backward()
    if how == "data":
        ours.lm_head.weight.data[5] += 0.01
    else:
        torch.optim.AdamW(ours.parameters(), fused=True).step()
    assert not built(output.logits)
    assert_near(output.logits + 0, stock(**batch()).logits)
    assert type(megawatt.optimize(ours, skip="loss")(**batch()).logits) is torch.Tensor


@pytest.mark.parametrize("keep", [lambda x: x.detach(), lambda x: x.clone()], ids=["detach", "clone"])
def test_logits_that_were_kept_outlive_an_update(keep):
    stock, ours = pair()
    kept = keep(ours(**batch()).logits)
    ours.lm_head.weight.data.zero_()
    assert_near(kept, stock(**batch()).logits)


def test_evaluation_of_few_tokens_and_calls_without_labels_return_plain_logits():
    stock, ours = pair()
    assert type(ours(batch()["input_ids"]).logits) is torch.Tensor
    found, theirs = (model.eval()(**batch()) for model in (ours, stock))
    assert type(found.logits) is torch.Tensor
    assert_near(found.loss, theirs.loss)
    assert "so few tokens" in str(megawatt.explain(ours))


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize(
    ("trains", "mode"), [(False, torch.no_grad), (False, torch.inference_mode), (True, torch.no_grad)]
)
def test_evaluation_builds_no_logits_until_some_have_been_read(trains, mode):
    (stock, ours), inputs = (model.train(trains) for model in pair("gemma2")), batch(3, 11)
    with mode():
        found, theirs = ours(**inputs), stock(**inputs)
    assert_ran(ours, "linear_cross_entropy")
    assert_near(found.loss, theirs.loss)
    assert not built(found.logits)
    copy_of_weight = weakref.ref(found.logits.head.kept[1])
    ours.lm_head.weight.data.mul_(2)
    assert_near(found.logits + 0, theirs.logits)
    assert copy_of_weight() is None
    with mode():
        assert type(ours(**inputs).logits) is torch.Tensor
    assert "the logits have been read" in str(megawatt.explain(ours))
    assert not built(ours.train()(**batch(1, 2)).logits)


@pytest.mark.usefixtures("triton_forced")
def test_evaluation_computes_no_gradient_before_a_backward_asks(monkeypatch):
    (stock, ours), gemms = (model.eval() for model in pair()), []
    monkeypatch.setattr(dispatch, "count_gemm_flops", lambda *_: gemms.append(1))
    found = ours(**batch(3, 11))
    assert (len(gemms), built(found.logits)) == (1, False)
    found.loss.backward()
    stock(**batch(3, 11)).loss.backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("has_metric", [False, True])
def test_a_trainer_in_mixed_precision_builds_logits_only_for_a_metric(has_metric, tmp_path, monkeypatch):
    accelerate, figures, reads = pytest.importorskip("accelerate"), [], []
    compute = Formula.__call__
    monkeypatch.setattr(Formula, "__call__", lambda *args: reads.append(1) or compute(*args))
    rows = [{"input_ids": ids, "labels": ids} for ids in batch(6, 11)["input_ids"].tolist()]
    metric = (lambda results: {"size": abs(results.predictions).mean()}) if has_metric else None
    options = {"per_device_eval_batch_size": 3, "bf16": True, "use_cpu": DEVICE == "cpu", "report_to": "none"}
    try:
        for model in pair():
            arguments = transformers.TrainingArguments(str(tmp_path), **options)
            logged = transformers.Trainer(model, arguments, compute_metrics=metric).evaluate(rows)
            figures.append([logged["eval_loss"], logged.get("eval_size", 0)])
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert figures[1] == pytest.approx(figures[0], rel=1e-2)
    assert "linear_cross_entropy" in megawatt.explain(model).backends
    assert len(reads) == has_metric  # the second batch is stock's


VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
MULTIMODAL = {
    "gemma3": ({}, {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}, {"mm_tokens_per_image": 4}),
    "qwen3_vl": (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        {"depth": 1, "num_heads": 1, "out_hidden_size": 16, "deepstack_visual_indexes": []},
        {},
    ),
}


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_head_of_a_vision_language_model_is_fused(family):
    text, vision, own = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=SIZES | SMALL | text, vision_config=VISION | vision, **own
    )
    stock = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).train()
    ours = megawatt.optimize(copy.deepcopy(stock), only="loss")
    assert_same_step(stock, ours, batch(1, 5))
    assert_ran(ours, "linear_cross_entropy")
    assert not built(ours.eval()(**batch()).logits)


def test_a_tuple_output():
    stock, ours = pair()
    (loss, logits, _), theirs = ours(**batch(), return_dict=False), stock(**batch())
    assert isinstance(logits, DeferredLogits)
    assert_near(loss, theirs.loss)
    assert_near(logits, theirs.logits)


@pytest.mark.parametrize("options", [{"ignore_index": 7}, {"shift_labels": batch(seed=3)["labels"]}], ids=str)
def test_the_losss_own_options(options):
    inputs = batch()
    inputs["labels"][:, 4] = 7
    assert_same_step(*pair(), inputs | options)


def test_no_live_label_gives_nan_and_zero_gradients():
    ours = pair()[1]
    loss = ours(**batch() | {"labels": torch.full((2, 11), -100, device=DEVICE)}).loss
    loss.backward()
    assert loss.isnan()
    assert all((parameter.grad == 0).all() for parameter in ours.parameters())


def test_later_changes_to_the_head_and_the_config_are_followed():
    models = pair("gemma2")
    for model in models:
        torch.manual_seed(1)
        model.resize_token_embeddings(70, mean_resizing=False)
        model.set_output_embeddings(copy.deepcopy(model.lm_head))
        model.config.final_logit_softcapping = 0.7
    assert_same_step(*models, batch())
    assert isinstance(models[1](**batch()).logits, DeferredLogits)


def test_a_hook_on_the_head_and_a_custom_loss_get_real_logits():
    ours, seen = pair()[1], []
    hook = ours.lm_head.register_forward_hook(lambda _, __, output: seen.append(output.shape))
    ours(**batch())
    hook.remove()
    ours.loss_function = lambda logits, **_: seen.append(logits.shape)
    ours(**batch())
    assert seen == [(2, 11, 61)] * 2


def test_accelerates_walk_over_the_output_builds_nothing():
    operations = pytest.importorskip("accelerate.utils.operations")
    stock, ours = (model.bfloat16() for model in pair())
    logits = operations.convert_to_fp32(ours(**batch())).logits
    assert not built(logits)
    assert_near(logits, stock(**batch()).logits.float())


@pytest.fixture
def process_group():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_builds_nothing():
    stock, ours = pair()
    wrapped = torch.nn.parallel.DistributedDataParallel(ours, find_unused_parameters=True)
    assert not built(wrapped(**batch()).logits)
    assert_same_step(stock, wrapped, batch())


@pytest.mark.usefixtures("process_group")
def test_a_norm_is_recomputed_after_its_block_has_been_sharded_again():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, device=DEVICE)
    stock = torch.nn.Sequential(layer, copy.deepcopy(layer))
    ours, x = megawatt.optimize(copy.deepcopy(stock)), torch.randn(5, 2, 16, device=DEVICE)
    for module in (*ours, ours):
        fully_shard(module, reshard_after_forward=True)
    with megawatt.use_backend("triton"):
        for model in (ours, stock):
            model(x).backward(x)
    for found, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_near(found.grad.full_tensor(), theirs.grad, 1e-4)


@pytest.mark.usefixtures("process_group")
def test_a_sharded_head_trains_and_has_its_logits():
    stock, ours = pair()
    fully_shard(ours.lm_head, reshard_after_forward=True)
    fully_shard(ours)
    output = ours(**batch())
    output.loss.backward()
    assert not built(output.logits)
    assert_near(output.logits + 0, stock(**batch()).logits)
    stock(**batch()).loss.backward()
    for found, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_near(found.grad.full_tensor(), theirs.grad, 1e-4)


def test_a_metric_may_slice_them_in_inference_mode():
    stock, ours = pair()
    found, theirs = ours(**batch()).logits, stock(**batch()).logits
    with torch.inference_mode():
        assert_near(found[:, :-1], theirs[:, :-1])
    assert_near(found[:, 1:], theirs[:, 1:])


@pytest.mark.parametrize("way", ["hook", "grad"])
def test_their_gradient_may_first_be_read_after_the_optimizer_s_step(way):
    kept = []
    for model in reversed(pair()):
        out = model(**batch())
        if way == "hook":
            out.logits.register_hook(kept.append)
        else:
            kept += torch.autograd.grad(out.loss, out.logits, retain_graph=True)
        out.loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
    assert_near(kept[0] + 0, kept[1])


@pytest.fixture
def trained(triton_forced):
    stock, ours = twins(**SMALL)
    assert_same_steps(stock, ours, CALLS)
    assert_ran(ours, "linear_cross_entropy")
    stock.zero_grad()
    ours.zero_grad()
    return stock, ours


def test_a_hook_on_the_logits_takes_part_in_the_backward(trained):
    seen, weights = [], randn(61)
    for model in trained:
        outputs = model(**batch(2, 5))
        outputs.logits.register_hook(lambda grad: (seen.append(grad.clone()), grad * weights)[1])
        outputs.loss.backward()
    assert len(seen) == 2
    assert_near(seen[1], seen[0])
    assert_same_gradients(*trained[::-1])


def test_the_logits_retain_their_gradient(trained):
    outputs = [model(**batch(2, 5)) for model in trained]
    for each in outputs:
        each.logits.retain_grad()
        each.loss.backward()
    assert_near(outputs[1].logits.grad, outputs[0].logits.grad)
    assert_same_gradients(*trained[::-1])


@pytest.mark.parametrize("trains", [True, False])
def test_zeroing_the_last_hidden_state_leaves_the_logits_as_they_were(trained, trains):
    with torch.set_grad_enabled(trains):
        outputs = [model(**batch(2, 5), output_hidden_states=True) for model in trained]
    for each in outputs:
        each.hidden_states[-1].detach().zero_()
    assert_near(outputs[1].logits, outputs[0].logits)
