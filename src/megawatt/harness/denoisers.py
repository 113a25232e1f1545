"""Diffusion models with published shapes and random weights, and the inputs for one call of each."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.harness.video_vae import ClipDecoder, with_compiled_decoder


def diffusers() -> Any:
    try:
        return importlib.import_module("diffusers")
    except ImportError as error:
        raise ModuleNotFoundError("this needs diffusers: pip install 'diffusers>=0.43'") from error


class BenchNetwork(NamedTuple):
    label: str
    dtype: torch.dtype
    make: Callable[[], Any]
    inputs: Callable[[Callable[..., Tensor]], dict[str, Any]]  # takes a function like torch.randn
    has_sampler_row: bool = False
    has_fp8_rows: bool = False
    device: str = "cuda"
    compile: Callable[[Any], Any] | None = None  # for one that cannot be compiled whole, with CUDA graphs

    def model(self) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            return torch.nn.Module.to(self.make(), self.dtype).eval()

    def arguments(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        return self.inputs(lambda *shape: torch.randn(shape, generator=generator).to(self.dtype).to(self.device, dtype))


def sd15_inputs(randn: Callable[..., Tensor], batch: int = 2) -> dict[str, Any]:
    return {
        "sample": randn(batch, 4, 64, 64),
        "timestep": _indices(batch),
        "encoder_hidden_states": randn(batch, 77, 768),
    }


def _indices(count: int) -> Tensor:
    """Returns integers that are valid both as timesteps and as class labels."""
    return torch.full((count,), 500, device="cuda")


def _sdxl() -> Any:
    return diffusers().UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def _sdxl_inputs(randn: Callable[..., Tensor]) -> dict[str, Any]:
    return {
        "sample": randn(2, 4, 128, 128),
        "timestep": _indices(2),
        "encoder_hidden_states": randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": randn(2, 1280), "time_ids": randn(2, 6)},
    }


def _vae_decoder() -> Any:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers().AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder


def _flux_inputs(randn: Callable[..., Tensor]) -> dict[str, Any]:
    latents = randn(1, 4096, 64)
    positions = torch.cartesian_prod(*map(torch.arange, (1, 64, 64))).to(latents)
    return {
        "hidden_states": latents,
        "encoder_hidden_states": randn(1, 512, 4096),
        "pooled_projections": randn(1, 768),
        "timestep": latents.new_full((1,), 0.5),
        "img_ids": positions,
        "txt_ids": latents.new_zeros(512, 3),
    }


def _wan_inputs(randn: Callable[..., Tensor]) -> dict[str, Any]:
    latents = randn(1, 16, 21, 60, 104)
    timestep = torch.full((1,), 500, device=latents.device)
    return {"hidden_states": latents, "timestep": timestep, "encoder_hidden_states": randn(1, 512, 4096)}


NETWORKS = {
    "unet": BenchNetwork(
        "Stable Diffusion 1.5 U-Net shape, 2 x 64 x 64 latents, fp16",
        torch.float16,
        lambda: diffusers().UNet2DConditionModel(cross_attention_dim=768),
        sd15_inputs,
        has_sampler_row=True,
    ),
    "sdxl": BenchNetwork("SDXL U-Net shape, 2 x 128 x 128 latents, fp16", torch.float16, _sdxl, _sdxl_inputs),
    "vae": BenchNetwork(
        "Stable Diffusion VAE decoder shape, one 1024 px image, bf16",
        torch.bfloat16,
        _vae_decoder,
        lambda randn: {"sample": randn(1, 4, 128, 128)},
    ),
    "wan-vae": BenchNetwork(
        "Wan 2.1 VAE decoder shape, 17 frames of 480 x 832, bf16",
        torch.bfloat16,
        lambda: ClipDecoder(diffusers().AutoencoderKLWan()),
        lambda randn: {"latents": randn(1, 16, 5, 60, 104)},
        compile=with_compiled_decoder,
    ),
    "dit": BenchNetwork(
        "DiT-XL/2 shape, 2 x 512 px, bf16",
        torch.bfloat16,
        lambda: diffusers().DiTTransformer2DModel(out_channels=8, sample_size=64),
        lambda randn: {"hidden_states": randn(2, 4, 64, 64), "timestep": _indices(2), "class_labels": _indices(2)},
        has_sampler_row=True,
    ),
    "flux": BenchNetwork(
        "3 double and 6 single blocks of Flux.1, 4096 + 512 tokens, bf16",
        torch.bfloat16,
        lambda: diffusers().FluxTransformer2DModel(num_layers=3, num_single_layers=6),
        _flux_inputs,
        has_fp8_rows=True,
    ),
    "wan": BenchNetwork(
        "4 blocks of Wan2.1-1.3B, 32,760 tokens, bf16",
        torch.bfloat16,
        lambda: diffusers().WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4),
        _wan_inputs,
        has_fp8_rows=True,
    ),
}
