"""The docs' code runs as it stands, on tiny models. own-kernel.md has tests of its own."""

import contextlib
import re
import shlex
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from denoisers import pipeline
from diffusion_policy import NOISE_LEVELS, Policy
from mxfp4_checkpoint import write_checkpoint
from support import DEVICE, HAS_FP8, has_megakernel, randn
from tiny import batch, build, tokenizer, tokens

import megawatt
from megawatt import cli
from megawatt.engines.decode.megakernel.engine import why_not
from megawatt.graph.guard import Guard
from megawatt.patch.integrations.transformers.decoding.reader import network_of

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[0] == "megawatt"]


def training():
    model, given = build(num_hidden_layers=1), batch()
    return {"model": model, "batch": given, "step": lambda batch=given: model(**batch).loss.backward()}


def generating():
    # The megakernel takes widths that are multiples of 32.
    model = megawatt.optimize(build(dtype=torch.bfloat16, num_hidden_layers=1, intermediate_size=64).eval())
    return {"model": model, "input_ids": tokens(1), "tokenizer": tokenizer(), "x": randn(1, 3, 1024)}


def serving():
    return generating() | {"transformers": transformers, "prompts": [[5, 6, 7], [8]]}


def sampling():
    pipe, words = pipeline(), tokenizer()
    words.model_max_length = 8
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=1, eos_token_id=2, **sizes)
    pipe.register_modules(tokenizer=words, text_encoder=transformers.CLIPTextModel(config).to(DEVICE))
    scheduler = diffusers.DDPMScheduler(NOISE_LEVELS)
    names = dict.fromkeys("qkv", randn(1, 1, 24, 16)) | {"grid": (2, 3, 4), "observations": randn(1, 1)}
    return names | {"pipe": pipe, "policy": Policy().to(DEVICE), "scheduler": scheduler}


def finetuning():
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    settings = trl.SFTConfig("out", max_steps=1, bf16=False, use_cpu=DEVICE == "cpu", report_to="none")
    given = {"dataset": datasets.Dataset.from_dict({"text": ["w3 w4 w5"]}), "tokenizer": tokenizer(), "args": settings}
    return {"trl": trl, "peft": peft, "model": build(num_hidden_layers=1), **given}


def experts():
    write_checkpoint(Path("openai/gpt-oss-20b"))  # a folder of that name comes before the Hub
    return {"transformers": transformers, "peft": pytest.importorskip("peft")}


NAMES_BY_PAGE = {
    "experts.md": experts,
    "finetuning.md": finetuning,
    "README.md": training,
    "profiler.md": training,
    "api.md": generating,
    "serving.md": serving,
    "diffusion.md": sampling,
}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "own-kernel.md"])
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"megawatt": megawatt, "torch": torch, **NAMES_BY_PAGE[page]()}
    # Hundreds of steps would take the interpreter too long.
    with megawatt.use_backend("reference") if DEVICE == "cpu" else contextlib.nullcontext():
        for block in blocks(page, "python"):
            refused = 'use_backend("cuda"' in block and not has_megakernel()
            refused |= 'precision="fp8+' in block and not HAS_FP8
            with pytest.raises(megawatt.Unsupported) if refused else contextlib.nullcontext():
                exec(block, names)


def test_the_megakernel_takes_the_model_that_the_snippets_force_it_on():
    model = generating()["model"]
    assert why_not(network_of(model, Guard(model)), 1) is None


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_a_command_is_understood(words):
    assert cli._parser().parse_args(words[: words.index("--") if "--" in words else None]).run.__name__ == words[0]


def test_the_profiler_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import torch; torch.randn(64, 64).relu()")
    assert [cli.main(words) for words in commands("profiler.md")] == [0, 0, 0]
    assert {path.name for path in tmp_path.iterdir()} >= {"first.json", "both.html", "first.html"}
