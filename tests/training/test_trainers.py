"""Other people's trainers, unchanged, give the stock losses, gradient norms and final weights."""

import copy
import os
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
import transformers
from support import COMPILER, DEVICE
from tiny import WORDS, assert_near, batch, build, tokenizer, tokens

import megawatt

pytestmark = pytest.mark.usefixtures("triton_forced")
STEPS = 5  # enough for launch plans to be recorded, and then replayed


def text(seed, length):
    return " ".join(WORDS[at] for at in tokens(1, length, seed)[0].tolist())


def settings(folder, **changes):
    """Returns a trainer's arguments. Adam's large epsilon keeps a gradient of noise from becoming a whole step."""
    common = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    return common | quiet | {"output_dir": str(folder), "use_cpu": DEVICE == "cpu", "bf16": False} | changes


def logged(trainer, *names):
    entries = trainer.state.log_history
    return [entry[name] for name in ("loss", "grad_norm", *names) for entry in entries if name in entry]


def flattened(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same_outcome(ours, stock, tolerance):
    """Compares two runs, each given as its figures and the change in its weights."""
    assert len(stock[0]) >= 2 * STEPS
    assert ours[0] == pytest.approx(stock[0], rel=tolerance, abs=tolerance)
    assert stock[1].norm() > 0
    assert_near(ours[1], stock[1], 10 * tolerance)


def assert_ran_on(backend, model, ops):
    backends = megawatt.explain(model).backends
    assert all(any(op in name and ran == [backend] for name, ran in backends.items()) for op in ops), backends


def assert_same_run(run, make=lambda: build(num_hidden_layers=1), tolerance=1e-4, ops=("attention",)):
    """Asserts that stock and optimized train alike. `run(model)` trains a model, and returns its figures."""
    stock, start = make(), flattened(make())
    ours = megawatt.optimize(make())
    assert_same_outcome(*((run(model), flattened(model) - start) for model in (ours, stock)), tolerance)
    assert_ran_on("triton", ours, ops)


def padded_rows(count):
    return [{"input_ids": (row := tokens(1, 8 + at % 3, at)[0].tolist()), "labels": row} for at in range(count)]


def trainer_of(model, folder, **changes):
    def accuracy(predictions):
        return {"accuracy": (predictions.predictions.argmax(-1)[:, :-1] == predictions.label_ids[:, 1:]).mean()}

    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=10)
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    return transformers.Trainer(model, arguments, collator, padded_rows(24), padded_rows(3), compute_metrics=accuracy)


def test_trainer_accumulates_and_evaluates(tmp_path):
    def run(model):
        trainer = trainer_of(model, tmp_path, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2)
        trainer.train()
        return logged(trainer, "eval_loss", "eval_accuracy")

    assert_same_run(run, ops=("attention", "rms_norm", "linear_cross_entropy"))


def test_trainer_resumes(tmp_path):
    def run(model):
        first = trainer_of(copy.deepcopy(model), tmp_path, save_strategy="steps", save_steps=2)
        first.train()
        trainer = trainer_of(model, tmp_path)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert logged(trainer) == pytest.approx(logged(first), rel=1e-4)
        return logged(trainer)

    assert_same_run(run)


def by_hand(model, forward=None, backward=torch.Tensor.backward, optimizer=None, clip=torch.nn.utils.clip_grad_norm_):
    optimizer, figures = optimizer or torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(STEPS):
        loss = (model if forward is None else forward)(**batch(seed=step), use_cache=False).loss
        backward(loss)
        figures += loss.item(), clip(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
    return figures


def test_lora_trains_switches_merges_and_unloads():
    def run(base):
        torch.manual_seed(2)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
        if megawatt.explain(base).patched:
            megawatt.optimize(model)
        figures = by_hand(model)
        model.set_adapter("second")
        figures += by_hand(model)
        for change in (model.merge_adapter, model.unmerge_adapter, lambda: model.set_adapter("default")):
            change()
            figures += [model(**batch(), use_cache=False).loss.item()]
        with model.disable_adapter():
            figures += [model(**batch(), use_cache=False).loss.item()]
        figures += [copy.deepcopy(model).unload()(**batch()).loss.item()]
        return figures + by_hand(model.merge_and_unload().requires_grad_())

    assert_same_run(run)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_accelerate_in_mixed_precision(precision):
    def run(model):
        accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=DEVICE == "cpu")
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        if accelerator.scaler is not None:
            accelerator.scaler._init_scale = 256.0
        return by_hand(prepared, None, accelerator.backward, optimizer, accelerator.clip_grad_norm_)

    assert_same_run(run, tolerance=1e-2, ops=("attention", "linear_cross_entropy"))


@pytest.mark.slow
def test_torch_compile_on_top():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(COMPILER)(graph, inputs)

    torch.compiler.reset()
    assert_same_run(lambda model: by_hand(model, torch.compile(model, backend=backend)), ops=["linear_cross_entropy"])
    assert any("megawatt.attention" in graph and "embedding" in graph for graph in graphs)


def test_a_checkpoint_loads_whole_without_megawatt(tmp_path):
    model = megawatt.optimize(build(num_hidden_layers=1))
    trainer = trainer_of(model, tmp_path, save_strategy="steps", save_steps=STEPS)
    trainer.train()
    torch.save([model.state_dict(), tokens().cpu(), model.eval()(tokens()).logits.detach().cpu()], tmp_path / "ours.pt")
    program = f"""
import sys; sys.modules["megawatt"] = None
import torch, transformers
folder, (state, ids, logits) = "checkpoint-{STEPS}", torch.load("ours.pt", map_location="cpu")
model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
assert not any(report.values()), report
torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
torch.load(folder + "/optimizer.pt", map_location="cpu"), torch.load(folder + "/training_args.bin", weights_only=False)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, check=True)
