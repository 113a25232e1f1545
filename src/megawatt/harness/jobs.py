"""The models and batches of the training benchmarks: published shapes with random weights."""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.harness import models, own_models
from megawatt.harness.denoisers import NETWORKS, BenchNetwork, sd15_inputs
from megawatt.harness.dense_gradients import with_dense_gradients
from megawatt.harness.job_trainers import (
    ClassifierTrainer,
    DenoisingTrainer,
    EncoderTrainer,
    FlowMatchingTrainer,
    GptTrainer,
    LogitsTrainer,
)
from megawatt.harness.training import Trainer
from megawatt.ops.attention.spec import document_lengths
from megawatt.ops.recurrence.spec import allow_fla_backward


class TrainingJob(NamedTuple):
    shape: str
    model: Callable[[], Any]
    batch: Callable[[], dict[str, Any]]
    trainer: type[Trainer] = Trainer
    mode: str = "training step"
    has_liger_row: bool = True
    has_dropout: bool = False
    has_fp8_row: bool = False
    package: str = "torch"
    for_peers: Callable[[Any], None] = lambda _: None  # mends what would make stock PyTorch fail


def lora_job(network: BenchNetwork, shape: str) -> TrainingJob:
    """Returns the job that trains adapters on a denoiser's attention projections."""

    def model() -> Any:
        made = network.model().requires_grad_(False).train()
        targets = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
        # Both factors are random, since with the usual zeros one would have no gradient to check.
        options = {"r": 16, "lora_alpha": 16, "target_modules": targets, "init_lora_weights": False}
        made.add_adapter(importlib.import_module("peft").LoraConfig(**options))
        made.enable_gradient_checkpointing()
        return made

    def batch() -> dict[str, Any]:
        inputs = network.arguments()
        return inputs | {"target": inputs["hidden_states"].flip(-1)}

    label = f"{shape}, bf16, adapters of rank 16 on the attention, checkpointed"
    return TrainingJob(
        label,
        model,
        batch,
        FlowMatchingTrainer,
        has_liger_row=False,
        package="diffusers",
        for_peers=with_dense_gradients,
    )


def _wan_clip(randn: Callable[..., Tensor]) -> dict[str, Any]:
    return NETWORKS["wan"].inputs(randn) | {"hidden_states": randn(1, 16, 13, 60, 104)}


def _token_batch(batch_size: int, seq_len: int, vocab_size: int, packed: bool = False) -> dict[str, Any]:
    tokens = torch.randint(vocab_size, (batch_size, seq_len), generator=torch.Generator().manual_seed(0)).cuda()
    batch = {"input_ids": tokens, "labels": tokens}
    if packed:
        positions = [torch.cat([torch.arange(n) for n in document_lengths(seq_len, row)]) for row in range(batch_size)]
        batch["position_ids"] = torch.stack(positions).cuda()
    return batch


def _llama_1b() -> Any:
    return models.llama(models.LLAMA_1B, "cuda", torch.bfloat16)


def _llama_8b() -> Any:
    model = models.llama(models.LLAMA_8B, "cuda", torch.bfloat16)
    model.gradient_checkpointing_enable()
    return model


def _with_lora() -> Any:
    peft = importlib.import_module("peft")
    return peft.get_peft_model(_llama_1b(), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def _with_lora_on_experts() -> Any:
    peft, names = importlib.import_module("peft"), ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=names)
    return peft.get_peft_model(_QWEN3_MOE.build("cuda").train(), config)


def _qwen3_5() -> Any:
    if find_spec("fla"):  # which transformers then uses, for stock and for Liger
        allow_fla_backward()
    return models.QWEN3_5_2B_8_LAYERS.build("cuda").train()


def _gpt2() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return models.transformers().GPT2LMHeadModel(models.transformers().GPT2Config()).bfloat16().train()


def _encoder() -> nn.Module:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, 0.1, "gelu", batch_first=True, device="cuda")
    return nn.TransformerEncoder(layer, 24, enable_nested_tensor=False).bfloat16()


def _encoder_batch() -> dict[str, Any]:
    src = torch.randn(32, 512, 1024, generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)
    return {"src": src, "target": src.float()}


def _by_hand(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return make()


def _images() -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(128, 3, 224, 224, generator=generator)
    classes = torch.randint(1000, (128,), generator=generator)
    return {"images": images.cuda(), "classes": classes.cuda()}


_UNET = NETWORKS["unet"]._replace(dtype=torch.bfloat16, inputs=lambda randn: sd15_inputs(randn, 8))
_QWEN3_MOE = models.Architecture("qwen3_moe", models.QWEN3_30B_A3B_6_LAYERS.shape | {"num_hidden_layers": 4})
_VOCAB_SIZE = models.LLAMA_1B["vocab_size"]
_MOE = "4 layers of the Qwen3-30B-A3B shape, 4 x 4096 tokens, bf16"
_1B = "Llama-3.2-1B shape, 4 x 4096 tokens, bf16"
JOBS = {
    "train": TrainingJob(_1B, _llama_1b, lambda: _token_batch(4, 4096, _VOCAB_SIZE), has_fp8_row=True),
    "packed": TrainingJob(
        f"{_1B}, documents of 64 to 1,151", _llama_1b, lambda: _token_batch(4, 4096, _VOCAB_SIZE, packed=True)
    ),
    "lora": TrainingJob(
        f"{_1B}, fp32 adapters of rank 16 on every layer",
        _with_lora,
        lambda: _token_batch(4, 4096, _VOCAB_SIZE),
        package="peft",
    ),
    "checkpointed": TrainingJob(
        "Llama-3-8B shape, 2 x 4096 tokens, bf16", _llama_8b, lambda: _token_batch(2, 4096, _VOCAB_SIZE)
    ),
    "small": TrainingJob(
        "SmolLM2-135M shape, 1 x 512 tokens, bf16",
        lambda: models.llama(models.SMOLLM2_135M, "cuda", torch.bfloat16),
        lambda: _token_batch(1, 512, models.SMOLLM2_135M["vocab_size"]),
    ),
    "moe-train": TrainingJob(
        _MOE,
        lambda: _QWEN3_MOE.build("cuda").train(),
        lambda: _token_batch(4, 4096, _QWEN3_MOE.shape["vocab_size"]),
        has_fp8_row=True,
    ),
    "moe-lora": TrainingJob(
        f"{_MOE}, fp32 adapters of rank 16 on the experts",
        _with_lora_on_experts,
        lambda: _token_batch(4, 4096, _QWEN3_MOE.shape["vocab_size"]),
        has_liger_row=False,
        package="peft",
    ),
    "hybrid-train": TrainingJob(
        "8 layers of the Qwen3.5-2B shape, 2 x 4096 tokens, bf16",
        _qwen3_5,
        lambda: _token_batch(2, 4096, models.QWEN3_5_2B_8_LAYERS.shape["vocab_size"]),
    ),
    "gpt2": TrainingJob(
        "GPT-2 small, dropout 0.1, 32 x 1024 tokens, bf16",
        _gpt2,
        lambda: _token_batch(32, 1024, 50257),
        has_liger_row=False,
        has_dropout=True,
    ),
    "encoder": TrainingJob(
        "nn.TransformerEncoder, 24 x (1024, 16 heads, 4096, GELU, dropout 0.1), 32 x 512 tokens, bf16",
        _encoder,
        _encoder_batch,
        EncoderTrainer,
        "forward + backward",
        has_liger_row=False,
        has_dropout=True,
    ),
    "own-gpt": TrainingJob(
        "GPT-2 small written by hand, 16 x 1024 tokens, fp32 weights under autocast",
        lambda: _by_hand(own_models.Gpt),
        lambda: _token_batch(16, 1024, 50257),
        GptTrainer,
        has_liger_row=False,
    ),
    "own-llama": TrainingJob(
        f"{_1B}, written by hand",
        lambda: _by_hand(own_models.Llama).bfloat16(),
        lambda: _token_batch(4, 4096, _VOCAB_SIZE),
        LogitsTrainer,
        has_liger_row=False,
    ),
    "own-small": TrainingJob(
        "two layers of 256 written by hand, 64 tokens, fp32 weights under autocast",
        lambda: _by_hand(lambda: own_models.Gpt(2, 256, 4, 1024)),
        lambda: _token_batch(1, 64, 1024),
        GptTrainer,
        has_liger_row=False,
    ),
    "timm-vit": TrainingJob(
        "timm's ViT-B/16, 128 images of 224 px, fp32 weights under autocast",
        lambda: _by_hand(lambda: importlib.import_module("timm").create_model("vit_base_patch16_224")),
        _images,
        ClassifierTrainer,
        "forward + backward",
        has_liger_row=False,
        package="timm",
    ),
    "unet-train": TrainingJob(
        "Stable Diffusion 1.5 U-Net shape, 8 x 64 x 64 latents, bf16",
        lambda: _UNET.model().train(),
        _UNET.arguments,
        DenoisingTrainer,
        has_liger_row=False,
        package="diffusers",
    ),
    "flux-lora": lora_job(NETWORKS["flux"], "3 double and 6 single blocks of Flux.1, 4096 + 512 tokens"),
    "wan-lora": lora_job(
        NETWORKS["wan"]._replace(inputs=_wan_clip), "4 blocks of Wan2.1-1.3B, 49 frames of 480 x 832 (20,280 tokens)"
    ),
}
