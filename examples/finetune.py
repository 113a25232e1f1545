"""Fine-tunes a causal language model on your own text or chats, with TRL's SFTTrainer. One line of it is megawatt's.

    pip install trl peft bitsandbytes
    python examples/finetune.py HuggingFaceTB/SmolLM2-135M notes.txt --output tuned
    python examples/finetune.py Qwen/Qwen3-8B --dataset trl-lib/Capybara --output tuned --4bit --checkpointing
    torchrun --nproc-per-node 8 examples/finetune.py Qwen/Qwen3-8B data.jsonl --output tuned --lora 16 --checkpointing

Each record of a dataset, or of a .jsonl, .json or .parquet file, is a document or a chat. Other files are documents.

    {"text": "..."}
    {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}

Documents are joined and cut into rows of one length. A chat is one row, in the model's chat template.
"""

import argparse
import json
import math
import reprlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

import megawatt

DEFAULT_LENGTH = 2048
ROLES = ("system", "developer", "user", "assistant", "tool")  # a chat template may silently drop any other
Records = Iterator[tuple[str, Any]]  # each record with its place, for error messages


def read_dataset(place: str, name: str, **options: Any) -> Records:
    try:
        dataset = datasets.load_dataset(name, split="train", **options)
    except Exception as error:  # each format's reader has errors of its own
        raise SystemExit(
            f"{place} cannot be read as a dataset: {str(error.__cause__ or error) or 'it is empty'}"
        ) from None
    for number, record in enumerate(dataset, 1):
        yield f"{place}, record {number}", record


def read_file(path: Path) -> Records:
    if (suffix := path.suffix.lower()) in (".json", ".parquet"):
        yield from read_dataset(str(path), suffix[1:], data_files=str(path))
        return
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None
    if suffix != ".jsonl":
        yield str(path), {"text": text}
        return
    for number, line in enumerate(text.split("\n"), 1):  # datasets would not name the line of an error
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise SystemExit(f"{path}, line {number}: expected one JSON object on each line ({error.msg})") from None


def check_messages(messages: Any) -> None:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f'"messages" must be a list of at least one message, and got {reprlib.repr(messages)}')
    for message in messages:
        match message:
            case {"role": role, "content": str()} | {"role": role, "tool_calls": list()} if role in ROLES:
                continue
        raise ValueError(f'a message needs a "role" in {ROLES} and a string "content", and got {reprlib.repr(message)}')


def tokenize(record: Any, tokenizer: Any) -> tuple[list[int], bool]:
    """Returns a record's tokens, and whether it is a chat."""
    match record:
        case {"messages": messages} if messages is not None:
            check_messages(messages)
            if tokenizer.chat_template is None:
                raise ValueError('the model has no chat template: choose an instruction-tuned one, or give "text"')
            return tokenizer.apply_chat_template(messages, tools=record.get("tools") or None, return_dict=False), True
        case {"text": str(text)}:
            return [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id], False
    raise ValueError(f'expected an object with a string "text" or with "messages", and got {reprlib.repr(record)}')


def make_rows(records: Iterable[tuple[str, Any]], tokenizer: Any, length: int) -> list[list[int]]:
    stream, chats = [], []
    for place, record in records:
        try:
            tokens, is_chat = tokenize(record, tokenizer)
        except Exception as error:  # a chat template may raise anything
            raise SystemExit(f"{place}: {error}") from None
        (chats.append if is_chat else stream.extend)(tokens)
    if too_long := sum(len(chat) > length for chat in chats):
        print(f"{too_long} of {len(chats)} chats are cut to {length} tokens", file=sys.stderr)
    # Without chats, a short last row would be the only one that needs padding.
    end = len(stream) if chats else len(stream) // length * length
    rows = [chat[:length] for chat in chats] + [stream[start : start + length] for start in range(0, end, length)]
    if len(rows) < 2:
        found = "there is one chat" if chats else f"the text has {len(stream)} tokens, and two rows need {2 * length}"
        raise SystemExit(f"{found}: add data{'' if chats else ', or pass a smaller --length'}, since a row is held out")
    return rows


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, and got {value}")
    return value


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name or a path")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--dataset", help="a name on the Hugging Face Hub or a folder, whose train split is read")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in the output folder")
    parser.add_argument("--steps", type=int, default=-1, help="default: one pass over the data")
    parser.add_argument(
        "--length", type=positive, help=f"tokens in a row; default: {DEFAULT_LENGTH}, or the model's max"
    )
    parser.add_argument("--batch", type=positive, default=4, help="rows per GPU")
    parser.add_argument("--accumulate", type=positive, default=1)
    parser.add_argument("--learning-rate", type=float, help="default: 2e-5, or 2e-4 with LoRA")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--4bit", dest="nf4", action="store_true", help="QLoRA on an NF4 base; --lora defaults to 16")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, to save memory")
    options = parser.parse_intermixed_args(argv)
    if not options.files and not options.dataset:
        parser.error("give files to train on, or --dataset")
    if options.length == 1:
        parser.error("--length must be at least 2, since each token predicts the next")
    for flag, value in (("--lora", options.lora), ("--learning-rate", options.learning_rate)):
        if value and not 0 < value < math.inf:
            parser.error(f"{flag} must be positive, and got {value}")
    if options.output.is_file():
        parser.error(f"--output must be a folder, and {options.output} is a file")
    has_checkpoints = any(options.output.glob("checkpoint-*"))
    if has_checkpoints and not options.resume:
        parser.error(f"{options.output} has checkpoints: pass --resume, or another --output")
    if options.resume and not has_checkpoints:
        parser.error(f"{options.output} has no checkpoint to resume from")
    if options.nf4 and not transformers.utils.is_bitsandbytes_available():
        parser.error("--4bit needs bitsandbytes: pip install bitsandbytes")
    options.lora = options.lora or (16 if options.nf4 else None)
    return options


def fit_length(asked: int | None, config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if asked and asked > limit:
        raise SystemExit(f"--length is {asked}, and the model takes at most {limit} tokens")
    return asked or min(DEFAULT_LENGTH, limit)


def load_model(options: argparse.Namespace, on_gpu: bool) -> Any:
    # Weights that train stay in fp32, where small updates are not lost. The arithmetic is in bf16.
    dtype = torch.bfloat16 if options.lora and on_gpu else torch.float32
    loading: dict[str, Any] = {"dtype": dtype}
    if options.nf4:
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return transformers.AutoModelForCausalLM.from_pretrained(options.model, **loading)


def main(argv: list[str] | None = None) -> float:
    options = parse(argv)
    records = [record for path in options.files for record in read_file(path)]
    records += read_dataset(options.dataset, options.dataset) if options.dataset else []
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"the model {options.model} cannot be loaded: {error}") from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or tokenizer.eos_token is None:
        raise SystemExit(f"{options.model} is not a causal language model with an end-of-sequence token")
    length = fit_length(options.length, config)
    rows = make_rows(records, tokenizer, length)
    held_out = max(len(rows) // 50, 1)

    on_gpu = torch.cuda.is_available()
    arguments = trl.SFTConfig(
        str(options.output),
        max_length=length,
        pad_to_multiple_of=math.gcd(128, length),  # TRL's 128 could pad a row past the model's last position
        num_train_epochs=1,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=options.accumulate,
        gradient_checkpointing=options.checkpointing,
        learning_rate=options.learning_rate or (2e-4 if options.lora else 2e-5),
        warmup_steps=0.03,
        bf16=on_gpu,
        save_total_limit=2,
        report_to="none",
    )
    adapters = None
    if options.lora:
        import peft

        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=options.lora, target_modules="all-linear")
    trainer = trl.SFTTrainer(
        megawatt.optimize(load_model(options, on_gpu)),
        arguments,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows[held_out:]}),
        eval_dataset=datasets.Dataset.from_dict({"input_ids": rows[:held_out]}),
        processing_class=tokenizer,
        peft_config=adapters,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()  # an ordinary checkpoint with its tokenizer, which loads without megawatt
    if trainer.is_world_process_zero():
        print(megawatt.explain(trainer.model), f"Perplexity on held-out text: {math.exp(loss):.2f}", sep="\n")
    return loss


if __name__ == "__main__":
    main()
