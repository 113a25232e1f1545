"""Fine-tunes a causal language model on your own text, with transformers' Trainer. One line of it is megawatt's.

    python examples/finetune.py HuggingFaceTB/SmolLM2-135M notes.txt --output tuned
    torchrun --nproc-per-node 8 examples/finetune.py Qwen/Qwen3-8B data.jsonl --output tuned --lora 16 --checkpointing

A .jsonl file has a "text" on each line. Any other file is one document.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

import megawatt


def documents(path: Path) -> Iterator[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None
    if path.suffix.lower() != ".jsonl":
        yield text
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from [json.loads(line)["text"] + ""] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            raise SystemExit(f'{path}, line {number}: expected an object with a "text"') from None


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name or a path")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in the output folder")
    parser.add_argument("--steps", type=int, default=-1, help="default: one pass over the text")
    parser.add_argument("--length", type=int, default=2048, help="the sequence length")
    parser.add_argument("--batch", type=int, default=4, help="sequences per GPU")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, help="default: 2e-5, or 2e-4 with LoRA")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, to save memory")
    options = parser.parse_args(argv)
    if not options.resume and any(options.output.glob("checkpoint-*")):
        parser.error(f"{options.output} has checkpoints: pass --resume, or another --output")

    # Sequences of one length waste nothing on padding, and let megawatt replay each layer.
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    texts = (text for path in options.files for text in documents(path))
    stream = [token for text in texts for token in (*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id)]
    if (count := len(stream) // options.length) < 2:
        parser.error(f"the text has {len(stream)} tokens, and two rows need {2 * options.length}")
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(stream[: count * options.length]).view(count, -1)]
    held_out = max(count // 50, 1)

    # Weights that train stay in fp32, where small updates are not lost. The arithmetic is in bf16.
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if options.lora and on_gpu else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.lora:
        import peft

        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=options.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    model = megawatt.optimize(model)

    arguments = transformers.TrainingArguments(
        options.output,
        num_train_epochs=1,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=options.accumulate,
        gradient_checkpointing=options.checkpointing,
        learning_rate=options.learning_rate or (2e-4 if options.lora else 2e-5),
        warmup_steps=0.03,
        bf16=on_gpu,
        logging_steps=10,
        save_total_limit=2,
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows[held_out:], eval_dataset=rows[:held_out])
    trainer.train(resume_from_checkpoint=options.resume)
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()  # an ordinary checkpoint, which loads without megawatt
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.output)
        print(megawatt.explain(model), f"Perplexity on held-out text: {math.exp(loss):.2f}", sep="\n")
    return loss


if __name__ == "__main__":
    main()
