"""The benchmarks of denoisers, on tiny shapes."""

import pytest
import torch
from support import DEVICE
from tiny_benchmarks import assert_wrong, bench

from megawatt.harness import (
    denoising,
)
from megawatt.harness.denoisers import NETWORKS, diffusers
from megawatt.patch.optimize import optimize

pytestmark = pytest.mark.usefixtures("benchmarks_on_any_device")


@pytest.fixture
def tiny_unet(monkeypatch):
    def make():
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        return diffusers().UNet2DConditionModel(
            block_out_channels=(32,), layers_per_block=1, cross_attention_dim=8, **blocks
        )

    def inputs(randn):
        timestep = torch.full((2,), 500, device=DEVICE)
        return {"sample": randn(2, 4, 4, 4), "timestep": timestep, "encoder_hidden_states": randn(2, 3, 8)}

    monkeypatch.setitem(NETWORKS, "unet", NETWORKS["unet"]._replace(make=make, inputs=inputs, device=DEVICE))
    monkeypatch.setattr(denoising, "SAMPLER_STEPS", 4)
    monkeypatch.setattr(denoising, "wall_ms", lambda run: 100.0)


@pytest.mark.usefixtures("tiny_unet")
def test_the_unet_has_a_row_for_a_step_in_a_sampler():
    assert {name: row.ms for name, row in bench("unet").items()} == {
        "stock": 100,
        "megawatt": 100,
        "megawatt, in a Sampler": 25,
    }
    assert list(bench("unet", "stock")) == ["stock"]


@pytest.mark.usefixtures("tiny_unet")
def test_a_wrong_sample_is_not_timed(monkeypatch):
    def slightly_off(model):
        model.conv_out.weight.data *= 1.2
        return optimize(model)

    monkeypatch.setattr(denoising, "optimize", slightly_off)
    assert_wrong(bench("unet", "megawatt")["megawatt, in a Sampler"])
