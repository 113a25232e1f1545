"""TRL's two heads run our ops for optimized models, and only for them."""

import copy
import gc
import importlib
import inspect
import pickle
import sys

import accelerate
import peft
import pytest
import torch
from support import DEVICE
from tiny import SMALL, assert_near, assert_same_gradients, batch, build, tokenizer
from training.test_trainers import logged, settings, text

import megawatt
from megawatt.ops.matmul import dispatch
from megawatt.patch.integrations.trl import binding, heads
from megawatt.patch.optimize import suspended

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")
TRLS_OWN = pytest.importorskip("trl.kernels").ChunkedLogProbFunction
pytestmark = pytest.mark.usefixtures("triton_forced")
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def _no_shared_state(monkeypatch):
    """Hides the optimized models that other tests still hold."""
    with monkeypatch.context() as patch:
        patch.setattr(binding, "_leases", {})
        binding._forget(0)
        yield
    binding._bind()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def small(family="llama"):
    return build(family, **SMALL)


def optimized(family="llama"):
    return megawatt.optimize(small(family), only="loss")


def with_head(model, **options):
    utils.add_fused_lm_head(model, outputs=OUTPUTS, **options)
    return model


def call(model, **extras):
    inputs = batch(2, 4)
    inputs["labels"][0, :2] = -100
    return model(**inputs, **extras, fused_lm_head=True)


def ran(model, op="token_logprobs"):
    return megawatt.explain(model).backends.get(op) == ["triton"]


def fallbacks(model):
    return " ".join(megawatt.explain(model).fallbacks.values())


def prompts(at):
    return {"prompt": text(at, 3)}


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


ROLLOUTS = {"num_generations": 2, "max_completion_length": 3, "temperature": 0.8}
# A row of the data set, the trainer's settings, and what it logs from the head.
RECIPES = {
    "SFT": (lambda at: {"text": text(at, 3 + at % 3)}, {}, ("entropy", "mean_token_accuracy")),
    "DPO": (
        lambda at: prompts(at) | {"chosen": f" {text(at + 50, 2)}", "rejected": f" {text(at + 99, 1)}"},
        {"per_device_train_batch_size": 1},
        ("entropy", "logits/chosen", "rewards/margins"),
    ),
    "KTO": (lambda at: prompts(at) | {"completion": f" {text(at + 50, 1)}", "label": at % 2 == 0}, {}, ("entropy",)),
    "GRPO": (prompts, ROLLOUTS | {"entropy_coef": 0.1}, ("entropy", "reward")),
    "RLOO": (prompts, ROLLOUTS, ("entropy", "reward")),
    "Distillation": (prompts, {"max_completion_length": 3, "beta": 0.5, "temperature": 1.5}, ("entropy",)),
}


@pytest.mark.parametrize(
    ("name", "adapters"), [*((name, True) for name in RECIPES), pytest.param("SFT", False, marks=pytest.mark.smoke)]
)
def test_a_trainer_follows_stock(name, adapters, tmp_path):
    row, changes, metrics = RECIPES[name]

    def run(model):
        extras = {"reward_funcs": reward} if "num_generations" in changes else {}
        extras |= {"teacher_model": small("gemma2")} if name == "Distillation" else {}
        trainer = getattr(trl, f"{name}Trainer")(
            model,
            args=getattr(trl, f"{name}Config")(**settings(tmp_path, max_steps=2, **changes)),
            train_dataset=datasets.Dataset.from_list(list(map(row, range(4)))),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"]) if adapters else None,
            **extras,
        )
        trained = [x for x in model.parameters() if x.requires_grad]
        start = torch.nn.utils.parameters_to_vector(trained).detach()
        trainer.train()
        return logged(trainer, *metrics), torch.nn.utils.parameters_to_vector(trained) - start

    ours = optimized()
    torch.manual_seed(1)
    found, found_move = run(ours)
    stock = small()
    torch.manual_seed(1)
    expected, move = run(stock)
    assert len(expected) == 2 * (2 + len(metrics))
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert move.norm() > 0
    assert_near(found_move, move, 1e-3)
    assert ran(ours, "token_divergence" if name == "Distillation" else "token_logprobs")
    assert "TRL" not in fallbacks(ours)


@pytest.mark.parametrize(("family", "autocasts", "tolerance"), [("gemma2", False, 2e-5), ("cohere", True, 1e-2)])
def test_every_output_is_trls_when_optimize_comes_after_the_trainer(family, autocasts, tolerance):
    stock, ours = (with_head(small(family), temperature=0.7) for _ in range(2))
    megawatt.optimize(ours, only="loss")
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
        found, expected = call(ours), call(stock)
    for name in OUTPUTS:
        assert_near(found[name], expected[name], tolerance)
    for each in (found, expected):
        (each.loss + each.entropy.mean()).backward()
    assert_same_gradients(ours, stock, 5 * tolerance)
    assert ran(ours)
    assert not fallbacks(ours)
    assert_near(ours(**batch(1, 3)).loss, stock(**batch(1, 3)).loss)
    assert ran(ours, "linear_cross_entropy")


def test_a_frozen_head_takes_two_gemms_or_three_once_the_entropy_trains(monkeypatch):
    ours, gemms, counts = with_head(optimized()), [], []
    ours.lm_head.requires_grad_(False)
    monkeypatch.setattr(dispatch, "count_gemm_flops", lambda *_: gemms.append(1))
    for objective in ("loss", "loss", "entropy", "entropy"):
        gemms.clear()
        call(ours)[objective].sum().backward()
        counts.append(len(gemms))
    assert counts == [2, 2, 4, 3]


def test_a_head_that_is_resized_replaced_or_saved_by_peft_is_noticed():
    def resize(model):
        model.resize_token_embeddings(70, mean_resizing=False)

    def replace(model):
        model.lm_head = torch.nn.Linear(16, 61, device=DEVICE)

    def save(model):
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"]))

    for change in (resize, replace, save):
        models = small(), optimized()
        for model in models:
            torch.manual_seed(1)
            change(model)
        assert_near(*(call(with_head(model)).log_probs for model in reversed(models)))
        assert ran(models[1])


@pytest.mark.parametrize("name", ["support_ids", "score_ids"])
def test_what_only_trl_computes_goes_back_to_it(name):
    extras = {name: torch.stack([batch(2, 4)["input_ids"], batch(2, 4, 1)["input_ids"]], -1)}
    ours = with_head(optimized())
    assert_near(call(ours, **extras).log_probs, call(with_head(small()), **extras).log_probs)
    assert name in fallbacks(ours)
    assert not ran(ours)


class WithAnOption:
    @staticmethod
    def forward(
        ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs,
        option=None,
    ):  # fmt: skip
        return hidden, weight, bias, targets, outputs


class WithMoreResults:
    @staticmethod
    def forward(
        ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs
    ):
        return hidden, weight, bias, targets, outputs, ctx, ctx


class WithFewerArguments:
    @staticmethod
    def forward(ctx, hidden, weight, bias=None, targets=None):
        return hidden, weight, bias, targets, ctx


@pytest.mark.parametrize(
    ("version", "count", "reason"),
    [
        (WithAnOption, 9, None),
        (WithAnOption, 10, "it was given option"),
        (WithMoreResults, 9, "does not know this version"),
        (WithFewerArguments, 4, "does not know this version"),
    ],
)
def test_another_version_of_the_head_is_ours_only_while_its_new_options_are_unused(version, count, reason, monkeypatch):
    monkeypatch.setattr(heads, "is_library", lambda _: True)
    monkeypatch.setattr(version, "apply", lambda *_: "TRL's", raising=False)
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", version)
    ours, x, targets = optimized(), torch.randn(3, 16, device=DEVICE), torch.arange(3, device=DEVICE)
    arguments = x, ours.lm_head.weight, None, targets, 1.0, 8, None, 1.0, ("entropy",), 0
    found = utils._ChunkedLogProbFunction.apply(*arguments[:count])
    if reason is None:
        for each, expected in zip(found, TRLS_OWN.apply(*arguments[:count])[:5], strict=True):
            torch.testing.assert_close(each, expected)
        assert ran(ours)
    else:
        assert found == "TRL's"
        assert reason in fallbacks(ours)


@pytest.mark.smoke
@pytest.mark.parametrize("name", binding.DISPATCHERS)
def test_only_the_vocabulary_of_a_padded_head_is_scored(name):
    module, kind = importlib.import_module(name), binding.DISPATCHERS[name]
    if "vocab_size" not in inspect.signature(getattr(module, kind.name).forward).parameters:
        pytest.skip("TRL takes a vocabulary's size from 1.21")
    stock, ours = small(), optimized()
    x, teacher = torch.randn(3, 16, device=DEVICE), torch.randn(64, 16, device=DEVICE)
    others = {
        "token_logprobs": (torch.arange(3, device=DEVICE), 1.0, 8, None, 1.0, ("entropy",), None, None),
        "token_divergence": (x, teacher, None, 0.5, 1.0, 1.0, None, 1.0, None),
    }[kind.op]
    results = [getattr(module, kind.name).apply(x, each.lm_head.weight, None, *others, 50)[0] for each in (ours, stock)]
    sum(results).sum().backward()
    assert_near(*results)
    assert_same_gradients(ours, stock)
    assert ran(ours, kind.op)


def test_other_models_and_a_skipped_or_suspended_loss_run_trls_code():
    ours, skipped = with_head(optimized()), with_head(megawatt.optimize(megawatt.optimize(small()), skip="loss"))
    with suspended(ours), torch.no_grad(), megawatt.use_backend("reference"):
        call(ours), call(skipped), call(with_head(small()))
    assert not {"token_logprobs"} & {*megawatt.explain(ours).backends, *megawatt.explain(skipped).backends}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_name_is_bound_until_the_last_model_is_restored_or_collected(duplicate):
    assert utils._ChunkedLogProbFunction is TRLS_OWN
    first = optimized()
    second = duplicate(first)
    megawatt.restore(first)
    call(with_head(second))
    assert ran(second)
    megawatt.restore(second)
    assert utils._ChunkedLogProbFunction is TRLS_OWN
    assert binding._watcher not in sys.meta_path
    megawatt.optimize(first)
    assert utils._ChunkedLogProbFunction is not TRLS_OWN
    del first
    gc.collect()
    assert utils._ChunkedLogProbFunction is TRLS_OWN


@pytest.mark.parametrize("name", binding.DISPATCHERS)
def test_optimize_does_not_import_trl_and_a_later_import_is_noticed(name, monkeypatch):
    package, _, child = name.rpartition(".")
    first = importlib.import_module(name)
    monkeypatch.setitem(vars(sys.modules[package]), child, first)  # which the second import overwrites
    monkeypatch.delitem(sys.modules, name)
    model, kind = optimized(), binding.DISPATCHERS[name]
    assert name not in sys.modules
    second = importlib.import_module(name)
    assert type(getattr(second, kind.name)) is kind
    assert type(second.__loader__) is type(second.__spec__.loader) is type(megawatt.__loader__)
    megawatt.restore(model)
    assert getattr(second, kind.name) is getattr(first, kind.name)
