"""The samplers, against the processors of transformers."""

import pytest
import torch
from support import DEVICE, as_older_gpu, has_megakernel, randn
from transformers import generation

from megawatt.engines.decode.megakernel.sampler import CudaSampler
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler
from megawatt.runtime.device import assuming_device, is_hopper


class WithoutClusters(CudaSampler):
    def select(self, *args):
        with assuming_device(as_older_gpu()):
            return super().select(*args)


SAMPLERS = [TokenSampler, *[CudaSampler] * has_megakernel(), *[WithoutClusters] * is_hopper(randn(1))]
OPTIONS = [
    {},
    {"temperature": 0.6, "top_k": 7},
    {"top_p": 0.8},
    {"top_p": 0.0},
    {"min_p": 0.1, "temperature": 2.0},
    {"repetition_penalty": 1.7, "temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "min_new_tokens": 1},
]


def stock_probabilities(sampling, prompt, logits):
    processors = [
        generation.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        generation.MinNewTokensLengthLogitsProcessor(
            prompt.shape[1], sampling.min_new_tokens, [*sampling.eos_tokens], DEVICE
        ),
        generation.TemperatureLogitsWarper(sampling.temperature),
        generation.TopKLogitsWarper(sampling.top_k or logits.shape[1]),
        generation.TopPLogitsWarper(sampling.top_p),
        generation.MinPLogitsWarper(sampling.min_p),
    ]
    return generation.LogitsProcessorList(processors)(prompt, logits.double()).softmax(1)


@pytest.mark.parametrize("sampler_class", SAMPLERS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_frequencies_pass_a_chi_square_test(sampler_class, options):
    draws, logits = 20_000, randn(1, 50) * 1.5
    prompt = logits.topk(3).indices[:, 1:]
    sampling = SamplingOptions(1, eos_tokens=(int(logits.argmax()),), do_sample=True, **options)
    expected = draws * stock_probabilities(sampling, prompt, logits)[0]
    counts = sampler_class(sampling, prompt.expand(draws, -1), 50)(logits.repeat(draws, 1), 0).bincount(minlength=50)
    assert counts[expected == 0].sum() == 0
    usual = expected >= 5
    statistic = ((counts - expected).square() / expected)[usual].sum()
    assert torch.special.gammaincc(usual.sum() / 2, statistic / 2) > 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("sampler_class", SAMPLERS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("vocab_size", [128_256, 151_937])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_draw_falls_where_its_uniform_number_does(sampler_class, options, vocab_size, dtype):
    """The logits have many ties, since they come rounded to 16 bits."""
    logits = (randn(64, vocab_size) * torch.linspace(0.2, 5, 64, device=DEVICE)[:, None]).bfloat16().to(dtype)
    prompt, uniforms = logits.topk(3).indices[:, 1:], torch.rand(64, device=DEVICE)
    sampling = SamplingOptions(1, eos_tokens=(5, int(logits[0].argmax())), do_sample=True, **options)
    tokens = sampler_class(sampling, prompt, vocab_size).select(logits, uniforms, not sampling.min_new_tokens)
    probabilities = stock_probabilities(sampling, prompt, logits)
    own = probabilities.gather(1, tokens[:, None])
    later = torch.arange(vocab_size, device=DEVICE) > tokens[:, None]
    before = (probabilities * ((probabilities > own) | ((probabilities == own) & later))).sum(1)
    assert (own > 0).all()
    assert ((before - 2e-4 <= uniforms) & (uniforms <= before + own[:, 0] + 2e-4)).all()


@pytest.mark.parametrize("sampler_class", SAMPLERS)
@pytest.mark.parametrize(("vocab_size", "dtype"), [(61, torch.float32), (151_937, torch.bfloat16)])
def test_greedy_takes_the_best_after_the_processors(sampler_class, vocab_size, dtype):
    logits = randn(70, vocab_size).to(dtype)
    logits[1, -1] = 9
    prompt = logits.topk(3).indices[:, :2].roll(1, 0).where(logits[:, :2] > 0, logits.topk(2).indices)
    sampling = SamplingOptions(1, 1, (5, int(logits[0].argmax())), repetition_penalty=2.0)
    expected = stock_probabilities(sampling, prompt, logits).argmax(1)
    assert torch.equal(sampler_class(sampling, prompt, vocab_size)(logits, 0), expected)


@pytest.mark.parametrize("sampler_class", SAMPLERS)
def test_greedy_takes_the_first_best_and_pads_a_row_that_has_ended(sampler_class):
    logits = torch.zeros(2, 9000, device=DEVICE)
    logits[0, [8500, 17]], logits[1, 4], logits[1, 3] = 2, 3, 1
    sampler = sampler_class(
        SamplingOptions(3, 1, (4, 6), pad_token=8), torch.zeros((2, 1), dtype=torch.int64, device=DEVICE), 9000
    )
    assert [sampler(logits, step).tolist() for step in range(3)] == [[17, 3], [17, 4], [17, 8]]
    assert sampler.running.tolist() == [1, 0]


@pytest.mark.parametrize("sampler_class", SAMPLERS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("do_sample", [True, False])
def test_broken_logits_still_give_a_token_of_the_vocabulary(sampler_class, value, do_sample):
    logits = randn(2, 61)
    logits[0], logits[1, 7] = value, value
    sampling = SamplingOptions(1, do_sample=do_sample, top_k=5, top_p=0.5)
    tokens = sampler_class(sampling, torch.zeros((2, 1), dtype=torch.int64, device=DEVICE), 61)(logits, 0)
    assert ((tokens >= 0) & (tokens < 61)).all()
