"""Chooses a token sampler."""

from torch import Tensor

from megawatt.engines.decode.megakernel import sampler
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler
from megawatt.runtime.forcing import forced_backend


def sampler_for(options: SamplingOptions, prompt: Tensor, logits: Tensor) -> TokenSampler:
    """Returns the fastest sampler for logits like these."""
    is_ours = forced_backend("decode") != "reference" and sampler.takes(logits.shape[1], logits)
    kind = sampler.CudaSampler if is_ours else TokenSampler
    return kind(options, prompt, logits.shape[1])
