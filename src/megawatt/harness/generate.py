"""`megawatt generate`: a model's completion of a prompt, with its time and energy."""

import time
from typing import Any, NamedTuple

import torch

from megawatt.harness import models
from megawatt.measure.resources import PowerMonitor, joules_per_call
from megawatt.patch.optimize import optimize


class GenerationCost(NamedTuple):
    tokens: int
    seconds: float
    joules: float | None


class TextGenerator:
    def __init__(self, name: str, precision: str | None, chat: bool) -> None:
        transformers, self.on_gpu = models.transformers(), torch.cuda.is_available()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if chat and self.tokenizer.chat_template is None:
            raise ValueError(
                "it has no chat template; choose an instruction-tuned model, or give a prompt without --chat"
            )
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto" if self.on_gpu else "float32")
        optimize(self.model.to("cuda" if self.on_gpu else "cpu"), precision=precision)

    def generate(self, prompt: str, chat: bool, seed: int | None, **options: Any) -> GenerationCost:
        """Streams the completion to stdout, and returns what it cost."""
        inputs = self._tokenize(prompt, chat)
        if self.on_gpu:
            self.model.generate(**inputs, **options | {"max_new_tokens": 2})  # keeps compilation out of the timing
        seed = torch.seed() if seed is None else seed

        def run(streamer: Any = None) -> int:
            torch.manual_seed(seed)
            return int(self.model.generate(**inputs, **options, streamer=streamer).shape[1] - inputs.input_ids.shape[1])

        streamer = models.transformers().TextStreamer(self.tokenizer, skip_prompt=chat, skip_special_tokens=True)
        with PowerMonitor() as power:
            start, tokens = time.perf_counter(), run(streamer)
            seconds = time.perf_counter() - start
        if power.watts is None and self.on_gpu:  # too short for NVML, so it is repeated without printing
            return GenerationCost(tokens, seconds, joules_per_call(run))
        return GenerationCost(tokens, seconds, power.watts and power.watts * seconds)

    def _tokenize(self, prompt: str, chat: bool) -> Any:
        if chat:
            turns = [{"role": "user", "content": prompt}]
            inputs = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = self.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        if inputs.input_ids.numel() == 0:
            raise ValueError("the prompt is empty")
        return inputs.to(self.model.device)
