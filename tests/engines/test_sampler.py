"""Sampler against the loop that a pipeline would run."""

import copy
import itertools
import random

import diffusers
import pytest
import torch
from denoisers import FAMILIES, assert_agree, ready, unet
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from support import DEVICE, randn
from torch import nn

import megawatt
from megawatt.engines.denoise import hoisting
from megawatt.graph import memory
from megawatt.graph.rules.convolutions import CONV1D
from megawatt.harness.policy import Policy
from megawatt.runtime.device import is_hopper

TABLED = {
    "ddpm": diffusers.DDPMScheduler(),
    "ddpm, sample": diffusers.DDPMScheduler(prediction_type="sample", variance_type="fixed_large", clip_sample_range=2),
    "ddim": diffusers.DDIMScheduler(),
    "ddim, v": diffusers.DDIMScheduler(
        prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing"
    ),
    "euler": diffusers.EulerDiscreteScheduler(use_karras_sigmas=True),
    "euler, ancestral": diffusers.EulerAncestralDiscreteScheduler(beta_schedule="scaled_linear"),
    "dpm++": diffusers.DPMSolverMultistepScheduler(),
    "dpm++, third order": diffusers.DPMSolverMultistepScheduler(solver_order=3, prediction_type="v_prediction"),
    "dpm++, sde": diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"),
    "flow": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    "lcm": diffusers.LCMScheduler(),
}
OTHERS = {
    "pndm": diffusers.PNDMScheduler(),
    "heun": diffusers.HeunDiscreteScheduler(),
    "unipc": diffusers.UniPCMultistepScheduler(),
    "thresholding": diffusers.DDPMScheduler(thresholding=True, sample_max_value=3.0),
}
DDPM = TABLED["ddpm"]
GENERATOR, COUNTER = random.Random(0), itertools.count()


class Small(nn.Module):
    def __init__(self, after=lambda y, x, t: y):
        super().__init__()
        self.time, self.mix, self.after = nn.Linear(1, 4), nn.Linear(4, 4), after

    def forward(self, x, t, condition, gain=1.0):
        shift = self.time(t.view(1, 1) / 1000) + (0 if condition is None else condition.mean(1))
        return self.after(torch.tanh(self.mix(x) + shift[:, None]) * gain, x, t)


@torch.no_grad()
def stock_loop(
    model, scheduler, steps, x, *conditioning, generator=None, guidance_scale=1, unconditional=None, spacing=(), **named
):
    scheduler = copy.deepcopy(scheduler)
    scheduler.set_timesteps(steps, device=DEVICE, **dict(spacing))
    x, options = x * getattr(scheduler, "init_noise_sigma", 1), {"generator": generator}
    for t in scheduler.timesteps:
        model_input = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
        prediction = model(model_input, t, *conditioning, **named)
        if guidance_scale != 1:
            other = model(model_input, t, *unconditional, **named)
            prediction = other + guidance_scale * (prediction - other)
        takes = "generator" in scheduler.step.__code__.co_varnames
        x = scheduler.step(prediction, t, x, **options if takes else {}).prev_sample
    return x


def denoiser_of(sampler):
    ((entry,),) = sampler._traces.entries.values()
    return entry.result


def assert_same_sample(sampler, scheduler, *args, stock=None, generator=lambda: torch.Generator(DEVICE), **options):
    found, generators = [], [generator(), generator()]
    for each in generators:
        torch.manual_seed(3)
        if found:
            found.append(stock_loop(stock or sampler.model, scheduler, sampler.steps, *args, generator=each, **options))
        else:
            found.append(sampler(*args, generator=each, **options))
    assert_agree(*found, 5 if DEVICE == "cpu" else 1)
    if isinstance(each, torch.Generator):
        assert torch.equal(*(each.get_state() for each in generators))


@pytest.mark.parametrize("name", TABLED | OTHERS)
@pytest.mark.usefixtures("triton_forced")
def test_gives_the_stock_sample(name):
    scheduler = (TABLED | OTHERS)[name]
    before = scheduler.timesteps
    sampler = megawatt.Sampler(ready(Small), scheduler, steps=9)
    for guidance in (1.0, 3.0, 0.5):
        options = {"guidance_scale": guidance, "unconditional": (randn(2, 3, 4),)}
        assert_same_sample(sampler, scheduler, randn(2, 5, 4), randn(2, 3, 4), **options)
    assert repr(sampler).endswith("as a table)" if name in TABLED else "by its own step)")
    assert scheduler.timesteps is before


@pytest.mark.parametrize(
    "generator",
    [lambda: None, torch.Generator, lambda: [torch.Generator().manual_seed(seed) for seed in (1, 2)]],
    ids=["global", "cpu", "one for each"],
)
def test_any_generator(generator):
    sampler = megawatt.Sampler(ready(Small), DDPM, steps=4)
    assert_same_sample(sampler, DDPM, randn(2, 5, 4), randn(2, 3, 4), generator=generator)


@pytest.mark.parametrize("unconditional", [lambda: None, lambda: randn(2, 1, 4), lambda: randn(2, 3, 4)])
@pytest.mark.parametrize("gain", [lambda: 0.5, lambda: randn(2, 1, 1), lambda: randn(4)])
def test_guidance_with_any_arguments(unconditional, gain):
    sampler = megawatt.Sampler(ready(Small), DDPM, steps=3)
    options = {"guidance_scale": 2, "unconditional": (unconditional(),), "gain": gain()}
    assert_same_sample(sampler, DDPM, randn(2, 5, 4), randn(2, 3, 4), **options)


@pytest.mark.parametrize(
    ("after", "note"),
    [
        (lambda y, x, t: y if t > 400 else -y, "called in each step"),
        (lambda y, x, t: y + 0 * GENERATOR.uniform(0, 1), "uses GENERATOR"),
        (lambda y, x, t: y + 0 * next(COUNTER), "uses COUNTER"),
        (lambda y, x, t: y + 0.1 * torch.randn_like(y), "as a table)"),
        (lambda y, x, t: x, "as a table)"),
        (lambda y, x, t: (t / 1000).expand(x.shape), "as a table)"),
        (lambda y, x, t: y * t.sin(), "as a table)"),
    ],
)
def test_any_model(after, note):
    sampler = megawatt.Sampler(ready(lambda: Small(after)), DDPM, steps=4)
    assert_same_sample(sampler, DDPM, randn(2, 5, 4), randn(2, 3, 4), generator=lambda: None)
    assert note in repr(sampler)


@pytest.mark.smoke
@pytest.mark.parametrize("room", [True, False])
def test_a_policy_is_fused_and_its_film_leaves_the_loop(room, monkeypatch):
    monkeypatch.setattr(hoisting, "_MAX_TABLE_BYTES", room * 1e9)
    sampler = megawatt.Sampler(ready(lambda: Policy((16, 32))), DDPM, steps=2)
    assert_same_sample(sampler, DDPM, randn(1, 4, 2), randn(1, 10))
    denoiser = denoiser_of(sampler)
    names = {node.kind for node in denoiser.program.nodes}
    assert (names == {"", "mT", *([] if is_hopper(randn(1)) else ["cat", CONV1D])}) == room
    assert denoiser.step.is_captured == (DEVICE == "cuda")


def test_a_unet_with_guidance_has_its_prompt_projected_once():
    stock = ready(unet)
    sampler = megawatt.Sampler(megawatt.optimize(copy.deepcopy(stock)), TABLED["dpm++"], steps=2)
    options = {"guidance_scale": 4, "unconditional": (randn(1, 3, 12),), "stock": lambda *args: stock(*args).sample}
    assert_same_sample(sampler, TABLED["dpm++"], randn(1, 4, 4, 4), randn(1, 3, 12), **options)
    assert [x.shape for x in denoiser_of(sampler).invariant] == [(2, 1, 3, 8)] * 2


@pytest.mark.parametrize("variance", ["fixed_small", "learned_range"])
def test_a_dit_that_also_predicts_its_variance(variance):
    model, scheduler = ready(FAMILIES["dit"][0]), diffusers.DDPMScheduler(variance_type=variance)

    def stock(x, t, labels):
        return model(x, t.expand(2), labels).sample[:, : 4 if variance == "fixed_small" else 8]

    labels = torch.tensor([1, 2], device=DEVICE)
    assert_same_sample(megawatt.Sampler(model, scheduler, steps=2), scheduler, randn(2, 4, 4, 4), labels, stock=stock)


def test_it_follows_the_model_and_keeps_its_results():
    model, inputs = ready(Small), (randn(2, 5, 4), randn(2, 3, 4))
    sampler = megawatt.Sampler(model, DDPM, steps=3)
    first = sampler(*inputs)
    kept = first.clone(), inputs[0].clone()
    for change in (
        lambda: model.time.weight.data.neg_(),
        lambda: model.cpu().double().float().to(DEVICE),
        lambda: setattr(model, "mix", nn.Linear(4, 4, device=DEVICE)),
        lambda: model.register_forward_hook(lambda _, __, y: -y),
    ):
        change()
        assert_same_sample(sampler, DDPM, *inputs)
    assert_same_sample(copy.deepcopy(sampler), DDPM, *inputs)
    assert torch.equal(first, kept[0])
    assert torch.equal(inputs[0], kept[1])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sm90", "triton", "vendor"])
def test_the_whole_policy_on_each_backend(backend):
    if backend == "sm90" and not is_hopper(randn(1)):
        pytest.skip("needs a Hopper GPU")
    with megawatt.use_backend(backend, ops="conv_group_norm"):
        assert_same_sample(megawatt.Sampler(ready(Policy), DDPM, steps=20), DDPM, randn(2, 16, 2), randn(2, 10))


@pytest.mark.gpu
def test_the_host_never_waits():
    sampler, inputs = megawatt.Sampler(ready(Policy), DDPM, steps=20), (randn(1, 16, 2), randn(1, 10))
    assert_same_sample(sampler, DDPM, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sampler(*inputs, generator=torch.Generator())
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"guidance_scale": 2}, ValueError, "needs `unconditional`"),
        ({"guidance_scale": 2, "unconditional": ()}, ValueError, "must have 1 item"),
        ({"unconditional": torch.ones(1)}, TypeError, "must be a tuple"),
        ({"generator": 7}, TypeError, "torch.Generator"),
        ({"generator": [torch.Generator()] * 3}, ValueError, "each of the 2 samples"),
        ({"gain": torch.ones(3, 1, 1, 1, device=DEVICE)}, ValueError, "shape of the sample"),
    ],
)
def test_a_bad_call_is_named(options, error, text):
    with pytest.raises(error, match=text):
        megawatt.Sampler(ready(Small), DDPM, steps=3)(randn(2, 5, 4), randn(2, 3, 4), **options)


def test_bad_arguments_are_named():
    for arguments, steps, text in (
        ((len, DDPM), 3, "model"),
        ((Small(), "ddpm"), 3, "scheduler"),
        ((Small(), DDPM), 0, "steps"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{text} must"):
            megawatt.Sampler(*arguments, steps=steps)


SHIFTING = diffusers.FlowMatchEulerDiscreteScheduler(
    use_dynamic_shifting=True, base_image_seq_len=2, max_image_seq_len=4
)


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize(
    ("scheduler", "spacing"),
    [
        (SHIFTING, {"mu": 0.8}),
        (SHIFTING, {"mu": 2.0, "sigmas": [1.0, 0.9, 0.2]}),
        (TABLED["flow"], {"sigmas": [1.0, 0.9, 0.2]}),
        (
            diffusers.UniPCMultistepScheduler(
                prediction_type="flow_prediction", use_flow_sigmas=True, use_dynamic_shifting=True
            ),
            {"mu": 0.8},
        ),
    ],
)
def test_a_given_shift_and_given_sigmas(scheduler, spacing):
    model, noise, condition = ready(Small), randn(2, 3, 4), randn(2, 3, 4)
    sampler = copy.deepcopy(megawatt.Sampler(model, scheduler, steps=3, **spacing))
    assert_agree(sampler(noise, condition), stock_loop(model, scheduler, 3, noise, condition, spacing=spacing))


@pytest.mark.usefixtures("reference_ops")
def test_the_shift_follows_the_number_of_tokens_as_in_a_pipeline():
    model, condition = ready(Small), randn(2, 3, 4)
    sampler = megawatt.Sampler(model, SHIFTING, steps=3)
    for tokens in (3, 5, 3):
        noise, spacing = randn(2, tokens, 4), {"mu": calculate_shift(tokens, 2, 4)}
        assert_agree(sampler(noise, condition), stock_loop(model, SHIFTING, 3, noise, condition, spacing=spacing))
    assert "as a table" in repr(sampler)

    make, call = FAMILIES["dit"]
    model, ((noise, _, labels), _) = ready(make), call()
    given = megawatt.Sampler(model, SHIFTING, steps=2, mu=calculate_shift(4, 2, 4))
    assert_agree(megawatt.Sampler(model, SHIFTING, steps=2)(noise, labels), given(noise, labels))


@pytest.mark.parametrize(
    ("scheduler", "options", "message"),
    [
        (TABLED["flow"], {"mu": 1.0}, "mu is for a scheduler with use_dynamic_shifting"),
        (SHIFTING, {"sigmas": [1.0]}, "a value for each of the 3 steps, got 1"),
        (DDPM, {"sigmas": [3, 2, 1]}, "DDPMScheduler takes no sigmas"),
        (SHIFTING, {}, "does not tell: pass mu"),
    ],
)
def test_a_shift_or_sigmas_that_cannot_apply(scheduler, options, message):
    with pytest.raises(ValueError, match=message):
        megawatt.Sampler(Small(), scheduler, steps=3, **options)(randn(1, 2, 3, 4), None)


def test_a_large_graph_is_freed_after_each_call(monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEPT_BYTES", 0)
    model, noise, condition, scheduler = ready(Small), randn(2, 3, 4), randn(2, 3, 4), TABLED["flow"]
    sampler, graphs = megawatt.Sampler(model, scheduler, steps=3), []
    for _ in range(2):
        assert_agree(sampler(noise, condition), stock_loop(model, scheduler, 3, noise, condition))
        graphs.append(denoiser_of(sampler).step)
    assert graphs[0] is not graphs[1]
    assert not graphs[1].is_captured
