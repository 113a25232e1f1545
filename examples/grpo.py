"""Teaches a chat model to answer sums briefly and correctly, with TRL's GRPOTrainer. One line of it is megawatt's.

    pip install trl peft
    python examples/grpo.py --output tuned
    python examples/grpo.py Qwen/Qwen2.5-0.5B-Instruct --output tuned --max-term 99 --steps 200

In each step the model answers a few questions several times, a program scores the answers, and the adapters move toward
the better ones. For a task of your own, change `make_questions` and `reward`.
"""

import argparse
import itertools
import random
import re
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import megawatt

QUESTION = "I have {} apples and get {} more. How many do I have?"
ANSWERS_PER_QUESTION, MAX_ANSWER_TOKENS, MAX_HELD_OUT = 8, 16, 64


def make_questions(max_term: int) -> list[dict[str, Any]]:
    terms = list(itertools.product(range(max_term + 1), repeat=2))
    random.Random(0).shuffle(terms)
    return [{"prompt": [{"role": "user", "content": QUESTION.format(a, b)}], "answer": str(a + b)} for a, b in terms]


def score(text: str, answer: str) -> float:
    """Returns 1 if the last number in the text is the answer. A text that rambles is cut off before it gets there."""
    return float(re.findall(r"\d+", text)[-1:] == [answer])


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    return [score(turns[-1]["content"], right) for turns, right in zip(completions, answer, strict=True)]


def mean_score(model: Any, tokenizer: Any, questions: list[dict[str, Any]]) -> float:
    """Scores the model's greedy answers."""
    prompts = [question["prompt"] for question in questions]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {"max_new_tokens": MAX_ANSWER_TOKENS, "do_sample": False, "use_cache": True}
    tokens = model.eval().generate(**inputs.to(model.device), **options)[:, inputs.input_ids.shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return sum(score(text, each["answer"]) for text, each in zip(texts, questions, strict=True)) / len(questions)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a path")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--questions", type=int, default=8, help="in each step")
    parser.add_argument("--max-term", type=int, default=20, help="the largest number in a question")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse_args(argv)
    for name in ("steps", "questions", "learning_rate"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, and got {getattr(options, name)}")
    if not 2 <= options.max_term <= 999:
        parser.error(f"--max-term must be from 2 to 999, and got {options.max_term}")
    if options.output.is_file():
        parser.error(f"--output must be a folder, and {options.output} is a file")
    return options


def main(argv: list[str] | None = None) -> tuple[float, float]:
    options, on_gpu = parse(argv), torch.cuda.is_available()
    questions = make_questions(options.max_term)
    held_out = min(len(questions) // 5, MAX_HELD_OUT)
    if options.questions > len(questions) - held_out:
        raise SystemExit(f"there are {len(questions) - held_out} questions: lower --questions, or raise --max-term")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
        if tokenizer.chat_template is None:
            raise ValueError("it has no chat template; choose an instruction-tuned one")
        dtype = torch.bfloat16 if on_gpu else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, ValueError) as error:
        raise SystemExit(f"the model {options.model} cannot be used: {error}") from None
    arguments = trl.GRPOConfig(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.questions * ANSWERS_PER_QUESTION,
        num_generations=ANSWERS_PER_QUESTION,
        max_completion_length=MAX_ANSWER_TOKENS,
        learning_rate=options.learning_rate,
        bf16=on_gpu,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        megawatt.optimize(model),
        reward_funcs=reward,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(questions[held_out:]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    )
    before = mean_score(trainer.model, tokenizer, questions[:held_out])
    trainer.train()
    after = mean_score(trainer.model, tokenizer, questions[:held_out])
    trainer.save_model()  # ordinary adapters, which load without megawatt
    if trainer.is_world_process_zero():
        print(megawatt.explain(trainer.model), f"Score on held-out questions: {before:.2f} to {after:.2f}", sep="\n")
    return before, after


if __name__ == "__main__":
    main()
