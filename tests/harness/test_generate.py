import re

import pytest
import tokenizers
import transformers
from support import DEVICE
from tiny import SIZES, build

from megawatt.cli import main


@pytest.fixture
def saved(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(SIZES["vocab_size"])}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build(eos_token_id=None).save_pretrained(tmp_path)
    return str(tmp_path)


def test_streams_the_stock_text_and_says_what_it_cost(saved, capsys):
    assert main(["generate", saved, "w5 w6 w7", "--max-new-tokens", "4"]) == 0
    printed, stock = capsys.readouterr().out, build(eos_token_id=None).eval()
    expected = stock.generate(stock.dummy_inputs["input_ids"].new_tensor([[5, 6, 7]]).to(DEVICE), max_new_tokens=4)
    assert printed.split()[:7] == [f"w{n}" for n in expected[0].tolist()]
    joules = "not measured" if DEVICE == "cpu" else r"\d"
    assert re.search(rf"4 tokens; tokens per second: [\d.]+; joules per token: {joules}", printed)


def test_a_seed_repeats(saved, capsys):
    texts = []
    for seed in "112":
        assert main(["generate", saved, "w5", "--max-new-tokens", "4", "--temperature", "9", "--seed", seed]) == 0
        texts.append(capsys.readouterr().out.splitlines()[0])
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([""], "empty"), (["w5", "--top-p=-1"], "top_p"), (["w5", "--max-new-tokens", "0"], "max_new_tokens")],
)
def test_bad_arguments_are_named(saved, capsys, arguments, cause):
    assert main(["generate", saved, *arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
