"""examples/finetune.py, on tiny models."""

import contextlib
import json

import pytest
import transformers
from support import DEVICE
from tiny import build, tokenizer
from training.test_trainers import text

import megawatt

finetune, datasets = pytest.importorskip("finetune"), pytest.importorskip("datasets")
TEMPLATE = "{% for message in messages %}start {{ message.content }} end {% endfor %}"
CHATS = [
    {"messages": [{"role": "user", "content": text(at, 2)}, {"role": "assistant", "content": text(at + 9, at)}]}
    for at in range(1, 5)
]
LINES = [json.dumps(chat) for chat in CHATS]


def with_template():
    words = tokenizer()
    words.chat_template = TEMPLATE
    return words


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for part in (build(num_hidden_layers=1), with_template()):
        part.save_pretrained("base")
    (tmp_path / "text.txt").write_text("\r\n".join([text(0, 9)] * 60), encoding="utf-8-sig")
    (tmp_path / "chats.jsonl").write_text("\n".join(LINES))


def run(command):
    with megawatt.use_backend("reference") if DEVICE == "cpu" else contextlib.nullcontext():  # the interpreter is slow
        return finetune.main(command.split())


def test_it_trains_and_resumes(capsys):
    command = "base text.txt --output out --length 10 --batch 2 --learning-rate 0.03"
    first = run(f"{command} --steps 3")
    with pytest.raises(SystemExit):
        run(command)
    assert "pass --resume" in capsys.readouterr().err
    assert run(f"{command} --steps 8 --resume") < first
    assert "Fused" in capsys.readouterr().out
    assert transformers.AutoModelForCausalLM.from_pretrained("out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE


@pytest.mark.parametrize(("flags", "rank"), [("--lora 4", 4), ("--4bit --checkpointing", 16)])
def test_it_trains_adapters_on_chats(flags, rank, tmp_path, monkeypatch):
    if "--4bit" in flags:
        pytest.importorskip("bitsandbytes")
        # To evaluate on a CPU with AVX-512, bitsandbytes repacks rows of whole blocks.
        build(num_hidden_layers=1, hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained("base")
    loaded, load = [], finetune.load_model
    monkeypatch.setattr(finetune, "load_model", lambda *given: loaded.append(load(*given)) or loaded[0])
    assert run(f"base chats.jsonl --output out --length 12 --steps 1 {flags}") > 0
    assert getattr(loaded[0], "is_loaded_in_4bit", False) == ("--4bit" in flags)
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["r"] == rank
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


def test_the_default_length_fits_learned_positions():
    for part in (build("gpt2", num_hidden_layers=1, max_position_embeddings=12), tokenizer()):
        part.save_pretrained("gpt2")
    assert run("gpt2 text.txt --output out --steps 1 --batch 1") > 0
    with pytest.raises(SystemExit, match="at most 12 tokens"):
        run("gpt2 text.txt --output other --length 13")
    with pytest.raises(SystemExit, match="line 1: the model has no chat template"):
        run("gpt2 chats.jsonl --output other")


def test_text_is_cut_into_rows_and_a_chat_is_one_row(capsys):
    chat = {"messages": [{"role": "user", "content": "w3 w4 w5"}], "text": None}
    documents = [("", {"text": "w6 w7 w8"}), ("", {"text": "w9 w10 w11 w12 w13", "messages": None})]
    assert finetune.make_rows(documents, with_template(), 4) == [[6, 7, 8, 2], [9, 10, 11, 12]]
    rows = finetune.make_rows([*documents, ("", chat)], with_template(), 4)
    assert rows == [[1, 3, 4, 5], [6, 7, 8, 2], [9, 10, 11, 12], [13, 2]]
    assert "1 of 1 chats are cut to 4 tokens" in capsys.readouterr().err


SAVED = {
    "bom.jsonl": "\ufeff" + "\n".join(LINES),
    "crlf.JSONL": "\r\n".join(LINES) + "\r\n",
    "blank-lines.jsonl": "\n" + "\n \n".join(LINES) + "\n\n",
    "array.json": "\ufeff" + json.dumps(CHATS, indent=2).replace("\n", "\r\n"),
    "lines.json": "\n".join(LINES),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_records(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert [record for _, record in finetune.read_file(tmp_path / name)] == CHATS


def test_parquet_is_read_as_a_file_and_in_a_dataset(tmp_path):
    datasets.Dataset.from_list(CHATS).to_parquet(path := tmp_path / "data" / "train.parquet")
    assert [record for _, record in finetune.read_file(path)] == CHATS
    assert run(f"base --dataset {path.parent} --output out --length 12 --steps 1 --batch 1") > 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "w3"}\n\n{"text": ', "a.jsonl, line 3: expected one JSON object"),
        ("a.jsonl", b'{"prompt": "w3"}', 'line 1: expected an object with a string "text".*prompt'),
        ("a.jsonl", b'{"messages": []}', "line 1: .* at least one message"),
        ("a.jsonl", b'{"messages": [{"role": "User", "content": "w3"}]}', "line 1: a message needs .*User"),
        ("a.jsonl", LINES[0].encode(), "there is one chat"),
        ("a.json", b'[{"text": "w3"}, {"text": null}]', "a.json, record 2: expected"),
        ("a.json", b"", "a.json cannot be read as a dataset: .+"),
        ("a.txt", "w3".encode("utf-16"), "cannot be read as UTF-8"),
        ("a.txt", b"w3 w4", "3 tokens, and two rows need 512.*--length"),
    ],
)
def test_bad_data_is_named_before_the_model_loads(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=cause):
        run(f"base {name} --output out")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("base --output out", "give files"),
        ("base missing.txt --output out", "missing.txt cannot be read"),
        ("./missing/model text.txt --output out", "the model ./missing/model cannot be loaded"),
        ("base text.txt --output text.txt", "must be a folder"),
        ("base text.txt --output out --resume", "no checkpoint to resume from"),
        ("base text.txt --output out --batch 0", "--batch: must be at least 1"),
        ("base text.txt --output out --length 1", "--length must be at least 2"),
        ("base text.txt --output out --lora -1", "--lora must be positive"),
    ],
)
def test_a_bad_command_is_named(command, cause, capsys):
    with pytest.raises(SystemExit) as stopped:
        run(command)
    assert cause in f"{stopped.value}{capsys.readouterr().err}"
