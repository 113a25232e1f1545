"""Language models with published shapes and random weights, and real text to train them on."""

import copy
import importlib
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LLAMA_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
LLAMA_8B = LLAMA_1B | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
SMOLLM2_135M = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49_152,
}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ModuleNotFoundError("this needs transformers: pip install 'transformers>=5.17'") from error


class Architecture(NamedTuple):
    model_type: str
    shape: dict[str, int]

    def with_layers(self, count: int) -> "Architecture":
        return self._replace(shape=self.shape | {"num_hidden_layers": count})

    def config(self) -> Any:
        defaults = {"tie_word_embeddings": True, "max_position_embeddings": 131_072}
        return transformers().AutoConfig.for_model(self.model_type, **defaults | self.shape)

    def build(self, device: str) -> Any:
        """Returns a causal language model whose weights are drawn on `device` in bf16, the same each time."""
        torch.manual_seed(0)
        with torch.device(device):
            return transformers().AutoModelForCausalLM.from_config(self.config(), dtype=torch.bfloat16).eval()

    def build_in_nf4(self, device: str) -> Any:
        """Returns such a model as `from_pretrained` loads it in NF4 with nested scales, one weight at a time."""
        config = self.config()
        with torch.device("meta"):
            empty = transformers().AutoModelForCausalLM.from_config(config)
        quantization = transformers().BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        weights = {
            name: _LazyWeight(weight.shape, config.initializer_range, device)
            for name, weight in empty.named_parameters()
        }
        torch.manual_seed(0)
        return type(empty).from_pretrained(
            None,
            config=config,
            state_dict=weights,
            quantization_config=quantization,
            dtype=torch.bfloat16,
            device_map={"": torch.empty(0, device=device).device},
        )


class _LazyWeight:
    """Draws a weight when it is indexed, which is how `from_pretrained` reads one from a safetensors file."""

    def __init__(self, shape: torch.Size, std: float, device: str) -> None:
        self.shape, self.std, self.device = shape, std, device

    def __getitem__(self, index: Any) -> Tensor:
        weight = torch.ones(self.shape, dtype=torch.bfloat16, device=self.device)
        return (weight if weight.ndim == 1 else weight.normal_(std=self.std))[index]


QWEN3_06B = Architecture(
    "qwen3",
    {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
    },
)
QWEN3_30B_A3B_6_LAYERS = Architecture(
    "qwen3_moe",
    {
        "num_hidden_layers": 6,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151_936,
        "tie_word_embeddings": False,
    },
)
QWEN3_5_2B_8_LAYERS = Architecture(
    "qwen3_5_text",
    {
        "num_hidden_layers": 8,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248_320,
    },
)
GEMMA3_1B = Architecture(
    "gemma3_text",
    {
        "num_hidden_layers": 26,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "vocab_size": 262_144,
    },
)


def sharing_weights(model: Any) -> Any:
    """Returns a copy of a model whose plain parameters are new objects over the same memory."""
    plain = (weight for weight in model.parameters() if type(weight) is nn.Parameter)
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in plain})


def llama(shape: dict[str, int], device: str, dtype: torch.dtype, seed: int = 0) -> Any:
    """Returns a Llama whose weights are the same for the same seed, up to the rounding to `dtype`."""
    config = Architecture("llama", shape).config()
    torch.manual_seed(seed)
    with torch.device(device):
        model = transformers().LlamaForCausalLM(config)
    for parameter in model.parameters():  # the rotary frequencies stay in fp32, as from_pretrained leaves them
        parameter.data = parameter.data.to(dtype)
    return model.train()


def library_source(size: int) -> bytes:
    """Returns `size` bytes of the source of Python's standard library, repeated if there is too little."""
    text = b""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if len(text) < size:
            text += path.read_bytes()
    return (text * (size // len(text) + 1))[:size]


def byte_batches(steps: int, batch_size: int, seq_len: int, device: str) -> Tensor:
    """Returns tokens of shape [steps, batch_size, seq_len], one per byte of text, with the sequences shuffled."""
    text = bytearray(library_source(steps * batch_size * seq_len))
    tokens = torch.frombuffer(text, dtype=torch.uint8).view(-1, seq_len)
    order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
    return tokens[order].view(steps, batch_size, seq_len).long().to(device)
