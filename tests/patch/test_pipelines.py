import copy

import diffusers
import pytest
import torch
from denoisers import assert_agree, pipeline, ready, reasons, unet
from support import DEVICE, randn

import megawatt


def sample_image(pipe, seed=0, **options):
    torch.manual_seed(seed)
    prompts = {"prompt_embeds": randn(1, 3, 12), "negative_prompt_embeds": randn(1, 3, 12)}
    generator = torch.Generator().manual_seed(seed)
    return pipe(**prompts, num_inference_steps=2, generator=generator, output_type="pt", **options).images


def both(*args, **kwargs):
    return pipeline(*copy.deepcopy(args), **kwargs), megawatt.optimize(pipeline(*args, **copy.deepcopy(kwargs)))


@pytest.mark.parametrize(
    ("scheduler", "guidance"), [(None, 1.0), (diffusers.EulerAncestralDiscreteScheduler(steps_offset=1), 5.0)]
)
def test_gives_the_stock_image_with_a_callback(scheduler, guidance):
    def halve(_, step, timestep, tensors):
        return {"latents": tensors["latents"] / 2}

    stock, ours = both(scheduler)
    options = {"guidance_scale": guidance, "callback_on_step_end": halve}
    found = [sample_image(ours, seed, **options) for seed in (0, 1)]
    assert_agree(found, [sample_image(stock, seed, **options) for seed in (0, 1)], 5)
    assert megawatt.explain(ours).patched["unet"] == "graph; resnet"
    assert reasons(ours) == ""
    assert DEVICE == "cpu" or not megawatt.explain(ours).fallbacks


def test_with_a_controlnet():
    def controlnet():
        made = diffusers.ControlNetModel.from_unet(
            unet(mid_block_type="UNetMidBlock2D"), conditioning_embedding_out_channels=(4, 8)
        )
        for parameter in made.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return made

    stock, ours = both(None, diffusers.StableDiffusionControlNetPipeline, controlnet=ready(controlnet))
    options = {"image": torch.rand(1, 3, 8, 8), "control_guidance_end": 0.5}
    assert_agree(sample_image(ours, **options), sample_image(stock, **options), 5)
    assert "graph" in megawatt.explain(ours).patched["controlnet"]
    assert reasons(ours) == ""


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipe: pipe.enable_model_cpu_offload(device=DEVICE),
        pytest.param(lambda pipe: pipe.enable_sequential_cpu_offload(), marks=pytest.mark.gpu),
        lambda pipe: pipe.unet.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level"),
    ],
    ids=["model", "sequential", "group"],
)
def test_offloading_after_sampling(offload):
    stock, ours = both(diffusers.DDIMScheduler(steps_offset=1, clip_sample=False))
    sample_image(ours)
    offload(ours)
    for seed in (1, 2):
        assert_agree(sample_image(ours, seed), sample_image(stock, seed), 5)
