"""examples/grpo.py on a tiny model, and GRPO's reward beside stock's on a model that is trained here."""

import contextlib
import copy
import json

import pytest
import torch
import transformers
from support import DEVICE
from tiny import WORDS, build, tokenizer
from training.test_finetune_example import with_template
from training.test_trainers import settings
from training.test_trl import lora, trainer_of

import megawatt

grpo = pytest.importorskip("grpo")
FIRST, COUNT, NEW_TOKENS = 3, 8, 3  # the words that the model counts through, and how far


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, words in (("chat", with_template()), ("base", tokenizer())):
        for part in (build(num_hidden_layers=1), words):
            part.save_pretrained(name)


@pytest.mark.slow
def test_it_trains_adapters_on_our_rollouts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(grpo, "MAX_ANSWER_TOKENS", 3)
    with megawatt.use_backend("reference") if DEVICE == "cpu" else contextlib.nullcontext():  # the interpreter is slow
        assert grpo.main(["chat", "--output=out", "--steps=2", "--questions=1", "--max-term=3"]) == (0, 0)
    printed = capsys.readouterr().out
    assert "decode" in printed
    assert "stock loop" not in printed
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["r"] == 16


def test_a_text_scores_if_its_last_number_is_the_answer():
    texts = (" 12\n", "It is 12.", "5 + 7 = 12, of course", "112", "12 or 13", "")
    scores = grpo.reward([[{"content": text}] for text in texts], ["12"] * len(texts))
    assert scores == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("base --output out", "no chat template"),
        ("./missing/model --output out", "./missing/model cannot be used"),
        ("chat --output out --steps 0", "--steps must be positive"),
        ("chat --output out --max-term 2 --questions 9", "there are 8 questions"),
    ],
)
def test_a_bad_command_is_named(command, cause, capsys):
    with pytest.raises(SystemExit) as stopped:
        grpo.main(command.split())
    assert cause in f"{stopped.value}{capsys.readouterr().err}"


def counted_from(starts):
    return FIRST + (starts[:, None] - FIRST + torch.arange(NEW_TOKENS + 1)) % COUNT


def careless_counter():
    """Returns a model that has learnt to count on from a word, from text in which most words are wrong."""
    model = build(hidden_size=256, intermediate_size=512, head_dim=64, num_attention_heads=4, initializer_range=0.02)
    optimizer, generator = torch.optim.AdamW(model.parameters(), 1e-3), torch.Generator().manual_seed(0)
    for _ in range(150):
        noise = torch.randint(FIRST, FIRST + COUNT, (64, NEW_TOKENS + 1), generator=generator)
        rows = counted_from(noise[:, 0]).where(torch.rand(noise.shape, generator=generator) < 0.35, noise).to(DEVICE)
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.bfloat16()


def reward_curve(model, folder):
    def right_words(prompts, completion_ids, **_):
        wanted = counted_from(torch.tensor([WORDS.index(prompt) for prompt in prompts]))[:, 1:]
        return (torch.tensor(completion_ids) == wanted).float().mean(1).tolist()

    run = {"max_steps": 60, "per_device_train_batch_size": 64, "learning_rate": 1e-3, "adam_epsilon": 1e-8}
    rollouts = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    config = settings(folder, **run, **rollouts, bf16=True)
    rows = [{"prompt": word} for word in WORDS[FIRST : FIRST + COUNT]] * 4
    adapters = lora(r=16, lora_alpha=32, lora_dropout=0.05, init_lora_weights=True)
    trainer = trainer_of("GRPO", model, rows, config, reward_funcs=right_words, peft_config=adapters)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return torch.tensor([entry["reward"] for entry in trainer.state.log_history[:-1]]).view(-1, 10).mean(1)


@pytest.mark.slow
@pytest.mark.gpu
def test_the_reward_of_grpo_rises_as_it_does_under_stock(tmp_path):
    model = careless_counter()
    stock, ours = reward_curve(copy.deepcopy(model), tmp_path), reward_curve(megawatt.optimize(model), tmp_path)
    print(f"mean rewards of ten steps: stock {stock.numpy().round(2)}, ours {ours.numpy().round(2)}")
    report = megawatt.explain(model)
    assert report.backends["decode"] == ["triton"]
    assert "stock loop" not in str(report)
    assert max(stock[0], ours[0]) < 0.45
    assert min(stock[-1], ours[-1]) > 0.7
    assert (ours - stock).abs().max() < 0.1  # stock's own seeds differ by up to 0.04
