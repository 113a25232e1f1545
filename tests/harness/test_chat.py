"""`megawatt generate --chat` with no prompt."""

import io

import pytest
import torch
from decoding import WINDOWED, model_of
from support import DEVICE
from tiny import tokenizer

import megawatt
from megawatt.cli import main
from megawatt.harness.chat import Conversation, TooLongError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reference_ops")]
APPENDS = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
# As templates that drop the reasoning of earlier replies do.
REWRITES = "{% for turn in messages %}{{ turn.content if turn.role == 'user' else 'w60' }} {% endfor %}"
MESSAGES = ("w5 w6 w7", "w8 w9", "w10 w11")
NO_SPECIAL_TOKENS = {"suppress_tokens": [0, 1, 2]}


def with_template(template):
    words = tokenizer()
    words.chat_template = template
    return words


def stock_replies(model, words, messages):
    turns = []
    for message in messages:
        turns.append({"role": "user", "content": message})
        prompt = torch.tensor([words.apply_chat_template(turns, return_dict=False)], device=DEVICE)
        reply = model.generate(prompt, max_new_tokens=3, **NO_SPECIAL_TOKENS)[0, prompt.shape[1] :]
        turns.append({"role": "assistant", "content": words.decode(reply)})
    return [turn["content"] for turn in turns[1::2]]


@pytest.mark.parametrize(
    ("family", "changes", "template", "reused"),
    [
        ("llama", {}, APPENDS, [0, 5, 10]),
        ("llama", {}, REWRITES, [0, 3, 6]),
        ("qwen3", WINDOWED | {"use_sliding_window": True}, REWRITES, [0, 0, 0]),
        ("qwen3_5_text", {}, APPENDS, [0, 5, 10]),
        ("qwen3_5_text", {}, REWRITES, [0, 0, 0]),
    ],
    ids=["appends", "crops", "past a window", "recurrent", "recurrent, rewritten"],
)
def test_a_kept_cache_gives_the_replies_of_a_fresh_one(family, changes, template, reused):
    words = with_template(template)
    conversation = Conversation(megawatt.optimize(model_of(family, **changes)), words)
    assert [conversation.reply(each, 3, **NO_SPECIAL_TOKENS).reused_tokens for each in MESSAGES] == reused
    expected = stock_replies(model_of(family, **changes), words, MESSAGES)
    assert [turn["content"] for turn in conversation.turns[1::2]] == expected
    assert "stock loop" not in str(megawatt.explain(conversation.model))


def test_an_interrupted_reply_is_kept_as_far_as_it_got():
    class Interrupts:
        calls = 0

        def put(self, _):
            self.calls += 1
            if self.calls == 3:
                raise KeyboardInterrupt

        def end(self):
            pass

    words, model = with_template(APPENDS), model_of("llama")
    first, _ = stock_replies(model, words, MESSAGES[:2])
    conversation = Conversation(megawatt.optimize(model_of("llama")), words)
    assert conversation.reply(MESSAGES[0], 9, Interrupts(), **NO_SPECIAL_TOKENS).is_interrupted
    conversation.reply(MESSAGES[1], 3, **NO_SPECIAL_TOKENS)
    assert conversation.turns[1]["content"].split() == first.split()[:2]
    whole = " ".join(turn["content"] for turn in conversation.turns[:3])
    assert [conversation.turns[3]["content"]] == stock_replies(model, words, [whole])


def test_the_oldest_turns_go_when_the_model_s_length_is_reached():
    model = megawatt.optimize(model_of("gpt2", max_position_embeddings=12))
    conversation = Conversation(model, with_template(APPENDS))
    assert [conversation.reply(each, 3, **NO_SPECIAL_TOKENS).dropped_turns for each in MESSAGES] == [0, 0, 2]
    with pytest.raises(TooLongError, match="has 12 tokens"):
        conversation.reply("w3 " * 12, 3)
    assert conversation.turns[0]["content"] == MESSAGES[1]
    assert conversation.reply("w3 " * 11, 3).tokens == 1


def saved(folder, template):
    model = model_of("llama")
    model.generation_config.update(**NO_SPECIAL_TOKENS)
    for part in (model, with_template(template)):
        part.save_pretrained(folder)
    return str(folder)


def test_each_piped_line_gets_a_reply_on_stdout(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{MESSAGES[0]}\n\n  \n{'w3 ' * 300}\n{MESSAGES[1]}"))
    assert main(["generate", saved(tmp_path, APPENDS), "--chat", "--max-new-tokens", "3"]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines() == stock_replies(model_of("llama"), with_template(APPENDS), MESSAGES[:2])
    assert "Skipped, since the message has 300 tokens" in printed.err
    assert "5 tokens of the prompt were in the cache" in printed.err


def test_a_prompt_may_follow_the_flag(tmp_path, capsys):
    assert main(["generate", saved(tmp_path, APPENDS), "--chat", MESSAGES[0], "--max-new-tokens", "3"]) == 0
    expected = stock_replies(model_of("llama"), with_template(APPENDS), MESSAGES[:1])
    assert capsys.readouterr().out.splitlines()[:1] == expected


@pytest.mark.parametrize(("flags", "cause"), [(["--chat"], "no chat template"), ([], "give a prompt, or --chat")])
def test_a_conversation_needs_the_flag_and_a_template(flags, cause, tmp_path, capsys):
    assert main(["generate", saved(tmp_path, None), *flags]) == 2
    assert cause in capsys.readouterr().err
