"""Tiny diffusion models with randomised norms and biases, each with a call."""

import copy

import diffusers
import torch
from support import DEVICE, randn
from tiny import assert_near
from torch.utils._pytree import tree_leaves

import megawatt


def timestep(value=7, count=None):
    return torch.full(() if count is None else (count,), value, device=DEVICE)


def unet(**changes):
    config = {
        "sample_size": 4,
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "mid_block_type": None,
        "cross_attention_dim": 12,
        "attention_head_dim": 1,
    }
    return diffusers.UNet2DConditionModel(**config | changes)


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks)


def _sdxl():
    return unet(
        use_linear_projection=True,
        transformer_layers_per_block=2,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 5,
        resnet_time_scale_shift="scale_shift",
    )


def _ddpm():
    blocks = {"down_block_types": ("AttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    return diffusers.UNet2DModel(
        4, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, add_attention=False,
        downsample_type="resnet", mid_block_scale_factor=1.5, **blocks,
    )  # fmt: skip


def _planner():
    return diffusers.UNet1DModel(
        8, in_channels=3, out_channels=3, time_embedding_type="positional", use_timestep_embedding=True, act_fn="mish",
        block_out_channels=(8, 16), down_block_types=("DownResnetBlock1D",) * 2, up_block_types=("UpResnetBlock1D",),
        mid_block_type="MidResTemporalBlock1D", out_block_type="OutConv1DBlock",
    )  # fmt: skip


def _flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=12, pooled_projection_dim=5, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip


def _flux_call():
    ids = {"img_ids": randn(6, 3), "txt_ids": randn(3, 3), "timestep": randn(2).abs()}
    return (randn(2, 6, 4), randn(2, 3, 12), randn(2, 5)), ids


def _unet_call(**named):
    return (randn(2, 4, 4, 4), timestep(), randn(2, 3, 12)), named


FAMILIES = {
    "sd15": (unet, _unet_call),
    "sdxl": (_sdxl, lambda: _unet_call(added_cond_kwargs={"text_embeds": randn(2, 5), "time_ids": randn(2, 6)})),
    "ddpm": (_ddpm, lambda: ((randn(2, 3, 4, 4), timestep()), {})),
    "1d": (_planner, lambda: ((randn(1, 3, 8), timestep()), {})),
    "vae": (vae, lambda: ((randn(1, 3, 4, 4),), {})),
    "dit": (
        lambda: diffusers.DiTTransformer2DModel(2, 8, 4, 8, num_layers=2, sample_size=4, num_embeds_ada_norm=9),
        lambda: ((randn(2, 4, 4, 4), timestep(7, 2), timestep(3, 2)), {}),
    ),
    "flux": (_flux, _flux_call),
}


def ready(make):
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE).eval()


def twins(make, **options):
    """Returns (stock, optimized)."""
    stock = ready(make)
    return stock, megawatt.optimize(copy.deepcopy(stock), **options)


def assert_agree(ours, stock, slack=1):
    """Asserts that two trees of tensors are close, with a wider tolerance on a GPU, where cuDNN uses TF32."""
    pairs = list(zip(tree_leaves(ours), tree_leaves(stock), strict=True))
    assert pairs
    for pair in pairs:
        assert_near(*pair, slack * (2e-5 if DEVICE == "cpu" else 4e-3))


def reasons(model):
    """Returns the reasons why some call was not fused as a whole."""
    return " ".join(text for text in megawatt.explain(model).fallbacks.values() if "as a whole" in text)


def pipeline(scheduler=None, kind=diffusers.StableDiffusionPipeline, **parts):
    scheduler = scheduler or diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipe = kind(ready(vae), unet=ready(unet), scheduler=scheduler, requires_safety_checker=False, **absent, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe
